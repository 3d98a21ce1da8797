"""How often the real gate promotes, on simulated answers. The last line is JSON.

Problems differ in difficulty. A model repeats its parent's outcome on a problem, or with the chance `churn` draws it
anew, at its own level. Each run validates ten checkpoints and offers the one that did best, as the pipeline does.
"""

import argparse
import json

import numpy as np

from rewardline.evaluation.gate import gate

CHECKPOINTS = 10
VALIDATION = 256


class World:
    """One data set, its first champion, and a baseline as good as that champion."""

    def __init__(self, rng, test, churn):
        self.rng, self.churn = rng, churn
        self.chance = rng.beta(1, 1, VALIDATION + test)
        self.start = rng.random(len(self.chance)) < self.chance
        self.champion = self.child()

    def child(self, gain=0.0):
        """`gain` is its expected lead in accuracy; the mean chance of failing is a half."""
        outcomes = self.rng.random(len(self.chance)) < self.chance
        outcomes = np.where(self.rng.random(len(self.chance)) < self.churn, outcomes, self.start)
        return outcomes | (self.rng.random(len(self.chance)) < 2 * gain)

    def is_promoted(self, gain=0.0, has_champion=True, judged_on=slice(VALIDATION, None)):
        candidate = max((self.child(gain) for _ in range(CHECKPOINTS)), key=lambda one: one[:VALIDATION].sum())

        def outcomes(solved):
            return dict(enumerate(solved[judged_on].tolist()))

        # With a champion, a baseline that solves nothing is the case in which the gate is most lenient.
        baseline = np.zeros_like(self.start) if has_champion else self.start
        champion = outcomes(self.champion) if has_champion else None
        return gate(outcomes(candidate), {"cot": outcomes(baseline)}, champion).promote


def rate(trials, test, churn=0.5, nights=1, seed=0, **options):
    """The share of data sets on which at least one of these nights' runs is promoted."""
    rng = np.random.default_rng(seed)
    worlds = (World(rng, test, churn) for _ in range(trials))
    return sum(any(world.is_promoted(**options) for _ in range(nights)) for world in worlds) / trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trials = parser.parse_args().trials
    cases = {
        f"no gain, {test} test problems, churn {churn}": (trials, {"test": test, "churn": churn})
        for test in (64, 256, 1319)
        for churn in (0.2, 1.0)
    }
    cases["no gain, no champion, 1319"] = (trials, {"test": 1319, "has_champion": False})
    cases["no gain, judged where it was chosen"] = (trials, {"test": 0, "judged_on": slice(VALIDATION)})
    cases |= {f"no gain, {nights} nights, 1319": (trials // 4, {"test": 1319, "nights": nights}) for nights in (7, 30)}
    cases |= {f"5 points of gain, {test}": (trials // 4, {"test": test, "gain": 0.05}) for test in (256, 1319)}
    results = {}
    for name, (count, options) in cases.items():
        results[name] = rate(count, **options)
        print(f"{name}: {results[name]:.1%} of {count}", flush=True)
    print(json.dumps(results))
