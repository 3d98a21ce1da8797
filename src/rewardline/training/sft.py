"""The SFT warm start."""

import math
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import SFTConfig

from rewardline.card import Card
from rewardline.config.schema import Params
from rewardline.engine import ranks
from rewardline.policy.model import Policy
from rewardline.records import metrics
from rewardline.records.progress import Progress
from rewardline.training import loop
from rewardline.training.trl_trainers import PackedSFTTrainer

LOGGED = ("loss", "grad_norm", "learning_rate", "examples_per_second")


def train_sft(policy: Policy, examples: list[dict[str, list[int]]], params: Params, card: Card, folder: Path) -> None:
    """Train the policy on tokenised examples. `folder` gets the checkpoints and the curve, and is resumed from."""
    settings = params.sft
    steps = math.ceil(settings.epochs * math.ceil(len(examples) / settings.batch_size))
    options = loop.arguments(policy, settings, folder, params.seed)
    config = SFTConfig(
        **options | {"warmup_steps": min(settings.warmup_steps, steps // 2)},
        max_steps=steps,
        per_device_train_batch_size=settings.batch_size // ranks.count(),
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = PackedSFTTrainer(
        policy.model, config, train_dataset=Dataset.from_list(examples), processing_class=policy.chat.tokenizer
    )
    longest = max(len(example["input_ids"]) for example in examples)
    loop.equip(trainer, policy, int(0.8 * loop.spare_memory(policy)), longest, "Remove the longest examples")
    start = ranks.on_first(lambda: loop.rewind(folder))
    progress = Progress("sft", steps, start)

    def on_step(step: int, logs: dict[str, Any]) -> None:
        if ranks.index() == 0:
            metrics.append(folder / metrics.TRAINING, step, {name: logs.get(name) for name in LOGGED})
            progress.update(step, f"loss {logs['loss']:.3f}")

    loop.train(trainer, card, start, params.runtime.checkpoint_seconds, on_step)
