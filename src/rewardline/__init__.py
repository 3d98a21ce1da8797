"""Reinforcement fine-tuning as a reproducible pipeline."""

import importlib
import os
import sys
from typing import Any

# These libraries call home by default and read their switches when they are imported.
_SWITCHES = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def _switch_off_telemetry() -> None:
    """A switch that the user has set is left as it is."""
    unset = {name: value for name, value in _SWITCHES.items() if name not in os.environ}
    os.environ.update(unset)
    # A library that was imported before us has read its switch already.
    if "HF_UPDATE_DOWNLOAD_COUNTS" in unset and "datasets.config" in sys.modules:
        vars(sys.modules["datasets.config"])["HF_UPDATE_DOWNLOAD_COUNTS"] = False
    if "HF_HUB_DISABLE_TELEMETRY" in unset and "huggingface_hub.constants" in sys.modules:
        vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True
    if "MLFLOW_DISABLE_TELEMETRY" in unset and "mlflow.telemetry.client" in sys.modules:
        sys.modules["mlflow.telemetry.client"].set_telemetry_client()


_switch_off_telemetry()

_HOMES = {
    "Example": "types",
    "Grade": "types",
    "RewardlineError": "errors",
    "Task": "tasks.base",
    "Gsm8kTool": "rollout.tools",
    "RLTrainingTool": "tool.actions",
    "format_math_dataset": "tool.actions",
    **dict.fromkeys(
        ("audit_rewards", "build_reward", "evaluate", "format_data", "load_data", "to_examples", "train"), "api"
    ),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'rewardline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rewardline.{_HOMES[name]}"), name)
