"""The folders in which training stages keep their checkpoints and growing records, keyed by settings and inputs."""

import os
import shutil
from pathlib import Path

from rewardline import layout, opened
from rewardline.storage import read_if_present, write_record

STATUS = "status.json"
KEPT_PER_STAGE = 5


def folders(stage: str, pattern: str = "*") -> list[Path]:
    """The most recently used first."""
    found = layout.state("checkpoints", stage).glob(f"{pattern}/{STATUS}")
    return [path.parent for path in sorted(found, key=lambda path: -path.stat().st_mtime)]


def status(folder: Path) -> str:
    """`running`, `done` once its stage has written its outputs, and `delivered` once a whole run has used them."""
    return read_if_present(folder / STATUS).get("status", "")


def inputs_hold(folder: Path) -> bool:
    """Whether the files that users' code read for this folder are still as they were."""
    return not opened.changed(folder / opened.LOG)


def mark(folder: Path, new_status: str) -> None:
    record = {"experiment": os.environ.get("DVC_EXP_NAME")} | read_if_present(folder / STATUS)
    write_record(folder / STATUS, record | {"status": new_status})


def claim(stage: str, name: str, resume: bool) -> Path:
    """Old folders are removed, except those of DVC experiments."""
    folder = layout.state("checkpoints", stage, name)
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    mark(folder, "running")
    for old in [path for path in folders(stage) if not read_if_present(path / STATUS)["experiment"]][KEPT_PER_STAGE:]:
        shutil.rmtree(old)
    return folder


def publish(folder: Path, destination: Path) -> None:
    """Copy the records, without the weights, to where DVC versions them."""
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("checkpoint-*", "best-*", STATUS, ".*"))
    mark(folder, "done")


def deliver() -> None:
    for folder in (folder for stage in layout.TRAINED for folder in folders(stage)):
        if status(folder) == "done":
            mark(folder, "delivered")
