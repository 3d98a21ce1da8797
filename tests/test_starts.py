"""Which weights GRPO starts from, on a base model that can already do the task."""

import contextlib
from pathlib import Path

import pytest
from support import json_lines

from rewardline.evaluation.verdict import judge
from rewardline.serving.export import export


@pytest.fixture
def able(workspace):
    with contextlib.chdir(workspace.path):
        export(Path("adapters/sft"), Path("models/able"))
    workspace.set(model__name="models/able", grpo__max_steps=2, evaluate__baseline_formats=["own"])
    workspace.set(sft__epochs=1, sft__max_samples=32, audit__enabled=False)
    return workspace


def test_grpo_does_not_start_from_an_sft_that_did_harm(able):
    able.set(sft__learning_rate=1.0, sft__min_accuracy=0.2)
    assert "below sft.min_accuracy" in able.dvc("repro", "grpo", ok=False)
    assert not able.steps_done()

    able.set(sft__min_accuracy=None)
    able.dvc("repro", "grpo")
    origin = able.json("adapters/grpo/rewardline.json")["origin"]
    assert origin["start"] == "base" and origin["start_accuracy"]["base"] > 0.2 > origin["start_accuracy"]["sft"]
    assert json_lines(able / "records/grpo/validation.jsonl")[0]["accuracy"] == origin["start_accuracy"]["base"]
    assert json_lines(able / "records/grpo/validation.jsonl")[-1]["accuracy"] > 0.2
    assert "GRPO started from the base model. On validation" in judge(able / "evaluations", origin)["notes"][1]


def test_a_faulty_reward_stops_grpo_before_any_model_answers(workspace):
    (workspace / "rewards.py").write_text("def long(prompt, completion, example):\n    return len(completion) / 10\n")
    workspace.set(rewards={"accuracy": 1.0, "rewards.py:long": 1.0})
    output = workspace.dvc("repro", "grpo", ok=False)
    assert "fail their audit" in output and "Validating" not in output and "leaked" not in output


def test_a_stage_that_is_off_says_so(finished):
    assert "\ngrpo_base: off\n" in finished.path.with_suffix(".log").read_text()


def test_sft_on_own_answers_beside_grpo_from_the_base_model(able):
    able.set(sft__source="sampled", sft__sampling__max_new_tokens=32, sft__learning_rate=1e-4)
    able.set(grpo__start="sft", evaluate__grpo_base=True)
    output = able.rewardline("run", "--no-promote")
    assert "of the model's own answers" in output and "GRPO from the base model" in output
    assert "grpo_base 2/2" in output and "grpo_base: running" in output
    figures = able.json("reports/metrics.json")
    assert list(figures) == ["direct", "cot", "sft", "grpo_base", "grpo"] and "vs_grpo_base" in figures["grpo"]
    assert figures["sft"]["accuracy"] > 0.2 and able.weights("grpo_base") != able.weights("grpo")
    starts = [able.json(f"adapters/{arm}/rewardline.json")["origin"]["start"] for arm in ("grpo", "grpo_base")]
    assert starts == ["sft", "base"]
    logged = able.runs()[-1].data.metrics
    assert {"grpo_base/reward", "grpo_base_validation/accuracy", "test/grpo_base/accuracy"} <= logged.keys()
