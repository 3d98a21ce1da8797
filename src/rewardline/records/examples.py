"""Examples and formatted rows as JSON lines."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.storage import content_digest
from rewardline.types import Example, digest


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open() as file:
        return [json.loads(line) for line in file]


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    write_rows(
        path,
        ({"question": e.question, "answer": e.answer, "solution": e.solution, "columns": e.columns} for e in examples),
    )


def read_examples(path: Path) -> list[Example]:
    return [Example(**row) for row in read_rows(path)]


def splits_digest() -> str:
    return digest([content_digest(path) for path in sorted(layout.SPLITS.glob("*.jsonl"))])
