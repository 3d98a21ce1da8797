"""A program that runs one experiment of a sweep: `experiment NAME SETTINGS_AS_JSON`."""

import json
import sys
from pathlib import Path
from typing import Any

from rewardline import console, layout, processes, sources
from rewardline.config.loading import parse_value, validate, with_settings
from rewardline.pipeline import graph, workspace


def run(name: str, settings: dict[str, Any]) -> bool:
    edited = parse_value(with_settings(layout.PARAMS, settings), "params.yaml")
    params = validate(edited)
    # The temporary copy holds only what git tracks, and a new reward file is often not added yet.
    references = [params.task, *params.turns.tools, *(spec.function for spec in params.rewards.values())]
    code = sources.snapshot(reference for reference in references if ".py:" in reference)
    untracked = workspace.git(Path(), "ls-files", "-z", "--others", "--", "dvc.lock", *code).stdout.split("\0")[:-1]
    with graph.repository() as repo:
        options = {"name": name, "tmp_dir": True, "copy_paths": untracked}
        return bool(repo.experiments.run(params=overrides(edited, settings), **options))


def overrides(edited: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """For DVC's `--set-param`. Whole sections, since a setting may turn a reward's bare weight into a mapping."""
    sections = dict.fromkeys(key.partition(".")[0] for key in settings)
    return [f"++{section}={_in_hydra_syntax(edited[section])}" for section in sections]


def _in_hydra_syntax(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (str(key).replace(":", "\\:") + ":" + _in_hydra_syntax(inner) for key, inner in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydra_syntax, value))}]"
    return "'" + value.replace("'", "\\'") + "'" if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    processes.tether()
    with console.reporting():
        sys.exit(not run(sys.argv[1], json.loads(sys.argv[2])))
