"""Episodes in parquet: GRPO's rollouts, and the answers of validation and evaluation."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rewardline.storage import FORMAT, checked, replacing
from rewardline.types import Episode, Example

ROLLOUTS = "rollouts"
VALIDATIONS = "validations"
SAMPLES = "samples"
_TEXT = ("extracted", "solution", "turns", "log", "reward_error")


def row(episode: Episode) -> dict[str, Any]:
    """`correct` is the first attempt, before any feedback; `solved` is the last."""
    example, first = episode.example, episode.first_grade
    is_dialogue = len(episode.turns) > 1 or episode.calls
    return {
        "example_id": example.id,
        "question": example.question,
        "truth": example.answer,
        "solution": example.solution,
        "columns": json.dumps(example.columns),
        "prompt": episode.prompt,
        "completion": episode.text,
        "turns": json.dumps([asdict(turn) for turn in episode.turns]) if is_dialogue else None,
        "extracted": first.answer,
        "correct": first.correct,
        "solved": episode.grade.correct,
        "well_formed": first.well_formed,
        "error": first.error,
        "stop_reason": episode.stop_reason,
        "tokens": episode.length,
    }


def example_of(stored: dict[str, Any]) -> Example:
    return Example(stored["question"], stored["truth"], stored["solution"], json.loads(stored["columns"]))


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06}.parquet"


def step_files(folder: Path) -> dict[int, Path]:
    return {int(path.stem.removeprefix("step-")): path for path in sorted(folder.glob("step-*.parquet"))}


def write(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    table = pa.Table.from_pylist(list(rows))
    # A column that happens to be empty keeps its type, so that the files of a run read as one table.
    fields = [
        f.with_type(pa.string() if f.name in _TEXT else pa.float64()) if f.type == pa.null() else f
        for f in table.schema
    ]
    with replacing(path) as scratch:
        pq.write_table(table.cast(pa.schema(fields, {"format": str(FORMAT)})), scratch, compression="zstd")


def read(path: Path, columns: list[str] | None = None) -> list[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        checked({"format": file.schema_arrow.metadata[b"format"]}, path)
        return file.read(columns).to_pylist()


def count(path: Path) -> int:
    return pq.read_metadata(path).num_rows
