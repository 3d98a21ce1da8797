"""Kills, outages, schedules, teams and several processes, against the real thing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load
from support import ROOT, Workspace, free_port, json_lines, wait_until
from test_pipeline import assert_complete

from rewardline.processes import identify
from rewardline.storage import write_record
from rewardline.tracking.registry import Registry
from rewardline.types import digest

# With weight 0 it changes nothing, but holds GRPO at the step that the file `pause` names. Inside the workspace, that
# file would be an input.
PAUSE = """import pathlib, time
def pause(completions, trainer_state, **_):
    while pathlib.Path("../pause").read_text() == str(trainer_state.global_step):
        time.sleep(0.05)
    return [0.0] * len(completions)
"""
TELLING = """import os, keys
def telling(completions, **_):
    print(open("words" + ".txt").read(), keys.JUDGE, os.environ["AWS_SECRET_ACCESS_KEY"])
    return [0.0] * len(completions)
"""


def pausable(workspace, step):
    (workspace / "pausing.py").write_text(PAUSE)
    (workspace / "../pause").write_text(str(step))
    workspace.set(**{"rewards.pausing.py:pause": 0.0, "scoring.timeout": 300.0, "audit.enabled": False})


def fetch(url, body=None, **headers):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **headers})
    for tries_left in range(20, -1, -1):
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
                return json.loads(reply.read() or "null") if "json" in reply.headers["content-type"] else True
        except urllib.error.HTTPError as error:
            if error.code != 503 or not tries_left:  # Prefect's database is busy, and its own client tries again too
                raise
            time.sleep(0.1)
    return None


def answers(url):
    with suppress(OSError):
        return fetch(url)


def test_each_way_of_dying_resumes_to_the_same_bytes(workspace):
    unbroken = workspace.weights()
    deaths = [
        (2, ["rewardline", "run"], lambda run: run.terminate(), 2),
        (4, ["dvc", "repro"], lambda run: os.killpg(run.pid, signal.SIGINT), 4),
        (6, ["rewardline", "run"], lambda run: run.kill(), 6),
        (9, ["dvc", "repro"], lambda run: workspace.stage_process().kill(), 6),
    ]
    for step, command, kill, checkpoint in deaths:
        pausable(workspace, step)
        run = workspace.start(*command)
        wait_until(lambda: workspace.steps_done() == step or run.poll())  # noqa: B023
        family = workspace.processes()
        kill(run)
        assert run.wait(10) != 0
        workspace.wait_until_empty(family)
        assert list(workspace.path.glob(f".rewardline/checkpoints/grpo/*/checkpoint-{checkpoint}/whole.json")), (
            run.output()
        )
        assert workspace.runs()[-1].info.status == "KILLED"
        if step < 9:
            assert workspace.weights() == unbroken, "the last good adapter is put back"

    pausable(workspace, -1)
    assert "Resuming from checkpoint-6" in workspace.dvc("repro")
    assert workspace.weights() == unbroken
    _, resumed = workspace.runs()
    assert_complete(workspace, resumed)
    assert pq.read_table(workspace / "records/grpo/rollouts").num_rows == 12 * 64


def test_a_failure_shows_in_mlflow_and_is_not_retried(workspace):
    workspace.set(grpo__start="sft", audit__enabled=False)
    output = workspace.rewardline("run", "--set", "grpo.max_new_tokens=9000", ok=False)
    assert output.count("grpo: running") == 1 and "Lower grpo.max_new_tokens" in output and "Traceback" not in output
    failed = workspace.runs()[-1]
    assert failed.info.status == "FAILED" and "grpo.max_new_tokens" in failed.data.tags["rewardline.error"]
    assert workspace.weights()


def test_a_hub_that_does_not_answer_is_tried_again(workspace):
    workspace.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    output = workspace.rewardline("run", "--set", "data.source=nobody/nothing", ok=False)
    assert output.count("configure: running") == 3 and "Set data.source to" in output


def cut_the_power(workspace):
    family = workspace.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # none gets to see another die
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: not workspace.processes(), 10)


def task_states(api, run):
    tasks = fetch(f"{api}/task_runs/filter", {"flow_runs": {"id": {"any_": [run]}}})
    return {task["name"].rpartition("-")[0]: task["state_type"] for task in tasks}


def test_a_schedule_survives_a_power_cut_and_can_be_cancelled_but_not_from_another_origin(workspace, request):
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    schedule = ["rewardline", "schedule", "--cron", "0 3 1 6 *", "--timezone", "Europe/Paris", "--port", port]
    workspace.env["PREFECT_RUNNER_POLL_FREQUENCY"] = "1"
    serving = workspace.start(*schedule)
    (deployment,) = wait_until(lambda: answers(f"{api}/health") and fetch(f"{api}/deployments/filter", {}))
    assert deployment["schedules"][0]["schedule"]["timezone"] == "Europe/Paris"
    start = f"{api}/deployments/{deployment['id']}/create_flow_run"
    for headers in ({"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(start, {}, **headers)

    def state(run):
        return fetch(f"{api}/flow_runs/{run}")["state_type"]

    workspace.set(runtime__checkpoint_seconds=0.0)
    pausable(workspace, 4)
    dead = fetch(start, {"parameters": {"settings": {"user.note": "; touch owned $(touch owned)"}}})["id"]
    wait_until(lambda: workspace.steps_done() == 4)
    dropped = fetch(start, {})["id"]
    wait_until(lambda: state(dropped) == "CANCELLED")
    assert "is dropped. This workspace is in use" in serving.output() and "Traceback" not in serving.output()
    wait_until(lambda: task_states(api, dead).get("grpo") == "RUNNING")
    assert state(dead) == "RUNNING" and not (workspace / "owned").exists()
    starting = fetch(start, {"state": {"type": "PENDING"}})["id"]

    cut_the_power(workspace)
    for name in (".rewardline/owner.json", ".rewardline/prefect/server.json", ".dvc/tmp/rwlock", "settings/run.json"):
        (workspace / name).write_text("")
    moved = Workspace(workspace.path.rename(workspace.path.with_name("moved")))
    request.addfinalizer(moved.stop_started)
    moved.env = workspace.env
    serving = moved.start(*schedule)
    wait_until(lambda: answers(f"{api}/health") and len(fetch(f"{api}/deployments/filter", {})) == 2)
    assert (state(dead), state(starting), state(dropped)) == ("CRASHED", "CRASHED", "CANCELLED")
    assert task_states(api, dead)["grpo"] == "CRASHED"
    (deployment,) = [one for one in fetch(f"{api}/deployments/filter", {}) if not one["paused"]]

    (moved / "../pause").write_text("5")
    run = fetch(f"{api}/deployments/{deployment['id']}/create_flow_run", {})["id"]
    wait_until(lambda: moved.steps_done() == 5)
    assert "Resuming from checkpoint-" in serving.output()
    fetch(f"{api}/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    wait_until(lambda: not any("stage" in one.cmdline() for one in moved.processes()), 10)
    wait_until(lambda: state(run) == "CANCELLED")
    assert list(moved.path.glob(".rewardline/checkpoints/grpo/*/checkpoint-5/whole.json"))
    serving.kill()
    wait_until(lambda: not moved.processes(), 10)


def test_the_flow_deploys_to_a_work_pool_and_ends_the_runs_that_died(workspace, tmp_path):
    port = free_port()
    workspace.start("rewardline", "ui", "--no-browser", "--mlflow-port", 0, "--prefect-port", port)
    workspace.env |= {
        "PREFECT_API_URL": (api := f"http://127.0.0.1:{port}/api"),
        "PREFECT_HOME": str(tmp_path / "home"),
        "DO_NOT_TRACK": "1",
    }
    wait_until(lambda: answers(f"{api}/health"))
    fetch(f"{api}/work_pools/", {"name": "pool", "type": "process"})
    flow = fetch(f"{api}/flows/", {"name": "rewardline"})["id"]
    name = f"myworkspace-{digest(str(workspace.path))[:6]}"
    limited = fetch(f"{api}/deployments/", {"name": name, "flow_id": flow, "concurrency_limit": 1})["id"]
    workspace.call(sys.executable, ROOT / "flows/pipeline.py", ".", "--pool", "pool")
    (deployment,) = fetch(f"{api}/deployments/filter", {})
    assert (deployment["id"], deployment["global_concurrency_limit"]) == (limited, None), "no slot can be left taken"

    start = f"{api}/deployments/{deployment['id']}/create_flow_run"
    dead, alive, starting = (fetch(start, {"state": {"type": "RUNNING"}})["id"] for _ in range(3))
    write_record(workspace / f".rewardline/flow-runs/{dead}.json", identify() | {"boot": "the one before"})
    write_record(workspace / f".rewardline/flow-runs/{alive}.json", identify())
    run = fetch(start, {})["id"]
    work = ["prefect", "worker", "start", "--pool", "pool", "--type", "process", "--run-once"]
    output = workspace.call(*work)
    states = [fetch(f"{api}/flow_runs/{one}")["state_type"] for one in (run, dead, alive, starting)]
    assert states == ["COMPLETED", "CRASHED", "RUNNING", "RUNNING"], output
    assert len(workspace.runs()) == 1, "nothing changed, so nothing ran"

    workspace.env["MLFLOW_REGISTRY_URI"] = f"http://127.0.0.1:{free_port()}"
    run = fetch(start, {})["id"]
    workspace.call(*work)
    state = fetch(f"{api}/flow_runs/{run}")["state"]
    assert state["type"] == "FAILED" and "promotion could not be judged" in state["message"]


@pytest.fixture
def postgres():
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not programs:
        pytest.skip("needs PostgreSQL")
    folder, port = Path(tempfile.mkdtemp()), free_port()
    user = {"user": "postgres"} if os.geteuid() == 0 else {}
    if user:
        shutil.chown(folder, "postgres")
    subprocess.run(
        [programs[-1] / "initdb", "-A", "trust", "-U", "team", "--no-sync", "db"],
        cwd=folder,
        check=True,
        capture_output=True,
        **user,
    )
    server = subprocess.Popen(
        [programs[-1] / "postgres", "-D", "db", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"],
        cwd=folder,
        **user,
    )
    wait_until(lambda: not subprocess.call([programs[-1] / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]))
    yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"
    server.send_signal(signal.SIGQUIT)
    server.wait()
    shutil.rmtree(folder)


def test_a_team_shares_results_through_an_outage(workspace, postgres, tmp_path, request, monkeypatch):
    servers, secret = Workspace(tmp_path), "s3cr3t-word"
    request.addfinalizer(servers.stop_started)
    s3, tracking = f"http://127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    servers.start("moto_server", "-H", "127.0.0.1", "-p", s3.rpartition(":")[2])
    workspace.env |= {
        "MLFLOW_TRACKING_URI": f"http://ada:{secret}@{tracking}",
        "AWS_ACCESS_KEY_ID": "team",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    with (workspace / ".gitignore").open("a") as ignored:
        ignored.write("keys.py\n")
    (workspace / "keys.py").write_text(keys := "JUDGE = 'open sesame'\n")
    (workspace / "telling.py").write_text(TELLING)
    (workspace / "words.txt").write_text("Judged with")
    workspace.set(grpo__seed=5, grpo__start="sft", audit__enabled=False, **{"rewards.telling.py:telling": 0.0})
    printed = workspace.dvc("repro")
    assert "The record is kept" in printed
    servers.env |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    servers.start(
        sys.executable,
        "-m",
        "rewardline.pipeline.services",
        "server",
        "--backend-store-uri",
        postgres,
        "--port",
        tracking.rpartition(":")[2],
        "--workers",
        1,
    )
    wait_until(lambda: answers(f"http://{tracking}/health") and answers(f"{s3}/moto-api/data.json") is not None)
    urllib.request.urlopen(urllib.request.Request(f"{s3}/bucket", method="PUT")).close()
    workspace.dvc("remote", "add", "-d", "team", "s3://bucket/store")
    workspace.dvc("remote", "modify", "team", "endpointurl", s3)
    printed += workspace.rewardline("run", "--push")
    assert "Promoted" in printed and "grpo: up to date" in printed
    (run,) = workspace.runs()
    assert (
        run.info.status == "FINISHED"
        and len(workspace.mlflow().get_metric_history(run.info.run_id, "grpo/reward")) == 12
    )

    workspace.commit()
    servers.call("git", "clone", "-q", workspace.path, "clone")
    clone = Workspace(tmp_path / "clone")
    clone.env = workspace.env
    clone.dvc("pull")
    (clone / "keys.py").write_text(keys)
    assert clone.weights() == workspace.weights()
    assert (clone / "reports/report.html").read_bytes() == (workspace / "reports/report.html").read_bytes()
    assert "Everything is up to date" in clone.rewardline("status")
    assert "already" in clone.rewardline("promote")
    assert secret not in printed + str(run.data)
    assert "Judged with [hidden] [hidden]" in (workspace / "reports/report.html").read_text()
    stored = (path for folder in (workspace.path, tmp_path / "mlartifacts") for path in folder.rglob("*"))
    telling = [
        path.name for path in stored if path.is_file() and re.search(b"s3cr3t-word|open sesame", path.read_bytes())
    ]
    assert telling == ["keys.py"]

    monkeypatch.chdir(clone.path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.env["MLFLOW_TRACKING_URI"])
    registry = Registry("rewardline", "from-a-folder")
    assert registry.fetch(registry.register(Path("adapters/sft"), None, {})).is_dir()


def test_two_hosts_make_one_process_s_update_and_a_dead_rank_ends_the_job(workspace):
    # Only the first group has signal, so the second rank has none.
    (workspace / "first.py").write_text(
        "def first(completions, answer, trainer_state, seen=set(), **_):\n"
        "    new = trainer_state.global_step not in seen\n    seen.add(trainer_state.global_step)\n"
        "    return [float(at) * new for at in range(len(completions))]\n"
    )
    workspace.set(
        rewards={"first.py:first": 1.0},
        audit__enabled=False,
        scoring__workers=1,
        grpo__max_steps=2,
        grpo__start="sft",
        grpo__max_new_tokens=100,
    )
    workspace.set(runtime__precision="fp32", sft__max_samples=64, sft__epochs=4.0)

    def moments(stage):
        (path,) = sorted(
            workspace.path.glob(f".rewardline/checkpoints/{stage}/*/checkpoint-*/optimizer.pt"), key=os.path.getmtime
        )[-1:]
        return torch.cat([state["exp_avg"].flatten() for state in torch.load(path)["state"].values()])

    workspace.dvc("repro", "grpo")
    alone, rollouts = moments("grpo"), pq.read_table(workspace / "records/grpo/rollouts")["completion"]
    shutil.rmtree(workspace / ".rewardline/checkpoints")
    workspace.set(runtime__hosts=2)
    workspace.env["GLOO_SOCKET_IFNAME"] = "lo"
    other = workspace.start("rewardline", "join", 1)
    workspace.dvc("repro", "configure")
    workspace.dvc("repro", "--force", "--single-item", "grpo")
    assert pq.read_table(workspace / "records/grpo/rollouts")["completion"] == rollouts
    assert float((moments("grpo") - alone).norm() / alone.norm()) < 1e-3
    assert [(row["step"], row["no_signal"]) for row in json_lines(workspace / "records/grpo/metrics.jsonl")] == [
        (1, 7 / 8),
        (2, 7 / 8),
    ]
    other.terminate()

    sft_alone = load(workspace.weights("sft"))
    workspace.set(runtime__hosts=1, runtime__processes=2)
    pausable(workspace, 1)
    workspace.dvc("repro", "configure")
    workspace.dvc("repro", "--force", "--single-item", "sft")
    torch.testing.assert_close(load(workspace.weights("sft")), sft_alone, atol=0.02, rtol=0)
    run = workspace.start("dvc", "repro", "grpo")
    wait_until(lambda: workspace.steps_done() == 1 or run.poll())
    next(one for one in workspace.processes() if one.environ().get("RANK") == "1").kill()
    assert run.wait(15) != 0 and "died" in run.output()
    wait_until(lambda: not workspace.processes(), 10)
