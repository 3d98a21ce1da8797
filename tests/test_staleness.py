"""Nothing is resumed, reused or compared unless all that went into it is the same."""

import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import json_lines
from test_pipeline import ran

from rewardline import Example, RewardlineError, layout, opened
from rewardline.pipeline import configure, status
from rewardline.records import work
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.stages import inputs, report
from rewardline.stages.context import Context
from rewardline.storage import read_record, write_record
from rewardline.tracking.journal import FAILED, RUNNING, Journal
from rewardline.tracking.sync import sync_pending
from rewardline.types import Episode, Grade

READER = """import importlib, os, pathlib, sqlite3, subprocess, sys
import pyarrow.parquet
def name(stem, suffix):  # so that no string here is the file's name
    return f"{stem}.{suffix}"
def mine(prompt, completion, example):
    open(name("words", "txt")).read()
    (pathlib.Path(__file__).parent / "tables" / name("rates", "csv")).read_text()
    sqlite3.connect(name("orders", "db")).execute("SELECT 1")
    pyarrow.parquet.read_table("prices.parquet")
    pyarrow.parquet.read_table("stock")
    subprocess.run(["cat", name("rules", "cfg")], capture_output=True)
    os.listdir("documents")
    sys.path.append("library")
    importlib.import_module("late")
    try:
        open(name("optional", "txt"))
    except FileNotFoundError:
        pass
    open("../outside.yaml").read()
    with open("calls.log", "a") as log:
        log.write("called")
    open("calls.log").read()
    return 1.0
"""
BONUS = """import json, pathlib
def bonus(prompt, completion, example):
    return json.loads((pathlib.Path("tables") / "bonus.json").read_text()) * completion.startswith("Step")
"""


@pytest.fixture
def inside(monkeypatch):
    monkeypatch.setenv("REWARDLINE_OPENED", "")  # so that it is gone afterwards
    monkeypatch.delenv("REWARDLINE_OPENED")
    return lambda workspace: monkeypatch.chdir(workspace.path)


def test_every_file_that_a_reward_reads_is_an_input_and_none_that_it_writes(fresh, inside):
    inside(fresh)
    texts = ["words.txt", "tables/rates.csv", "rules.cfg", "documents/a.txt", "library/late.py", "../outside.yaml"]
    for name in [*texts, "unread.txt"]:
        (fresh / name).parent.mkdir(exist_ok=True)
        (fresh / name).write_text("1")
    sqlite3.connect("orders.db").close()
    (fresh / "stock").mkdir()
    for name in ("prices.parquet", "stock/part-0.parquet"):
        pq.write_table(pa.table({"price": [1]}), name)
    (fresh / "mine.py").write_text(READER)
    fresh.set(**{"rewards.mine.py:mine": 1.0})
    configure.configure()
    context, folder = Context.load("grpo"), work.claim("grpo", "key", resume=False)

    with inputs.recording("grpo", context.record, 0):
        context.enter(folder)
        with closing(Rubric(Rewards.from_record(context.record["rewards"]))) as rubric:
            ((score,),) = rubric.score([[Episode.of_text(Example("?", "1"), "1", Grade(True), [])]])
    assert not score.error
    settled = read_record(layout.settings_file("grpo"))
    assert settled["inputs"].keys() == {
        *("words.txt", "tables/rates.csv", "orders.db", "prices.parquet", "rules.cfg", "documents"),
        *("library/late.py", "optional.txt", "stock/part-0.parquet"),
    }
    (fresh / "unread.txt").write_text("2")
    configure.configure()
    assert read_record(layout.settings_file("grpo")) == settled and work.inputs_hold(folder)

    for name in ("documents/b.txt", "optional.txt", "library/late.py"):
        (fresh / name).write_text("2")
    assert sorted(opened.changed(folder / opened.LOG)) == ["documents", "library/late.py", "optional.txt"]
    configure.configure()
    assert read_record(layout.settings_file("grpo"))["inputs"]["optional.txt"]


def test_arms_are_not_compared_across_an_edit_of_the_graders_file(workspace, inside):
    inside(workspace)
    (workspace / "task.py").write_text("from rewardline.tasks.gsm8k import Gsm8k as Mine\nopen('aliases.txt').read()\n")
    (workspace / "aliases.txt").write_text("before")
    workspace.set(task="task.py:Mine")
    configure.configure()
    context = Context.load("evaluate@cot")
    with inputs.recording(context.name, context.record, 0):
        context.task()
        (workspace / "aliases.txt").write_text("after")
    with pytest.raises(RewardlineError, match=r"aliases\.txt changed while the arms were evaluated"):
        report.run(context)


def test_a_package_outside_the_workspace_is_part_of_the_grader(tmp_path, monkeypatch):
    (tmp_path / "house_rules").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("A = 1", "A = 2"):
        (tmp_path / "house_rules/__init__.py").write_text(text)
        found.append(inputs.packages({"task.py": "import json, house_rules, scipy.stats, absent, rewardline"}))
    assert found[0].keys() == {"house_rules", "scipy"} and found[0]["house_rules"] != found[1]["house_rules"]


def test_a_changed_input_trains_anew_and_an_unchanged_one_does_not(workspace):
    (workspace / "tables").mkdir()
    (workspace / "tables/bonus.json").write_text("0.5")
    (workspace / "rewards.py").write_text(BONUS)
    workspace.set(grpo__max_steps=2, grpo__start="sft", audit__enabled=False, **{"rewards.rewards.py:bonus": 1.0})
    workspace.dvc("repro", "grpo")
    assert ran(workspace.dvc("repro", "grpo")) == ["configure"]

    (workspace / "tables/bonus.json").write_text("0.25")
    output = workspace.dvc("repro", "grpo")
    assert "grpo" in ran(output) and "Resuming" not in output
    assert 0 < json_lines(workspace / "records/grpo/metrics.jsonl")[0]["reward/bonus"] <= 0.25
    assert len(workspace.runs()) == 3, "its curves are not added to the earlier run's"


def test_a_stages_own_deps_decide_whether_it_resumes(workspace, inside):
    from rewardline.stages.grpo import _work_folder

    def folder():
        inputs.declared.cache_clear()
        context = Context.load("grpo")
        return _work_folder(context, Rewards.from_record(context.record["rewards"]), True).name.partition("-")[0]

    inside(workspace)
    stages, found = (workspace / "dvc.yaml").read_text(), [folder()]
    (workspace / "dvc.yaml").write_text(stages.replace("stages:\n", "stages:\n  mine:\n    cmd: echo\n"))
    assert folder() == found[0], "another stage is no reason to start anew"
    (workspace / "dvc.yaml").write_text(stages.replace("settings/grpo.json,", "settings/grpo.json, words.txt,"))
    for text in ("a", "b"):
        (workspace / "words.txt").write_text(text)
        found.append(folder())
    inputs.declared.cache_clear()
    assert len(set(found)) == 3


def test_a_dead_run_is_closed_and_is_not_the_last_once_the_workspace_has_moved_on(workspace, inside):
    inside(workspace)
    cached = read_record(layout.settings_file("run"))
    workspace.set(grpo__learning_rate=0.5)
    configure.configure()
    nobody = {"pid": 2**22 + 1, "started": 0, "host": "gone"}
    dead = Journal.open(nobody)
    dead.update(status=RUNNING, owner=nobody, stage="grpo")
    sync_pending()
    assert workspace.runs()[-1].info.status == "KILLED" and "The last run, in grpo, was stopped." in status.status()

    failing = read_record(layout.settings_file("run"))
    write_record(layout.settings_file("run"), cached)
    assert Journal.unfinished() is None
    write_record(layout.settings_file("run"), failing)
    dead.update(status=FAILED)
    assert Journal.unfinished() == dead
    Journal.note_whole_run()
    assert Journal.unfinished() is None
