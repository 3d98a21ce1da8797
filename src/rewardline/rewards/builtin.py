"""The built-in rewards. Whether an answer is right is the task's judgement, which each episode carries."""

import re
from collections.abc import Callable

from rewardline.config.rewards import MOST_PENALTY, MOST_STEPS, RewardSpec
from rewardline.types import Episode

_STEP = re.compile(r"step \d++[:.)]([^\n]*?)(?=step \d++[:.)]|final answer|####|\n|\Z)")
_WORD = re.compile(r"\w+")
# Credit by absolute error. The miss must also be small beside the truth, or guessing one small number would pay.
_BANDS = ((0.01, 1.0), (1, 0.8), (5, 0.5))
_MOST_RELATIVE_ERROR = 0.1


def accuracy(episode: Episode, _spec: RewardSpec) -> float:
    return float(episode.grade.correct)


def answer_format(episode: Episode, _spec: RewardSpec) -> float:
    return float(episode.grade.well_formed)


def equation(episode: Episode, spec: RewardSpec) -> float:
    return 1.0 if episode.grade.correct else spec.partial * episode.grade.valid


def closeness(episode: Episode, _spec: RewardSpec) -> float:
    grade = episode.grade
    if grade.correct or grade.error is None:
        return float(grade.correct)
    if grade.error >= _MOST_RELATIVE_ERROR * grade.scale:
        return 0.0
    return next((credit for bound, credit in _BANDS if grade.error < bound), 0.0)


def length_penalty(episode: Episode, spec: RewardSpec) -> float:
    """Capped, so that a long right answer still beats a wrong one."""
    length = episode.length if spec.unit == "tokens" else len(episode.text)
    return 0.0 - min(MOST_PENALTY, spec.alpha * max(0, length - spec.target)) * episode.grade.correct


def step(episode: Episode, spec: RewardSpec) -> float:
    """Empty and repeated steps do not count, nor more than the reference solution takes."""
    if not episode.grade.correct:
        return 0.0
    steps = {tuple(_WORD.findall(text)) for text in _STEP.findall(episode.text.lower())} - {()}
    return spec.beta * min(len(steps), len(episode.example.steps) or MOST_STEPS, MOST_STEPS)


def tool_steps(episode: Episode, _spec: RewardSpec) -> float:
    return float(sum(call.reward for call in episode.calls))


FUNCTIONS: dict[str, Callable[[Episode, RewardSpec], float]] = {
    "accuracy": accuracy,
    "format": answer_format,
    "equation": equation,
    "closeness": closeness,
    "length_penalty": length_penalty,
    "step": step,
    "tool_steps": tool_steps,
}
