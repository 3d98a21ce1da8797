"""A pipeline run's local record. It is all that MLflow is told, so nothing is lost while MLflow is away."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rewardline import layout, processes
from rewardline.records import work
from rewardline.records.examples import splits_digest
from rewardline.rewards import live
from rewardline.storage import content_digest, read_if_present, read_record, write_record
from rewardline.types import digest

FINISHED, RUNNING, FAILED, KILLED = "FINISHED", "RUNNING", "FAILED", "KILLED"
WHOLE_RUN = "whole-run.json"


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
    def open(cls, owner: dict[str, Any], declared: dict[str, str] | None = None) -> "Journal":
        """The unfinished run with the workspace's present settings and inputs, or else a new one.

        `declared` has, by stage, the digest of what the user added to it in `dvc.yaml`.
        """
        settings, found = read_record(layout.settings_file("run")), None
        for journal in cls.all():
            record = journal.read()
            if journal._is_unfinished_under(settings) and (
                record.get("owner") == owner or journal._inputs_hold(declared or {})
            ):
                found = journal
            elif record["status"] == RUNNING:
                journal.update(status=KILLED)
        if found is None:
            found = cls(
                layout.state("runs", f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}")
            )
            found.update(
                key=_key(settings),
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

    @classmethod
    def note_whole_run(cls) -> None:
        """A run that finds every stage cached leaves no journal, but it is the last run all the same."""
        write_record(layout.state("runs", WHOLE_RUN), {"ended": time.time()})

    @classmethod
    def unfinished(cls) -> "Journal | None":
        """The last run, if it is going on or broke off, and the workspace has not moved on from it."""
        last = max(cls.all(), key=lambda journal: journal.read()["updated"], default=None)
        if last is None or last.read()["status"] == FINISHED:
            return None
        if last.read()["status"] == RUNNING and processes.is_alive(last.read().get("owner", {})):
            return last
        settings = read_if_present(layout.settings_file("run"))
        ended = read_if_present(layout.state("runs", WHOLE_RUN)).get("ended", 0)
        return last if settings and last._is_unfinished_under(settings) and last.read()["updated"] > ended else None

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
        params = self.read()["params"] | {"digest.data": splits_digest()}
        self.update(status=FINISHED, stage=None, error=None, results=_results(), params=params)

    def close_if_dead(self) -> None:
        """After a power cut, nothing was left to say that the run had ended."""
        record = self.read()
        owner = record.get("owner")
        if record["status"] == RUNNING and owner and not processes.is_alive(owner) and not _is_a_stage_running():
            self.update(status=KILLED)

    def _is_unfinished_under(self, settings: dict[str, Any]) -> bool:
        record = self.read()
        is_same = record["status"] != FINISHED and record["key"] == _key(settings)
        return is_same and self._has_rewards(settings["params"]["digest.rewards"])

    def _inputs_hold(self, declared: dict[str, str]) -> bool:
        """If not, training starts anew, and its curves must not continue this run's."""
        record = self.read()
        folders = (layout.state("checkpoints", stage, name) for stage, name in record["live"].items())
        same_entries = all(record.get("declared", {}).get(stage, now) == now for stage, now in declared.items())
        return same_entries and all(map(work.inputs_hold, folders))

    def _has_rewards(self, rewards: str) -> bool:
        folder = self.records("grpo")
        history = read_if_present(folder / live.FILE) if folder else {}
        return live.ends_with(history, rewards) if history else self.read()["params"]["digest.rewards"] == rewards


def _key(settings: dict[str, Any]) -> str:
    return digest([settings["key"], settings["settings"]["tracking"], destination()])


def _is_a_stage_running() -> bool:
    """An owner on another host cannot be seen, but its stage's lock can."""
    try:
        with FileLock(layout.state("stage.lock"), timeout=0):
            return False
    except Timeout:
        return True


def _results() -> str:
    settings = read_if_present(layout.settings_file("run"))
    outputs = [content_digest(path) for path in (layout.METRICS, layout.REPORT) if path.exists()]
    tracking = settings.get("settings", {}).get("tracking")
    return digest(
        [settings.get("key"), settings.get("params", {}).get("digest.rewards"), tracking, destination(), outputs]
    )
