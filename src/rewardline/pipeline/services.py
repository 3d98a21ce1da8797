"""What keeps running until it is stopped: the schedule, and the two user interfaces."""

import json
import os
import runpy
import subprocess
import sys
import time
import webbrowser
from contextlib import ExitStack

from rewardline import interrupt, layout, processes
from rewardline.config.loading import load_params
from rewardline.errors import RewardlineError
from rewardline.network import answers, listen
from rewardline.pipeline.prefect_server import START_SECONDS, prefect_api
from rewardline.tracking import store
from rewardline.tracking.sync import sync_pending


def schedule(cron: str, timezone: str, port: int) -> None:
    load_params()
    interrupt.install()
    with prefect_api(lasting=True, port=port) as url:
        from rewardline.pipeline.flows import deployment_options, pipeline

        options = deployment_options(layout.home(), cron, timezone)
        print(f"Serving rewardline/{options['name']} at {cron!r} ({timezone}) on {store.redact(url)}", flush=True)
        os.environ["REWARDLINE_SCHEDULER"] = json.dumps(processes.identify())  # its runs end when it does
        pipeline.serve(global_limit=options.pop("concurrency_limit"), print_starting_message=False, **options)


def ui(mlflow_port: int, prefect_port: int, browser: bool) -> None:
    load_params()
    interrupt.install()
    sync_pending()
    with ExitStack() as stack:
        mlflow_url, server = store.redact(store.uri()), None
        if not mlflow_url.startswith("http"):
            with store.connected():  # creates the store, if no run has yet
                mlflow_url, server = _start_mlflow(mlflow_port)
            stack.callback(processes.stop, server)
        prefect_url = store.redact(
            stack.enter_context(prefect_api(lasting=True, port=prefect_port)).removesuffix("/api")
        )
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
