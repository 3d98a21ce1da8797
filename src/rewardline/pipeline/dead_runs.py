"""Ending in Prefect the runs whose process is gone. Prefect leaves them Running for ever.

Each run leaves a mark in the workspace that names its process. As a program, this waits for its parent to die, and
then ends that process's run.
"""

import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rewardline import layout, processes
from rewardline.pipeline import lock
from rewardline.privacy import redact
from rewardline.storage import read_if_present, write_record

FLOW = "rewardline"
LABEL = "rewardline.marked"
WATCH_SECONDS = 5
STARTING_SECONDS = 600
"""The longest that a live run may be under way in Prefect before it has left its mark."""
MESSAGE = "The run's process is gone, as after a kill or a power cut. The next run resumes its work."
log = logging.getLogger(__name__)
_held: list[FileLock] = []


def mark(client: Any, run_id: Any) -> None:
    """Note that this process runs this flow run. The lock shows it to other hosts, which cannot see the process."""
    path = _marks() / f"{run_id}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    _held.append(FileLock(path.with_suffix(".lock")))
    _held[-1].acquire()
    write_record(path, processes.identify() | {"inode": path.with_suffix(".lock").stat().st_ino})
    client.update_flow_run_labels(run_id, {LABEL: True})


def settle(starting_seconds: float = STARTING_SECONDS) -> None:
    """End this workspace's dead runs, and their tasks, as Crashed. A server that fails is reported, never raised."""
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            _settle_marked(client)
            for run in _dead_without_a_mark(client, starting_seconds):
                _crash(client, run)
    except Exception as error:
        log.warning("Prefect could not be told of runs that died: %s", redact(str(error)))


def keep_settling() -> None:
    """For as long as this process lives, end each run soon after its process has gone."""

    def watch() -> None:
        known: set[Path] = set()
        while True:
            time.sleep(WATCH_SECONDS)
            if (ended := set(_ended_marks())) - known:
                settle()
            known = ended

    threading.Thread(target=watch, daemon=True).start()


def _marks() -> Path:
    return layout.state("flow-runs")


def _ended_marks() -> list[Path]:
    return [path for path in _marks().glob("*.json") if not _is_alive(path)]


def _is_alive(path: Path) -> bool:
    noted, held = read_if_present(path), path.with_suffix(".lock")
    if processes.is_alive(noted):
        return True
    try:
        with FileLock(held, timeout=0):
            # A copy made on another host has a lock of its own, which says nothing about the run.
            is_elsewhere = bool(noted) and noted["host"] != processes.identify()["host"]
            return is_elsewhere and noted.get("inode") != held.stat().st_ino
    except Timeout:
        return True


def _settle_marked(client: Any) -> None:
    from prefect.exceptions import ObjectNotFound

    for path in _ended_marks():
        with suppress(ObjectNotFound):  # it ran on another server, and its mark waits for that one
            run = client.read_flow_run(path.stem)
            if run.state.is_running() or run.state.is_cancelling():
                _crash(client, run)
            else:
                _crash_tasks(client, run)
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)


def _dead_without_a_mark(client: Any, starting_seconds: float) -> list[Any]:
    """Those that died while they were starting, and those of a release that left no marks."""
    from prefect.client.schemas.filters import FlowFilter, FlowRunFilter

    owner = lock.holder()
    if owner and owner["pid"] != os.getpid():
        return []
    on_own_server = os.environ.get("PREFECT_HOME") == str(layout.state("prefect"))
    under_way = FlowRunFilter(state={"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}})
    dead = []
    for run in client.read_flow_runs(flow_filter=FlowFilter(name={"any_": [FLOW]}), flow_run_filter=under_way):
        is_ours = on_own_server or run.parameters.get("workspace") == str(layout.home())
        is_marked = LABEL in run.labels or (_marks() / f"{run.id}.json").exists()
        waits_for_a_machine = run.work_pool_name and run.state.is_pending()
        # Only a run that a scheduler started is known to have ended with it.
        allowed = starting_seconds if run.deployment_id and not run.work_pool_name else STARTING_SECONDS
        is_overdue = datetime.now(UTC) - run.state.timestamp >= timedelta(seconds=allowed)
        if is_ours and is_overdue and not is_marked and not waits_for_a_machine:
            dead.append(run)
    return dead


def _crash(client: Any, run: Any) -> None:
    from prefect.states import Crashed

    _crash_tasks(client, run)
    client.set_flow_run_state(run.id, Crashed(message=MESSAGE), force=True)
    log.warning("The run %s died unfinished, and is marked as Crashed.", run.name)


def _crash_tasks(client: Any, run: Any) -> None:
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    for task in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]})):
        if not (task.state and task.state.is_final()):
            client.set_task_run_state(task.id, Crashed(message=MESSAGE), force=True)


if __name__ == "__main__":
    parent = json.loads(sys.argv[1])
    while processes.is_alive(parent):
        time.sleep(0.3)
    settling = threading.Thread(target=settle, daemon=True)
    settling.start()
    settling.join(processes.GRACE_SECONDS + 2)  # a server that never answers must not keep this process alive
