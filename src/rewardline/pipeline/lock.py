"""One run at a time in a workspace, whichever way it was started.

The owner is the process that drives the whole run: the flow, or `dvc`. Its descendants pass, and others are refused.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from rewardline import layout, processes
from rewardline.errors import RewardlineError
from rewardline.pipeline import leftovers
from rewardline.storage import read_if_present, write_record

_depth = 0
"""How many `running` blocks this process is in."""


class InUseError(RewardlineError):
    """Another run owns the workspace."""


def holder() -> dict[str, Any] | None:
    owner = read_if_present(layout.state("owner.json"))
    if processes.is_alive_as_stored(owner, layout.state("owner.json")):
        return owner
    if owner and owner["host"] != processes.identify()["host"]:  # its process cannot be seen, but its stage's lock can
        try:
            with FileLock(layout.state("stage.lock"), timeout=0):
                return None
        except Timeout:
            return owner
    return None


def describe(owner: dict[str, Any]) -> str:
    return (
        f"`{owner['command']}` (process {owner['pid']} of {owner['user']} on {owner['host']}, since {owner['since']})"
    )


def lineage(until: int | None = None) -> list[psutil.Process]:
    """This process and its ancestors, up to the one with this id."""
    chain = [psutil.Process(), *psutil.Process().parents()]
    return chain[: next((at + 1 for at, process in enumerate(chain) if process.pid == until), None)]


def claim(process: psutil.Process) -> dict[str, Any]:
    """Make this process the owner, unless an ancestor already is."""
    layout.state().mkdir(exist_ok=True)
    with FileLock(layout.state("owner.lock")):
        owner = holder()
        if owner is None:
            leftovers.discard_torn_records()
            # Only the program and its verb: arguments may hold what others should not read.
            words = [Path(word).name for word in process.cmdline() if "python" not in word and word[:1] != "-"]
            owner = processes.identify(process) | {"command": " ".join(words[:2]), "user": process.username()}
            write_record(layout.state("owner.json"), owner := owner | {"since": time.strftime("%Y-%m-%d %H:%M:%S")})
        elif not processes.is_alive(owner) or owner["pid"] not in {ancestor.pid for ancestor in lineage()}:
            raise InUseError(f"This workspace is in use by {describe(owner)}. See `rewardline status`.")
    return owner


@contextmanager
def running() -> Iterator[None]:
    """Own the workspace for the length of a flow or a command."""
    global _depth
    owner = claim(psutil.Process())
    _depth += 1
    try:
        _wait_for_stage().release()
        yield
    finally:
        _depth -= 1
        if not _depth and owner["pid"] == os.getpid():
            layout.state("owner.json").unlink(missing_ok=True)


@contextmanager
def staging() -> Iterator[dict[str, Any]]:
    """Run one stage, on behalf of the nearest `dvc` above it. Yields the owner."""
    owner = claim(next(filter(_is_dvc, lineage()), psutil.Process()))
    lock = _wait_for_stage()
    try:
        yield owner
    finally:
        lock.release()


def _wait_for_stage() -> FileLock:
    """The stage of a run that was just killed may still be saving its checkpoint."""
    lock = FileLock(layout.state("stage.lock"), timeout=processes.GRACE_SECONDS + 3)
    try:
        lock.acquire()
    except Timeout:
        raise RewardlineError("Another stage is still running in this workspace. See `rewardline status`.") from None
    return lock


def _is_dvc(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(word).name == "dvc" for word in process.cmdline()[:3])
    return False
