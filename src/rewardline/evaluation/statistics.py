"""Intervals and tests for accuracies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rewardline.errors import RewardlineError


def interval(right: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    low, high = _binomial(right, total).proportion_ci(method="wilson")
    return float(low), float(high)


def pass_at(k: int, right: int, samples: int) -> float:
    """The unbiased chance that at least one of k samples is right."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


@dataclass(frozen=True)
class Paired:
    difference: float
    low: float
    high: float
    p_value: float
    fixed: int
    broken: int
    problems: int

    @property
    def direction(self) -> int:
        """1 for better and -1 for worse, where both the interval and the exact test say so; otherwise 0."""
        return 0 if self.p_value >= 0.05 else (self.low > 0) - (self.high < 0)

    def __str__(self) -> str:
        low, high, p = 100 * self.low, 100 * self.high, f"p = {self.p_value:.2g}"
        return f"{100 * self.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f}, {p})"


def paired(new: Mapping[str, bool], old: Mapping[str, bool]) -> Paired:
    """On the problems that both answered: McNemar's exact test, and Newcombe's interval from Wilson's."""
    shared = new.keys() & old.keys()
    if not shared:
        raise RewardlineError("The two results have no problem in common, so they cannot be compared.")
    total, both = len(shared), sum(new[key] and old[key] for key in shared)
    a, b = sum(new[key] for key in shared), sum(old[key] for key in shared)
    fixed, broken = a - both, b - both
    (a_low, a_high), (b_low, b_high) = interval(a, total), interval(b, total)
    agreement, margins = both * (total - both - fixed - broken) - fixed * broken, a * (total - a) * b * (total - b)
    correlation = (max(agreement - total / 2, 0) if agreement > 0 else agreement) / math.sqrt(margins) if margins else 0

    def reach(x: float, y: float) -> float:
        return math.sqrt(max(0, x * x - 2 * correlation * x * y + y * y))

    difference = (a - b) / total
    low = difference - reach(a / total - a_low, b_high - b / total)
    high = difference + reach(a_high - a / total, b / total - b_low)
    p_value = float(_binomial(fixed, fixed + broken).pvalue) if fixed + broken else 1.0
    return Paired(difference, low, high, p_value, fixed, broken, total)


def _binomial(successes: int, trials: int) -> Any:
    from scipy.stats import binomtest  # half a second, which training and most commands need not spend

    return binomtest(successes, trials)
