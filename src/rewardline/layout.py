"""Where things lie in a workspace, which is the working directory. `dvc.yaml` names the same paths."""

import os
from pathlib import Path

PARAMS = Path("params.yaml")
SETTINGS = Path("settings")
RAW = Path("data/raw")
SPLITS = Path("data/splits")
SFT_ROWS = Path("data/sft")
RL_ROWS = Path("data/rl")
ADAPTERS = Path("adapters")
RECORDS = Path("records")
EVALUATIONS = Path("evaluations")
REPORTS = Path("reports")
METRICS = REPORTS / "metrics.json"
VERDICT = REPORTS / "verdict.json"
REPORT = REPORTS / "report.html"
OUTPUTS = (SETTINGS, RAW, SPLITS, SFT_ROWS, RL_ROWS, ADAPTERS, RECORDS, EVALUATIONS, REPORTS)

BASELINES = ("direct", "cot", "few_shot")
TRAINED = ("sft", "grpo_base", "grpo")
ARMS = (*BASELINES, *TRAINED, "champion")


def home() -> Path:
    """The real workspace, also when `dvc exp run` works in a temporary copy of it."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def state(*parts: str) -> Path:
    """Untracked state: checkpoints, the MLflow and Prefect stores, the lock."""
    return home().joinpath(".rewardline", *parts)


def locate(name: str) -> str:
    """A temporary copy holds only tracked files, so a path that is missing there is taken from the real workspace."""
    name = os.path.expanduser(name)  # noqa: PTH111  (a Path would drop the leading ./)
    return str(home() / name) if not Path(name).exists() and (home() / name).exists() else name


def settings_file(stage: str) -> Path:
    return SETTINGS / f"{stage.replace('@', '-')}.json"


def output_folder(stage: str) -> Path:
    """Where a stage that runs users' code keeps its records."""
    if stage.startswith("evaluate@"):
        return EVALUATIONS / stage.partition("@")[2]
    return {"download": RAW, "format": SPLITS}.get(stage, RECORDS / stage)
