"""The `format` stage: three clean splits, and each in the SFT and RL layouts."""

import logging
from pathlib import Path

from rewardline import hub, layout
from rewardline.policy.chat import Chat
from rewardline.records import history
from rewardline.records.examples import read_examples, write_examples, write_rows
from rewardline.rollout.demonstrations import rl_row, sft_row, tokenize
from rewardline.rollout.toolbox import Toolbox
from rewardline.stages.context import Context
from rewardline.storage import write_record
from rewardline.tasks.splits import make_splits

CHECKED_AT_ONCE = 512
log = logging.getLogger(__name__)


def run(context: Context) -> None:
    params, task = context.params, context.task()
    raw = {path.stem: read_examples(path) for path in layout.RAW.glob("*.jsonl")}
    known = history.load()
    splits, removed = make_splits(task, raw, params.data, known)
    if not Path(layout.locate(params.model.name)).exists():
        hub.fetch_model(params.model.name, params.model.revision)
    toolbox = Toolbox(params.turns, task, context.user_code)
    chat = Chat(params.model, toolbox.schemas)
    counts = {}
    for split, examples in splits.items():
        demonstrations = [sft_row(example, task, chat, toolbox) for example in examples if example.solution]
        for at in range(0, len(demonstrations), CHECKED_AT_ONCE):
            # An example that is too long fails here, not in the middle of training.
            tokenize(demonstrations[at : at + CHECKED_AT_ONCE], chat)
        write_examples(layout.SPLITS / f"{split}.jsonl", examples)
        write_rows(layout.SFT_ROWS / f"{split}.jsonl", demonstrations)
        write_rows(layout.RL_ROWS / f"{split}.jsonl", (rl_row(example, task, chat) for example in examples))
        counts[split] = {"examples": len(examples), "with_solution": len(demonstrations)}
        log.info("%s: %d examples, %d with a worked solution", split, len(examples), len(demonstrations))
    for reason, count in removed.items():
        log.info("Removed %d %s.", count, reason)
    write_record(layout.SPLITS / "counts.json", {"splits": counts, "removed": removed})
    history.save(known)
