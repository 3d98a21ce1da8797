"""Which problems each batch gets. The choice follows from the seed and past rollouts, so a resumed run repeats it."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rewardline.config.schema import Grpo
from rewardline.types import Example


class Problems:
    def __init__(self, examples: Sequence[Example], settings: Grpo, seed: int) -> None:
        self.examples, self.settings, self.seed = examples, settings, seed
        self.places = {example.id: at for at, example in enumerate(examples)} if settings.curriculum else {}
        self.promise: dict[int, float] = {}
        """For each problem tried, the chance that its next group is neither all right nor all wrong."""
        self.first_promises: list[float] = []
        self.visits: Counter[int] = Counter()

    def draw(self, batch: int) -> list[Example]:
        count, total = self.settings.prompts_per_step, len(self.examples)
        chosen = [_order(self.seed, at // total, total)[at % total] for at in range(batch * count, (batch + 1) * count)]
        if self.promise:
            chosen = self._favour_promising(chosen, np.random.default_rng([self.seed, 1, batch]))
        return [self.examples[at] for at in chosen]

    def observe(self, example_ids: Sequence[str], solved: Sequence[bool]) -> None:
        """Take one batch's rollouts, group after group."""
        size = self.settings.group_size
        for start in range(0, len(solved), size) if self.settings.curriculum else ():
            at, rate = self.places[example_ids[start]], (sum(solved[start : start + size]) + 0.1) / (size + 0.2)
            promise = 1 - rate**size - (1 - rate) ** size
            if at not in self.promise:
                self.first_promises.append(promise)
            self.promise[at] = promise
            self.visits[at] += 1

    def _favour_promising(self, due: list[int], rng: np.random.Generator) -> list[int]:
        """The problems that are due compete with as many tried ones. A problem loses weight with each visit."""
        tried = np.array([at for at in self.promise if at not in due], int)
        if not len(tried):
            return due
        weights = np.array([self.promise[at] ** 2 / self.visits[at] for at in tried])
        again = rng.choice(tried, min(len(due), -(-len(tried) // 4)), replace=False, p=weights / weights.sum())
        candidates = [*due, *again.tolist()]
        unknown = float(np.mean(self.first_promises[-256:]))
        weights = np.array([self.promise.get(at, unknown) ** 2 for at in candidates])
        return rng.choice(candidates, len(due), replace=False, p=weights / weights.sum()).tolist()


@lru_cache(4)
def _order(seed: int, epoch: int, total: int) -> list[int]:
    return np.random.default_rng([seed, 0, epoch]).permutation(total).tolist()
