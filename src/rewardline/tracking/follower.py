"""A small process that keeps MLflow up to date during a run, and records the run as killed if it dies.

Training therefore never waits for MLflow.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rewardline import console, processes
from rewardline.errors import RewardlineError
from rewardline.tracking.journal import FINISHED, KILLED, RUNNING, Journal
from rewardline.tracking.sync import sync

SYNC_SECONDS = 4


def follow(journal: Journal) -> None:
    threading.Thread(target=_end_soon_after_the_run, args=[journal], daemon=True).start()
    due = 0.0
    while (record := journal.read())["status"] == RUNNING and processes.is_alive(record["owner"]):
        if time.monotonic() >= due:
            with suppress(RewardlineError, OSError):
                sync(journal)
            due = time.monotonic() + SYNC_SECONDS
        time.sleep(0.2)
    if record["status"] == RUNNING:
        journal.update(status=KILLED)
    if record["status"] != FINISHED:  # the `track` stage sends a finished run
        with suppress(RewardlineError, OSError):
            sync(journal)


def _end_soon_after_the_run(journal: Journal) -> None:
    """A server that never answers must not keep this process alive."""
    while processes.is_alive(journal.read().get("owner", {})):
        time.sleep(0.3)
    time.sleep(processes.GRACE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    console.collect_rarely()
    with suppress(Timeout), FileLock(Path(sys.argv[1], "follower.lock"), timeout=0):
        follow(Journal(Path(sys.argv[1])))
