"""Versions that 0.2 registered hold only weights and a card. Their run's artifacts have the rest of their meaning."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.card import Card, find_base
from rewardline.digests import model_digest
from rewardline.records import episodes
from rewardline.records.exposure import Exposure
from rewardline.storage import read_if_present
from rewardline.tasks.carried import Carried
from rewardline.tasks.identity import fingerprint
from rewardline.tracking import store


def complete(folder: Path, client: Any, run_id: str | None) -> None:
    """Add the task's code, the base model's digest and the held-out problems to a fetched copy."""
    card = Card.load(folder)
    arm = card.origin.get("stage", "grpo")
    run: Any = store.if_present(client.get_run, run_id) if run_id else None
    with tempfile.TemporaryDirectory() as scratch:
        for part in (layout.SETTINGS, layout.EVALUATIONS / arm) if run else ():
            store.download_if_present(f"{run.info.artifact_uri}/{part.as_posix()}", Path(scratch, part.parent))
        record = read_if_present(Path(scratch, layout.settings_file(f"evaluate@{arm}")))
        test, validation = (_problems(Path(scratch, layout.EVALUATIONS, arm), name) for name in ("test", "validation"))
    if record.get("model_files"):
        base = find_base(card.model.name, record["model_files"], partial(model_digest, every_file=True))
        card.model_copy(update={"base_digest": model_digest(base)}).save(folder)
    if test:
        Exposure(chosen_on=validation, held_out=test | validation).save(folder)
    Carried(code=record.get("user_code", {})).save(folder)  # last, since it marks the folder as complete


def _problems(folder: Path, split: str) -> frozenset[str]:
    path = folder / f"{split}.parquet"
    return frozenset(fingerprint(episodes.example_of(row)) for row in (episodes.read(path) if path.exists() else []))
