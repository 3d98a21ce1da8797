"""Noticing which of the workspace's files a user's code reads, in whichever process it runs.

Python's audit events report each file. They go to a log that all processes of a stage append to, with the file's state
at the time, so that even after a kill it is known what a checkpoint was made from.
"""

import importlib.util
import json
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from rewardline import layout, privacy
from rewardline.digests import LARGE_BYTES, lasting_digest
from rewardline.types import digest

LOG = ".opened.jsonl"
"""Its name in a folder whose contents depend on it."""
WRITTEN = "written"
_VARIABLE = "REWARDLINE_OPENED"
_EVENTS = {"open", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen", "os.system"}
_NOT_INPUTS = {".git", ".dvc", ".rewardline", "__pycache__", "site-packages", "dvc.lock", "dvc_plots"}
_user_code: set[str] = set()
_logged: set[tuple[str, str, bool]] = set()
_thread = threading.local()


def begin(log: Path) -> None:
    """Start an empty log, for this process and those that it starts."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    _logged.clear()
    os.environ[_VARIABLE] = json.dumps([str(Path.cwd()), str(log)])


def move_to(folder: Path) -> None:
    """Go on in this folder's log, which may hold what earlier attempts read."""
    if _VARIABLE in os.environ:
        root, log = json.loads(os.environ[_VARIABLE])
        with (folder / LOG).open("ab") as file:
            file.write(b"\n" + Path(log).read_bytes())
        os.environ[_VARIABLE] = json.dumps([root, str(folder / LOG)])


def current_log() -> Path:
    return Path(json.loads(os.environ[_VARIABLE])[1])


def watch(code_files: Iterable[Path]) -> None:
    """Log what is opened while a function of these files is running."""
    if not _user_code:
        sys.addaudithook(_hear)
    _user_code.update(map(str, code_files))


def note(path: str, is_written: bool = False) -> None:
    root, log = json.loads(os.environ[_VARIABLE])
    if (log, path, is_written) not in _logged:
        _logged.add((log, path, is_written))
        line = json.dumps([path, WRITTEN if is_written else _state(Path(root, path))]) + "\n"
        with Path(log).open("a") as file:
            file.write(line)
        if not is_written and Path(root, path).is_file():
            privacy.note_user_file(path)


def read_log(log: Path) -> dict[str, set[str | None]]:
    """The states in which each path was found. A file that the code wrote itself has `WRITTEN` among them."""
    states: dict[str, set[str | None]] = {}
    for line in log.read_bytes().split(b"\n") if log.exists() else []:
        with suppress(ValueError):  # a kill may tear a line
            path, state = json.loads(line)
            states.setdefault(path, set()).add(state)
    return states


def changed(log: Path) -> list[str]:
    """The inputs in this log that are no longer as they were read."""
    return [path for path, states in read_log(log).items() if WRITTEN not in states and states != {_state(Path(path))}]


def content(path: Path) -> str | None:
    """A digest of a file's bytes or of the names in a folder; None if there is nothing at this path."""
    if path.is_dir():
        others = {*_NOT_INPUTS, ".gitignore", *(output.name for output in layout.OUTPUTS)}
        return digest(sorted({entry.name for entry in path.iterdir()} - others))
    return lasting_digest(path)[:32] if path.is_file() else None


def in_workspace(path: str | Path, root: Path) -> str | None:
    """The path from the workspace's root, unless it lies outside or is the pipeline's own."""
    for absolute in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):  # noqa: PTH100
        if absolute.is_relative_to(root):
            relative = absolute.relative_to(root)
            return relative.as_posix() if _may_be_input(relative) else None
    return None


def _may_be_input(path: Path) -> bool:
    return _NOT_INPUTS.isdisjoint(path.parts) and not any(map(path.is_relative_to, layout.OUTPUTS))


def _state(path: Path) -> str | None:
    """Hashing a large file would count against a reward's time limit, so its size and time stand in."""
    with suppress(OSError):
        facts = path.stat()
        return f"{facts.st_size} {facts.st_mtime_ns}" if facts.st_size >= LARGE_BYTES else content(path)
    return None


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _VARIABLE not in os.environ or getattr(_thread, "is_busy", False):
        return
    _thread.is_busy = True
    try:
        if _is_for_user_code(sys._getframe(1), through_imports=event == "open"):
            root = Path(json.loads(os.environ[_VARIABLE])[0])
            for name, is_written in _paths(event, arguments):
                path = in_workspace(name, root)
                if path and str(root / path) not in _user_code:  # the code itself runs from a snapshot
                    note(path, is_written)
    except (OSError, ValueError, TypeError):
        pass  # not a path; the call itself will say what is wrong with it
    finally:
        _thread.is_busy = False


def _is_for_user_code(frame: FrameType | None, through_imports: bool) -> bool:
    """Importing reads modules, which count, and lists every folder on the path, which does not."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file in _user_code:
            return True
        if "importlib" in file and not through_imports:
            return False
        frame = frame.f_back
    return False


def _paths(event: str, arguments: tuple[Any, ...]) -> list[tuple[str, bool]]:
    """Each path that an event names, and whether it is written."""
    if event == "open":
        name = os.fsdecode(arguments[0])
        if name.endswith(".pyc"):
            return [] if arguments[2] & os.O_WRONLY else [(importlib.util.source_from_cache(name), False)]
        return [(name, bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))]
    if event == "os.rename":
        return [(os.fsdecode(name), True) for name in arguments[:2]]
    if event == "sqlite3.connect":
        name = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
        return [] if name in ("", ":memory:") else [(name, False)]
    if event in ("os.listdir", "os.scandir"):
        return [(os.fsdecode(arguments[0] or "."), False)]
    # What another program reads cannot be seen, but the files on its command line can.
    command = arguments[1] if event == "subprocess.Popen" else arguments[0]
    words = [os.fsdecode(word) for word in (command if isinstance(command, list | tuple) else [command])]
    words += [part for word in words if " " in word for part in word.split()]
    return [(word, False) for word in words if os.path.isfile(word)]  # noqa: PTH113  (it never raises)
