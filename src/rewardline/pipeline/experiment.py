"""A program that runs one experiment of a sweep: `experiment NAME SETTINGS_AS_JSON`."""

import json
import sys
from pathlib import Path
from typing import Any

from rewardline import console, layout, processes, sources
from rewardline.config.loading import flatten, load_params, parse_value, with_settings
from rewardline.pipeline import graph, workspace


def run(name: str, settings: dict[str, Any]) -> bool:
    edited = parse_value(with_settings(layout.PARAMS, settings), "params.yaml")
    # Whole sections, since `rewards.accuracy.weight` may have to turn a bare number into a mapping.
    sections = dict.fromkeys(key.partition(".")[0] for key in settings)
    overrides = [f"++{section}={_hydra(edited[section])}" for section in sections]
    # The temporary copy holds only what git tracks, and a new reward file is often not added yet.
    named = [
        value
        for value in [*flatten(edited).values(), *load_params().turns.tools, *edited.get("rewards", [])]
        if isinstance(value, str)
    ]
    code = sources.snapshot(value for value in named if Path(value.rpartition(":")[0]).is_file())
    untracked = workspace.git(Path(), "ls-files", "-z", "--others", "--", "dvc.lock", *code).stdout.split("\0")[:-1]
    with graph.repository() as repo:
        return bool(repo.experiments.run(params=overrides, name=name, tmp_dir=True, copy_paths=untracked))


def _hydra(value: Any) -> str:
    """A value in the syntax of DVC's `--set-param`."""
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{str(key).replace(':', chr(92) + ':')}:{_hydra(inner)}" for key, inner in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    return "'" + value.replace("'", "\\'") + "'" if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    processes.tether()
    with console.reporting():
        sys.exit(not run(sys.argv[1], json.loads(sys.argv[2])))
