"""The `sft` stage."""

import logging

from rewardline import layout
from rewardline.records import metrics, work
from rewardline.records.examples import read_rows
from rewardline.stages.context import Context
from rewardline.storage import content_digest
from rewardline.types import digest

ROWS = layout.SFT_ROWS / "train.jsonl"
log = logging.getLogger(__name__)


def is_off(context: Context) -> bool:
    return not context.params.sft.enabled or not ROWS.stat().st_size


def skip(context: Context) -> None:
    reason = "the data has no worked solutions" if context.params.sft.enabled else "sft.enabled is false"
    log.info("No SFT, because %s. GRPO starts from the base model.", reason)
    context.card(stage="sft").model_copy(update={"trained": False}).save(layout.ADAPTERS / "sft")
    metrics.write(layout.RECORDS / "sft" / metrics.TRAINING, [])


def run(context: Context) -> None:
    from rewardline.engine import ranks
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.training.sft import train_sft

    params, card = context.params, context.card(stage="sft")
    key = digest([context.record, content_digest(ROWS)])
    resume = work.status(layout.state("checkpoints", "sft", key)) != "delivered"
    folder = ranks.on_first(lambda: work.claim("sft", key, resume))
    context.announce(folder)
    policy = load_policy(params.model, Chat(params.model), params.runtime, train=params.lora, seed=params.seed)
    train_sft(policy, read_rows(ROWS), params.sft, card, folder, params.seed, params.runtime.checkpoint_seconds)
    if ranks.index() == 0:
        policy.save(layout.ADAPTERS / "sft", card)
        work.publish(folder, layout.RECORDS / "sft")
