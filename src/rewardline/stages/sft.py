"""The `sft` stage."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path

from rewardline import layout
from rewardline.records import exposure, metrics, work
from rewardline.records.examples import read_examples, read_rows
from rewardline.stages import inputs
from rewardline.stages.context import Context
from rewardline.storage import content_digest, write_record
from rewardline.tasks.identity import sample_examples
from rewardline.types import digest

log = logging.getLogger(__name__)


def is_off(context: Context) -> bool:
    return not context.params.sft.enabled or not _source(context).stat().st_size


def skip(context: Context) -> None:
    reason = "the data has no worked solutions" if context.params.sft.enabled else "sft.enabled is false"
    log.info("No SFT, because %s. GRPO starts from the base model.", reason)
    context.leave_untrained()


def run(context: Context) -> None:
    from rewardline.engine import ranks
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.rollout.demonstrations import tokenize
    from rewardline.rollout.toolbox import Toolbox
    from rewardline.training.rejection import own_answers
    from rewardline.training.sft import train_sft

    params, card = context.params, context.card(stage="sft")
    folder = ranks.on_first(lambda: _work_folder(context))
    context.enter(folder)
    train = read_examples(layout.SPLITS / "train.jsonl")
    load = partial(load_policy, params.model, runtime=params.runtime, train=params.lora, seed=params.seed)
    if params.sft.source == "sampled":
        with closing(Toolbox(params.turns, task := context.task(), context.user_code)) as toolbox:
            policy = load(Chat(params.model, toolbox.schemas))
            examples = own_answers(policy, task, toolbox, train, params, folder)
    else:
        policy = load(Chat(params.model))
        worked = [example for example in train if example.solution]
        chosen = {example.id for example in sample_examples(worked, params.sft.max_samples)}
        rows = [row for example, row in zip(worked, read_rows(_source(context)), strict=True) if example.id in chosen]
        examples = tokenize(rows, policy.chat)
    train_sft(policy, examples, params, card, folder)
    if ranks.index() == 0:
        policy.save(layout.ADAPTERS / "sft", card)
        base = Path(layout.locate(params.model.name))
        exposure.record(layout.ADAPTERS / "sft", base, train)
        write_record(folder / metrics.MACHINE, policy.machine)
        work.publish(folder, layout.RECORDS / "sft")


def _work_folder(context: Context) -> Path:
    record = {name: value for name, value in context.record.items() if name != "inputs"}  # the folder's log has those
    key = digest([record, content_digest(_source(context)), inputs.declared("sft")])
    folder = layout.state("checkpoints", "sft", key)
    return work.claim("sft", key, resume=work.status(folder) != "delivered" and work.inputs_hold(folder))


def _source(context: Context) -> Path:
    return (layout.SPLITS if context.params.sft.source == "sampled" else layout.SFT_ROWS) / "train.jsonl"
