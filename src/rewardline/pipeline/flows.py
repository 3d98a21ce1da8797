"""The pipeline as a Prefect flow: one task per stage of `dvc.yaml`. DVC decides what runs."""

import contextlib
import logging
import subprocess
import time
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import EntrypointType
from prefect.runtime import deployment
from prefect.states import Completed
from pydantic import JsonValue, ValidationError
from tabulate import tabulate

from rewardline import console, layout, privacy, processes
from rewardline.config.loading import load_params
from rewardline.errors import RewardlineError, UnreachableError
from rewardline.pipeline import admission, edits, graph, lock, promotion, stage, summary
from rewardline.records.progress import duration
from rewardline.storage import read_if_present, write_text
from rewardline.tracking.journal import FAILED, KILLED
from rewardline.tracking.registry import Registry
from rewardline.types import digest

RETRY_SECONDS = [2.0, 8.0]


@flow(name="rewardline", persist_result=False)
def pipeline(
    workspace: Path = Path(), settings: dict[str, JsonValue] | None = None, promote: bool = True, push: bool = False
) -> None:
    """Bring a workspace up to date.

    Args:
        workspace: The folder that holds params.yaml.
        settings: Values to write into params.yaml first, by dotted key.
        promote: Register the adapters, and offer the better one as champion.
        push: Push to the default DVC remote, if there is one.
    """
    started = time.monotonic()
    admission.admit(workspace)
    with contextlib.chdir(workspace):
        edits.checked(settings or {})
        with lock.running():
            admission.clear_up()
            if settings:
                write_text(layout.PARAMS, edits.checked(settings))
            registry = promotion.registry_of(load_params())
            for name in graph.stages():
                # Called directly: a cancellation does not reach a submitted task.
                run_stage.with_options(name=name)(name)
            if not layout.VERDICT.exists():
                return
            graph.commit_outputs("configure")  # a stage may have added to its settings file, which a push must have
            _finish(registry if promote else None, push, started)


def _finish(registry: Registry | None, push: bool, started: float) -> None:
    """Promote, push and give the verdict. A promotion that could not be judged fails the run only after the rest."""
    lines, unjudged = summary.verdict_lines(), None
    try:
        if registry:
            lines.append(promote_adapter(registry))
    except RewardlineError as error:
        # Whoever starts a run by hand reads that MLflow is down. Nobody reads a scheduled run that succeeds.
        if isinstance(error, UnreachableError) and deployment.id is None:
            lines.append(f"Promotion waits for the next run or `rewardline promote`. {error}")
        else:
            unjudged = type(error)(f"The promotion could not be judged. {error}")
    if push:
        push_outputs()
    header, *rows = summary.arm_rows()
    markdown = "\n\n".join([f"**{lines[0]}**", *lines[1:], tabulate(rows, header, "github")])
    create_markdown_artifact(markdown, key="verdict", description=lines[0])
    closing = [*summary.places(), f"Took {duration(time.monotonic() - started)}."]
    _say("\n".join(["", console.table([header, *rows]), "", *lines, "", *closing]))
    if unjudged:
        raise unjudged


def deployment_options(workspace: Path, cron: str | None, timezone: str) -> dict[str, Any]:
    try:
        schedules = [] if cron is None else [CronSchedule(cron=cron, timezone=timezone)]
    except ValidationError as error:
        raise RewardlineError(error.errors()[0]["msg"].removeprefix("Value error, ")[:300]) from None
    return {
        "name": f"{''.join(filter(str.isalnum, workspace.name))}-{digest(str(workspace))[:6]}",
        "schedules": schedules,
        "parameters": {"workspace": str(workspace), "push": True},
        # `admission.admit` keeps runs apart. Naming no limit removes one that the deployment already has.
        "concurrency_limit": None,
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }


def _is_worth_retrying(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, UnreachableError)


_task = task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(RETRY_SECONDS),
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=_is_worth_retrying,
)


@_task
def run_stage(name: str) -> Any:
    if not graph.changes(name):
        _say(f"{name}: up to date")
        return Completed(name="Unchanged")
    _say(f"{name}: {'off' if read_if_present(layout.settings_file(name)).get('off') else 'running'}")
    stage.failure_file().unlink(missing_ok=True)
    child = processes.start_module(
        "rewardline.pipeline.graph", name, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    status, last = KILLED, ""
    try:
        for line in child.stdout or ():
            last = privacy.redact(line.rstrip())
            _say(f"  {last}")
        status = FAILED if child.wait() else ""
    finally:
        if status:
            processes.stop(child)
            failure = read_if_present(stage.failure_file())
            with contextlib.suppress(RewardlineError, OSError):
                stage.close_running(status, failure.get("error", last))
            with contextlib.suppress(RewardlineError, OSError):
                graph.restore(name)
    if status:
        reason = failure.get("error", last).partition("\n")[0].removeprefix("Error: ")
        raise (UnreachableError if failure.get("retry") else RewardlineError)(f"The stage {name} failed. {reason}")
    return None


@task(name="promote", cache_policy=NO_CACHE, persist_result=False)
def promote_adapter(registry: Registry) -> str:
    try:
        return promotion.promote_run(registry)
    except RewardlineError as error:
        raise type(error)(console.explain(error)) from None  # Prefect keeps the message


@task(name="push", cache_policy=NO_CACHE, retries=len(RETRY_SECONDS), retry_delay_seconds=RETRY_SECONDS)
def push_outputs() -> None:
    try:
        if (count := graph.push()) is not None:
            _say(f"push: {count} files")
    except RewardlineError as error:
        raise RewardlineError(privacy.redact(str(error))) from None


def _say(text: str) -> None:
    """To the terminal, and to the run's log in Prefect."""
    print(text := console.printable(text), flush=True)
    get_run_logger().log(logging.INFO, "%s", text)
