"""Commands that make and run a workspace."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rewardline import console, layout
from rewardline.errors import RewardlineError

Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Write a setting into params.yaml first.")
]
Port = Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any free one.")]


def init(
    folder: Annotated[Path, Argument(metavar="DIR")],
    preset: Annotated[str, Option(help="gsm8k, gsm8k-cpu, countdown, countdown-cpu or smoke.")] = "gsm8k",
) -> None:
    """Make a workspace."""
    from rewardline.pipeline import workspace

    workspace.init(folder, preset)
    print(f"Made {folder} from the {preset} preset. Edit params.yaml there, then: rewardline run")


def run(
    settings: Settings = None,
    promote: Annotated[bool, Option(help="Register the adapters and offer the better one as champion.")] = True,
    push: Annotated[bool, Option(help="Push to the default DVC remote, if there is one.")] = False,
) -> None:
    """Run the stages that are out of date, as a Prefect flow."""
    from rewardline import interrupt
    from rewardline.config.assignments import parse_assignments
    from rewardline.pipeline import edits, lock
    from rewardline.pipeline.prefect_server import prefect_api
    from rewardline.storage import write_text

    parsed = parse_assignments(settings or [])
    edits.checked(parsed)  # a typo fails before Prefect starts
    interrupt.install()
    with lock.running(), prefect_api():
        from prefect.exceptions import TerminationSignal

        from rewardline.pipeline.flows import pipeline

        if parsed:  # not as the flow's parameter: Prefect takes only JSON, and resolves references in it
            write_text(layout.PARAMS, edits.checked(parsed))
        try:
            pipeline(promote=promote, push=push)
        except TerminationSignal:
            raise KeyboardInterrupt from None


def status() -> None:
    """Say what is running, or what would run and why."""
    from rewardline.pipeline import leftovers, status

    leftovers.discard_torn_records()
    print(console.printable("\n".join(status.status())))


def schedule(
    cron: Annotated[str, Option(help='Such as "0 2 * * *".')],
    timezone: Annotated[str, Option(help="Such as Europe/Paris.")] = "UTC",
    port: Port = 4200,
) -> None:
    """Run on a schedule, until stopped. Uses PREFECT_API_URL, or starts a Prefect server."""
    from rewardline.pipeline import services

    services.schedule(cron, timezone, port)


def sweep(
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="A setting and the values to try.")] = None,
    seeds: Annotated[str, Option(metavar="A,B", help="Values of grpo.seed to run each cell with.")] = "",
) -> None:
    """Run a grid and several seeds as DVC experiments, and rank them on validation."""
    from rewardline import interrupt
    from rewardline.pipeline import sweep

    listed = [seed.strip() for seed in seeds.split(",") if seed.strip()]
    if not all(seed.isdigit() for seed in listed) or not (grid or listed):
        raise RewardlineError("Give --grid KEY=A,B, or --seeds as whole numbers such as 0,1,2, or both.")
    interrupt.install()
    cells = sweep.sweep(grid or [], list(dict.fromkeys(map(int, listed))))
    print(console.table(sweep.rows(cells)))
    print(
        "\nMeans ± the standard deviation across seeds. `dvc exp apply NAME` brings an experiment into the workspace."
    )
    raise typer.Exit(any(cell.failed for cell in cells))


def ui(
    mlflow_port: Port = 5000,
    prefect_port: Port = 4200,
    browser: Annotated[bool, Option(help="Open both in a browser.")] = True,
) -> None:
    """Serve MLflow and Prefect on this workspace's stores, until stopped."""
    from rewardline.pipeline import services

    services.ui(mlflow_port, prefect_port, browser)


def join(
    host: Annotated[int, Argument(min=1, help="This host's number; the one that runs the pipeline is 0.")],
) -> None:
    """Lend this host to runs with runtime.hosts above 1, until stopped."""
    from rewardline import interrupt
    from rewardline.config.loading import load_params
    from rewardline.pipeline import parallel

    load_params()
    interrupt.install()
    parallel.join(host)


def sync() -> None:
    """Send MLflow the runs that it missed while it was down."""
    from rewardline.config.loading import load_params
    from rewardline.pipeline import leftovers
    from rewardline.tracking.sync import sync_pending

    load_params()
    leftovers.discard_torn_records()
    if not sync_pending():
        raise typer.Exit(1)
    print("MLflow has every run.")


def stage(name: str) -> None:
    """Run one stage. This is what dvc.yaml calls."""
    from rewardline.pipeline.stage import run_stage

    run_stage(name)
    sys.stdout.flush()
    os._exit(0)  # all is written and closed, and taking torch apart would cost every stage a second
