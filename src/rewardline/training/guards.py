"""Reasons to stop a run that is going nowhere, each with its diagnosis."""

import math
from statistics import fmean
from typing import Any

from rewardline.config.schema import Grpo
from rewardline.errors import RewardlineError

Rows = list[dict[str, Any]]
FAILURE_WINDOW = 5


def check_signal(history: Rows, settings: Grpo, finished: bool = False) -> None:
    """A run too short to reach the limit is still refused at its end if it never had a gradient."""
    limit = settings.guards.no_signal_steps
    recent = [row for row in history if "no_signal" in row][-(limit or 0) :]
    if limit is None or not recent or (len(recent) < limit and not finished) or any(r["no_signal"] < 1 for r in recent):
        return
    accuracy, truncated = (fmean(row[name] for row in recent) for name in ("accuracy", "truncated"))
    if truncated > 0.5:
        cause = f"{truncated:.0%} of the completions were cut off. Raise grpo.max_new_tokens."
    elif accuracy > 0.9:
        cause = "The model solves nearly every problem. Use harder ones."
    elif accuracy < 0.02:
        cause = "The model solves almost nothing. Use more SFT, easier problems, or a reward with partial credit."
    else:
        cause = "Completions of a problem all score alike. Raise grpo.temperature, or check that the reward varies."
    raise RewardlineError(f"No group had signal in the last {len(recent)} batches. {cause}")


def constant_rewards(history: Rows) -> list[str]:
    """Components that had a weight, and never told two finished rollouts of a group apart while they had it."""
    varied: dict[str, bool] = {}
    for row in history:
        for name in (key.removeprefix("varies/") for key in row if key.startswith("varies/")):
            if row.get(f"weight/{name}"):
                varied[name] = varied.get(name, False) or bool(row[f"varies/{name}"])
    return [name for name, has_varied in varied.items() if not has_varied]


def check_failures(history: Rows, errors: list[str], rollouts: int, most: float) -> None:
    """`errors` are those of the batch in hand, which is not yet in the history."""
    shares = [row["reward_failures"] / rollouts for row in history if "reward_failures" in row][1 - FAILURE_WINDOW :]
    share = fmean([*shares, len(errors) / rollouts])
    if errors and share > most:
        raise RewardlineError(
            f"Rewards failed for {share:.0%} of recent rollouts, past scoring.max_failed_share.\n{errors[0]}"
        )


def check_collapse(history: Rows, validations: Rows, problems: int, settings: Grpo) -> None:
    """One dip may pass, so it takes two validations in a row."""
    if settings.guards.collapse is None or len(validations) < 3:
        return
    best, now = max(validations, key=lambda row: row["accuracy"]), validations[-1]
    higher = max(row["accuracy"] for row in validations[-2:])
    drop = best["accuracy"] - higher
    noise = math.sqrt(sum(share * (1 - share) for share in (best["accuracy"], higher)) / problems)
    rewards = [row["reward"] for row in history if "reward" in row and best["step"] < row["step"] <= now["step"]]
    if len(rewards) < 2 or drop < settings.guards.collapse * best["accuracy"] or drop <= 2.5 * noise or problems < 10:
        return
    part = max(1, len(rewards) // 4)
    before, after = fmean(rewards[:part]), fmean(rewards[-part:])
    if after > before:
        raise RewardlineError(
            f"Validation accuracy fell from {best['accuracy']:.1%} at step {best['step']} to {now['accuracy']:.1%} "
            f"while reward rose from {before:.3f} to {after:.3f}. The reward probably pays for something other than "
            "right answers: read the rollouts with `rewardline report`."
        )
