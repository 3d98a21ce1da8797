"""A program that runs one experiment of a sweep: `experiment NAME SETTINGS_AS_JSON`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from rewardline import console, layout, processes, sources
from rewardline.config.assignments import key_path
from rewardline.config.loading import parse_value, validate, with_settings
from rewardline.pipeline import graph, workspace
from rewardline.stages import inputs
from rewardline.storage import read_if_present, write_text


def run(name: str, settings: dict[str, Any]) -> bool:
    text = with_settings(layout.PARAMS, settings)
    edited = parse_value(text, "params.yaml")
    params = validate(edited)
    # The temporary copy holds only what git tracks, and a new reward file, or one that it reads, is often not added.
    references = [params.task, *params.turns.tools, *(spec.function for spec in params.rewards.values())]
    code = sources.snapshot(reference for reference in references if ".py:" in reference)
    needed = {"dvc.lock", *code, *inputs.digests("grpo", code)}
    for path in layout.SETTINGS.glob("*.json"):
        needed.update(read_if_present(path).get("inputs", ()))
    listed = workspace.git(Path(), "ls-files", "-z", "--others", "--", *needed - {"."}).stdout
    untracked = listed.split("\0")[:-1]
    with graph.repository() as repo:
        options = {"name": name, "tmp_dir": True, "copy_paths": untracked}
        if _hydra_gives(edited, for_hydra := overrides(edited, settings)):
            return bool(repo.experiments.run(params=for_hydra, **options))
        # DVC has no other way to change a copy's params.yaml, so the step that would call Hydra writes our text.
        with mock.patch("dvc.utils.hydra.apply_overrides", lambda path, _: write_text(Path(path), text)):
            return bool(repo.experiments.run(params=["++seed=0"], no_hydra=True, **options))


def overrides(edited: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """For DVC's `--set-param`. Whole sections, since a setting may turn a reward's bare weight into a mapping."""
    sections = dict.fromkeys(key_path(key)[0] for key in settings)
    return [f"++{section}={_in_hydra_syntax(edited[section])}" for section in sections]


def _hydra_gives(edited: dict[str, Any], for_hydra: list[str]) -> bool:
    """Tried on a scratch file: Hydra interprets `${x}`, `???` and backslashes, and merges where we replace."""
    from dvc.utils.hydra import apply_overrides

    with tempfile.TemporaryDirectory() as folder:
        trial = Path(shutil.copy(layout.PARAMS, folder))
        try:
            apply_overrides(trial, for_hydra)
            return repr(parse_value(trial.read_text(encoding="utf-8"), "params.yaml")) == repr(edited)
        except Exception:  # Hydra, OmegaConf and DVC each have their own
            return False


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
