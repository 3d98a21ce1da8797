"""The `evaluate` stages, one per arm."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from rewardline import layout
from rewardline.card import Card, weights_digest
from rewardline.config.schema import Turns
from rewardline.errors import RewardlineError
from rewardline.records import episodes
from rewardline.records.evaluations import SUMMARY
from rewardline.records.examples import read_examples
from rewardline.records.exposure import Exposure
from rewardline.stages.context import Context
from rewardline.storage import write_record
from rewardline.tasks import carried
from rewardline.tasks.identity import fingerprint, sample_examples
from rewardline.tasks.registry import load_task
from rewardline.types import Example, Style

log = logging.getLogger(__name__)


def is_off(context: Context) -> bool:
    return bool(context.record.get("off")) or (
        _arm(context) == "sft" and not Card.load(layout.ADAPTERS / "sft").trained
    )


def skip(context: Context) -> None:
    write_record(layout.EVALUATIONS / _arm(context) / SUMMARY, {})


def run(context: Context) -> None:
    arm = _arm(context)
    weights = layout.ADAPTERS / arm if arm in layout.TRAINED else None
    test, validation = problems(context, "test"), problems(context, "validation")
    if arm == "champion":
        weights = layout.state("models", context.record["weights"])
        exposure = Exposure.load(weights)
        test, validation = (
            [example for example in examples if not exposure.was_trained_on(fingerprint(example))]
            for examples in (test, validation)
        )
        if not test:
            log.warning("The champion was trained on every test problem, so it is left out of the verdict.")
            skip(context)
            return
    evaluate(context, arm, weights, test, validation, layout.EVALUATIONS / arm)


def problems(context: Context, split: str) -> list[Example]:
    """Those that every arm answers."""
    return sample_examples(read_examples(layout.SPLITS / f"{split}.jsonl"), context.params.evaluate.max_samples)


def evaluate(
    context: Context, arm: str, weights: Path | None, test: list[Example], validation: list[Example], output: Path
) -> None:
    """Weights are prompted as they were trained, and graded by the workspace's task."""
    from rewardline.engine import ranks
    from rewardline.evaluation.arms import Arm
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.rollout.episodes import Roller
    from rewardline.rollout.toolbox import Toolbox

    params = context.params
    card = Card(model=params.model, task=params.task, prompt=params.prompt, turns=Turns())
    if weights:
        card = Card.load_usable(weights)
        check_same_task(card, params.task, arm)
    task = load_task(params.task, card.prompt, context.user_code)
    shots = []
    if arm == "few_shot":
        shots = sample_examples(read_examples(layout.SPLITS / "train.jsonl"), params.evaluate.few_shot)
    style: Style = "trained" if weights else "direct" if arm == "direct" else "cot"
    with ExitStack() as stack:
        code = context.user_code
        if weights and (own_code := carried.Carried.load(weights).code):
            task, code = stack.enter_context(carried.task_of(weights, card, task)), own_code
        toolbox = stack.enter_context(closing(Toolbox(card.turns, task, code)))
        chat = Chat(card.model, toolbox.schemas, card.bare_template)
        policy = load_policy(card.model, chat, params.runtime, weights)
        answering = Arm(arm, Roller.alone(policy, task, toolbox), params.evaluate.max_new_tokens, style, shots)
        answers = answering.evaluate(test, validation, params.evaluate, vars(params).get("seed", 0))
    if ranks.index() == 0:
        for name in ("test", "validation", "samples"):
            if rows := getattr(answers, name):
                episodes.write(output / f"{name}.parquet", rows)
        summary = {"figures": answers.figures, "answer_format": answers.answer_format, "machine": policy.machine}
        write_record(output / SUMMARY, summary | {"weights": weights and weights_digest(weights)})


def check_same_task(card: Card, task: str, name: str) -> None:
    if Path(card.task) != Path(task):
        raise RewardlineError(
            f"{name} was trained on the task {card.task}, not {task}. Give each task its own tracking.registered_model."
        )


def _arm(context: Context) -> str:
    return context.name.partition("@")[2]
