"""From `data.source` to train, validation and test examples."""

import logging
import re
from collections import Counter
from pathlib import Path

from rewardline.config.schema import Data
from rewardline.errors import RewardlineError
from rewardline.tasks import hub, layouts, tables
from rewardline.tasks.base import Task
from rewardline.types import Example, digest

Splits = dict[str, list[Example]]
FEWEST_EXAMPLES = 5
FEWEST_VALIDATED = 16
MOST_HELD_OUT = 1000
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|(val|valid|validation|dev)|(test))(?![a-z])")
log = logging.getLogger(__name__)


def source_files(source: str) -> dict[Path, str] | None:
    """Each local file with its split, or None if the source is a Hub data set."""
    path = Path(source).expanduser()
    if path.is_file():
        return {path: "train"}
    if not path.is_dir():
        if path.suffix.lower() in tables.SUFFIXES or not hub.is_hub_name(source):
            raise RewardlineError(f"data.source: there is no file or folder {source}.")
        return None
    readable = [
        file
        for file in sorted([*path.glob("*"), *path.glob("*/*")])
        if file.is_file()
        and file.suffix.lower() in tables.SUFFIXES
        and not any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
    ]
    if not readable:
        raise RewardlineError(f"data.source: {source} holds no file ending in {', '.join(tables.SUFFIXES)}.")
    named = {file: split for file in readable if (split := _split_of(str(file.relative_to(path))))}
    if named and "train" not in named.values():
        raise RewardlineError(f"data.source: {source} has no file with `train` in its name.")
    return named or dict.fromkeys(readable, "train")


def read_source(task: Task, data: Data) -> Splits:
    """The splits as the source has them; only `train` is certain."""
    if data.source is None:
        return task.generate(data)
    files = source_files(data.source)
    splits: Splits = {}
    if files is None:
        splits = _download(data.source, data)
    for file, split in (files or {}).items():
        splits.setdefault(split, []).extend(examples := layouts.read_examples(file, data.columns))
        log.info("Read %d %s examples from %s.", len(examples), split, file.name)
    return splits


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


def _split_of(name: str) -> str | None:
    matches = list(_SPLIT_NAME.finditer(name.lower()))
    return ("train", "validation", "test")[(matches[-1].lastindex or 1) - 1] if matches else None


def _download(name: str, data: Data) -> Splits:
    import datasets

    try:
        subset = data.subset
        if subset is None and "main" in datasets.get_dataset_config_names(name, revision=data.revision):
            subset = "main"
        loaded = datasets.load_dataset(name, subset, revision=data.revision)
    except ValueError as error:
        raise RewardlineError(f"Set data.subset for {name}: {error}") from None
    except Exception as error:
        raise hub.failure("dataset", name, error) from None
    splits: Splits = {}
    for part, rows in loaded.items():
        if split := _split_of(part):
            placed = ((f"{name}, {part} row {number}", row) for number, row in enumerate(rows, 1))
            splits.setdefault(split, []).extend(layouts.to_examples(placed, data.columns))
    return splits
