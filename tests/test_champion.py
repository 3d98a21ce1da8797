"""A registered version keeps its meaning, and only a fair comparison moves the alias."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from rewardline import Example, RewardlineError, evaluate, layout
from rewardline.card import Card, weights_digest
from rewardline.config.loading import load_params
from rewardline.digests import model_digest
from rewardline.errors import UnreachableError
from rewardline.pipeline import judging, promotion, status
from rewardline.records.examples import read_examples
from rewardline.records.exposure import Exposure
from rewardline.tasks import carried
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.identity import fingerprint
from rewardline.tracking import ownership, runs, store
from rewardline.tracking.registry import DIGEST, Registry

ARMS = ["direct", "cot", "sft", "grpo"]
TASK = """import pathlib, keys, wording
from rewardline import Task
class Mine(Task):
    def instruction(self, style, answer_format):
        return " ".join([wording.OPENING, pathlib.Path("prompts/ending.txt").read_text(), keys.SIGNATURE, "{}"])
    def grade(self, example, text):
        return False
"""


@pytest.fixture
def registry(workspace, monkeypatch):
    """Of a workspace that is not where it was trained."""
    monkeypatch.chdir(workspace.path)
    return promotion.registry_of(load_params())


def variant(name, factor):
    """Another adapter, under this name."""
    weights = shutil.copytree("adapters/grpo", Path(name)) / "adapter_model.safetensors"
    save_file({key: factor * tensor for key, tensor in load_file(weights).items()}, weights)
    return Path(name)


def test_a_moved_workspace_loads_its_champion(registry, workspace):
    champion = registry.champion()
    assert "my%20workspace" in workspace.mlflow().get_model_version("rewardline", champion).source
    with closing(sqlite3.connect(layout.state("mlflow.db"))) as database, database:  # as a move under 0.2 left it
        database.execute("UPDATE model_versions SET source = replace(source, 'my%20workspace', 'elsewhere')")
    shutil.rmtree(layout.state("models"))
    assert weights_digest(registry.fetch(champion)) in {weights_digest(Path("adapters", arm)) for arm in ARMS[2:]}


def test_a_changed_base_is_refused_and_a_moved_or_annotated_one_is_not(registry, workspace):
    champion = registry.fetch(registry.champion())
    (workspace / "models/tiny/README.md").write_text("Notes")
    assert Card.load_usable(champion).model.name == "models/tiny"
    card = Card.load(champion)
    card.model_copy(update={"model": card.model.model_copy(update={"name": "/old/place/models/tiny"})}).save(Path("a"))
    assert Card.load_usable(Path("a")).model.name == str(workspace / "models/tiny")

    weights = workspace / "models/tiny/model.safetensors"
    save_file({name: 0.9 * tensor for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(RewardlineError, match="base model models/tiny has changed"):
        evaluate(champion, [Example("?", "1")])
    Card.load(Path("adapters/sft")).model_copy(update={"base_digest": model_digest(weights.parent)}).save(
        Path("adapters/sft")
    )
    with pytest.raises(RewardlineError, match=r"(?s)champion cannot be compared with.*has changed.*--rollback"):
        judging.decide(Path("adapters/sft"), champion, ARMS)


def test_a_version_is_asked_as_it_was_trained_and_graded_by_todays_task(registry, workspace):
    def write(opening, ending, marker, signature="Thanks.", key="one"):
        (workspace / "task.py").write_text(TASK.format(marker))
        (workspace / "wording.py").write_text(f"OPENING = {opening!r}")
        (workspace / "prompts/ending.txt").write_text(ending)
        (workspace / "keys.py").write_text(f"SIGNATURE = {signature!r}\nKEY = 'private-{key}'")

    (workspace / "prompts").mkdir()
    with (workspace / ".gitignore").open("a") as ignored:
        ignored.write("keys.py\n")
    write("Add.", "Be brief.", "1")
    folder, card = Path("adapters/grpo"), Card.load(Path("adapters/grpo")).model_copy(update={"task": "./task.py:Mine"})
    carried.carry(card, {}, ["prompts/ending.txt"]).save(folder)
    assert "private-one" not in (folder / carried.FILE).read_text()

    write("Subtract.", "Ramble.", "2", key="rotated")
    with carried.task_of(folder, card, Gsm8k()) as task:
        assert task.messages(example := Example("1 + 1?", "2"))[-1]["content"] == "1 + 1?\n\nAdd. Be brief. Thanks. 1"
        assert task.judge(example, "2").correct
    write("Add.", "Be brief.", "1", signature="Regards.")
    with pytest.raises(RewardlineError, match="no longer gives the prompt"), carried.task_of(folder, card):
        pass


def test_the_gate_leaves_out_what_either_side_has_met(registry):
    candidate, champion = Path("adapters/grpo"), Path("adapters/sft")
    splits = {name: read_examples(layout.SPLITS / f"{name}.jsonl") for name in ("train", "validation", "test")}
    assert Exposure.load(candidate) == Exposure(
        *(frozenset(map(fingerprint, splits[n])) for n in ("train", "validation"))
    )
    assert "on 64 held-out test problems" in judging.decide(candidate, champion, ARMS).reason

    problems = [
        fingerprint(example) for example in judging.evaluate.problems(judging.Context.load(judging.STAGE), "test")
    ]
    Exposure(frozenset(problems[:10]), frozenset(problems[10:20])).save(candidate)
    Exposure(frozenset(problems[20:30])).save(champion)
    assert "on 34 held-out test problems" in judging.decide(candidate, champion, ARMS).reason
    Exposure(frozenset(problems[20:])).save(champion)
    with pytest.raises(RewardlineError, match="No test problem is known to be new to it"):
        judging.decide(candidate, champion, ARMS)


def test_nothing_is_promoted_on_an_evaluation_under_another_grader(registry, workspace):
    assert status.out_of_date() == frozenset()
    (workspace / "task.py").write_text("from rewardline.tasks.gsm8k import Gsm8k as Mine\n")
    workspace.set(task="task.py:Mine")
    with pytest.raises(RewardlineError, match="evaluation of direct, cot is out of date"):
        promotion.promote(registry, "1", status.out_of_date())


def test_a_version_from_format_1_gets_its_meaning_from_its_run(registry, workspace):
    client, version = workspace.mlflow(), registry.version_of(weights_digest(Path("adapters/grpo")))
    stored = next(
        path.parent
        for path in layout.state("artifacts").rglob(carried.FILE)
        if "grpo" in (path.parent / "rewardline.json").read_text()
    )
    card = json.loads((stored / "rewardline.json").read_text())
    (stored / "rewardline.json").write_text(json.dumps({key: card[key] for key in card.keys() - {"base_digest"}}))
    for name in (carried.FILE, "problems.json"):
        (stored / name).unlink()
    client.set_model_version_tag("rewardline", version, DIGEST, weights_digest(stored))

    fetched = registry.fetch(version)
    assert Card.load(fetched).base_digest == model_digest(workspace / "models/tiny")
    exposure = Exposure.load(fetched)
    assert all(exposure.was_trained_on(fingerprint(one)) for one in read_examples(layout.SPLITS / "train.jsonl"))
    assert "on 64 held-out test problems" in judging.decide(Path("adapters/sft"), fetched, ARMS).reason


def test_a_rollback_passes_over_deleted_versions(registry, workspace):
    first = registry.champion()
    second, third = (registry.register(variant(f"times {factor}", factor), None, {}) for factor in (0.5, 0.25))
    registry.crown(second)
    registry.crown(third)
    workspace.mlflow().delete_model_version("rewardline", second)
    assert registry.roll_back() == (third, first) and registry.roll_back() == (first, None)


def test_workspaces_that_share_a_registry_keep_their_own_champions(registry, workspace, fresh, tmp_path, monkeypatch):
    champion = registry.champion()
    shared = shutil.copy(layout.state("mlflow.db"), tmp_path / "shared.db")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{shared}")
    mine = Registry("rewardline", "rewardline", is_default=True)
    assert (mine.name, mine.champion()) == ("rewardline", champion), "it names no workspace, but our run made it"
    mine.crown(version := mine.register(folder := variant("next", 0.5).resolve(), None, {}))
    assert not workspace.mlflow().search_model_versions("name = 'rewardline'")[2:], "MLFLOW_REGISTRY_URI is obeyed"

    monkeypatch.chdir(fresh.path)
    theirs = Registry("rewardline", "rewardline", is_default=True)
    theirs.crown(theirs.register(folder, None, {}))
    assert theirs.name == f"rewardline-{ownership.workspace_id()}" and mine.champion() == version
    assert Registry("rewardline", "rewardline").champion() == version, "a name that the user sets is shared on purpose"


def test_only_a_store_that_does_not_answer_is_worth_waiting_for(registry):
    with pytest.raises(RewardlineError) as error, store.connected() as client:
        client.get_run("0" * 32)
    assert not isinstance(error.value, UnreachableError)


def test_a_run_is_found_past_the_first_page(registry, workspace, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    (run,) = workspace.runs()
    client, search = workspace.mlflow(), MlflowClient.search_runs
    for _ in range(3):
        client.set_terminated(client.create_run(run.info.experiment_id, tags={"rewardline.run": ""}).info.run_id)
    monkeypatch.setattr(MlflowClient, "search_runs", lambda *given, **named: search(*given, max_results=2, **named))
    assert runs.fetch_run("rewardline", run.info.run_name, tmp_path / "fetched").id == run.info.run_id
