"""The `grpo` stage."""

import copy
import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rewardline import layout
from rewardline.card import Card
from rewardline.config.loading import load_params
from rewardline.config.schema import Lora
from rewardline.engine import ranks
from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat
from rewardline.policy.model import Policy, load_policy
from rewardline.records import exposure, work
from rewardline.records.examples import read_examples
from rewardline.rewards import live
from rewardline.rewards.rubric import Rewards
from rewardline.rollout.episodes import Roller
from rewardline.rollout.toolbox import Toolbox
from rewardline.stages import inputs
from rewardline.stages.context import Context
from rewardline.storage import content_digest, read_if_present, write_record
from rewardline.training import checkpoints
from rewardline.training.grpo import GrpoJob, GrpoRun
from rewardline.training.rewarding import audited_rubric
from rewardline.training.start import choose_start
from rewardline.types import digest

SFT = layout.ADAPTERS / "sft"
TRAIN, VALIDATION = layout.SPLITS / "train.jsonl", layout.SPLITS / "validation.jsonl"
log = logging.getLogger(__name__)


def run(context: Context) -> None:
    params, task, rewards = context.params, context.task(), Rewards.from_record(context.record["rewards"])
    uses_sft = params.grpo.start != "base" or params.sft.min_accuracy is not None
    if uses_sft and not Card.load(SFT).trained:
        if params.sft.min_accuracy is not None or params.grpo.start == "sft":
            setting = "grpo.start" if params.sft.min_accuracy is None else "sft.min_accuracy"
            raise RewardlineError(f"{setting} has no effect: the data has no worked solutions, so there is no SFT.")
        uses_sft = False
    folder = ranks.on_first(lambda: _work_folder(context, rewards, uses_sft))
    context.enter(folder)
    replay, train, validation = context.record.get("replay"), read_examples(TRAIN), read_examples(VALIDATION)
    with closing(Toolbox(params.turns, task, context.user_code)) as toolbox:
        chat = Chat(params.model, toolbox.schemas)

        def load(start: str, lora: Lora | None = None) -> Policy:
            return load_policy(params.model, chat, params.runtime, SFT if start == "sft" else None, lora, params.seed)

        def roller(start: str) -> Roller:
            return Roller.alone(load(start), task, toolbox)

        watch = _watcher(context) if context.name == "grpo" and not replay else None
        with closing(audited_rubric(rewards, params, task, train, chat.encode, folder, replay, watch)) as rubric:
            origin = choose_start(roller, validation, params, context.card(), folder) if uses_sft else {"start": "base"}
            policy, card = load(origin["start"], params.lora), context.card(stage=context.name, **origin)
            job = GrpoJob(params, policy, task, toolbox, train, validation, rubric, card, folder)
            GrpoRun(job).run(layout.ADAPTERS / context.name)
    if ranks.index() == 0:
        start = SFT if origin["start"] == "sft" else Path(layout.locate(params.model.name))
        exposure.record(layout.ADAPTERS / context.name, start, train, validation)
        work.publish(folder, layout.RECORDS / context.name)
        versions = read_if_present(folder / live.FILE)["versions"]
        if len(versions) > 1 and not replay:
            # DVC hashes a stage's inputs after it ran. So neither dvc.lock nor the run cache will ever offer this
            # adapter for settings with one version of the rewards.
            write_record(layout.settings_file("grpo"), context.record | {"steered": versions})
            log.warning(
                "This run was steered, so the next one trains anew on the rewards in params.yaml. "
                "To repeat it instead, copy %s and name the copy in grpo.replay.",
                layout.RECORDS / "grpo" / live.FILE,
            )


def _watcher(context: Context) -> Callable[[], Rewards]:
    """The rewards as `params.yaml` and the user's files now have them. Other edits wait for the next run."""
    last: list = [None, None]

    def watch() -> Rewards:
        if (text := layout.PARAMS.read_bytes()) != last[0]:
            last[:] = text, load_params().model_copy(update={"turns": context.params.turns})
        return Rewards.of(last[1])

    return watch


def _work_folder(context: Context, rewards: Rewards, uses_sft: bool) -> Path:
    """The folder of the run that this one goes on from, or an empty one."""
    settings, record = context.params.grpo, copy.deepcopy(context.record)
    # Left out: what only decides when to stop, and the rewards, which a run's own history is compared with.
    del record["rewards"], record["rewards_digest"], record["settings"]["sft"], record["settings"]["grpo"]["guards"]
    del record["settings"]["scoring"]["max_failed_share"]
    record.pop("inputs", None)  # each folder's own log has those
    if settings.schedule == "constant":
        del record["settings"]["grpo"]["max_steps"]
    files = [*map(content_digest, (TRAIN, VALIDATION)), uses_sft and content_digest(SFT)]
    key = digest([record, files, inputs.declared(context.name)])
    for folder in work.folders(context.name, f"{key}-*"):
        history = read_if_present(folder / live.FILE)
        reached = max(checkpoints.steps(folder), default=0)
        goes_on = reached <= settings.max_steps
        if work.status(folder) == "delivered":
            goes_on = reached < settings.max_steps and (len(history["versions"]) == 1 or bool(settings.replay))
        if goes_on and live.ends_with(history, rewards.digest) and work.inputs_hold(folder):
            return work.claim(context.name, folder.name, resume=True)
    return work.claim(context.name, f"{key}-{rewards.digest[:8]}", resume=False)
