"""What SFT and GRPO share: trainer arguments, memory, checkpoints, and stopping without loss."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import TrainerCallback

from rewardline import interrupt
from rewardline.card import Card
from rewardline.config.schema import Grpo, Sft
from rewardline.engine import ranks
from rewardline.errors import RewardlineError
from rewardline.policy.model import Policy
from rewardline.records import metrics
from rewardline.rollout import fast_path
from rewardline.training import checkpoints
from rewardline.training.trl_trainers import PackedSteps

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
log = logging.getLogger(__name__)


def arguments(policy: Policy, settings: Sft | Grpo, folder: Path, seed: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "seed": seed % 2**31,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": "constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
        "warmup_steps": settings.warmup_steps,
        "use_cpu": not policy.hardware.is_gpu,
        "bf16": False,  # the scorer casts for itself
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def spare_memory(policy: Policy, copies: float = 0) -> int:
    """What is free once gradients, Adam's moments and this many further copies of the model are allowed for."""
    parameters = list(policy.model.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    copy = sum(parameter.numel() for parameter in parameters) * policy.hardware.dtype.itemsize
    return policy.hardware.free_bytes() - 12 * trained - int(copies * copy)


def equip(trainer: PackedSteps, policy: Policy, memory: int, longest: int, advice: str) -> None:
    """Give the trainer its scorer, or fail now if the longest sequence would not fit later."""
    if memory <= 0:
        raise fast_path.too_little_memory(longest, memory, advice)
    trainer.scorer = fast_path.make_scorer(policy)
    trainer.capacity = trainer.scorer.capacity(memory)
    if trainer.capacity < longest:
        raise fast_path.too_little_memory(longest, memory, advice)


def rewind(folder: Path) -> int:
    """The step of the newest whole checkpoint. The curve is cut back to it, so that no step is stored twice."""
    start = checkpoints.newest_whole(folder)
    metrics.write(folder / metrics.TRAINING, metrics.read(folder / metrics.TRAINING)[:start])
    return start


def train(
    trainer: Any, card: Card, start: int, seconds: float, on_step: Callable[[int, dict[str, Any]], None], block: int = 1
) -> None:
    """Train on from checkpoint `start`. A checkpoint falls only between blocks, where resuming is exact."""
    folder = Path(trainer.args.output_dir)
    saved_step, saved_at = start, time.monotonic()

    def save() -> None:
        nonlocal saved_step, saved_at
        step = trainer.state.global_step
        if step > saved_step and step % block == 0:
            if ranks.index() == 0:
                try:
                    trainer.save_checkpoint()
                    card.save(checkpoints.path(folder, step))
                    checkpoints.seal(folder, step)
                except Exception as error:  # torch and safetensors each report a full disk in their own way
                    raise RewardlineError(
                        f"The checkpoint of step {step} cannot be written to {folder}: {error}. If the disk is full, "
                        f"free some space; the same command then goes on from step {saved_step}."
                    ) from None
            saved_step, saved_at = step, time.monotonic()

    class Steps(TrainerCallback):
        def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
            if "loss" in logs:
                on_step(state.global_step, logs | trainer.measured)
                if state.global_step == state.max_steps or time.monotonic() - saved_at >= seconds:
                    save()

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Steps())
    # TRL's warnings are about options that Rewardline sets, and rollouts that it has already reported.
    logging.getLogger("trl").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    if start:
        log.info("Resuming from checkpoint-%d.", start)
    with interrupt.held():
        try:
            trainer.train(resume_from_checkpoint=str(checkpoints.path(folder, start)) if start else None)
        except BaseException:
            if trainer.is_between_updates:
                save()
            if saved_step and ranks.index() == 0:
                log.warning("Stopped. The newest checkpoint is %s.", checkpoints.path(folder, saved_step))
            raise
