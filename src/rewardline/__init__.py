"""Reinforcement fine-tuning as a reproducible pipeline."""

import importlib
import os
from typing import Any

# These libraries call home by default and read their switches when they are imported.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}.items():
    os.environ.setdefault(_name, _value)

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
