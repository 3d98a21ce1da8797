"""Checkpoints that are known to be whole. A seal with every file's digest is written last."""

import logging
import shutil
from pathlib import Path

from rewardline.errors import RewardlineError
from rewardline.storage import file_digest, read_if_present, write_record

SEAL = "whole.json"
KEPT = 2
log = logging.getLogger(__name__)


def steps(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-[0-9]*"))


def path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def seal(folder: Path, step: int) -> None:
    checkpoint = path(folder, step)
    files = [file for file in checkpoint.rglob("*") if file.is_file() and not file.name.startswith(("rng_", SEAL))]
    write_record(checkpoint / SEAL, {"files": {str(file.relative_to(checkpoint)): file_digest(file) for file in files}})
    for old in steps(folder)[:-KEPT]:
        shutil.rmtree(path(folder, old))


def newest_whole(folder: Path) -> int:
    """Its step, or 0. Torn checkpoints are removed."""
    for step in reversed(steps(folder)):
        if _is_whole(path(folder, step)):
            return step
        log.warning("%s is incomplete or damaged, and is set aside for the one before.", path(folder, step).name)
        shutil.rmtree(path(folder, step))
    return 0


def _is_whole(checkpoint: Path) -> bool:
    try:
        files = read_if_present(checkpoint / SEAL).get("files", {})
        return bool(files) and all(file_digest(checkpoint / name) == digest for name, digest in files.items())
    except (OSError, RewardlineError):
        return False
