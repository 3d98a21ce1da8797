import runpy
import shutil
import sys

import pytest
from support import ROOT, Workspace

from rewardline.config.loading import load_params, parse_assignments, parse_value, validate, with_settings
from rewardline.errors import RewardlineError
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


def test_a_typo_stops_both_ways_in_and_changes_nothing(fresh):
    before = (fresh / "params.yaml").read_text()
    assert "Did you mean grpo.max_steps" in fresh.rewardline("run", "--set", "grpo.max_step=3", ok=False)
    assert (fresh / "params.yaml").read_text() == before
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


def test_the_settings_page_is_current():
    assert runpy.run_path(str(ROOT / "docs/settings_page.py"))["page"]() == (ROOT / "docs/settings.md").read_text()
