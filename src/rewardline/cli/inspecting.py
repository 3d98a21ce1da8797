"""Commands that look at data, rewards and results. None loads a model."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rewardline import console, layout
from rewardline.errors import RewardlineError

if TYPE_CHECKING:
    from rewardline.config.schema import Params

Trial = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Try a setting, without changing params.yaml.")
]
Reward = Annotated[
    list[str] | None, Option("--reward", metavar="NAME", help="Use only these rewards: built-in, or file.py:function.")
]


def grade(file: Path, task: Annotated[str, Option(help="gsm8k, countdown or file.py:Class.")] = "gsm8k") -> None:
    """Grade rows of `completion` with `truth`, or with `nums` and `target`. Prints one JSON line per row."""
    from rewardline.tasks import layouts, tables
    from rewardline.tasks.registry import load_task

    judge = load_task(task)
    needed = {"completion", *(("nums", "target") if task == "countdown" else ("truth",))}
    wanted = " and ".join(sorted(needed))
    for place, row in tables.read_rows(file, lambda keys: needed <= set(keys), wanted):
        cells = {tables.key(name): cell for name, cell in row.items()}
        if not needed <= cells.keys() or not isinstance(cells["completion"], str | int | float):
            raise RewardlineError(f"{place}: the row needs {wanted}, with the completion as text.")
        completion = str(cells.pop("completion"))
        asked = (
            cells
            if task == "countdown"
            else cells | {"question": cells.get("question") or "?", "ground_truth": cells["truth"]}
        )
        result = judge.judge(layouts.to_examples([(place, asked)])[0], completion)
        print(json.dumps({"answer": result.answer, "correct": result.correct}))


def show(
    file: Path,
    column: Annotated[
        list[str] | None, Option(metavar="OURS=YOURS", help="Map a column. The default is data.columns of params.yaml.")
    ] = None,
) -> None:
    """Print each example of a file or folder as the pipeline reads it, one JSON line each."""
    from rewardline.config.loading import load_params, validate
    from rewardline.tasks.layouts import read_examples
    from rewardline.tasks.source import source_files

    columns = load_params().data.columns if layout.PARAMS.exists() and not column else {}
    if column:
        columns = validate(
            {"data": {"source": str(file), "columns": dict(pair.partition("=")[::2] for pair in column)}}, "--column"
        ).data.columns
    for path in (source_files(str(file)) or {}) if file.is_dir() else [file]:
        for example in read_examples(path, columns):
            more = {name: value for name in ("solution", "columns") if (value := getattr(example, name))}
            print(json.dumps({"question": example.question, "answer": example.answer, **more}))


def audit(settings: Trial = None, reward: Reward = None) -> None:
    """Score gold solutions beside known exploits. Fails if an exploit pays."""
    from rewardline.evaluation.audit import audit
    from rewardline.rewards.rubric import Rewards, Rubric
    from rewardline.tasks.registry import load_task
    from rewardline.tasks.source import read_source
    from rewardline.tasks.splits import make_splits

    params = _params(settings, reward)
    task = load_task(params.task, params.prompt)
    examples = make_splits(task, read_source(task, params.data), params.data)[0]["train"]
    with closing(Rubric(Rewards.of(params), params.scoring)) as rubric:
        result = audit(rubric, task, examples)
    print(f"Mean rewards over {result.examples} training examples:\n\n{console.table(result.rows())}\n", flush=True)
    for warning in result.warnings():
        print(f"{warning}\n", flush=True)
    result.enforce(params.audit)
    print("No exploit pays" + (", beyond those in audit.allow." if result.faults else "."))


def rescore(
    records: Annotated[Path, Argument(help="A run's GRPO records.")] = layout.RECORDS / "grpo",
    settings: Trial = None,
    reward: Reward = None,
    flips: Annotated[int, Option(min=0, help="How many of the largest flips to print.")] = 3,
) -> None:
    """Score a finished run's rollouts under the present rewards, and show which rankings flip."""
    from rewardline.evaluation.rescore import rescore
    from rewardline.records import episodes
    from rewardline.rewards.rubric import Rewards, Rubric
    from rewardline.tasks.registry import load_task

    params, files = _params(settings, reward), episodes.step_files(records / episodes.ROLLOUTS)
    if not files:
        raise RewardlineError(f"{records} holds no rollouts. Run `rewardline run`, or `dvc pull`.")
    with closing(Rubric(Rewards.of(params), params.scoring)) as rubric:
        result = rescore(files.values(), rubric, load_task(params.task, params.prompt), flips)
    if not result.rollouts:
        raise RewardlineError(f"The rewards failed on every rollout. {result.first_error}")
    means = f"{result.old_sum / result.rollouts:.3f} then, {result.new_sum / result.rollouts:.3f} now"
    print(f"{result.rollouts} rollouts in {result.groups} groups. Mean reward: {means}.\n")
    print(
        console.table(
            [
                ["ranking", "groups", "share"],
                *([kind, n, f"{n / result.groups:.1%}"] for kind, n in result.changes.items()),
            ]
        )
    )
    if result.failed:
        print(
            console.printable(f"\nThe rewards failed on {result.failed} rollouts, left out here. {result.first_error}")
        )
    for flip in result.flips:
        print(console.printable(f"\nStep {flip['is_higher']['step']}: {flip['is_higher']['question'][:200]}"))
        for label, row in (("was higher", flip["was_higher"]), ("is higher", flip["is_higher"])):
            verdict = "right" if row["solved"] else "wrong"
            print(f"  {label} ({row['reward']:.3g} → {row['new']:.3g}, {verdict}): {row['completion'][-160:]!r}")


def report() -> None:
    """Print the report's path. During a run, first write one from the rollouts so far."""
    from rewardline.config.loading import load_params
    from rewardline.records import metrics
    from rewardline.report.page import write_report
    from rewardline.tracking.journal import Journal

    load_params()
    journal = Journal.unfinished()
    grpo = journal.records("grpo") if journal else None
    if journal and grpo:
        steps = len(metrics.read(grpo / metrics.TRAINING))
        sentence = f"No verdict yet: GRPO has made {steps} of {journal.read()['params']['grpo.max_steps']} steps."
        verdict = {"sentence": sentence, "notes": list(filter(None, [journal.read().get("error")]))}
        write_report(path := layout.state("report.html"), verdict, layout.RECORDS / "sft", grpo, None)
    elif not (path := layout.REPORT.resolve()).exists():
        raise RewardlineError("There is nothing to report yet: GRPO has not started here.")
    print(path)


def compare(
    a: Annotated[str, Argument(help="An MLflow run's name or id, or `previous` or `latest`.")],
    b: Annotated[str, Argument(help="The run to judge against the first.")],
) -> None:
    """Print two runs' differing settings, and the paired verdict on their GRPO adapters."""
    import tempfile

    from rewardline.config.loading import load_params
    from rewardline.evaluation.rescore import regrade
    from rewardline.evaluation.statistics import paired
    from rewardline.evaluation.verdict import describe
    from rewardline.records.evaluations import outcomes
    from rewardline.tasks.registry import load_task
    from rewardline.tracking.runs import fetch_run

    params = load_params()
    experiment = params.tracking.experiment
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (fetch_run(experiment, name, Path(scratch, side)) for side, name in (("a", a), ("b", b)))
        before, after = (
            run.params | {"rewards in force": run.tags.get("rewardline.reward_versions", "")} for run in (old, new)
        )
        differing = [
            [key, before.get(key, ""), after.get(key, "")]
            for key in sorted(before | after)
            if before.get(key) != after.get(key)
        ]
        print(
            console.table([["setting", old.name, new.name], *differing]) if differing else "The settings are the same."
        )
        print()
        read = outcomes
        if old.grader != new.grader:
            if {Path(run.grader["task"]) for run in (old, new)} != {Path(params.task)}:
                raise RewardlineError(f"Their graders differ, and not both runs are of this task, {params.task}.")
            print("Their graders differ, so the answers of both are graded again, by today's.")
            read = partial(regrade, task=load_task(params.task, params.prompt))
        for split in ("validation", "test"):
            pair = paired(*(read(run.evaluations / "grpo", split) for run in (new, old)))
            print(
                console.printable(
                    f"On {pair.problems} {split} problems, {new.name} is {describe(pair)} {old.name}: {pair}."
                )
            )


def _params(settings: list[str] | None, rewards: list[str] | None) -> "Params":
    from rewardline.config.assignments import parse_assignments
    from rewardline.config.loading import parse_value, validate, with_settings

    changes: dict[str, Any] = {"rewards": dict.fromkeys(rewards, 1.0)} if rewards else {}
    return validate(
        parse_value(with_settings(layout.PARAMS, changes | parse_assignments(settings or [])), "params.yaml")
    )
