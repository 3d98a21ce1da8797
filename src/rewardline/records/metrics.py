"""A stage's curves: one JSON line per step."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardline.storage import FORMAT, checked, write_text

TRAINING = "metrics.jsonl"
VALIDATION = "validation.jsonl"
MACHINE = "machine.json"
"""Beside the curves: the device, precision and path that made them."""
CURVES = {
    "sft": ("sft", TRAINING),
    "grpo": ("grpo", TRAINING),
    "validation": ("grpo", VALIDATION),
    "grpo_base": ("grpo_base", TRAINING),
    "grpo_base_validation": ("grpo_base", VALIDATION),
}
"""Each curve's stage and file."""


def append(path: Path, step: int, values: dict[str, Any]) -> dict[str, Any]:
    row = {"step": step, "time": round(time.time(), 3)}
    row |= {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
    with path.open("a") as file:
        file.write(json.dumps({"format": FORMAT, **row}) + "\n")
    return row


def read(path: Path) -> list[dict[str, Any]]:
    """The whole lines at its start. The last may be half written, and a power cut may leave worse."""
    rows = []
    with suppress(FileNotFoundError, ValueError):
        for line in path.read_bytes().split(b"\n")[:-1]:
            rows.append(checked(json.loads(line), path))
    return rows


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps({"format": FORMAT, **row}) + "\n" for row in rows))
