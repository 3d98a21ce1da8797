"""May this adapter become the champion?"""

from collections.abc import Mapping
from typing import NamedTuple

from rewardline.evaluation.statistics import paired
from rewardline.evaluation.verdict import NAMES, describe

Outcomes = Mapping[str, bool]


class Decision(NamedTuple):
    promote: bool
    reason: str


def gate(candidate: Outcomes, baselines: Mapping[str, Outcomes], champion: Outcomes | None = None) -> Decision:
    """It must clearly beat the champion, and solve as many as every baseline. With no champion, clearly beat those.

    The candidate's outcomes are on problems that played no part in making or choosing it.
    """
    to_baselines = {arm: paired(candidate, outcomes) for arm, outcomes in baselines.items()}
    best = min(reversed(to_baselines), key=lambda arm: to_baselines[arm].difference)
    to_baseline, baseline = to_baselines[best], f"the best baseline, {NAMES[best]}"
    opening = f"on {len(candidate)} held-out test problems it is"
    if champion is None:
        return Decision(to_baseline.direction > 0, f"{opening} {describe(to_baseline)} {baseline}: {to_baseline}")
    to_champion = paired(candidate, champion)
    reason = f"{opening} {describe(to_champion)} the champion: {to_champion}"
    if to_champion.direction <= 0:
        return Decision(False, reason)
    if to_baseline.difference < 0:
        return Decision(False, f"{reason}, but it solves fewer than {baseline}: {to_baseline}")
    return Decision(True, f"{reason}, and no worse than {baseline}: {to_baseline}")
