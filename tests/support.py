"""Driving a workspace as its user would."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


def _hear_ctrl_c():
    """A shell has its background jobs ignore it, and that is inherited."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]] if Path(path).exists() else []


class Workspace:
    def __init__(self, path):
        self.path, self.started = Path(path), []
        self.env = {"GIT_AUTHOR_NAME": "test", "GIT_AUTHOR_EMAIL": "test@localhost", "DVC_NO_ANALYTICS": "1"}
        self.env |= {"GIT_COMMITTER_NAME": "test", "GIT_COMMITTER_EMAIL": "test@localhost", "HF_HUB_OFFLINE": "1"}
        self.env["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"

    @classmethod
    def create(cls, path, preset="smoke"):
        path.mkdir(parents=True)
        workspace = cls(path)
        workspace.rewardline("init", ".", "--preset", preset)
        return workspace

    def __truediv__(self, name):
        return self.path / name

    def copy(self, path):
        shutil.copytree(self.path, path)
        return Workspace(path)

    def call(self, *command, ok=True):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.path,
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert (done.returncode == 0) == ok, done.stdout
        return done.stdout

    def rewardline(self, *arguments, ok=True):
        output = self.call("rewardline", *arguments, ok=ok)
        assert "Traceback" not in output or not ok, output
        return output

    def dvc(self, *arguments, ok=True):
        return self.call("dvc", *arguments, ok=ok)

    def start(self, *command):
        """In the background; `.output()` reads what it has printed."""
        log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.path,
            env=os.environ | self.env,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=_hear_ctrl_c,
        )
        process.output = lambda: os.pread(log.fileno(), 2**22, 0).decode()
        self.started.append(process)
        return process

    def stop_started(self):
        for process in self.started:
            if process.poll() is None:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                process.kill()

    def set(self, **settings):
        from rewardline.config.loading import with_settings

        changes = {key.replace("__", "."): value for key, value in settings.items()}
        (self / "params.new").write_text(with_settings(self / "params.yaml", changes))
        (self / "params.new").replace(self / "params.yaml")

    def commit(self):
        self.call("git", "add", "-A")
        self.call("git", "commit", "-qm", "Results")

    def json(self, name):
        return json.loads((self / name).read_text())

    def weights(self, stage="grpo"):
        return (self / f"adapters/{stage}/adapter_model.safetensors").read_bytes()

    def steps_done(self, stage="grpo"):
        """By the stage that is running."""
        statuses = self.path.glob(f".rewardline/checkpoints/{stage}/*/status.json")
        with suppress(FileNotFoundError):
            return max(
                (len(json_lines(s.parent / "metrics.jsonl")) for s in statuses if "running" in s.read_text()), default=0
            )
        return 0

    def processes(self):
        """Those that work in this workspace."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and Path(process.cwd()).is_relative_to(self.path):
                    found.append(process)
        return found

    def wait_until_empty(self, before):
        """All must end within ten seconds. DVC also counts a dead process as alive until it has been reaped."""
        wait_until(lambda: not self.processes(), 10)
        with suppress(AssertionError):
            wait_until(lambda: not any(psutil.pid_exists(process.pid) for process in before), 10)

    def stage_process(self):
        return next(
            one for one in reversed(self.processes()) if "stage" in one.cmdline()[2:3] and "python" in one.cmdline()[0]
        )

    def mlflow(self):
        from mlflow import MlflowClient

        uri = self.env.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self / '.rewardline/mlflow.db'}"
        return MlflowClient(uri, uri)

    def runs(self):
        client = self.mlflow()
        experiment = client.get_experiment_by_name("rewardline")
        return client.search_runs([experiment.experiment_id], order_by=["start_time ASC"]) if experiment else []
