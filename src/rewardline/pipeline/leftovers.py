"""Clearing away what a power cut leaves: torn records, and DVC's locks of processes that are gone."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rewardline import layout
from rewardline.errors import RewardlineError
from rewardline.storage import TornRecordError, read_record

_STATE_RECORDS = ("*.json", "prefect/*.json", "runs/*/*.json", "checkpoints/*/*/*.json")
log = logging.getLogger(__name__)


def discard_torn_records() -> None:
    """Some records say by their presence that a folder is in use, so reading them as empty is not enough."""
    paths = [path for pattern in _STATE_RECORDS for path in layout.state().glob(pattern)]
    for path in paths:
        with suppress(OSError, RewardlineError):  # any other fault is for the record's own reader to report
            try:
                read_record(path)
            except TornRecordError:
                path.unlink()
                log.warning("%s was cut short, as by a power cut, and is discarded.", path)


def release_dvc_locks(repo: Any) -> None:
    """DVC takes any process with a lock's id for its holder, and after a restart that id is often in use again."""
    from dvc.lock import make_lock
    from dvc.rwlock import RWLOCK_FILE, RWLOCK_LOCK

    path = Path(repo.tmp_dir, RWLOCK_FILE)
    if not path.exists():
        return
    hardlink = repo.config["core"].get("hardlink_lock", False)
    with make_lock(str(path.with_name(RWLOCK_LOCK)), tmp_dir=repo.tmp_dir, hardlink_lock=hardlink):
        try:
            locks, written = json.loads(path.read_bytes()), path.stat().st_mtime
        except (ValueError, FileNotFoundError):
            path.unlink(missing_ok=True)
            return
        holders = [*locks.get("write", {}).values()]
        holders += [reader for readers in locks.get("read", {}).values() for reader in readers]
        if holders and not any(_still_holds(holder, written) for holder in holders):
            path.unlink()


def _still_holds(holder: dict[str, Any], written: float) -> bool:
    """The holder began before the lock was written, and runs the command that the lock names."""
    last_word = Path(holder["cmd"].rpartition(" ")[2]).name
    try:
        process = psutil.Process(holder["pid"])
        return process.create_time() <= written + 1 and last_word in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def set_aside_torn_dvc_lock() -> None:
    """DVC rewrites `dvc.lock` in place. Without it, DVC's run cache brings back the stages that had finished."""
    path = Path("dvc.lock")
    if path.exists() and _is_torn(path):
        kept = layout.state("dvc.lock.torn")
        kept.write_bytes(path.read_bytes())
        path.unlink()
        log.warning("dvc.lock was cut short, as by a power cut, and is written anew. The remains are in %s.", kept)


def _is_torn(path: Path) -> bool:
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils import strictyaml

    content = path.read_bytes()
    if b"\n=======" in content:  # a merge conflict is the user's to settle
        return False
    try:
        strictyaml.load(str(path), schema=COMPILED_LOCKFILE_SCHEMA)
    except (strictyaml.YAMLSyntaxError, strictyaml.YAMLValidationError, strictyaml.EncodingError):
        return True
    return not content.endswith(b"\n")
