"""The evidence for a promotion: who solved which of the held-out problems.

As a program, it has one adapter answer the test problems.
"""

import shutil
import sys
from pathlib import Path

from rewardline import console, layout, opened, processes
from rewardline.card import Card, weights_digest
from rewardline.errors import RewardlineError
from rewardline.evaluation.gate import Decision, Outcomes, gate
from rewardline.pipeline import configure
from rewardline.records import evaluations
from rewardline.records.exposure import Exposure
from rewardline.stages import evaluate, inputs
from rewardline.stages.context import Context
from rewardline.storage import content_digest, read_if_present, read_record, write_record
from rewardline.tasks.carried import Carried
from rewardline.tasks.identity import fingerprint
from rewardline.types import digest

# Its settings say how problems are answered and graded, and nothing of how an adapter was trained.
STAGE = "evaluate@cot"
FAILURE = "failure.json"
WAY_OUT = "`rewardline promote --rollback` retires it, and tracking.registered_model starts a new line of champions."


def decide(candidate: Path, champion: Path | None, current_arms: list[str]) -> Decision:
    """`current_arms` are the workspace's evaluations that are up to date."""
    context = Context.load(STAGE)
    problems = {example.id: fingerprint(example) for example in evaluate.problems(context, "test")}
    evaluate.check_same_task(Card.load_usable(candidate), context.params.task, "The candidate")
    met = Exposure.load(candidate)
    unseen = [key for key, problem in problems.items() if not met.has_met(problem)]
    if not unseen:
        raise RewardlineError("The candidate was trained or chosen on every test problem. Add new test problems.")
    to_beat = None
    if champion:
        try:
            evaluate.check_same_task(Card.load_usable(champion), context.params.task, "It")
            met = Exposure.load(champion)
            unseen = [key for key in unseen if not met.was_trained_on(problems[key])]
            if not unseen:
                raise RewardlineError("No test problem is known to be new to it. Add new test problems.")
            to_beat = _outcomes(champion, context, current_arms)
        except RewardlineError as error:
            raise RewardlineError(f"The champion cannot be compared with. {error}\nOr {WAY_OUT}") from None
    solved = _outcomes(candidate, context, current_arms)
    baselines = [arm for arm in layout.BASELINES if arm in current_arms]
    return gate(
        {key: solved[key] for key in unseen},
        {arm: evaluations.outcomes(layout.EVALUATIONS / arm, "test") for arm in baselines},
        to_beat,
    )


def check_grader() -> None:
    """What grades the champion now must be what graded the others."""
    record = read_record(layout.settings_file(STAGE))
    if record["code"] != configure.code_digest(STAGE):
        raise RewardlineError("Rewardline's code changed after the evaluation. Run again.")
    for path, content in record.get("inputs", {}).items():
        if content != opened.content(Path(path)):
            raise RewardlineError(f"{path} changed after the evaluation began. Run again.")


def _outcomes(weights: Path, context: Context, current_arms: list[str]) -> Outcomes:
    """It answers the test problems only if it has not already, under all the same conditions."""
    own = weights_digest(weights)
    for arm, summary in evaluations.summaries().items():
        if arm in current_arms and arm != "champion" and summary["weights"] == own:
            return evaluations.outcomes(layout.EVALUATIONS / arm, "test")
    conditions = [context.record, inputs.declared(STAGE), content_digest(layout.SPLITS / "test.jsonl")]
    folder = layout.state("judged", digest([own, Carried.load(weights).model_dump(), conditions]))
    if not (folder / evaluations.SUMMARY).exists() or opened.changed(folder / opened.LOG):
        shutil.rmtree(folder, ignore_errors=True)
        child = processes.start_module("rewardline.pipeline.judging", str(weights), str(folder))
        try:
            if child.wait():
                reason = read_if_present(folder / FAILURE).get("error", "Its process died.")
                raise RewardlineError(f"It could not answer the test problems. {reason}")
        finally:
            processes.stop(child)
    return evaluations.outcomes(folder, "test")


def _answer(weights: Path, folder: Path) -> None:
    context = Context.load(STAGE)
    greedy = context.params.evaluate.model_copy(update={"samples": 0})
    context.params = context.params.model_copy(update={"evaluate": greedy})
    opened.begin(folder / opened.LOG)
    try:
        evaluate.evaluate(context, "the adapter", weights, evaluate.problems(context, "test"), [], folder)
    except Exception as error:
        write_record(folder / FAILURE, {"error": console.explain(error)})
        sys.exit(1)


if __name__ == "__main__":
    processes.tether()
    with console.reporting():
        _answer(Path(sys.argv[1]), Path(sys.argv[2]))
