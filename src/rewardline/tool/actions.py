"""HelloAgents' `RLTrainingTool` and `format_math_dataset`, over the Python API."""

import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import ValidationError

from rewardline import api
from rewardline.card import FILE as CARD_FILE
from rewardline.card import Card
from rewardline.config.schema import Data
from rewardline.errors import RewardlineError, suggest
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.identity import sample_examples
from rewardline.tasks.source import read_source
from rewardline.tool.requests import DEFAULT_MODEL, REQUESTS, CreateReward, Evaluate, LoadDataset, Train
from rewardline.tool.reward_types import DESCRIPTIONS, OPTIONS, reward_settings
from rewardline.types import Example

_SHARED = {"learning_rate": "learning_rate"}
_SETTINGS = {
    "sft": _SHARED | {"num_epochs": "epochs", "batch_size": "batch_size"},
    "grpo": _SHARED
    | {
        "num_generations": "group_size",
        "max_new_tokens": "max_new_tokens",
        "temperature": "temperature",
        "kl_coef": "kl",
    },
}
_METRICS = {
    "accuracy": "accuracy",
    "average_length": "mean_length",
    "average_steps": "mean_steps",
    "numerical_error": "numeric_error_mean",
    "strict_accuracy": "strict_accuracy",
    "majority_vote": "majority_vote",
}
_OTHER_METRICS = ("accuracy_at_k", "format_correctness", "average_reward", "inference_time")


def format_math_dataset(
    dataset: Any, format_type: Literal["sft", "rl"] = "sft", model_name: str = DEFAULT_MODEL
) -> Any:
    """A raw `datasets.Dataset` in the SFT or the RL layout, row for row."""
    from datasets import Dataset

    return Dataset.from_list(api.format_data(api.to_examples(dataset), format_type, model_name))


class RLTrainingTool:
    """Takes a dictionary and returns JSON text, so that an agent can call it. Every key is honoured or refused."""

    name = "rl_training"
    description = "Load data, build rewards, train with SFT or GRPO, and evaluate."

    def __init__(self) -> None:
        self.datasets: dict[str, Any] = {}
        self.reward_functions: dict[str, Callable[..., Any]] = {}
        self.created: dict[str, dict[str, Any]] = {}
        """What `create_reward` set up, which `train` uses for the same `reward_type`."""

    def register_dataset(self, name: str, dataset: Any) -> None:
        self.datasets[name] = dataset

    def register_reward_function(self, name: str, function: Callable[..., Any]) -> None:
        """Under a data set's name, it becomes that data set's default reward."""
        self.reward_functions[name] = function

    def get_parameters(self) -> list[dict[str, Any]]:
        parameters = {"action": {"name": "action", "type": "string", "enum": list(REQUESTS), "required": True}}
        for action, request in REQUESTS.items():
            for name, schema in request.model_json_schema()["properties"].items():
                described = {"name": name, **schema.get("anyOf", [{}])[0], "required": False, "actions": []}
                described |= {key: value for key, value in schema.items() if key not in ("title", "anyOf")}
                parameters.setdefault(name, described)["actions"].append(action)  # type: ignore[attr-defined]
        return list(parameters.values())

    def run(self, request: Mapping[str, Any]) -> str:
        try:
            keys = dict(request)
            action = keys.pop("action", None)
            if action not in REQUESTS:
                raise RewardlineError(f"action must be one of {', '.join(REQUESTS)}, not {action!r}.")
            for key in keys.keys() - REQUESTS[action].model_fields.keys():
                raise RewardlineError(f"{action} has no key {key}. {suggest(str(key), REQUESTS[action].model_fields)}")
            result = {"status": "success", **getattr(self, f"_{action}")(REQUESTS[action](**keys))}
        except ValidationError as error:
            result = {"status": "error", "message": "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())}
        except Exception as error:
            result = {"status": "error", "message": str(error) or type(error).__name__}
        return json.dumps(result, ensure_ascii=False)

    def _load_dataset(self, request: LoadDataset) -> dict[str, Any]:
        examples = sample_examples(self._examples(request.dataset, request.split), request.max_samples)
        (row,) = api.format_data(examples[:1], request.format, request.model_name, _task_of(examples))
        return {
            "format": request.format,
            "split": request.split,
            "dataset_size": len(examples),
            "sample_keys": list(row),
        }

    def _create_reward(self, request: CreateReward) -> dict[str, Any]:
        rewards = reward_settings(request.reward_type, request.model_dump(exclude_unset=True, exclude={"reward_type"}))
        api.build_reward(rewards)
        self.created[request.reward_type] = rewards
        own = {key: getattr(request, key) for key, (reward, _) in OPTIONS.items() if reward in rewards}
        return {"reward_type": request.reward_type, "description": DESCRIPTIONS[request.reward_type], **own}

    def _train(self, request: Train) -> dict[str, Any]:
        given = {key for key in request.model_fields_set if getattr(request, key) is not None}
        grpo_only = {*_SETTINGS["grpo"], "clip_range", "custom_reward", "reward_type", "reward_config", "audit"} - {
            *_SHARED
        }
        for key in given & grpo_only if request.algorithm == "sft" else ():
            raise RewardlineError(f"{key} has no effect on SFT.")
        for key in () if request.use_lora else given & {"lora_rank", "lora_alpha"}:
            raise RewardlineError(f"{key} has no effect without use_lora.")
        source = request.dataset if request.custom_dataset is None else request.custom_dataset
        examples = sample_examples(self._examples(source, "train"), request.max_samples)
        names = {key: f"{request.algorithm}.{name}" for key, name in _SETTINGS[request.algorithm].items()}
        names |= {"use_lora": "lora.enabled", "lora_rank": "lora.rank", "lora_alpha": "lora.alpha"}
        settings = {name: value for key, name in names.items() if (value := getattr(request, key)) is not None}
        task, rewards, faults = _task_of(examples), None, {}
        if request.algorithm == "grpo":
            rewards, updates = self._choose_rewards(request), 2 if request.clip_range else 1
            batch = min(request.batch_size, len(examples))
            settings |= {
                "grpo.prompts_per_step": batch,
                "grpo.updates_per_batch": updates,
                "audit.enabled": request.audit,
            }
            settings["grpo.max_steps"] = updates * math.ceil(request.num_epochs * len(examples) / batch)
            if request.clip_range is not None:
                settings |= {"grpo.clip_low": request.clip_range, "grpo.clip_high": request.clip_range}
            faults = {} if request.audit else api.audit_rewards(rewards, examples, task).faults
        trained = api.train(
            request.algorithm, request.model_name, examples, request.output_dir, rewards, (), task, settings
        )
        earned = [row["reward"] for row in trained.history if "reward" in row]
        return {
            "algorithm": request.algorithm,
            "model_path": str(trained.path),
            "output_dir": request.output_dir,
            "num_epochs": request.num_epochs,
            "dataset_size": len(examples),
            "final_loss": trained.history[-1]["loss"],
            "average_reward": fmean(earned) if earned else None,
            **({"audit_faults": faults} if faults else {}),
        }

    def _evaluate(self, request: Evaluate) -> dict[str, Any]:
        for name in set(request.metrics) - {*_METRICS, *_OTHER_METRICS}:
            raise RewardlineError(f"There is no metric {name}. {suggest(name, [*_METRICS, *_OTHER_METRICS])}")
        examples = sample_examples(self._examples(request.dataset, "test"), request.max_samples)
        folder = Path(request.model_path)
        k = request.k or (3 if {"accuracy_at_k", "majority_vote"} & set(request.metrics) else 0)
        task = Card.load(folder).task if (folder / CARD_FILE).is_file() else _task_of(examples)
        started, settings = (
            time.perf_counter(),
            {"evaluate.samples": k, "evaluate.max_new_tokens": request.max_new_tokens},
        )
        answers = api.evaluate(request.model_path, examples, task, settings)
        values = {name: answers.figures.get(figure) for name, figure in _METRICS.items()} | {
            "accuracy_at_k": answers.figures.get(f"pass_at_{k}"),
            "format_correctness": fmean(row["well_formed"] for row in answers.test),
            "average_reward": answers.figures["accuracy"],
            "inference_time": time.perf_counter() - started,
        }
        details = [
            {"question": row["question"], "prediction": row["completion"], "answer": row["extracted"]}
            | {"ground_truth": row["truth"], "correct": row["correct"]}
            for row in answers.test
        ]
        result: dict[str, Any] = {name: values[name] for name in ["accuracy", "average_reward", *request.metrics]}
        result |= {"num_samples": len(examples), "errors": [one for one in details if not one["correct"]]}
        result |= {"k": k, "accuracy_at_k": values["accuracy_at_k"]} if k else {}
        return result | ({"details": details} if request.return_details else {})

    def _examples(self, dataset: Any, split: str) -> list[Example]:
        """A data set that has no splits is used whole."""
        dataset = self.datasets.get(dataset, dataset) if isinstance(dataset, str) else dataset
        if isinstance(dataset, str):
            source = os.environ.get("REWARDLINE_GSM8K", "openai/gsm8k") if dataset == "gsm8k" else dataset
            if "/" not in source and not Path(source).exists():
                raise RewardlineError(f"There is no data set {dataset}. {suggest(dataset, ['gsm8k', *self.datasets])}")
            found = read_source(Gsm8k(), Data(source=source))
            dataset = found["train"] if Path(source).is_file() else found
        if isinstance(dataset, Mapping):
            if split not in dataset:
                raise RewardlineError(f"The data set has no split {split}, only {', '.join(dataset)}.")
            dataset = dataset[split]
        rows = list(dataset)
        if not rows:
            raise RewardlineError("The data set is empty.")
        return rows if isinstance(rows[0], Example) else api.to_examples(rows)

    def _choose_rewards(self, request: Train) -> dict[str, Any]:
        custom = request.custom_reward
        if custom is not None and (request.reward_type or request.reward_config):
            raise RewardlineError("Give custom_reward, or reward_type and reward_config, not both.")
        if request.reward_config is None and request.reward_type in self.created:
            return self.created[request.reward_type]
        if request.reward_config is not None or request.reward_type:
            return reward_settings(request.reward_type, request.reward_config or {})
        if isinstance(custom, str) and custom not in self.reward_functions:
            raise RewardlineError(f"No reward is registered as {custom}. {suggest(custom, self.reward_functions)}")
        function = self.reward_functions.get(custom or request.dataset) if not callable(custom) else custom
        return {"custom": function} if function else {"accuracy": 1.0}


def _task_of(examples: list[Example]) -> str:
    return "countdown" if {"nums", "target"} <= examples[0].columns.keys() else "gsm8k"
