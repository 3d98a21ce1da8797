"""What is running in a workspace, or what would run and why."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.config.loading import flatten, load_params
from rewardline.pipeline import configure, graph, lock
from rewardline.records.progress import duration
from rewardline.storage import read_if_present
from rewardline.tracking.journal import RUNNING, Journal

_REASONS = {
    "code": "Rewardline's code changed",
    "user_code": "your code changed",
    "packages": "a package that your code imports changed",
    "rewards_digest": "the rewards changed",
    "steered": "its last run was steered",
    "replay": "the replayed record changed",
    "source": "the data changed",
    "model_files": "the model's files changed",
    "libraries": "a library's version changed",
    "weights": "the champion changed",
    "off": "it was switched on or off",
}


def status() -> list[str]:
    journals = Journal.all()
    unfinished = Journal.unfinished()
    last = unfinished.read() if unfinished else {}
    if owner := lock.holder():
        lines = [f"Running: {lock.describe(owner)}"]
        if last.get("status") == RUNNING:
            lines.append(f"Stage: {last.get('stage')}")
        if progress := read_if_present(layout.state("progress.json")):
            left = duration(progress["ends"] - time.time())
            lines.append(f"Step: {progress['done']} of {progress['total']} ({progress['name']}), about {left} left")
        return lines
    lines = ["Idle."]
    if last:
        ending = f"failed: {last['error']}" if last.get("error") else "was stopped."
        lines.append(f"The last run, in {last.get('stage')}, {ending}")
    if pending := sum(journal.is_pending for journal in journals):
        lines.append(f"{pending} run records wait for MLflow; `rewardline sync` sends them.")
    return lines + (_plan() or ["Everything is up to date."])


def out_of_date() -> frozenset[str]:
    """The stages that would run as things stand, apart from those that only wait for another."""
    return frozenset(name for name, reasons in _reasons(graph.stages()).items() if reasons)


def _reasons(stages: Collection[str]) -> dict[str, list[str]]:
    resolved, changes, reasons = configure.resolve(load_params()), graph.changes(*stages), {}
    for name in (name for name in stages if name not in ("configure", "track")):
        edits = _setting_changes(name, resolved[name]) if name in resolved else []
        reasons[name] = edits or _file_changes(changes.get(name, []))
    return reasons


def _plan() -> list[str]:
    needs, stale, lines = graph.stages(), set(), []
    for name, reasons in _reasons(needs).items():
        waits_for = [other for other in needs[name] if other in stale]
        if reasons or waits_for:
            stale.add(name)
            after = f"reruns if the outputs of {', '.join(waits_for)} change"
            lines.append(f"{name}: {'would run, because ' + '; '.join(reasons) if reasons else after}")
    return lines


def _setting_changes(stage: str, new: dict[str, Any]) -> list[str]:
    old = read_if_present(layout.settings_file(stage))
    if not old:
        return ["it has not run here"]
    before, after = flatten(old["settings"]), flatten(new["settings"])
    edited = [
        f"{key} changed from {before[key]} to {after[key]}"
        for key in after
        if before.get(key, after[key]) != after[key]
    ]
    was, now = old.get("inputs", {}), new.get("inputs", {})
    if was != now:
        edited += [f"{path} changed" for path in was | now if was.get(path, "") != now.get(path, "")][:3]
    return edited + [reason for key, reason in _REASONS.items() if old.get(key) != new.get(key)]


def _file_changes(changes: list[Any]) -> list[str]:
    reasons = []
    for change in changes:
        if isinstance(change, str):
            reasons.append(change)
            continue
        for files in change.values():
            for path, how in files.items():
                is_settings = Path(path).parent == layout.SETTINGS
                reasons.append("it has not finished under these settings" if is_settings else f"{path} is {how}")
    return reasons[:3]
