"""TRL's trainers, with our sampler and our gradient pass. Every private name of TRL that we touch is here.

A step is one batch, which the scorer splits into as many passes as memory needs.
"""

import copy
import time
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from trl import GRPOTrainer, SFTTrainer

from rewardline import interrupt
from rewardline.engine import ranks
from rewardline.engine.scoring import Row, Scorer
from rewardline.errors import RewardlineError
from rewardline.policy.adapters import has_fused_experts
from rewardline.rollout.demonstrations import IGNORED
from rewardline.types import Episode


class Batches(Protocol):
    def sample(self, step: int) -> list[tuple[Episode, float | None]]:
        """This process's episodes, group by group, each with its reward or None."""

    def record(self, advantages: list[float]) -> None: ...


class PackedSteps:
    """What both trainers do around their gradient pass."""

    scorer: Scorer
    capacity: int
    model: Any
    state: Any
    processing_class: Any
    measured: dict[str, float]
    is_between_updates = False
    """The weights, the optimizer and the step count agree, so a checkpoint may be saved."""

    def __init__(self, model: nn.Module, args: Any, **options: Any) -> None:
        args._n_gpu = min(1, args.n_gpu)  # one process uses one GPU, however many it sees
        super().__init__(model=model, args=args, **options)  # type: ignore[call-arg]

    def training_step(self, _model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self.is_between_updates = True
        with interrupt.held(False):
            self.model.train()
            loss = self.backward(inputs, num_items_in_batch)
            trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            for parameter in trained:
                if parameter.grad is None:  # Adam skips a missing gradient, but not a zero one
                    parameter.grad = torch.zeros_like(parameter)
            gradients = [parameter.grad for parameter in trained]
            ranks.average([*gradients, mean_loss := loss.clone()])
            if not (mean_loss + torch.nn.utils.get_total_norm(gradients)).isfinite():
                raise RewardlineError(
                    f"The loss or its gradient is not finite at step {self.state.global_step + 1}, so that update was "
                    "not made. Lower the learning rate, or set runtime.precision: fp32."
                )
        self.is_between_updates = False
        return loss

    def backward(self, inputs: Any, num_items_in_batch: Any) -> Tensor:
        raise NotImplementedError

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model, None)  # type: ignore[attr-defined]

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        if isinstance(self.model, PeftModel):
            # Left to decide for itself whether to save the embeddings, PEFT asks the Hub about the base model.
            self.model.save_pretrained(output_dir, save_embedding_layers=False)
        else:
            # Resuming skips, in silence, the weights that were saved under their names in an older format.
            self.model.save_pretrained(output_dir, save_original_format=False)
            self.processing_class.save_pretrained(output_dir)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one at every checkpoint."""

    def _send_telemetry(self) -> None:
        """The switch in the environment comes too late in a program that imported transformers first."""

    def store_flos(self) -> None:
        """It waits for the other processes, and the first must be able to save a checkpoint by itself."""

    def _load_rng_state(self, _checkpoint: Any) -> None:
        """Each step seeds itself."""

    def _save_rng_state(self, _folder: Any) -> None:
        pass


class PackedSFTTrainer(PackedSteps, SFTTrainer):
    def backward(self, inputs: Any, num_items_in_batch: Any) -> Tensor:
        started = time.perf_counter()
        labelled = inputs["labels"] != IGNORED
        rows = _rows(inputs["input_ids"], inputs["attention_mask"], labelled)
        per_process = sum(ranks.gather([int(labelled.sum())])) / ranks.count()
        total = torch.zeros((), device=self.args.device)
        for batch in self.scorer.batches(rows, self.capacity):
            loss = -self.scorer([rows[at] for at in batch], 1.0).sum() / per_process
            loss.backward()
            total += loss.detach()
        self.measured = {"examples_per_second": len(rows) * ranks.count() / (time.perf_counter() - started)}
        return total


class PackedGRPOTrainer(PackedSteps, GRPOTrainer):
    reference_scorer: Scorer

    def __init__(self, batches: Batches, model: nn.Module, args: Any, **options: Any) -> None:
        # TRL would load a whole model's reference again by name and spread it over every GPU, and PEFT fails to copy
        # an adapter beside fused experts. While beta is 0, TRL makes no reference.
        beta, reference = args.beta, None
        if beta and (not isinstance(model, PeftModel) or has_fused_experts(model)):
            args.beta, reference = 0.0, _frozen_copy(model)
        super().__init__(model, args, reward_funcs=_given_reward, rollout_func=self._roll_out, **options)
        self.beta = args.beta = beta
        self.ref_model = reference
        self.batches = batches
        self.given_logprobs: Tensor | None = None

    def backward(self, inputs: Any, num_items_in_batch: Any) -> Tensor:
        """TRL's loss always sees the whole batch, so each variant keeps its denominator.

        Only one pass's rows carry a gradient at a time. The loss is a sum over rows, so the parts add up exactly.
        """
        torch.manual_seed(self.args.seed + self.state.global_step)  # TRL shuffles the rows
        inputs = self._prepare_inputs(inputs)
        started = time.perf_counter()
        counted = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        sampled = inputs["sampling_per_token_logps"]
        needed = counted.any(1)
        if self.beta == 0:
            needed &= inputs["advantages"] != 0
        needed[counted.any(1).int().argmax()] |= ~needed.any() & counted.any()  # one row still measures the gap
        tokens, mask = (torch.cat([inputs[f"prompt_{p}"], inputs[f"completion_{p}"]], 1) for p in ("ids", "mask"))

        logprobs = inputs.get("old_per_token_logps", sampled).clone()
        before = {name: list(values) for name, values in self._metrics["train"].items()}
        passes = self._passes(self.scorer, tokens, mask, counted & needed[:, None])
        # TRL's loss talks to the other processes, so all must call it equally often.
        for one, _ in zip_longest(passes, range(max(ranks.gather([len(passes)])))):
            current = logprobs if one is None else one(logprobs)
            loss = self._loss(current, inputs)
            if one is not None:
                loss.backward()
            logprobs = current.detach()
        self._metrics["train"].clear()
        self._metrics["train"].update(before)
        loss = self._loss(logprobs, inputs)
        self._step += 1

        self.measured = {
            "seconds/gradient": time.perf_counter() - started,
            "trained_share": needed.float().mean().item(),
        }
        if passes and (self._step - 1) % self.num_iterations == 0:
            self.measured["logprob_gap"] = (logprobs - sampled)[counted & needed[:, None]].abs().mean().item()
        return loss

    def _loss(self, logprobs: Tensor, inputs: dict[str, Any]) -> Tensor:
        self.given_logprobs = logprobs
        try:
            return self._compute_loss(self.model, inputs)
        finally:
            self.given_logprobs = None

    def _passes(self, scorer: Scorer, tokens: Tensor, mask: Tensor, wanted: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """Each pass writes its rows' log-probabilities into a copy of a [rows, completion] table."""
        wanted_on_host = wanted.cpu()
        chosen = wanted_on_host.any(1).nonzero()[:, 0]
        labelled = torch.nn.functional.pad(wanted_on_host, (tokens.shape[1] - wanted.shape[1], 0))
        rows = _rows(tokens.cpu()[chosen], mask.cpu()[chosen], labelled[chosen])

        def make(batch: list[int]) -> Callable[[Tensor], Tensor]:
            row, column = wanted_on_host[chosen[batch]].nonzero(as_tuple=True)
            places = (chosen[batch][row].to(wanted.device), column.to(wanted.device))
            return lambda table: table.index_put(places, scorer([rows[at] for at in batch], self.temperature))

        return [make(batch) for batch in scorer.batches(rows, self.capacity)] if rows else []

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        logprobs = self.given_logprobs
        if logprobs is None:  # the old policy's or the reference's, without a gradient
            scorer = self.reference_scorer if model is self.ref_model else self.scorer
            wanted = attention_mask[:, -logits_to_keep:].bool()
            logprobs = torch.zeros(wanted.shape, device=wanted.device)
            for one in self._passes(scorer, input_ids, attention_mask, wanted):
                logprobs = one(logprobs)
        return logprobs, torch.zeros_like(logprobs), None  # the sampler measures entropy

    def _roll_out(self, _prompts: list[str], _trainer: Any) -> dict[str, list[Any]]:
        batch = self.batches.sample(self.state.global_step + 1)
        return {
            "prompt_ids": [episode.prompt_ids for episode, _ in batch],
            "completion_ids": [episode.token_ids for episode, _ in batch],
            "logprobs": [episode.logprobs for episode, _ in batch],
            "env_mask": [[int(own and reward is not None) for own in episode.sampled] for episode, reward in batch],
            "reward": [reward for _, reward in batch],
        }

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        self.batches.record(list(chain(*ranks.gather([batch["advantages"].tolist()]))))
        return batch


def _frozen_copy(model: nn.Module) -> nn.Module:
    """On the model's own device. It shares the weights that are not trained."""
    shared = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    return copy.deepcopy(model, shared).requires_grad_(False).eval()


def _given_reward(reward: list[float | None], **_: Any) -> list[float | None]:
    return reward


def _rows(tokens: Tensor, mask: Tensor, labelled: Tensor) -> list[Row]:
    rows = []
    for ids, real, wanted in zip(tokens.cpu().numpy(), mask.bool().cpu().numpy(), labelled.cpu().numpy(), strict=True):
        scored = np.flatnonzero(wanted[real])
        rows.append(Row(ids[real][: scored[-1] + 1].tolist(), scored))
    return rows
