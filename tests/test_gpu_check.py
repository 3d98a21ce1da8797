"""`make gpu-check`: its rehearsal on the CPU, and that it never passes what it should not."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from models import CPU, random_model
from support import ROOT, json_lines

from rewardline.config.schema import Model
from rewardline.engine import backbone
from rewardline.engine.hardware import Hardware
from rewardline.policy.chat import Chat
from rewardline.policy.model import Policy
from rewardline.rollout import fast_path

ABSENT = ("dvc", "mlflow", "prefect", "fastapi", "uvicorn", "plotly")


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def gpu_check(folder, options, **variables):
    """With the packages that a bare box lacks hidden."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    done = subprocess.run(
        ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={options}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(folder)} | variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    return done, json.loads(done.stdout.splitlines()[-1])


def test_the_rehearsal_passes_every_part_and_is_no_gpu_result(tmp_path):
    done, outcome = gpu_check(tmp_path, f"--cpu --results {tmp_path / 'results.jsonl'}")
    assert done.returncode == 0 and outcome["passed"], done.stdout
    assert (outcome["gpu_passed"], outcome["device"]) == (False, "cpu")
    results = outcome["results"]
    assert {name.split("/")[0] for name in results} == {"setup", "agreement", "learning", "speed", "memory"}
    assert 0 < results["agreement/fp32/gradient"]["gradient_gap"] < 1e-4
    assert results["agreement/fp32/sampler"]["gap"] < results["agreement/bf16/sampler"]["gap"] < 0.01
    learned = results["learning/resume"]
    assert learned["resumed_from"] > 0 and learned["last_reward"] > learned["first_reward"]
    assert set(outcome["times_stock"]) == {"grpo", "sft", "evaluation"}
    assert len(results["speed/ours/grpo"]["kernels"]) == 20 and 0 < results["speed/ours/grpo"]["idle_share"] < 1
    assert 0 < results["memory/grpo"]["held_gb"] <= 16
    *steps, last = json_lines(tmp_path / "results.jsonl")
    assert [step["step"] for step in steps] == list(results) and last == outcome


def test_without_a_card_it_says_so_and_fails(tmp_path):
    done, outcome = gpu_check(tmp_path, "--only speed", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and not outcome["passed"] and not outcome["gpu_passed"]
    assert list(outcome["results"]) == ["setup/prepare"] and "There is no GPU" in done.stdout


def test_an_error_a_crash_and_a_hang_hide_nothing(tmp_path, monkeypatch):
    from gpu_parts.box import Box
    from gpu_parts.jobs import Job, Runner

    def raises(_box, findings):
        findings.add(so_far=1)
        raise ValueError("wrong")

    def hangs(*_):
        time.sleep(60)

    steps = SimpleNamespace(raises=raises, hangs=hangs, dies=lambda *_: os._exit(7), works=lambda *_: None)
    monkeypatch.setitem(sys.modules, "gpu_parts.fake", steps)
    runner = Runner(Box(tmp_path, is_gpu=False, compile=False), 600, time.monotonic())
    runner.run([Job("fake", ("raises", "works", "dies"))])
    runner.longest = 1
    runner.run([Job("fake", ("hangs", "works"), "late")])
    raised, worked, died, hung, unreached = runner.results.values()
    assert [one["passed"] for one in runner.results.values()] == [False, True, False, False, False]
    assert raised["so_far"] == 1 and "in raises" in raised["tracebacks"][0] and "problems" not in worked
    assert "exit code 7" in died["problems"][0] and "Not run" in unreached["problems"][0]
    assert "past its limit" in hung["problems"][0] and "in hangs" in hung["tracebacks"][0]


def test_falling_back_to_uncompiled_layers_is_a_failure(tiny, monkeypatch):
    from gpu_parts.box import Findings
    from gpu_parts.watch import fast_path_only

    def broken_compiler(function, enabled):
        if enabled:
            raise RuntimeError("out of shared memory")
        return function

    monkeypatch.setattr(backbone, "compiled", broken_compiler)
    chat, findings = Chat(Model(name=str(tiny / "model"))), Findings()
    model = random_model("llama", vocabulary=len(chat.tokenizer))
    with fast_path_only(findings, compile=True):
        scorer = fast_path.make_scorer(Policy(model, chat, Hardware(CPU.device, CPU.dtype, compile=True), True))
    assert not scorer.hardware.compile and not findings.result()["passed"]
    assert "out of shared memory" in findings.problems[0] and "in broken_compiler" in findings.tracebacks[0]
