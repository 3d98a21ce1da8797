"""Registering adapters, and moving the `champion` alias only for one that is shown to be better.

As a program, it has one adapter answer the validation problems.
"""

import sys
from pathlib import Path
from typing import Any

from rewardline import console, layout, processes
from rewardline.card import Card, weights_digest
from rewardline.config.schema import Params
from rewardline.errors import RewardlineError
from rewardline.evaluation.verdict import NAMES, best_on_validation, gate
from rewardline.pipeline.summary import mlflow_run_id
from rewardline.records import evaluations
from rewardline.stages import evaluate
from rewardline.stages.context import Context
from rewardline.storage import content_digest, read_record
from rewardline.tracking.registry import Registry


def registry_of(params: Params) -> Registry:
    return Registry(params.tracking.experiment, params.registered_model)


def promote_run(registry: Registry) -> str:
    """Register the workspace's adapters, and offer the one that did better on validation."""
    summaries = evaluations.summaries()
    if "grpo" not in summaries:
        raise RewardlineError("There is no evaluated adapter here yet. Run `rewardline run` first.")
    versions: dict[str, str] = {}
    for arm in (arm for arm in layout.TRAINED if arm in summaries):
        start = Card.load(layout.ADAPTERS / arm).origin.get("start")
        lineage = {"parent_version": versions[start]} if start in versions else {}
        versions[arm] = _register(registry, layout.ADAPTERS / arm, lineage)
    arm = best_on_validation(summaries, layout.TRAINED)
    if registry.was_rolled_back(versions[arm]) and registry.champion() != versions[arm]:
        return f"Not promoted: it was rolled back before. `rewardline promote {versions[arm]}` offers it again."
    return _offer(registry, versions[arm], layout.ADAPTERS / arm)


def promote(registry: Registry, candidate: str) -> str:
    """Offer a registered version, or an adapter's folder."""
    if candidate.isdigit():
        return _offer(registry, candidate, registry.fetch(candidate))
    folder = find_weights(candidate, registry)
    return _offer(registry, _register(registry, folder, {}), folder)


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


def _register(registry: Registry, folder: Path, lineage: dict[str, Any]) -> str:
    """The run's facts are added only to an adapter that this run evaluated."""
    digest, run_id = weights_digest(folder), None
    for summary in evaluations.summaries().values():
        if summary["weights"] == digest and folder.parent == layout.ADAPTERS:
            params, run_id = read_record(layout.settings_file("run"))["params"], mlflow_run_id()
            lineage |= {name: params[name] for name in ("data.source", "data.revision", "digest.code")}
            lineage |= {"digest.data": content_digest(layout.SPLITS)}
            lineage |= {name: summary["figures"][name] for name in ("accuracy", "validation_accuracy")}
    return registry.register(folder, run_id, lineage)


def _offer(registry: Registry, version: str, folder: Path) -> str:
    label = f"version {version} of {registry.name} ({Card.load(folder).origin.get('stage', 'adapter')})"
    champion = registry.champion()
    if champion == version:
        return f"The champion is already {label}."
    basis = evaluate.basis(Context.load("evaluate@grpo"))
    if champion:
        rival, name = _validation(registry.fetch(champion), basis), f"the champion, version {champion}"
    else:
        current = {arm: summary for arm, summary in evaluations.summaries().items() if summary["basis"] == basis}
        if not {"direct", "cot"} <= current.keys():
            raise RewardlineError("The baselines are out of date. Run `rewardline run` first.")
        arm = best_on_validation(current, layout.BASELINES)
        rival, name = evaluations.outcomes(layout.EVALUATIONS / arm, "validation"), NAMES[arm]
    decision = gate(_validation(folder, basis), rival, name)
    if registry.champion() != champion:
        return f"Not promoted: the champion changed while {label} was being judged. Promote it again."
    message = f"{'Promoted' if decision.promote else 'Not promoted'}: {label}; {decision.reason}."
    registry.note_decision(version, message)
    if decision.promote:
        registry.crown(version)
    return message


def _validation(weights: Path, basis: str) -> dict[str, bool]:
    """An adapter's outcomes on today's validation problems. It answers them only if it has not already."""
    digest = weights_digest(weights)
    for arm, summary in evaluations.summaries().items():
        if (summary["weights"], summary["basis"]) == (digest, basis):
            return evaluations.outcomes(layout.EVALUATIONS / arm, "validation")
    folder = layout.state("validations", f"{digest}-{basis}")
    if not (folder / evaluations.SUMMARY).exists():
        child = processes.start_module("rewardline.pipeline.promotion", str(weights), str(folder))
        try:
            if child.wait():
                raise RewardlineError(f"{weights} could not be evaluated, so the champion stays as it is.")
        finally:
            processes.stop(child)
    return evaluations.outcomes(folder, "validation")


if __name__ == "__main__":
    processes.tether()
    with console.reporting():
        evaluate.evaluate(Context.load("evaluate@grpo"), "the adapter", Path(sys.argv[1]), [], Path(sys.argv[2]))
