"""A finished run's rollouts under other rewards: which rankings would have been different?"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations, groupby
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError
from rewardline.records import episodes
from rewardline.rewards.rubric import SLACK, Rubric
from rewardline.tasks.base import Task
from rewardline.types import Call, Episode, Grade, Turn


@dataclass
class Rescored:
    rollouts: int = 0
    groups: int = 0
    failed: int = 0
    first_error: str = ""
    old_sum: float = 0.0
    new_sum: float = 0.0
    changes: dict[str, int] = field(default_factory=lambda: {"flipped": 0, "tie broken": 0, "now tied": 0})
    """Groups in which some pair of rollouts changed in this way."""
    flips: list[dict[str, Any]] = field(default_factory=list)
    """The largest, each as the rollout that used to rank higher and the one that does now."""


def rescore(files: Iterable[Path], rubric: Rubric, task: Task, shown: int = 5) -> Rescored:
    result = Rescored()
    for path in files:
        stored = [list(rows) for _, rows in groupby(episodes.read(path), lambda row: row["group"])]
        scores = rubric.score([[_episode(row, task) for row in rows] for rows in stored], stored[0][0]["step"])
        for rows, group in zip(stored, scores, strict=True):
            both: list[dict[str, Any]] = [
                row | {"new": s.total}
                for row, s in zip(rows, group, strict=True)
                if None not in (row["reward"], s.total)
            ]
            result.groups += 1
            result.rollouts += len(both)
            result.failed += sum(score.total is None for score in group)
            result.first_error = result.first_error or next((score.error for score in group if score.error), "")
            result.old_sum += sum(row["reward"] for row in both)
            result.new_sum += sum(row["new"] for row in both)
            _compare(both, result)
        result.flips = sorted(result.flips, key=lambda flip: -flip["swing"])[:shown]
    return result


def regrade(folder: Path, split: str, task: Task) -> dict[str, bool]:
    """Which of an evaluation's stored answers this task finds right."""
    rows = episodes.read(folder / f"{split}.parquet")
    if any(row["turns"] for row in rows):
        raise RewardlineError("The grader has changed, and it took part in these conversations. Evaluate both again.")
    return {
        row["example_id"]: row["stop_reason"] != "length"
        and task.judge(episodes.example_of(row), row["completion"]).correct
        for row in rows
    }


def _compare(rows: list[dict[str, Any]], result: Rescored) -> None:
    kinds, flips = set(), []
    for high, low in combinations(sorted(rows, key=lambda row: -row["reward"]), 2):
        old, new = high["reward"] - low["reward"], high["new"] - low["new"]
        if old > SLACK and new < -SLACK:
            kinds.add("flipped")
            flips.append({"swing": old - new, "was_higher": high, "is_higher": low})
        elif (old > SLACK) != (abs(new) > SLACK):
            kinds.add("now tied" if old > SLACK else "tie broken")
    for kind in kinds:
        result.changes[kind] += 1
    result.flips += sorted(flips, key=lambda flip: -flip["swing"])[:1]


def _episode(row: dict[str, Any], task: Task) -> Episode:
    example, turns = episodes.example_of(row), [Turn(row["completion"])]
    if row["turns"]:
        turns = [
            Turn(**turn | {"calls": [Call(**call) for call in turn["calls"]]}) for turn in json.loads(row["turns"])
        ]
    attempt = max((at + 1 for at, turn in enumerate(turns[:-1]) if turn.feedback), default=0)
    grade = task.judge(example, "\n".join(turn.text for turn in turns[attempt:]))
    if row["stop_reason"] == "length" or (row["turns"] and grade.correct != row["solved"]):
        grade = Grade(row["solved"])  # it was cut off, or answered through a tool
    return Episode(
        example, row["prompt"], turns, grade, grade, row["stop_reason"], [], row["token_ids"], row["sampled"]
    )
