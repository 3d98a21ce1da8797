"""From a source's examples to clean train, validation and test splits."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Self

from rewardline.config.schema import Data
from rewardline.errors import RewardlineError
from rewardline.tasks.base import Task
from rewardline.tasks.identity import fingerprint, sample_examples, wording
from rewardline.tasks.source import Splits
from rewardline.types import Example, digest

FEWEST_EXAMPLES = 5
FEWEST_HELD_OUT = 16
MOST_HELD_OUT = 1000
Marked = list[tuple[str, Example]]
"""Examples, each after its problem's fingerprint."""


@dataclass
class History:
    """Every part that each problem has had in earlier splits, by fingerprint."""

    test: set[str] = field(default_factory=set)
    validation: set[str] = field(default_factory=set)
    train: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    """Left out by `data.max_samples`."""

    def add(self, parts: dict[str, Iterable[str]]) -> Self:
        for part in fields(self):
            getattr(self, part.name).update(parts.get(part.name, ()))
        return self

    def record(self) -> dict[str, list[str]]:
        return {part.name: sorted(getattr(self, part.name)) for part in fields(self)}


def make_splits(task: Task, raw: Splits, data: Data, history: History | None = None) -> tuple[Splits, dict[str, int]]:
    """Three splits with no problem in two, and how many examples were removed, by reason.

    What `history` has held out is never trained on. The new splits are added to it.
    """
    history = history or History()
    marked, removed = _without_repeats(task, raw)
    if len(marked["train"]) < FEWEST_EXAMPLES:
        raise RewardlineError(
            f"data.source has {len(marked['train'])} training examples; at least {FEWEST_EXAMPLES} are needed."
        )
    if not marked["test"]:
        chosen = _choose_test(marked["train"], history)
        marked["test"], marked["train"] = _part(marked["train"], chosen)
    if not marked["validation"]:
        chosen = _choose_validation(marked["train"], data.validation_samples, history)
        marked["validation"], marked["train"] = _part(marked["train"], chosen)
    withheld, marked["train"] = _part(marked["train"], history.test | history.validation)
    if withheld:
        removed["train examples that earlier splits held out"] = len(withheld)
    if not marked["train"]:
        raise RewardlineError(
            "Earlier splits held out every problem of data.source, so none is left to train on. "
            "Add data, or make a new workspace."
        )

    splits = {split: [example for _, example in pairs] for split, pairs in marked.items()}
    validated = data.validation_samples
    if data.max_samples:
        validated = min(validated, max(FEWEST_HELD_OUT, data.max_samples // 4))
    splits["validation"] = sample_examples(splits["validation"], validated)
    _check_gold(task, splits)
    splits["train"] = sample_examples(splits["train"], data.max_samples)

    trained = {example.id for example in splits["train"]}
    history.test.update(problem for problem, _ in marked["test"])
    history.validation.update(problem for problem, _ in marked["validation"])
    for problem, example in marked["train"]:
        (history.train if example.id in trained else history.unused).add(problem)
    return splits, dict(removed)


def _without_repeats(task: Task, raw: Splits) -> tuple[dict[str, Marked], Counter[str]]:
    removed: Counter[str] = Counter()
    homes: dict[str, str] = {}
    marked: dict[str, Marked] = {}
    for split in ("test", "validation", "train"):
        marked[split], ids = [], set()
        for example in raw.get(split, []):
            prepared = task.prepare(example)
            problem = fingerprint(prepared)
            home = homes.setdefault(problem, split)
            if home != split:
                removed[f"{split} examples that are also in {home}"] += 1
            elif example.id in ids:
                removed[f"repeats in {split}"] += 1
            else:
                ids.add(example.id)
                marked[split].append((problem, prepared))
    return marked, removed


def _choose_test(examples: Marked, history: History) -> set[str]:
    """The earlier test problems, and a fifth of the new ones while there is room."""
    problems = _shuffled(examples, "test")
    wanted = _a_fifth(problems, MOST_HELD_OUT)
    chosen = [problem for problem in problems if problem in history.test]
    known = history.test | history.validation | history.train | history.unused
    new = [problem for problem in problems if problem not in known]
    chosen = _filled(chosen, new[: math.ceil(len(new) / 5)], wanted)

    # Too few, as when the test file is gone. A problem that was trained on is the last resort.
    fewest = max(1, min(wanted // 2, FEWEST_HELD_OUT))
    untrained = [problem for problem in problems if problem not in history.train]
    for reserve in (sorted(untrained, key=lambda problem: problem in history.validation), problems):
        if len(chosen) < fewest:
            chosen = _filled(chosen, reserve, wanted)
    return set(chosen)


def _choose_validation(examples: Marked, most: int, history: History) -> set[str]:
    """Problems that were held out before come first, and those that were trained on last."""
    problems = _shuffled(examples, "validation")
    held_out = history.validation | history.test
    problems.sort(key=lambda problem: (problem not in held_out, problem in history.train))
    return set(problems[: _a_fifth(problems, most)])


def _shuffled(examples: Marked, purpose: str) -> list[str]:
    """Each problem once, ordered by a hash of its question: the same for any order of rows and any seed."""
    ordered = sorted(examples, key=lambda pair: digest([purpose, wording(pair[1])]))
    return list(dict.fromkeys(problem for problem, _ in ordered))


def _a_fifth(problems: list[str], most: int) -> int:
    return max(1, min(most, len(problems) // 5))


def _filled(chosen: list[str], reserve: list[str], wanted: int) -> list[str]:
    return list(dict.fromkeys([*chosen, *reserve]))[: max(wanted, len(chosen))]


def _part(examples: Marked, problems: set[str]) -> tuple[Marked, Marked]:
    """Those of these problems, and the rest."""
    return [pair for pair in examples if pair[0] in problems], [pair for pair in examples if pair[0] not in problems]


def _check_gold(task: Task, splits: Splits) -> None:
    for split, examples in splits.items():
        for example in examples:
            gold = task.completion(example)
            if not task.judge(example, gold).correct:
                raise RewardlineError(
                    f"The grader rejects the gold solution of a {split} example, so no answer to it could be trusted."
                    f"\n  Question: {example.question[:200]}\n  Solution: …{gold[-200:]}"
                )
