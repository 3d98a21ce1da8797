"""Making a workspace."""

import logging
import os
import shutil
import subprocess
from pathlib import Path

from rewardline import layout
from rewardline.errors import RewardlineError, suggest

PRESETS = Path(__file__).parents[1] / "presets"
STAGES = PRESETS / "stages.yaml"  # in the checkout, a link to its own dvc.yaml
IGNORED = ("/.rewardline/", "/dvc_plots/", "__pycache__/")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml") if path != STAGES)


def init(folder: Path, preset: str) -> None:
    """A folder outside any git repository gets its own, with a first commit for `dvc exp` to start from."""
    from dvc.repo import Repo

    if preset not in preset_names():
        raise RewardlineError(f"There is no preset {preset}. {suggest(preset, preset_names())}")
    made = [str(layout.PARAMS), "dvc.yaml", *(["data/source", "models/tiny"] if preset == "smoke" else [])]
    if taken := [name for name in made if (folder / name).exists()]:
        raise RewardlineError(f"{folder} already has {' and '.join(taken)}. Choose another folder.")
    if not shutil.which("git"):
        raise RewardlineError("A workspace is a git repository, and git is not installed.")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(PRESETS / f"{preset}.yaml", folder / layout.PARAMS)
    shutil.copyfile(STAGES, folder / "dvc.yaml")
    with (folder / ".gitignore").open("a") as file:
        file.write("\n" * bool(file.tell()) + "".join(f"{line}\n" for line in IGNORED))
    if preset == "smoke":
        from rewardline.pipeline import smoke

        smoke.write_model(folder / "models/tiny", smoke.write_data(folder / "data/source"))

    is_new = git(folder, "check-ignore", "-q", "dvc.yaml").returncode != 1  # 1: in a repository, and not ignored
    if is_new:
        git(folder, "init", "-q")
    if not (folder / ".dvc").exists():
        logging.getLogger("dvc").setLevel(logging.WARNING)
        with Repo.init(str(folder), subdir=not (folder / ".git").exists()) as repo, repo.config.edit() as config:
            config["core"] |= {"analytics": False, "check_update": False}
    if is_new:
        git(folder, "add", "--", *made, ".gitignore", ".dvc", ".dvcignore")
        git(folder, "commit", "-q", "-m", f"Start from the {preset} preset", **identity(folder))


def identity(folder: Path) -> dict[str, str]:
    """Variables that let git commit on a machine where nobody has told it their name."""
    if git(folder, "config", "user.email").stdout:
        return {}
    ours = {"NAME": "Rewardline", "EMAIL": "rewardline@localhost"}
    variables = {f"GIT_{role}_{part}": ours[part] for role in ("AUTHOR", "COMMITTER") for part in ours}
    return {name: value for name, value in variables.items() if name not in os.environ}


def git(folder: Path, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["git", *arguments], cwd=folder, env=os.environ | env, capture_output=True, text=True, check=False
    )
