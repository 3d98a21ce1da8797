"""Copying journals to MLflow. It can be repeated or cut short at any point, and no step is logged twice."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from rewardline import layout, privacy
from rewardline.errors import RewardlineError
from rewardline.records import evaluations, metrics
from rewardline.rewards import live
from rewardline.storage import read_if_present, read_record, write_record
from rewardline.tracking import store
from rewardline.tracking.journal import FINISHED, RUNNING, Journal

BATCH = 1000
log = logging.getLogger(__name__)


def sync_pending() -> bool:
    """Send all that MLflow lacks. Returns whether it all arrived; a failure is reported and never raised."""
    arrived = True
    for journal in Journal.all():
        try:
            journal.close_if_dead()
            if journal.is_pending:
                sync(journal)
        except (RewardlineError, OSError) as error:
            if arrived:
                log.warning("%s\nThe record is kept, and is sent by the next run or `rewardline sync`.", error)
            arrived = False
    return arrived


def sync(journal: Journal) -> None:
    with FileLock(journal.folder / "sync.lock"), store.connected() as client:
        record, receipt = journal.read(), read_if_present(journal.receipt)
        if receipt.get("sent") == record["updated"] and record["status"] != RUNNING:
            return
        run = _find_run(client, journal, record, receipt)
        run_id = receipt["run_id"] = run.info.run_id
        _log_settings(client, run, record, _machines(journal))
        _log_curves(client, journal, run, receipt)
        if record["status"] == FINISHED:
            _log_results(client, run_id, journal.files, record)
        if record["status"] != RUNNING:
            client.set_terminated(run_id, record["status"], int(1000 * record["updated"]))
        elif run.info.status != RUNNING:
            client.update_run(run_id, RUNNING)
        write_record(journal.receipt, receipt | {"sent": record["updated"]})
        if record["status"] == FINISHED:
            shutil.rmtree(journal.files)


def _find_run(client: Any, journal: Journal, record: dict[str, Any], receipt: dict[str, Any]) -> Any:
    """By a tag, since the process that created the run may have died before it could note the id."""
    experiment, name = store.experiment_id(client, record["experiment"]), journal.folder.name
    if found := client.search_runs([experiment], f"tags.`rewardline.run` = '{name}'"):
        return found[0]
    receipt.clear()
    return client.create_run(experiment, int(1000 * record["started"]), {"rewardline.run": name}, record["name"])


def _log_settings(client: Any, run: Any, record: dict[str, Any], machines: dict[str, str]) -> None:
    from mlflow.entities import Param, RunTag

    # A parameter can never change, and a stopped run may go on elsewhere. Until the end, tags name the machine.
    settled = record["params"] | (machines if record["status"] == FINISHED else {})
    params = [
        Param(_safe(name), privacy.without_logins(value if isinstance(value, str) else json.dumps(value))[:6000])
        for name, value in settled.items()
        if _safe(name) not in run.data.params
    ]
    values = {f"rewardline.{name}": privacy.redact(record.get(name) or "")[:2000] for name in ("stage", "error")}
    tags = [RunTag(name, value) for name, value in (values | machines).items() if run.data.tags.get(name, "") != value]
    if params or tags:
        client.log_batch(run.info.run_id, params=params, tags=tags)


def _machines(journal: Journal) -> dict[str, str]:
    """Such as `machine.grpo.device`, for each stage that has run a model."""
    folders = {stage: journal.records(stage) for stage in layout.TRAINED}
    found = {stage: read_if_present(folder / metrics.MACHINE) for stage, folder in folders.items() if folder}
    for arm, summary in evaluations.summaries(journal.files / layout.EVALUATIONS).items():
        found[f"evaluate.{arm}"] = summary.get("machine", {})
    return {f"machine.{stage}.{name}": value for stage, facts in found.items() for name, value in facts.items()}


def _log_curves(client: Any, journal: Journal, run: Any, receipt: dict[str, Any]) -> None:
    from mlflow.entities import Metric

    for curve, (stage, file) in metrics.CURVES.items():
        folder = journal.records(stage)
        rows = [row for row in metrics.read(folder / file) if row["step"] > receipt.get(curve, -1)] if folder else []
        if rows and receipt.get("sending") == curve:  # the last attempt broke off: ask what arrived
            marker = f"{curve}/{'accuracy' if file == metrics.VALIDATION else 'loss'}"
            arrived = {point.step for point in client.get_metric_history(run.info.run_id, marker)}
            rows = [row for row in rows if row["step"] not in arrived]
        size = max(1, BATCH // max(map(len, rows), default=1))
        for batch in (rows[at : at + size] for at in range(0, len(rows), size)):
            write_record(journal.receipt, receipt | {"sending": curve})
            points = [
                Metric(f"{curve}/{name}", value, int(1000 * row["time"]), row["step"])
                for row in batch
                for name, value in row.items()
                if name not in ("step", "time")
            ]
            client.log_batch(run.info.run_id, points)
            receipt[curve] = batch[-1]["step"]
    receipt.pop("sending", None)
    if (folder := journal.records("grpo")) and (history := read_if_present(folder / live.FILE)):
        counts = [len(history["versions"]), len(history["refused"])]
        if counts != receipt.get("reward_history"):
            client.log_artifact(run.info.run_id, str(folder / live.FILE), "records/grpo")
            client.set_tag(run.info.run_id, "rewardline.steered", str(counts[0] > 1).lower())
            steps = ", ".join(f"{one['digest'][:8]} from step {one['first_step']}" for one in history["versions"])
            client.set_tag(run.info.run_id, "rewardline.reward_versions", steps[:5000])
            receipt["reward_history"] = counts


def _log_results(client: Any, run_id: str, files: Path, record: dict[str, Any]) -> None:
    from mlflow.entities import Metric

    figures, at = json.loads((files / layout.METRICS).read_text()), int(1000 * record["updated"])
    points = [Metric(f"test/{arm}/{name}", value, at, 0) for arm in figures for name, value in figures[arm].items()]
    client.log_batch(run_id, points)
    verdict = read_record(files / layout.VERDICT)
    client.set_tag(run_id, "mlflow.note.content", "\n\n".join([verdict["sentence"], *verdict["notes"]]))
    client.log_artifacts(run_id, str(files))


def _safe(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "_-." else "_" for letter in name)[:250]
