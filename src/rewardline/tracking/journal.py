"""A pipeline run's local record. It is all that MLflow is told, so nothing is lost while MLflow is away."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.rewards import live
from rewardline.storage import content_digest, read_if_present, read_record, write_record
from rewardline.types import digest

FINISHED, RUNNING, FAILED, KILLED = "FINISHED", "RUNNING", "FAILED", "KILLED"


def destination() -> str:
    """Tells stores apart without keeping their address, which may hold a password."""
    return digest(os.environ.get("MLFLOW_TRACKING_URI") or "")


@dataclass(frozen=True)
class Journal:
    folder: Path

    @classmethod
    def all(cls) -> list["Journal"]:
        """Oldest first."""
        return [cls(path.parent) for path in sorted(layout.state("runs").glob("*/run.json"))]

    @classmethod
    def open(cls) -> "Journal":
        """The unfinished run with the workspace's present settings, or else a new one."""
        settings = read_record(layout.settings_file("run"))
        key = digest([settings["key"], settings["settings"]["tracking"], destination()])
        rewards, found = settings["params"]["digest.rewards"], None
        for journal in cls.all():
            record = journal.read()
            if record["status"] != FINISHED and record["key"] == key and journal._has_rewards(rewards):
                found = journal
            elif record["status"] == RUNNING:
                journal.update(status=KILLED)
        if found is None:
            found = cls(
                layout.state("runs", f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}")
            )
            found.update(
                key=key,
                status=RUNNING,
                destination=destination(),
                experiment=settings["settings"]["tracking"]["experiment"],
                name=os.environ.get("DVC_EXP_NAME"),
                started=time.time(),
                params=settings["params"],
                live={},
            )
        return found

    @classmethod
    def of_results(cls) -> "Journal | None":
        """The finished run whose results the workspace holds."""
        results = _results()
        return next((journal for journal in reversed(cls.all()) if journal.read().get("results") == results), None)

    def read(self) -> dict[str, Any]:
        return read_if_present(self.folder / "run.json")

    def update(self, **changes: Any) -> None:
        write_record(self.folder / "run.json", self.read() | changes | {"updated": time.time()})

    def records(self, stage: str) -> Path | None:
        """Where this stage's curves are, if anywhere yet."""
        if (final := self.files / layout.RECORDS / stage).exists():
            return final
        name = self.read()["live"].get(stage)
        return layout.state("checkpoints", stage, name) if name else None

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def receipt(self) -> Path:
        return self.folder / "mlflow.json"

    @property
    def is_pending(self) -> bool:
        record = self.read()
        return record["destination"] == destination() and read_if_present(self.receipt).get("sent") != record["updated"]

    def finish(self) -> None:
        """Keep the results until MLflow has them: the workspace may move on before it does."""
        shutil.rmtree(self.files, ignore_errors=True)
        for folder in (layout.REPORTS, layout.RECORDS, layout.EVALUATIONS, layout.SETTINGS):
            shutil.copytree(folder, self.files / folder, ignore=shutil.ignore_patterns(".*"))
        params = self.read()["params"] | {"digest.data": content_digest(layout.SPLITS)}
        self.update(status=FINISHED, stage=None, error=None, results=_results(), params=params)

    def _has_rewards(self, rewards: str) -> bool:
        folder = self.records("grpo")
        history = read_if_present(folder / live.FILE) if folder else {}
        return live.ends_with(history, rewards) if history else self.read()["params"]["digest.rewards"] == rewards


def _results() -> str:
    settings = read_if_present(layout.settings_file("run"))
    outputs = [content_digest(path) for path in (layout.METRICS, layout.REPORT) if path.exists()]
    tracking = settings.get("settings", {}).get("tracking")
    return digest(
        [settings.get("key"), settings.get("params", {}).get("digest.rewards"), tracking, destination(), outputs]
    )
