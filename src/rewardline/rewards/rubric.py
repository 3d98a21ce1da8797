"""A rubric weighs rewards and keeps every component."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from rewardline import privacy, sources
from rewardline.config.loading import validate_rewards
from rewardline.config.rewards import RewardSpec
from rewardline.config.schema import Params, Scoring, Turns
from rewardline.errors import RewardlineError
from rewardline.rewards import builtin, signatures
from rewardline.types import Episode, digest
from rewardline.workers import WorkerPool

SLACK = 1e-9
"""Rewards closer than this are tied."""


@dataclass(frozen=True)
class Rewards:
    """One version of the rewards: their settings and the code behind them."""

    specs: dict[str, RewardSpec]
    code: sources.Snapshot = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Functions given as objects, as from a notebook, by their `function` reference."""

    @classmethod
    def of(cls, params: Params) -> Self:
        return cls.from_settings(params.rewards, params.turns)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], turns: Turns | None = None) -> Self:
        """From `rewards` as in `params.yaml`, where a function object may stand for a reference."""
        entries = {}
        functions: dict[str, Callable[..., Any]] = {}
        for name, entry in settings.items():
            entry = {"function": entry} if callable(entry) else entry
            if isinstance(entry, Mapping) and callable(entry.get("function")):
                functions[reference := f"given:function_{len(functions)}"] = entry["function"]
                entry = {**entry, "function": reference}
            entries[name] = entry
        specs = validate_rewards(entries)
        if turns and turns.tools and not any(spec.function == "tool_steps" for spec in specs.values()):
            specs["tool_steps"] = RewardSpec(function="tool_steps")
        references = {spec.function for spec in specs.values() if not spec.is_built_in} - functions.keys()
        return cls(specs, sources.snapshot(sorted(references)), functions)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        specs = {name: RewardSpec.model_validate(spec) for name, spec in record["rewards"].items()}
        return cls(specs, sources.revealed(record["code"]))

    def record(self) -> dict[str, Any]:
        specs = {name: spec.model_dump(mode="json", exclude_defaults=True) for name, spec in self.specs.items()}
        return {"rewards": specs, "code": sources.concealed(self.code)}

    @property
    def digest(self) -> str:
        return digest(self.record())


@dataclass
class Score:
    components: dict[str, float] = field(default_factory=dict)
    """Before weighting. A reward that failed is absent."""
    extras: dict[str, float] = field(default_factory=dict)
    log: str = ""
    error: str = ""
    total: float | None = None
    """None if any reward failed: the rollout is then left out."""


class Rubric:
    def __init__(self, rewards: Rewards, scoring: Scoring | None = None) -> None:
        self.rewards, scoring = rewards, scoring or Scoring()
        self.pools: dict[str, WorkerPool] = {}
        self.kinds: dict[str, signatures.Kind] = {}
        for name, spec in rewards.specs.items():
            if spec.is_built_in:
                continue
            given = rewards.functions.get(spec.function)
            load = partial(_itself, given) if given else partial(sources.load, spec.function, rewards.code)
            self.pools[name] = WorkerPool(partial(signatures.serve, load), scoring.workers, scoring.timeout)
            started = self.pools[name].call([], 0)
            if started.failure:
                self.close()
                reason = started.error.rpartition("RewardlineError: ")[2]
                raise RewardlineError(f"The reward {name} cannot be used. {reason}")
            self.kinds[name] = started.value

    def weights(self, step: int) -> dict[str, float]:
        return {name: spec.weight_at(step) for name, spec in self.rewards.specs.items()}

    def score(self, groups: Sequence[Sequence[Episode]], step: int = 1) -> list[list[Score]]:
        """The episodes of a group share an example. One that was cut off never outranks one that finished."""
        scores = [[Score() for _ in group] for group in groups]
        jobs = []
        for group, group_scores in zip(groups, scores, strict=True):
            finished = []
            for episode, score in zip(group, group_scores, strict=True):
                for name, spec in self.rewards.specs.items():
                    if episode.truncated:
                        score.components[name] = 0.0
                    elif spec.is_built_in:
                        score.components[name] = builtin.FUNCTIONS[spec.function](episode, spec)
                if self.pools and not episode.truncated:
                    finished.append((signatures.describe(episode), score))
            for name, kind in self.kinds.items():
                batches = [finished] if kind == "trl" else [[one] for one in finished]
                jobs += [(name, batch) for batch in batches if batch]
        for name, pool in self.pools.items():
            threads = ThreadPoolExecutor(pool.size)
            try:
                list(threads.map(partial(self._ask, name, step, []), [batch for one, batch in jobs if one == name]))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
        weights = self.weights(step)
        for score in (score for group_scores in scores for score in group_scores if not score.error):
            score.total = _total(score.components, weights)
        _charge_cut_offs(groups, scores, weights)
        return scores

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def _ask(self, name: str, step: int, hangs: list[str], batch: list[tuple[dict[str, Any], Score]]) -> None:
        # A reward that always hangs would otherwise cost its time limit once per rollout.
        if len(hangs) >= 4 * self.pools[name].size:
            for _, score in batch:
                score.error += f"{name}: not called, after {len(hangs)} calls that hung. {hangs[0]}\n"
            return
        result = self.pools[name].call([rollout for rollout, _ in batch], step)
        if result.failure == "timeout":
            hangs.append(result.error)
        elif result.failure and len(batch) > 1:  # find out which rollouts it fails on, and keep the others
            for one in batch:
                self._ask(name, step, hangs, [one])
            return
        for (_, score), value in zip(batch, result.value or [result.error] * len(batch), strict=True):
            score.log += result.printed
            if isinstance(value, str):
                score.error += f"{name}: {privacy.redact(value)}\n"
            else:
                score.components[name] = value[0]
                score.extras |= {f"{name}/{key}": number for key, number in value[1].items()}


def varying(groups: Sequence[Sequence[Episode]], scores: Sequence[Sequence[Score]]) -> dict[str, bool]:
    """Whether each component told two finished rollouts of some group apart. Empty if no group had two."""
    varies: dict[str, bool] = {}
    for group, group_scores in zip(groups, scores, strict=True):
        finished = _finished(group, group_scores)
        for name in finished[0].components if len(finished) > 1 else ():
            values = [score.components[name] for score in finished]
            varies[name] = varies.get(name, False) or max(values) - min(values) > SLACK
    return varies


def _total(components: dict[str, float], weights: dict[str, float]) -> float:
    return sum(weight * components[name] for name, weight in weights.items())


def _finished(group: Sequence[Episode], scores: Sequence[Score]) -> list[Score]:
    return [score for episode, score in zip(group, scores, strict=True) if not episode.truncated and not score.error]


def _charge_cut_offs(groups: Sequence[Sequence[Episode]], scores: list[list[Score]], weights: dict[str, float]) -> None:
    """Where rewards go below zero, earning nothing would be a way to win.

    So a rollout that was cut off also pays the penalties of the worst finished one: of its group, or if none of
    those finished, of the batch.
    """
    finished = [_finished(group, group_scores) for group, group_scores in zip(groups, scores, strict=True)]
    worst = [min(some, key=_total_of, default=None) for some in finished]
    worst_of_all = min(filter(None, worst), key=_total_of, default=None)
    for group, group_scores, own_worst in zip(groups, scores, worst, strict=True):
        floor = own_worst or worst_of_all
        if floor is None or _total_of(floor) >= 0:
            continue
        for episode, score in zip(group, group_scores, strict=True):
            if episode.truncated:
                score.components = {name: min(0.0, value) for name, value in floor.components.items()}
                score.total = _total(score.components, weights)


def _total_of(score: Score) -> float:
    return score.total or 0.0


def _itself(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
