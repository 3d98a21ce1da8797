"""Registering adapters, and moving the `champion` alias only for one that is shown to be better."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from rewardline import layout
from rewardline.card import Card, weights_digest
from rewardline.config.schema import Params
from rewardline.digests import model_digest
from rewardline.errors import RewardlineError
from rewardline.evaluation.verdict import best_on_validation
from rewardline.pipeline import judging
from rewardline.pipeline.summary import mlflow_run_id
from rewardline.records import evaluations
from rewardline.records.examples import splits_digest
from rewardline.stages import evaluate
from rewardline.storage import read_record
from rewardline.tasks import carried
from rewardline.tracking.registry import Registry


def registry_of(params: Params) -> Registry:
    return Registry(params.tracking.experiment, params.registered_model, params.tracking.registered_model is None)


def promote_run(registry: Registry, stale: frozenset[str] = frozenset()) -> str:
    """Register the workspace's adapters, and offer the one that did better on validation.

    `stale` are the stages that are out of date.
    """
    summaries = evaluations.summaries()
    if "grpo" not in summaries:
        raise RewardlineError("There is no evaluated adapter here yet. Run `rewardline run` first.")
    arms = _current_arms(stale, [arm for arm in summaries if arm != "champion"])
    versions: dict[str, str] = {}
    for arm in (arm for arm in layout.TRAINED if arm in summaries):
        start = Card.load(layout.ADAPTERS / arm).origin.get("start")
        lineage = {"parent_version": versions[start]} if start in versions else {}
        versions[arm] = _register(registry, layout.ADAPTERS / arm, lineage)
    version = versions[best_on_validation(summaries, layout.TRAINED)]
    if registry.was_rolled_back(version) and registry.champion() != version:
        return f"Not promoted: it was rolled back before. `rewardline promote {version}` offers it again."
    return _offer(registry, version, arms)


def promote(registry: Registry, candidate: str, stale: frozenset[str]) -> str:
    """Offer a registered version, or an adapter's folder."""
    few_shot = ["few_shot"] if "few_shot" in evaluations.summaries() else []
    arms = _current_arms(stale, ["direct", "cot", *few_shot])
    if candidate.isdigit():
        return _offer(registry, str(int(candidate)), arms)
    return _offer(registry, _register(registry, find_weights(candidate, registry), {}), arms)


def find_weights(name: str, registry: Registry | None) -> Path:
    """From `champion`, a version number, `sft`, `grpo` or a folder."""
    folder = layout.ADAPTERS / name if name in layout.TRAINED else Path(name)
    if registry and (name == "champion" or name.isdigit()):
        version = registry.champion() if name == "champion" else name
        if version is None:
            raise RewardlineError(f"{registry.name} has no champion yet. Name an adapter, such as adapters/grpo.")
        folder = registry.fetch(version)
    if not Card.load(folder).trained:
        raise RewardlineError(f"{folder} holds no weights: that stage was switched off.")
    return folder


def _current_arms(stale: frozenset[str], needed: list[str]) -> list[str]:
    current = [arm for arm in evaluations.summaries() if stale.isdisjoint(["download", "format", f"evaluate@{arm}"])]
    if missing := [arm for arm in needed if arm not in current]:
        raise RewardlineError(f"The evaluation of {', '.join(missing)} is out of date. Run `rewardline run` first.")
    judging.check_grader()
    return current


def _register(registry: Registry, folder: Path, lineage: dict[str, Any]) -> str:
    """The run's facts are added only to an adapter that this run evaluated."""
    digest, run_id = weights_digest(folder), None
    if known := registry.version_of(digest):
        return known
    for summary in evaluations.summaries().values():
        if summary["weights"] == digest and folder.parent == layout.ADAPTERS:
            params, run_id = read_record(layout.settings_file("run"))["params"], mlflow_run_id()
            lineage |= {name: params[name] for name in ("data.source", "data.revision", "digest.code")}
            lineage |= {"digest.data": splits_digest()}
            lineage |= {name: summary["figures"][name] for name in ("accuracy", "validation_accuracy")}
    with tempfile.TemporaryDirectory(dir=layout.state()) as scratch:
        # An adapter made by the Python API keeps its checkpoints and rollouts in `records`.
        copy = shutil.copytree(folder, Path(scratch, "adapter"), ignore=shutil.ignore_patterns("records", ".*"))
        _complete(copy)
        return registry.register(copy, run_id, lineage)


def _complete(folder: Path) -> None:
    """Add what the version needs to keep its meaning, where the folder does not hold it yet."""
    card = Card.load_usable(folder)
    records = [read_record(layout.settings_file(stage)) for stage in ("evaluate@grpo", judging.STAGE)]
    evaluate.check_same_task(card, records[0]["settings"]["task"], "The candidate")
    base = Path(layout.locate(card.model.name))
    if card.base_digest is None and base.is_dir():
        card.model_copy(update={"base_digest": model_digest(base)}).save(folder)
    if not (folder / carried.FILE).exists():
        code = {path: source for record in records for path, source in record["user_code"].items()}
        carried.carry(card, code, {path for record in records for path in record.get("inputs", ())}).save(folder)


def _offer(registry: Registry, version: str, current_arms: list[str]) -> str:
    folder = registry.fetch(version)
    label = f"version {version} of {registry.name} ({Card.load(folder).origin.get('stage', 'adapter')})"
    champion = registry.champion()
    if champion == version:
        return f"The champion is already {label}."
    decision = judging.decide(folder, registry.fetch(champion) if champion else None, current_arms)
    if registry.champion() != champion:
        raise RewardlineError(f"The champion changed while {label} was being judged. Promote it again.")
    message = f"{'Promoted' if decision.promote else 'Not promoted'}: {label}; {decision.reason}."
    registry.note_decision(version, message)
    if decision.promote:
        registry.crown(version)
    return message
