"""From `data.source` to its examples, in the splits that it has."""

import logging
import re
from pathlib import Path

from rewardline import hub
from rewardline.config.schema import Data
from rewardline.errors import RewardlineError
from rewardline.tasks import hub_data, layouts, tables
from rewardline.tasks.base import Task
from rewardline.types import Example

Splits = dict[str, list[Example]]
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


def _split_of(name: str) -> str | None:
    matches = list(_SPLIT_NAME.finditer(name.lower()))
    return ("train", "validation", "test")[(matches[-1].lastindex or 1) - 1] if matches else None


def _download(name: str, data: Data) -> Splits:
    commit = hub.resolve("dataset", name, data.revision) if hub.is_hub_name(name) else None
    loaded = hub_data.load(name, data.subset, commit)
    splits: Splits = {}
    for part, rows in loaded.items():
        if split := _split_of(part):
            placed = ((f"{name}, {part} row {number}", row) for number, row in enumerate(rows, 1))
            splits.setdefault(split, []).extend(layouts.to_examples(placed, data.columns))
    return splits
