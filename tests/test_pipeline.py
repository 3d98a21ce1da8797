import json
import shutil
import sqlite3
import sys
from contextlib import closing

import pyarrow.parquet as pq
import pytest
from support import BIN, ROOT, Workspace, json_lines, wait_until

STAGES = ["configure", "download", "format", "sft", "grpo", "grpo_base"]
STAGES += [f"evaluate@{arm}" for arm in ("direct", "cot", "few_shot", "sft", "grpo_base", "grpo", "champion")]
STAGES += ["report", "track"]
PER_STEP = [
    "reward/accuracy",
    "reward/format",
    "accuracy",
    "length",
    "truncated",
    "entropy",
    "no_signal",
    "logprob_gap",
    "tokens_per_second",
]
SLOW = """import pathlib, time
def slow(completions, trainer_state, **_):
    while trainer_state.global_step == 3 and not pathlib.Path("../go").exists():
        time.sleep(0.05)
    return [{}] * len(completions)
"""


def ran(dvc_output):
    return [line.split("'")[1] for line in dvc_output.splitlines() if line.startswith("Running stage")]


def assert_complete(workspace, run):
    assert run.info.status == "FINISHED"
    for arm, figures in workspace.json("reports/metrics.json").items():
        assert run.data.metrics[f"test/{arm}/accuracy"] == figures["accuracy"]
    assert all(
        run.data.params[name] not in ("", "null")
        for name in ("digest.data", "digest.code", "model.revision", "data.revision", "lora.rank")
    )
    for stage in ("sft", "grpo", "evaluate.cot", "evaluate.grpo"):
        assert [run.data.params[f"machine.{stage}.{name}"] for name in ("device", "path")] == ["cpu", "fast"]
        assert run.data.params[f"machine.{stage}.precision"] in ("bf16", "fp32")
    client, steps = workspace.mlflow(), int(run.data.params["grpo.max_steps"])
    for name in PER_STEP:
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, f"grpo/{name}")) == list(
            range(1, steps + 1)
        )
    assert len(client.get_metric_history(run.info.run_id, "sft/loss")) == 96
    assert "reports/report.html" in [file.path for file in client.list_artifacts(run.info.run_id, "reports")]


def test_a_run_leaves_results_in_dvc_mlflow_and_prefect(finished):
    figures = finished.json("reports/metrics.json")
    assert list(figures) == ["direct", "cot", "sft", "grpo"]
    assert all(
        one["accuracy_low"] <= one["accuracy"] <= one["accuracy_high"] and one["problems"] == 64
        for one in figures.values()
    )
    assert figures["sft"]["accuracy"] > 0.2 and finished.weights("sft") != finished.weights("grpo")
    (run,) = finished.runs()
    assert_complete(finished, run)
    rollouts = pq.read_table(finished / "records/grpo/rollouts")
    assert rollouts.num_rows == 12 * 64 and any(rollouts["advantage"].to_pylist())
    assert {"step", "example_id", "completion", "reward/accuracy", "reward/format"} <= set(rollouts.column_names)
    assert not [
        name
        for name in finished.call("git", "ls-files").split()
        if name.startswith(("adapters/sft/", "data/raw/", ".rewardline"))
    ]

    assert "GRPO started from SFT. On validation, SFT solved" in finished.json("reports/verdict.json")["notes"][1]
    sentence = finished.json("reports/verdict.json")["sentence"]
    with closing(sqlite3.connect(finished / ".rewardline/prefect/prefect.db")) as prefect:
        tasks = prefect.execute("SELECT name, state_type FROM task_run ORDER BY start_time").fetchall()
        assert [(name.rpartition("-")[0], state) for name, state in tasks] == [
            (name, "COMPLETED") for name in [*STAGES, "promote"]
        ]
        assert prefect.execute("SELECT description FROM artifact WHERE key = 'verdict'").fetchall() == [(sentence,)]
    printed = finished.path.with_suffix(".log").read_text()
    assert sentence in printed and "report.html" in printed and " left" in printed
    assert "Gradient: device cpu, precision " in printed and "Sampling: device cpu" in printed


def test_changing_grpo_reruns_only_grpo_and_is_a_whole_run(workspace):
    assert ran(workspace.dvc("repro")) == ["configure", "track"]
    workspace.set(runtime__checkpoint_seconds=5)
    assert "Everything is up to date" in workspace.rewardline("status")

    before = workspace.weights()
    workspace.set(grpo__learning_rate=5e-4, grpo__max_new_tokens=30)
    assert "grpo: would run, because grpo.learning_rate changed from 0.001 to 0.0005" in workspace.rewardline("status")
    output = workspace.dvc("repro")
    assert ran(output) == ["configure", "grpo", "evaluate@grpo", "report", "track"] and "Resuming" not in output
    assert workspace.weights() != before
    assert {row["learning_rate"] for row in json_lines(workspace / "records/grpo/metrics.jsonl")} == {5e-4}
    _, second = workspace.runs()
    assert_complete(workspace, second)
    assert "my%20workspace" in second.info.artifact_uri, "a copied workspace keeps its own artifacts"

    assert "grpo.learning_rate" in workspace.dvc("params", "diff")
    assert "grpo.problems" in workspace.dvc("metrics", "diff", "--all")
    assert "reward" in json.loads(workspace.dvc("plots", "show", "--json"))["data"]
    compared = workspace.rewardline("compare", "previous", "latest")
    assert (
        "grpo.learning_rate" in compared and "sft.learning_rate" not in compared and "On 64 test problems" in compared
    )

    workspace.set(grpo__max_steps=14)
    assert "Resuming from checkpoint-12" in workspace.dvc("repro", "grpo")


def test_installed_code_invalidates_the_stages_that_use_it(workspace, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    workspace.env["PYTHONPATH"] = str(tmp_path / "src")
    assert "Everything is up to date" in workspace.rewardline("status")
    with (tmp_path / "src/rewardline/training/problems.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert "code changed after this run was configured" in workspace.rewardline("stage", "grpo", ok=False)
    would_run = [line for line in workspace.rewardline("status").splitlines() if "would run" in line]
    assert would_run == ["grpo: would run, because Rewardline's code changed"]


def test_a_running_stage_is_steered_watched_and_locked(workspace):
    (workspace / "rewards.py").write_text(SLOW.format(0.0))
    workspace.set(**{"rewards.rewards.py:slow": 1.0, "scoring.timeout": 300.0})
    run = workspace.start("dvc", "repro")
    wait_until(lambda: workspace.steps_done() == 3)

    assert "in use by `dvc repro`" in workspace.rewardline("run", ok=False)
    assert str(run.pid) in workspace.dvc("repro", ok=False)
    status = workspace.rewardline("status")
    assert "Stage: grpo" in status and "of 12" in status and "left" in status
    assert "GRPO has made 3 of 12 steps" in (workspace / workspace.rewardline("report").strip()).read_text()
    wait_until(
        lambda: workspace.runs()[-1].info.status == "RUNNING" and "grpo/reward" in workspace.runs()[-1].data.metrics
    )

    (workspace / "rewards.py").write_text(SLOW.format(0.5))
    workspace.set(grpo__learning_rate=0.5)
    (workspace / "../go").touch()
    assert run.wait(300) == 0, run.output()
    assert "sft" not in ran(run.output())
    steps = json_lines(workspace / "records/grpo/metrics.jsonl")
    assert [row["reward_version"] for row in steps] == [1] * 3 + [2] * 9
    assert {row["learning_rate"] for row in steps} == {1e-3}
    record = workspace.runs()[-1].data
    assert (record.params["grpo.learning_rate"], record.tags["rewardline.steered"]) == ("0.001", "true")
    assert "steered" in workspace.json("reports/verdict.json")["notes"][-1]

    # Back at the first version, DVC must not offer the steered adapter as its product.
    (workspace / "rewards.py").write_text(SLOW.format(0.0))
    workspace.set(grpo__learning_rate=1e-3)
    assert "grpo" in ran(workspace.dvc("repro", "grpo"))
    assert len(workspace.json("adapters/grpo/rewardline.json")["origin"]["reward_versions"]) == 1


def test_audit_and_rescore_commands(workspace):
    assert "share of advantage" in workspace.rewardline("rewards", "audit")
    (workspace / "rewards.py").write_text(
        "def contrary(prompt, completion, example):\n    return float(not completion.endswith(example['answer']))\n"
    )
    assert "FAULT" in workspace.rewardline("rewards", "audit", "--reward", "rewards.py:contrary", ok=False)
    shutil.rmtree(workspace / "models")

    def flipped(*options):
        return next(
            int(line.split()[1])
            for line in workspace.rewardline("rewards", "rescore", *options).splitlines()
            if line.startswith("flipped")
        )

    assert flipped() == 0 < flipped("--reward", "rewards.py:contrary")


def test_the_wheel_runs_twenty_rows_with_a_users_stage_and_extra_arms(tmp_path):
    """In an environment that sees the dependencies, but not the checkout."""
    outside = Workspace(tmp_path)
    outside.call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    outside.call(sys.executable, "-m", "venv", "--without-pip", "env")
    outside.call(
        BIN / "pip", "--python", "env/bin/python", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")
    )
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(next(path for path in sys.path if path.endswith("site-packages")))
    command = tmp_path / "env/bin/rewardline"
    outside.call(command, "init", "space", "--preset", "smoke")
    workspace = Workspace(tmp_path / "space")
    assert (workspace / "dvc.yaml").read_text() == (ROOT / "dvc.yaml").read_text()

    (workspace / "mine.csv").write_text(
        "Question;Answer\n" + "".join(f"Is {n} even?;{'no' if n % 2 else 'yes'}\n" for n in range(20))
    )
    (workspace / "rewards.py").write_text(
        "def variety(completions, **_):\n    return [len(set(text)) / 99 for text in completions]\n"
    )
    stage = 'stages:\n  where:\n    cmd: python -c "import rewardline; print(rewardline.__file__)" > where.txt\n'
    stage += "    deps: [reports/metrics.json]\n    outs: [where.txt]\n"
    (workspace / "dvc.yaml").write_text((workspace / "dvc.yaml").read_text().replace("stages:\n", stage))
    settings = {
        "data.source": "mine.csv",
        "rewards.rewards.py:variety": 1,
        "audit.enabled": "false",
        "grpo.max_steps": 2,
    }
    settings |= {"grpo.max_new_tokens": 256, "grpo.temperature": 3, "evaluate.few_shot": 2, "evaluate.samples": 2}
    output = workspace.call(command, "run", *(f"--set={key}={value}" for key, value in settings.items()))
    assert "no worked solutions" in output and "Not promoted" in output
    assert output.index("report: running") < output.index("where: running")
    assert (workspace / "where.txt").read_text().startswith(str(site))
    figures = workspace.json("reports/metrics.json")
    assert list(figures) == ["direct", "cot", "few_shot", "grpo"] and "pass_at_2" in figures["grpo"]
    assert "reward" in json.loads(workspace.dvc("plots", "show", "--json"))["data"]


def test_the_json_example_runs_on_a_real_model(tmp_path):
    workspace = Workspace.create(tmp_path / "orders")
    shutil.copytree(ROOT / "examples/json_fields", workspace.path, dirs_exist_ok=True)
    del workspace.env["HF_HUB_OFFLINE"]
    if workspace.start("rewardline", "stage", "configure").wait():
        pytest.skip("the Hub cannot be reached")
    workspace.set(grpo__max_steps=1, grpo__prompts_per_step=4, grpo__max_new_tokens=48, runtime__compile=False)
    workspace.set(data__validation_samples=2, evaluate__max_new_tokens=32)
    workspace.dvc("repro", "grpo")
    rollouts = pq.read_table(workspace / "records/grpo/rollouts").to_pylist()
    assert any(0 < row["reward/fields"] < 1 and "wrong or missing" in row["log"] for row in rollouts)

    # The revision is recorded, and is all that a rerun without the Hub needs.
    revision = workspace.json("adapters/grpo/adapter_config.json")["revision"]
    workspace.env["HF_HUB_OFFLINE"] = "1"
    assert len(revision) == 40 and ran(workspace.dvc("repro", "grpo")) == ["configure"]


def test_a_sweep_shares_sft_and_ranks_on_validation(workspace):
    workspace.set(grpo__start="sft", audit__enabled=False)
    before = workspace.weights(), (workspace / "params.yaml").read_text()
    output = workspace.rewardline("sweep", "--grid", "rewards.format.weight=0.2", "--seeds", "1,2")
    assert "±" in output.partition("experiments")[2] and "sft 1/" not in output and "evaluate cot" not in output
    assert (workspace.weights(), (workspace / "params.yaml").read_text()) == before
    runs = workspace.runs()[1:]
    assert [
        (run.data.params["grpo.seed"], run.data.params["rewards.format.weight"], run.info.status) for run in runs
    ] == [(seed, "0.2", "FINISHED") for seed in "12"]
    assert all(run.info.run_name in workspace.dvc("exp", "list") for run in runs)
    assert len(list(workspace.path.glob(".rewardline/checkpoints/grpo/*/checkpoint-12"))) == 3
