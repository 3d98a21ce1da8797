import json
import runpy
import shutil
import sys

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Workspace

from rewardline.config.assignments import parse_assignments, parse_grid
from rewardline.config.loading import load_params, parse_value, validate, with_settings
from rewardline.errors import RewardlineError
from rewardline.pipeline import edits
from rewardline.pipeline.experiment import overrides
from rewardline.pipeline.workspace import PRESETS, preset_names

SMOKE = PRESETS / "smoke.yaml"


def test_every_shipped_file_loads():
    assert preset_names() == ["countdown", "countdown-cpu", "gsm8k", "gsm8k-cpu", "smoke"]
    for path in [
        ROOT / "params.yaml",
        *ROOT.glob("examples/*/params.yaml"),
        *(PRESETS / f"{n}.yaml" for n in preset_names()),
    ]:
        assert load_params(path).grpo.max_steps > 0
    assert load_params(PRESETS / "gsm8k.yaml").model.name == "Qwen/Qwen3-0.6B"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("grpo.learning_rat=1e-5", "grpo.learning_rat is not a setting. Did you mean grpo.learning_rate"),
        ("sft.group_size=4", "Did you mean grpo.group_size"),
        ("grpo.max_steps=many", "grpo.max_steps: it should be a valid integer"),
        ("grpo.max_steps=true", "grpo.max_steps"),
        ("grpo.temperature=.nan", "grpo.temperature"),
        ("grpo.group_size=1", "grpo.group_size"),
        ("grpo.loss=dr-grpo", "Did you mean dr_grpo"),
        ("grpo.clip_high=0.28", "no effect with one update per batch"),
        ("grpo.loss=luspo", "needs grpo.importance_sampling: sequence"),
        ("runtime.processes=3", "must be a multiple of the 3 processes"),
        ("rewards.acuracy=1", "Did you mean accuracy"),
        ("rewards.accuracy.wieght=1", "Did you mean rewards.accuracy.weight"),
        ("rewards.accuracy.beta=1", "beta has no effect on accuracy"),
        ("rewards.format=2", "a wrong answer can earn 2"),
        ("rewards.equation=1", "needs task: countdown"),
        ("turns.max_turns=3", "no effect without"),
        ("seed.x=1", "a value, not a section"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(RewardlineError, match=message):
        with_settings(SMOKE, parse_assignments([setting]))


def test_setting_a_value_keeps_comments_and_reads_numbers_as_dvc_does(tmp_path):
    text = with_settings(SMOKE, parse_assignments(["grpo.learning_rate=1e-6", "prompt.answer_marker=####"]))
    (tmp_path / "params.yaml").write_text(text)
    params = load_params(tmp_path / "params.yaml")
    assert (params.grpo.learning_rate, params.prompt.answer_marker) == (1e-6, "####")
    assert text.startswith("# Every stage")


def test_a_sweeps_settings_reach_dvc_as_they_are(tmp_path):
    from dvc.utils.hydra import apply_overrides

    settings = {"rewards.rewards.py:mine": 0.5, "rewards.format.weight": 0.2, "grpo.kl": 1e-6, "grpo.seed": None}
    settings |= {"prompt.system": "It's {1}, or: 2", "lora.target_modules": ["q_proj"], "seed": 3}
    edited = parse_value(with_settings(SMOKE, settings), "")
    apply_overrides(path := shutil.copy(SMOKE, tmp_path / "params.yaml"), overrides(edited, settings))
    assert load_params(path) == validate(edited)


ODD_TEXTS = ["${x}", "${", "???", "C:\\new\\", 'it\'s "so"', "a: b # c", "{question}", "*x", "2027-01-04", "=", "---"]


@pytest.mark.parametrize("key", ["user.note", "user.a:b c", "prompt.system", "tracking.experiment"])
def test_text_on_the_command_line_stays_text(key):
    for text in ODD_TEXTS:
        assert parse_assignments([f"{key}={text}"]) == {key: text}
    plain = [text for text in ODD_TEXTS if text != "${"]
    assert parse_grid([f"{key}={','.join(plain)},'a, b'"]) == {key: [*plain, "a, b"]}


def test_values_that_are_not_text_keep_their_type():
    typed = ["user.a=1e-6", "user.b=[1, x]", "user.c={k: true}", "user.d='7'", "user.e=", "data.source=2027"]
    assert list(parse_assignments(typed).values()) == [1e-6, [1, "x"], {"k": True}, "7", None, "2027"]
    grid = parse_grid(["lora.target_modules=[q, 'v]'],all-linear", "rewards.format.schedule={0: 1, 5: 0}"])
    assert list(grid.values()) == [[["q", "v]"], "all-linear"], [{0: 1, 5: 0}]]


@given(st.text() | st.sampled_from([*ODD_TEXTS, "<<", "null", "a\x85b", "word \\ " * 40]))
@hypothesis.settings(max_examples=30)
def test_any_text_is_written_as_dvc_reads_it(tmp_path_factory, text):
    from dvc.utils.serialize import parse_yaml

    path = tmp_path_factory.getbasetemp() / "texts.yaml"
    path.write_text("# kept\nprompt:\n  system: >\n    old\nuser: {a: 'old'}\n")
    written = with_settings(path, {"prompt.system": text, "user.a": text, "user.b": {text: [text]}})
    assert parse_yaml(written, path) == {"prompt": {"system": text}, "user": {"a": text, "b": {text: [text]}}}
    assert written.startswith("# kept")


def test_setting_a_key_leaves_its_aliases_alone(tmp_path):
    (path := tmp_path / "params.yaml").write_text("# kept\nuser:\n  a: &a {in: {x: 1}}\n  b: *a\n  c: {<<: *a}\n")
    for name in "abc":
        text = with_settings(path, {f"user.{name}.in.x": 2})
        assert parse_value(text, "")["user"] == {one: {"in": {"x": 1 + (one == name)}} for one in "abc"}
        assert text.startswith("# kept")


def test_a_date_that_dvc_would_fail_on_is_refused(tmp_path):
    (tmp_path / "params.yaml").write_text("user: {day: 2027-01-04}")
    with pytest.raises(RewardlineError, match=r"user\.day: .* Put quotes"):
        load_params(tmp_path / "params.yaml")


def test_a_key_names_the_reward_that_was_meant_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SMOKE, "params.yaml")
    (tmp_path / "rewards.py").write_text("def judge(**_): ...")
    for key in ("rewards.py:judge", "rewards.rewards.py:judge", "rewards.py:judge.weight"):
        spec = validate(parse_value(edits.checked({key: 0.1}), "")).rewards["judge"]
        assert (spec.function, spec.weight) == ("rewards.py:judge", 0.1)
    for key in (
        "grpo:max_steps",
        "rewards:accuracy",
        "rewards.accuracy:weight",
        "rewards.py:jugde",
        "no.py:f",
        "user.",
    ):
        with pytest.raises(RewardlineError):
            edits.checked({key: 1})


def test_any_text_reaches_an_experiment_and_survives_dvc_repro(tmp_path):
    workspace = Workspace.create(tmp_path / "space", "countdown-cpu")
    stage = "{cmd: cp params.yaml seen.yaml, params: [{params.yaml: null}], outs: [{seen.yaml: {cache: false}}]}"
    (workspace / "dvc.yaml").write_text(f"stages:\n  copy: {stage}\n")
    workspace.set(user={text: text for text in ODD_TEXTS})
    workspace.dvc("repro")
    workspace.commit()
    changes = {"prompt.system": "${y} \\", "rewards.format.schedule": {"0": 0.1}}
    workspace.call(sys.executable, "-m", "rewardline.pipeline.experiment", "odd", json.dumps(changes))
    (commit,) = workspace.call("git", "for-each-ref", "--format=%(objectname)", "refs/exps/**/odd").split()
    for name in ("seen.yaml", "params.yaml"):
        assert workspace.call("git", "show", f"{commit}:{name}") == with_settings(workspace / "params.yaml", changes)
    assert load_params(workspace / "seen.yaml").user == {text: text for text in ODD_TEXTS}
    assert not workspace.call("git", "status", "--porcelain")


def test_a_typo_stops_both_ways_in_and_changes_nothing(fresh):
    before = (fresh / "params.yaml").read_text()
    assert "Did you mean grpo.max_steps" in fresh.rewardline("run", "--set", "grpo.max_step=3", ok=False)
    assert "holds a secret" in fresh.rewardline("run", "--set", "user.api_key=abc123", ok=False)
    assert (fresh / "params.yaml").read_text() == before
    (fresh / "params.yaml").write_text(before + "user: {api_key: abc123}\n")
    assert "holds a secret" in fresh.dvc("repro", ok=False) and not (fresh / "dvc.lock").exists()
    (fresh / "params.yaml").write_text(before.replace("max_steps", "max_step"))
    assert "Did you mean grpo.max_steps" in fresh.dvc("repro", ok=False)


@pytest.mark.parametrize(("key", "name"), [("model.name", "nobody/nothing"), ("data.source", "nobody/nothing")])
def test_an_unreachable_source_says_what_to_set(fresh, key, name):
    fresh.set(**{key: name})
    output = fresh.rewardline("stage", "configure", ok=False)
    assert f"Set {key} to" in output and len(output) < 600


def test_the_command_line_and_configure_load_nothing_heavy_and_nothing_calls_home():
    code = (
        "import os, sys, rewardline.cli.app, rewardline.pipeline.stage, rewardline.pipeline.promotion\n"
        "print({'torch', 'transformers', 'mlflow', 'prefect', 'dvc'} & set(sys.modules), os.environ['DO_NOT_TRACK'],"
        " os.environ['MLFLOW_DISABLE_TELEMETRY'], os.environ['HF_HUB_DISABLE_TELEMETRY'])"
    )
    assert Workspace(ROOT).call(sys.executable, "-c", code).split() == ["set()", "1", "true", "1"]


def test_libraries_that_were_imported_first_report_nothing_either():
    code = (
        "import os; [os.environ.pop(name) for name in list(os.environ) if 'TELEMETRY' in name or 'TRACK' in name]\n"
        "os.environ.pop('HF_UPDATE_DOWNLOAD_COUNTS', None)\n"
        "import datasets, huggingface_hub.constants as hub\n"
        "print(datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, hub.HF_HUB_DISABLE_TELEMETRY)\n"
        "import rewardline\n"
        "print(datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, hub.HF_HUB_DISABLE_TELEMETRY)\n"
        "print(os.environ['HF_UPDATE_DOWNLOAD_COUNTS'])"
    )
    assert Workspace(ROOT).call(sys.executable, "-c", code).split() == ["True", "False", "False", "True", "0"]


def test_the_settings_page_is_current():
    assert runpy.run_path(str(ROOT / "docs/settings_page.py"))["page"]() == (ROOT / "docs/settings.md").read_text()
