"""The `configure` stage: from `params.yaml` to one small file per stage.

A file holds the stage's settings, the revisions that it reads and a digest of its code, so DVC reruns a stage
exactly when one of those changes.
"""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from rewardline import hub, layout, privacy, sources
from rewardline.config.loading import flatten, load_params
from rewardline.config.schema import Params
from rewardline.digests import model_digest
from rewardline.errors import RewardlineError
from rewardline.evaluation.audit import check_allowed
from rewardline.rewards.rubric import Rewards
from rewardline.stages import inputs
from rewardline.stages.context import source_digest
from rewardline.storage import content_digest, read_if_present, read_record, write_record
from rewardline.tasks.base import NO_SOURCE
from rewardline.types import digest

PACKAGE = Path(__file__).parents[1]
LIBRARIES = ("torch", "transformers", "trl", "peft")
RUN = "run"
"""The file with every setting, the operational ones included. No stage depends on it."""


def configure() -> None:
    params = load_params()
    privacy.refuse_secrets(params.model_dump(mode="json"))
    for stage, record in resolve(params).items():
        write_record(layout.settings_file(stage), record)


def resolve(params: Params) -> dict[str, dict[str, Any]]:
    check_allowed(params.audit)
    last = read_if_present(layout.settings_file(RUN)).get("revisions", {})
    revisions: dict[str, str] = {}
    values = params.model_dump(mode="json")
    model_files = _pin_model(params, values["model"], last, revisions)
    source_files = _pin_data(params, values["data"], last, revisions)
    task_code = sources.concealed(sources.snapshot([params.task] if ":" in params.task else []))
    code = task_code | sources.concealed(sources.snapshot(name for name in params.turns.tools if ":" in name))

    def pick(section: str, *names: str) -> dict[str, Any]:
        return {section: {name: values[section][name] for name in names}}

    def whole(*sections: str) -> dict[str, Any]:
        return {section: values[section] for section in sections}

    asking = whole("task", "prompt", "model")
    running = asking | pick("runtime", "precision", "fast")
    answering = running | pick("evaluate", "max_samples", "max_new_tokens", "samples", "temperature")
    answering |= whole("seed") if params.evaluate.samples else {}
    stages: dict[str, dict[str, Any]] = {
        "download": {
            "settings": whole("task") | pick("data", "source", "subset", "revision", "columns", "countdown"),
            "source": source_files,
            "user_code": task_code,
        },
        "format": {
            "settings": asking | whole("turns") | pick("data", "max_samples", "validation_samples"),
            "user_code": code,
        },
        "sft": {
            "settings": running | whole("seed", "lora", "turns") | {"sft": values["sft"] | {"min_accuracy": None}},
            "user_code": code if params.sft.source == "sampled" else {},
        },
        "grpo": {
            "settings": running
            | whole("lora", "turns", "grpo")
            | pick("scoring", "timeout", "max_failed_share")
            | pick("sft", "min_accuracy")
            | pick("evaluate", "max_new_tokens")
            | {"seed": params.grpo_seed},
            "user_code": code,
            **_rewards(params),
        },
        "report": {"settings": {}},
    }
    from_base = {"grpo": values["grpo"] | {"start": "base"}, "sft": {"min_accuracy": None}}
    stages["grpo_base"] = stages["grpo"] | {"settings": stages["grpo"]["settings"] | from_base}
    if not params.evaluate.grpo_base:
        stages["grpo_base"] = {"settings": asking | whole("turns"), "off": True}
    elif "grpo_base" not in Path("dvc.yaml").read_text():
        raise RewardlineError("evaluate.grpo_base needs its stages in dvc.yaml. Copy them from a new workspace's.")
    for arm in layout.ARMS:
        own = {"few_shot": ["few_shot"], "direct": ["baseline_formats"], "cot": ["baseline_formats"]}.get(arm, [])
        settings = answering | {"evaluate": answering["evaluate"] | pick("evaluate", *own)["evaluate"]}
        stages[f"evaluate@{arm}"] = {"settings": settings, "user_code": task_code if arm in layout.BASELINES else code}
    stages["evaluate@champion"] |= {"weights": (champion := params.evaluate.champion and _champion(params))}
    for stage, wanted in {
        "sft": params.sft.enabled,
        "few_shot": params.evaluate.few_shot,
        "grpo_base": params.evaluate.grpo_base,
        "champion": champion,
    }.items():
        if not wanted:
            stages[f"evaluate@{stage}"] = {"settings": {}, "off": True}

    for stage, record in stages.items():
        if not record.get("off"):
            record["code"] = code_digest(stage)
        if "model" in record["settings"]:
            record |= {"model_files": model_files, "libraries": _libraries()}
        if user_code := inputs.code_of(record):
            record |= {"packages": inputs.packages(user_code), "inputs": inputs.digests(stage, user_code)}
    logged = flatten(values) | {
        "model.revision": values["model"]["revision"] or model_files,
        "data.revision": values["data"]["revision"] or source_files,
        "digest.code": digest([record.get("code") for record in stages.values()] + [code]),
        "digest.rewards": stages["grpo"]["rewards_digest"],
        **{f"version.{name}": version for name, version in _libraries().items()},
    }
    # Left out of the key: the rewards, since a run that was steered is resumed under its latest ones, and the inputs,
    # which a run learns as it goes.
    left_out = dict.fromkeys(("rewards", "rewards_digest", "packages", "inputs"))
    key = digest({stage: record | left_out for stage, record in stages.items()})
    operational = whole("runtime", "tracking", "audit", "scoring")
    return stages | {RUN: {"settings": operational, "params": logged, "revisions": revisions, "key": key}}


def code_digest(stage: str) -> str:
    module = stage.partition("@")[0]
    files = sources.closure([PACKAGE / "stages" / f"{module}.py"], PACKAGE.parent)
    assets = content_digest(PACKAGE / "report" / "assets") if module == "report" else ""
    return digest([assets, *files.values()])


@functools.cache
def _libraries() -> dict[str, str]:
    return {name: metadata.version(name).partition("+")[0] for name in LIBRARIES}


def _rewards(params: Params) -> dict[str, Any]:
    if params.grpo.replay is None:
        rewards = Rewards.of(params)
        return {"rewards": rewards.record(), "rewards_digest": rewards.digest}
    path = Path(layout.locate(params.grpo.replay))
    if not path.is_file() or not (versions := read_record(path).get("versions")):
        raise RewardlineError(f"grpo.replay: {path} is not a run's reward_versions.json.")
    if path.resolve().is_relative_to(layout.RECORDS.resolve()):
        raise RewardlineError(f"grpo.replay: copy {path} out of {layout.RECORDS}/ first; GRPO replaces that folder.")
    versions = [version | {"code": sources.concealed(version["code"])} for version in versions]
    last = Rewards.from_record(versions[-1])
    return {"rewards": last.record(), "rewards_digest": last.digest, "replay": {"versions": versions, "refused": []}}


def _pin(
    kind: Literal["model", "dataset"], name: str, values: dict[str, Any], last: dict[str, str], pinned: dict[str, str]
) -> None:
    key = f"{kind} {name} {values['revision'] or 'main'}"
    values["revision"] = pinned[key] = hub.resolve(kind, name, values["revision"], last.get(key))


def _pin_model(params: Params, values: dict[str, Any], last: dict[str, str], pinned: dict[str, str]) -> str | None:
    """Fix a Hub model's revision, or return a local one's digest."""
    folder = Path(layout.locate(params.model.name))
    if not folder.exists() and hub.is_hub_name(params.model.name):
        _pin("model", params.model.name, values, last, pinned)
        return None
    if not (folder / "config.json").is_file():
        raise RewardlineError(f"model.name: {folder} is not a folder with a model's config.json.")
    if params.model.revision:
        raise RewardlineError("model.revision has no effect on a folder.")
    return model_digest(folder)


def _pin_data(params: Params, values: dict[str, Any], last: dict[str, str], pinned: dict[str, str]) -> str | None:
    source = params.data.source
    if source is None and params.task == "gsm8k":
        raise RewardlineError(NO_SOURCE)
    files = source_digest(source)
    if source and files is None:
        _pin("dataset", source, values, last, pinned)
    elif unused := params.data.changed("subset", "revision"):
        raise RewardlineError(f"data.{unused[0]} has no effect unless data.source is a Hub data set.")
    return files


def _champion(params: Params) -> str | None:
    from rewardline.tracking.registry import Registry

    registry = Registry(params.tracking.experiment, params.registered_model)
    version = registry.champion()
    return version and registry.fetch(version).name
