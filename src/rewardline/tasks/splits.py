"""From a source's examples to clean train, validation and test splits."""

from collections import Counter

from rewardline.config.schema import Data
from rewardline.errors import RewardlineError
from rewardline.tasks.base import Task
from rewardline.tasks.source import Splits
from rewardline.types import Example, digest

FEWEST_EXAMPLES = 5
FEWEST_VALIDATED = 16
MOST_HELD_OUT = 1000


def make_splits(task: Task, raw: Splits, data: Data) -> tuple[Splits, dict[str, int]]:
    """Three splits with no question in two, and how many examples were removed, by reason."""
    removed: Counter[str] = Counter()
    seen: dict[str, str] = {}
    splits: Splits = {}
    for split in ("test", "validation", "train"):
        splits[split], ids = [], set()
        for example in raw.get(split, []):
            home = seen.setdefault(_identity(example), split)
            if home != split or example.id in ids:
                removed[f"{split} examples that are also in {home}" if home != split else f"repeats in {split}"] += 1
            else:
                ids.add(example.id)
                splits[split].append(task.prepare(example))
    if len(splits["train"]) < FEWEST_EXAMPLES:
        raise RewardlineError(
            f"data.source has {len(splits['train'])} training examples; at least {FEWEST_EXAMPLES} are needed."
        )
    if not splits["test"]:
        splits["test"], splits["train"] = _hold_out(splits["train"], MOST_HELD_OUT, "test")
    if not splits["validation"]:
        splits["validation"], splits["train"] = _hold_out(splits["train"], data.validation_samples, "validation")
    in_proportion = data.max_samples and max(FEWEST_VALIDATED, data.max_samples // 4)
    splits["validation"] = splits["validation"][: data.validation_samples][:in_proportion]
    for split, examples in splits.items():
        for example in examples:
            if not task.judge(example, gold := task.completion(example)).correct:
                raise RewardlineError(
                    f"The grader rejects the gold solution of a {split} example, so no answer to it could be trusted."
                    f"\n  Question: {example.question[:200]}\n  Solution: …{gold[-200:]}"
                )
    splits["train"] = splits["train"][: data.max_samples]
    return splits, dict(removed)


def _identity(example: Example) -> str:
    if "nums" in example.columns and "target" in example.columns:
        return str((example.columns["target"], sorted(example.columns["nums"])))
    return " ".join(example.question.casefold().split())


def _hold_out(examples: list[Example], most: int, purpose: str) -> tuple[list[Example], list[Example]]:
    """Chosen by a hash of the question, so the choice survives new data, another order and another seed."""
    questions = sorted({_identity(example) for example in examples}, key=lambda text: digest([purpose, text]))
    chosen = set(questions[: max(1, min(most, len(questions) // 5))])
    return [e for e in examples if _identity(e) in chosen], [e for e in examples if _identity(e) not in chosen]
