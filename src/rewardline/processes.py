"""Knowing whether a process lives, and never outliving the one that started us."""

import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

GRACE_SECONDS = 7
"""From the request to stop until the kill: enough to save a checkpoint, and under ten seconds in all."""


def identify(process: psutil.Process | None = None) -> dict[str, Any]:
    """Process ids are used again, so the start time is part of the identity. It counts from boot, as clocks move.

    A service gets much the same id and start time at every boot, so the boot is named too.
    """
    process = process or psutil.Process()
    return {
        "pid": process.pid,
        "started": round(process.create_time() - psutil.boot_time()),
        "host": socket.gethostname(),
        "boot": _boot_id(),
    }


@functools.cache
def _boot_id() -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def identify_parent() -> dict[str, Any]:
    return identify(psutil.Process(os.getppid()))


def is_alive(identity: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(identity["pid"])
        now = identify(process)
        same = now["host"] == identity["host"] and abs(now["started"] - identity["started"]) <= 1
        same_boot = identity.get("boot") in (None, now["boot"])
        return same and same_boot and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, KeyError):
        return False


def is_alive_as_stored(identity: dict[str, Any], path: Path) -> bool:
    """For an identity read from a file. Where it names no boot, the file's age tells whether it is of this one."""
    try:
        return is_alive(identity) and (bool(identity.get("boot")) or path.stat().st_mtime >= psutil.boot_time())
    except FileNotFoundError:
        return False


def when_any_ends(identities: Sequence[dict[str, Any]], action: Callable[[], None]) -> None:
    def watch() -> None:
        while all(map(is_alive, identities)):
            time.sleep(0.3)
        action()

    threading.Thread(target=watch, daemon=True).start()


def stop_self() -> None:
    """Ask nicely, then insist. A process that leads a group takes the group along."""
    send = os.killpg if os.getpgrp() == os.getpid() else os.kill
    send(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    send(os.getpid(), signal.SIGKILL)


def start_module(
    module: str, *arguments: str, env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[str]:
    """Run a module of ours in a session of its own. It calls `tether` to end when this process does."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])  # noqa: PTH120
    env = os.environ | {"PATH": path, "REWARDLINE_PARENT": str(os.getpid()), "PYTHONUNBUFFERED": "1"} | (env or {})
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True, text=True, **options)


def tether() -> None:
    if os.getppid() != int(os.environ.pop("REWARDLINE_PARENT", os.getppid())):
        sys.exit(1)
    when_any_ends([identify_parent()], stop_self)


def stop(*children: subprocess.Popen[str]) -> None:
    """End processes from `start_module`, with all that they started."""
    family = []
    for child in children:
        with suppress(psutil.Error, ProcessLookupError):
            family += psutil.Process(child.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGTERM)
    members = []
    for process in family:
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) in {child.pid for child in children}:
                members.append(identify(process))
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and (
        any(child.poll() is None for child in children) or any(map(is_alive, members))
    ):
        time.sleep(0.05)
    for child in children:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
