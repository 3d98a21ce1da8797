"""The start of a flow run: whether it may go ahead, and what it clears up first."""

import contextlib
import json
import os
from pathlib import Path

import psutil
from prefect import get_client, get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import Abort
from prefect.states import Cancelled

from rewardline import layout, processes
from rewardline.pipeline import dead_runs, leftovers, lock


def admit(workspace: Path) -> None:
    """Mark the run as alive, and drop a deployment's run that comes due while the workspace is in use.

    The workspace's lock decides, since it ends with its process. A slot of Prefect's outlasts a power cut, and then
    keeps every later run from starting.
    """
    if scheduler := os.environ.pop("REWARDLINE_SCHEDULER", None):
        processes.when_any_ends([json.loads(scheduler)], processes.stop_self)
    run = FlowRunContext.get().flow_run
    with contextlib.chdir(workspace), get_client(sync_client=True) as client:
        if not layout.PARAMS.is_file():  # the flow says so, and nothing is written to a folder that is no workspace
            return
        dead_runs.mark(client, run.id)
        if not run.deployment_id:
            return
        try:
            lock.claim(psutil.Process())
        except lock.InUseError as error:
            message = f"The run {run.name} is dropped. {error}"
            print(message, flush=True)
            get_run_logger().warning("%s", message)
            client.set_flow_run_state(run.id, Cancelled(message=message), force=True)
            raise Abort(message) from None


def clear_up() -> None:
    """After runs that died. Only the workspace's owner may call it."""
    leftovers.set_aside_torn_dvc_lock()
    dead_runs.settle()
