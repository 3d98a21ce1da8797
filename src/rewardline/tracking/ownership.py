"""Telling this workspace's versions from those of others that share its registry.

A workspace is known by a random id in a file that git tracks, so a clone or a moved copy is the same workspace.
"""

import secrets
from typing import Any

from rewardline import layout
from rewardline.storage import read_if_present, write_text
from rewardline.tracking import store
from rewardline.tracking.journal import Journal

FILE = ".rewardline-id"
TAG = "rewardline.workspace"


def is_known() -> bool:
    return (layout.home() / FILE).exists()


def workspace_id() -> str:
    """Made on first use rather than by `init`, so that two clones of the same untrained workspace differ."""
    if not is_known():
        write_text(layout.home() / FILE, f"{secrets.token_hex(4)}\n")
    return (layout.home() / FILE).read_text().strip()


def tags() -> dict[str, str]:
    return {} if store.is_private_registry() else {TAG: workspace_id()}


def is_ours(version: Any) -> bool:
    """One that names no workspace is ours if it came from one of our runs, or from our task and data."""
    if TAG in version.tags:
        return is_known() and version.tags[TAG] == workspace_id()
    runs = {read_if_present(journal.receipt).get("run_id") for journal in Journal.all()}
    params = read_if_present(layout.settings_file("run")).get("params", {})
    same_work = all(version.tags.get(name, "") == params.get(name) for name in ("task", "data.revision"))
    return same_work or (bool(version.run_id) and version.run_id in runs)
