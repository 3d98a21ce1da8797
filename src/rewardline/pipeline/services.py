"""What keeps running until it is stopped: the schedule, and the two user interfaces."""

import json
import os
import runpy
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rewardline import interrupt, layout, privacy, processes
from rewardline.config.loading import load_params
from rewardline.errors import RewardlineError
from rewardline.network import answers, listen
from rewardline.pipeline import dead_runs, leftovers
from rewardline.pipeline.prefect_server import START_SECONDS, prefect_api
from rewardline.storage import read_if_present, write_record
from rewardline.tracking import store
from rewardline.tracking.sync import sync_pending

MOST_FLOW_PROCESSES = 2
"""One that runs and one that is being dropped: after an outage, all the missed runs come due at once."""


def schedule(cron: str, timezone: str, port: int) -> None:
    load_params()
    interrupt.install()
    leftovers.discard_torn_records()
    sync_pending()
    with prefect_api(lasting=True, port=port) as url, _is_only_scheduler() as alone:
        from rewardline.pipeline.flows import deployment_options, pipeline

        options = deployment_options(layout.home(), cron, timezone)
        dead_runs.settle(0 if alone else dead_runs.STARTING_SECONDS)
        dead_runs.keep_settling()
        if alone:
            _pause_former_deployment(options["name"])
        print(
            f"Serving rewardline/{options['name']} at {cron!r} ({timezone}) on {privacy.without_logins(url)}",
            flush=True,
        )
        os.environ["REWARDLINE_SCHEDULER"] = json.dumps(processes.identify())  # its runs end when it does
        options["global_limit"] = options.pop("concurrency_limit")
        pipeline.serve(limit=MOST_FLOW_PROCESSES, print_starting_message=False, **options)


@contextmanager
def _is_only_scheduler() -> Iterator[bool]:
    held = FileLock(layout.state("schedule.lock"), timeout=0)
    with suppress(Timeout):
        held.acquire()
    try:
        yield held.is_locked
    finally:
        held.release()


def _pause_former_deployment(name: str) -> None:
    """A deployment is named after its folder. After a move, the old one would go on scheduling runs for nobody."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    path = layout.state("deployment.json")
    former = read_if_present(path)
    if former and former["name"] != name and not Path(former["workspace"], layout.PARAMS).exists():
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            client.pause_deployment(client.read_deployment_by_name(f"{dead_runs.FLOW}/{former['name']}").id)
    write_record(path, {"name": name, "workspace": str(layout.home())})


def ui(mlflow_port: int, prefect_port: int, browser: bool) -> None:
    load_params()
    interrupt.install()
    leftovers.discard_torn_records()
    sync_pending()
    with ExitStack() as stack:
        mlflow_url, server = privacy.without_logins(store.uri()), None
        if not mlflow_url.startswith("http"):
            with store.connected():  # creates the store, if no run has yet
                mlflow_url, server = _start_mlflow(mlflow_port)
            stack.callback(processes.stop, server)
        prefect_url = privacy.without_logins(
            stack.enter_context(prefect_api(lasting=True, port=prefect_port)).removesuffix("/api")
        )
        dead_runs.settle()
        dead_runs.keep_settling()
        if server:
            _wait_for(mlflow_url, server)
        print(f"MLflow:  {mlflow_url}\nPrefect: {prefect_url}\nCtrl-C stops them.", flush=True)
        for url in (mlflow_url, prefect_url) if browser else ():
            webbrowser.open(url)
        while server is None or server.poll() is None:
            time.sleep(1)
        raise RewardlineError(f"MLflow's server ended. See {layout.state('mlflow.log')}.")


def _start_mlflow(port: int) -> tuple[str, subprocess.Popen[str]]:
    with listen("127.0.0.1", port, "MLflow") as probe:
        port = probe.getsockname()[1]
    # The address goes through the environment: a command line is visible to every user.
    env = {"MLFLOW_BACKEND_STORE_URI": store.uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    options += ["--default-artifact-root", layout.state("artifacts").as_uri()]
    with layout.state("mlflow.log").open("w") as output:
        server = processes.start_module(
            "rewardline.pipeline.services", "server", *options, env=env, stdout=output, stderr=output
        )
    return f"http://127.0.0.1:{port}", server


def _wait_for(url: str, server: subprocess.Popen[str]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if answers(f"{url}/health", 5):
            return
        time.sleep(0.2)
    raise RewardlineError(f"MLflow's server did not start. See {layout.state('mlflow.log')}.")


if __name__ == "__main__":  # MLflow's own command line, tied to our life
    processes.tether()
    sys.argv[0] = "mlflow"
    runpy.run_module("mlflow", run_name="__main__")
