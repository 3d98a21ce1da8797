"""GRPO: sample groups, score them, and let TRL's loss make the update."""

import logging
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from trl import GRPOConfig

from rewardline.card import Card
from rewardline.config.schema import Grpo, Params
from rewardline.engine import ranks
from rewardline.evaluation.scores import tool_use
from rewardline.policy.model import Policy
from rewardline.records import episodes, metrics
from rewardline.records.progress import Progress
from rewardline.rewards.live import LiveRubric
from rewardline.rewards.rubric import Score, varying
from rewardline.rollout.episodes import Roller
from rewardline.rollout.toolbox import Toolbox
from rewardline.storage import write_record
from rewardline.tasks.base import Task
from rewardline.training import guards, loop
from rewardline.training.problems import Problems
from rewardline.training.trl_trainers import PackedGRPOTrainer
from rewardline.training.validation import Validation
from rewardline.types import Episode, Example

FROM_TRL = {name: name for name in ("loss", "grad_norm", "learning_rate", "kl")} | {"clip_ratio/region_mean": "clipped"}
FIRST_LOOK = 10
"""The step at which a reward that has not varied is first named, so that a long run can be mended early."""
log = logging.getLogger(__name__)


@dataclass
class GrpoJob:
    params: Params
    policy: Policy
    task: Task
    toolbox: Toolbox
    train: Sequence[Example]
    validation: Sequence[Example]
    """If empty, the last step is kept."""
    rubric: LiveRubric
    card: Card
    folder: Path
    """Gets the checkpoints, curves and rollouts, and is resumed from."""

    @property
    def settings(self) -> Grpo:
        return self.params.grpo


class GrpoRun:
    """Every process samples its share of a batch. The first alone scores it and writes the records."""

    def __init__(self, job: GrpoJob) -> None:
        self.job, self.rubric, settings, policy = job, job.rubric, job.settings, job.policy
        self.trainer = PackedGRPOTrainer(
            self,
            model=policy.model,
            args=_config(job),
            # TRL wants a data set, but `Problems` chooses what each batch holds.
            train_dataset=Dataset.from_dict({"prompt": [""] * settings.prompts_per_step}),
            processing_class=policy.chat.tokenizer,
        )
        self.start = ranks.on_first(self._rewind)
        self.history = ranks.on_first(lambda: metrics.read(job.folder / metrics.TRAINING))
        self.problems = Problems(job.train, settings, job.params.grpo_seed)
        if settings.curriculum:
            for batch in ranks.on_first(self._past_outcomes):
                self.problems.observe(*batch)
        memory = loop.spare_memory(policy, copies=1)
        self.memory = int(0.5 * memory)
        self.roller = Roller(policy, job.task, job.toolbox, int(0.4 * memory))
        prompts = self.roller.prompts(job.train)
        self.demand = self.roller.demand(
            prompts, settings.prompts_per_step, settings.group_size, settings.max_new_tokens
        )
        self.validation = None
        if job.validation:
            self.validation = Validation(
                self.roller, job.validation, job.params.evaluate.max_new_tokens, job.folder, job.card
            )
        self.batch: list[tuple[Episode, Score]] = []
        self.pending: dict[str, Any] = {}

    def run(self, output: Path) -> None:
        """Train, and save the best validated weights."""
        job, settings, trainer = self.job, self.job.settings, self.trainer
        self.roller.prepare(self.demand, "grpo.max_new_tokens")
        longest = self.demand.prompt_tokens + self.demand.new_tokens
        loop.equip(trainer, job.policy, self.memory, longest, "Lower grpo.max_new_tokens")
        if trainer.ref_model is not None:
            trainer.reference_scorer = type(trainer.scorer)(trainer.ref_model, trainer.scorer.hardware)  # type: ignore[call-arg]
        if ranks.index() == 0:
            write_record(job.folder / metrics.MACHINE, job.policy.machine)
        self.progress = Progress(job.card.origin.get("stage", "grpo"), settings.max_steps, self.start)
        loop.train(
            trainer,
            job.card,
            self.start,
            job.params.runtime.checkpoint_seconds,
            self._on_step,
            settings.updates_per_batch,
        )
        guards.check_signal(self.history, settings, finished=True)
        self._validate(settings.max_steps)
        if ranks.index() == 0:
            best = self.validation and self.validation.best()
            versions = [{key: one[key] for key in ("first_step", "digest")} for one in self.rubric.history["versions"]]
            origin = {"step": best["step"] if best else settings.max_steps, "reward_versions": versions}
            origin["constant_rewards"] = self._name_constant_rewards()
            card = job.card.model_copy(update={"origin": job.card.origin | origin})
            if self.validation and best:
                shutil.copytree(self.validation.weights(best["step"]), output, dirs_exist_ok=True)
                card.save(output)
            else:
                job.policy.save(output, card)

    def sample(self, step: int) -> list[tuple[Episode, float | None]]:
        job, settings = self.job, self.job.settings
        guards.check_signal(self.history, settings)
        if (step - 1) % settings.validate_every == 0:
            self._validate(step - 1)
        self.step, self.started = step, time.perf_counter()
        self.roller.prepare(self.demand, "grpo.max_new_tokens")
        examples = self.problems.draw((step - 1) // settings.updates_per_batch)
        groups = self.roller.run(examples, self.demand, settings.temperature, (job.params.grpo_seed, step))
        sampled = time.perf_counter()
        scores = ranks.on_first(lambda: self.rubric.score(groups, step))
        self.pending = {"seconds/sampling": sampled - self.started, "seconds/rewards": time.perf_counter() - sampled}
        self.pending |= {f"varies/{name}": varies for name, varies in varying(groups, scores).items()}
        self.batch = [pair for group, row in zip(groups, scores, strict=True) for pair in zip(group, row, strict=True)]
        if errors := [score.error for _, score in self.batch if score.error]:
            guards.check_failures(self.history, errors, len(self.batch), job.params.scoring.max_failed_share)
            log.warning("Step %d leaves out %d rollouts. %s", step, len(errors), errors[0].strip().split("\n")[-1])
        return [(episode, score.total) for episode, score in ranks.share(self.batch)]

    def record(self, advantages: list[float]) -> None:
        started, size = time.perf_counter(), self.job.settings.group_size
        played = [episode for episode, _ in self.batch]
        self.problems.observe([episode.example.id for episode in played], [episode.grade.correct for episode in played])
        signal = [any(advantages[at : at + size]) for at in range(0, len(advantages), size)]
        self.pending |= _summary(self.batch) | {"no_signal": 1 - fmean(signal)}
        if ranks.index() == 0:
            weights = self.rubric.at(self.step).weights(self.step)
            self.pending |= {f"weight/{name}": weight for name, weight in weights.items()}
            self.pending["reward_version"] = self.rubric.number
            rows = [
                {"step": self.step, "group": at // size, "reward": score.total, "advantage": advantage}
                | {f"reward/{name}": score.components.get(name) for name in weights}
                | {"reward_version": self.rubric.number, "log": score.log or None, "reward_error": score.error or None}
                | episodes.row(episode)
                | {"token_ids": episode.token_ids, "sampled": episode.sampled}
                for at, ((episode, score), advantage) in enumerate(zip(self.batch, advantages, strict=True))
            ]
            episodes.write(episodes.step_file(self.job.folder / episodes.ROLLOUTS, self.step), rows)
            if self.job.toolbox.turns.enabled:
                self.pending |= tool_use(rows)
        self.pending["seconds/records"] = time.perf_counter() - started

    def _on_step(self, step: int, logs: dict[str, Any]) -> None:
        values: dict[str, Any] = (
            self.pending | self.trainer.measured | {ours: logs.get(name) for name, ours in FROM_TRL.items()}
        )
        values["seconds"] = time.perf_counter() - self.started
        if self.pending:
            values["tokens_per_second"] = values["length"] * len(self.batch) / values["seconds"]
        self.pending, self.started = {}, time.perf_counter()
        self.history.append({"step": step} | {name: value for name, value in values.items() if value is not None})
        if ranks.index() == 0:
            metrics.append(self.job.folder / metrics.TRAINING, step, values)
            shown = [f"{name} {values[name]:.3f}" for name in ("reward", "accuracy") if values.get(name) is not None]
            self.progress.update(step, "  ".join(shown))
            if step == FIRST_LOOK < self.job.settings.max_steps:
                self._name_constant_rewards()

    def _name_constant_rewards(self) -> list[str]:
        names = guards.constant_rewards(self.history)
        for name in names:
            log.warning(
                "The reward %s never varied among a group's finished answers in %d steps.", name, len(self.history)
            )
        return names

    def _validate(self, step: int) -> None:
        if self.validation is None:
            return
        self.validation.run(step)
        guards.check_collapse(self.history, self.validation.rows, len(self.job.validation), self.job.settings)

    def _rewind(self) -> int:
        folder, every = self.job.folder, self.job.settings.validate_every
        start = loop.rewind(folder)
        # A shorter run's closing validation is one that the longer run would not have made.
        kept = [row for row in metrics.read(folder / metrics.VALIDATION) if row["step"] <= start]
        kept = [row for row in kept if row["step"] % every == 0]
        metrics.write(folder / metrics.VALIDATION, kept)
        for name, wanted in (episodes.ROLLOUTS, range(start + 1)), (episodes.VALIDATIONS, [r["step"] for r in kept]):
            for step, path in episodes.step_files(folder / name).items():
                if step not in wanted:
                    path.unlink()
        return start

    def _past_outcomes(self) -> list[tuple[list[str], list[bool]]]:
        paths = episodes.step_files(self.job.folder / episodes.ROLLOUTS).values()
        batches = (episodes.read(path, ["example_id", "solved"]) for path in paths)
        return [([row["example_id"] for row in rows], [row["solved"] for row in rows]) for rows in batches]


def _config(job: GrpoJob) -> GRPOConfig:
    settings = job.settings
    return GRPOConfig(
        **loop.arguments(job.policy, settings, job.folder, job.params.grpo_seed),
        max_steps=settings.max_steps,
        per_device_train_batch_size=settings.prompts_per_step * settings.group_size // ranks.count(),
        num_generations=settings.group_size,
        max_completion_length=settings.max_new_tokens,
        temperature=settings.temperature,
        beta=settings.kl,
        # On one whole batch the two are the same, and only `dapo` counts the tokens of every process.
        loss_type="dapo" if settings.loss == "bnpo" and ranks.count() > 1 else settings.loss,
        importance_sampling_level=settings.importance_sampling,
        num_iterations=settings.updates_per_batch,
        epsilon=settings.clip_low,
        epsilon_high=settings.clip_high + (settings.loss == "cispo"),  # CISPO takes the bound itself
        scale_rewards=settings.scale_rewards,
        pad_to_multiple_of=None,
        router_aux_loss_coef=0.0,  # a mixture of experts' balancing loss needs router logits, which no scorer returns
    )


def _summary(batch: list[tuple[Episode, Score]]) -> dict[str, float]:
    values: defaultdict[str, list[float]] = defaultdict(list)
    for episode, score in batch:
        parts = {f"reward/{name}": value for name, value in (score.components | score.extras).items()}
        parts |= {"accuracy": episode.first_grade.correct, "length": episode.length, "truncated": episode.truncated}
        for name, value in (parts | ({} if score.total is None else {"reward": score.total})).items():
            values[re.sub(r"[^\w/-]+", "_", name, flags=re.ASCII)].append(value)  # as MLflow accepts it
    entropy = fmean([episode.entropy for episode, _ in batch], [episode.length for episode, _ in batch])
    failures = sum(score.total is None for _, score in batch)
    return {name: fmean(column) for name, column in values.items()} | {"entropy": entropy, "reward_failures": failures}
