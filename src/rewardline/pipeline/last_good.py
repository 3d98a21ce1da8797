"""DVC deletes an adapter before its stage runs. Hard links keep it, and bring it back even on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from rewardline import card, layout


def keep() -> None:
    for stage in layout.TRAINED:
        _link(layout.ADAPTERS / stage, layout.state("last-good", stage))


def put_back(stage: str) -> None:
    _link(layout.state("last-good", stage), layout.ADAPTERS / stage)


def _link(source: Path, target: Path) -> None:
    """Where links cannot be made, `dvc checkout` still has the adapter. A temporary copy needs none of this."""
    if (source / card.FILE).exists() and Path.cwd() == layout.home():
        shutil.rmtree(target, ignore_errors=True)
        with suppress(OSError):
            shutil.copytree(source, target, copy_function=os.link)
