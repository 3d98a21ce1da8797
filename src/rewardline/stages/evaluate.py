"""The `evaluate` stages, one per arm."""

from contextlib import closing
from pathlib import Path

from rewardline import layout
from rewardline.card import Card, weights_digest
from rewardline.config.schema import Turns
from rewardline.errors import RewardlineError
from rewardline.records import episodes
from rewardline.records.evaluations import SUMMARY
from rewardline.records.examples import read_examples
from rewardline.stages.context import Context
from rewardline.storage import content_digest, write_record
from rewardline.tasks.registry import load_task
from rewardline.types import Example, Style, digest


def is_off(context: Context) -> bool:
    return bool(context.record.get("off")) or (
        _arm(context) == "sft" and not Card.load(layout.ADAPTERS / "sft").trained
    )


def skip(context: Context) -> None:
    write_record(layout.EVALUATIONS / _arm(context) / SUMMARY, {})


def run(context: Context) -> None:
    arm = _arm(context)
    weights = layout.ADAPTERS / arm if arm in layout.TRAINED else None
    if arm == "champion":
        weights = layout.state("models", context.record["weights"])
    test = read_examples(layout.SPLITS / "test.jsonl")[: context.params.evaluate.max_samples]
    evaluate(context, arm, weights, test, layout.EVALUATIONS / arm)


def basis(context: Context) -> str:
    """Two validation results can be compared when this is the same."""
    problems = content_digest(layout.SPLITS / "validation.jsonl")
    task_file = context.user_code.get(context.params.task.rpartition(":")[0])
    settings = context.params.evaluate
    return digest([problems, context.params.task, task_file, settings.max_new_tokens, settings.max_samples])


def evaluate(context: Context, arm: str, weights: Path | None, test: list[Example], output: Path) -> None:
    """Weights are prompted as their card says, and graded by the workspace's task."""
    from rewardline.engine import ranks
    from rewardline.evaluation.arms import Arm
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.rollout.episodes import Roller
    from rewardline.rollout.toolbox import Toolbox

    params = context.params
    card = (
        Card.load(weights)
        if weights
        else Card(model=params.model, task=params.task, prompt=params.prompt, turns=Turns())
    )
    if card.task != params.task:
        raise RewardlineError(
            f"{arm} was trained on the task {card.task}, not {params.task}. Set tracking.registered_model."
        )
    task = load_task(params.task, card.prompt, context.user_code)
    shots = []
    if arm == "few_shot":
        shots = read_examples(layout.SPLITS / "train.jsonl")[: params.evaluate.few_shot]
    style: Style = "trained" if weights else "direct" if arm == "direct" else "cot"
    with closing(Toolbox(card.turns, task, context.user_code)) as toolbox:
        policy = load_policy(card.model, Chat(card.model, toolbox.schemas), params.runtime, weights)
        answering = Arm(arm, Roller.alone(policy, task, toolbox), params.evaluate.max_new_tokens, style, shots)
        validation = read_examples(layout.SPLITS / "validation.jsonl")[: params.evaluate.max_samples]
        answers = answering.evaluate(test, validation, params.evaluate, vars(params).get("seed", 0))
    if ranks.index() == 0:
        for name in ("test", "validation", "samples"):
            if rows := getattr(answers, name):
                episodes.write(output / f"{name}.parquet", rows)
        summary = {"figures": answers.figures, "answer_format": answers.answer_format, "basis": basis(context)}
        write_record(output / SUMMARY, summary | {"weights": weights and weights_digest(weights)})


def _arm(context: Context) -> str:
    return context.name.partition("@")[2]
