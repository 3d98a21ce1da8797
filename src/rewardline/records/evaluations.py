"""What evaluating an arm leaves: a summary, and every answer."""

from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.records import episodes
from rewardline.storage import read_if_present

SUMMARY = "summary.json"


def summaries(folder: Path = layout.EVALUATIONS) -> dict[str, dict[str, Any]]:
    """Of each arm that was evaluated, in the usual order."""
    found = {arm: read_if_present(folder / arm / SUMMARY) for arm in layout.ARMS}
    return {arm: summary for arm, summary in found.items() if summary.get("figures")}


def outcomes(folder: Path, split: str) -> dict[str, bool]:
    rows = episodes.read(folder / f"{split}.parquet", ["example_id", "correct"])
    return {row["example_id"]: row["correct"] for row in rows}
