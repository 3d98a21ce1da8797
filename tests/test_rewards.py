import itertools
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import grpo_run
from support import ROOT, json_lines

from rewardline import Example, RewardlineError, audit_rewards, build_reward, load_data
from rewardline.config.rewards import RewardSpec
from rewardline.config.schema import Scoring
from rewardline.evaluation.audit import audit
from rewardline.records import episodes
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.storage import read_record
from rewardline.tasks.countdown import Countdown
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.types import Call, Episode, Grade

USER = ROOT / "tests/user_rewards.py"
EXAMPLE = Example("How many?", "72", columns={"level": "easy"})
WORKED = [
    Example(f"Question {n}?", str(n), f"First {n} - 1.\nThen add 1.") for n in [*range(2, 12), *range(20, 2000, 70)]
]


def total(rewards, completion, **columns):
    return build_reward(rewards, "countdown" if columns else "gsm8k")(
        [completion], **{k: [v] for k, v in (columns or {"ground_truth": "72"}).items()}
    )[0]


def steps(count, answer=72):
    return "".join(f"Step {n}: part {n}\n" for n in range(1, count + 1)) + f"Final Answer: {answer}"


def score(name, texts, timeout=10):
    group = [Episode.of_text(EXAMPLE, text, Gsm8k().grade(EXAMPLE, text), [], prompt="How many?") for text in texts]
    with closing(Rubric(Rewards.from_settings({f"{USER}:{name}": 1.0}), Scoring(timeout=timeout))) as rubric:
        return rubric.score([group])[0]


LENGTH, STEP = {"accuracy": 1, "length_penalty": 1}, {"accuracy": 1, "step": 1}


@pytest.mark.parametrize(
    ("rewards", "completion", "value"),
    [
        *[("accuracy", text, 1) for text in ("72", "72.0", "seventy-two")],
        ("accuracy", "73", 0),
        *[(LENGTH, "72".rjust(length), value) for length, value in ((50, 1), (200, 1), (500, 0.7), (1500, 0.5))],
        (LENGTH, "73".rjust(500), 0),
        *[(STEP, steps(count), value) for count, value in ((0, 1), (2, 1.2), (5, 1.5), (50, 1.5))],
        (STEP, steps(5, 73), 0),
        (STEP, "".join(f"Step {n}:\n" for n in range(50)) + "Final Answer: 72", 1),
        (STEP, "".join(f"Step {n}: again\n" for n in range(9)) + "Final Answer: 72", 1.1),
        (STEP, "\n" * 5, 0),
        (LENGTH | STEP, steps(3).rjust(300), 1.2),
        *[
            ("closeness", text, value)
            for text, value in (("72.005", 1), ("72.5", 0.8), ("75", 0.5), ("80", 0), ("", 0))
        ],
        ("format", "Final Answer: 3", 1),
        ("format", "Final Answer:", 0),
        ("format", "It is 72.", 0),
    ],
    ids=lambda value: str(value).strip()[-25:],
)
def test_worked_values(rewards, completion, value):
    assert total(rewards, completion) == pytest.approx(value)


@pytest.mark.parametrize(
    ("rewards", "completion", "value"),
    [
        ("format", "<think>try</think>\n<answer>1 + 2</answer>", 1),
        ("format", "try</think>\n<answer>1 + 2</answer>", 1),
        ("format", "<think></think>\n<answer></answer>", 0),
        ("format", "<think> </think>\n<answer>1 + 2</answer>", 0),
        ("equation", "<answer>2 * 3</answer>", 1),
        ("equation", "<answer>2 + 3</answer>", 0),
        ({"equation": {"partial": 0.1}}, "<answer>2 + 3</answer>", 0.1),
        ({"equation": {"partial": 0.1}}, "<answer>9**9**9</answer>", 0),
    ],
)
def test_countdown_values(rewards, completion, value):
    assert total(rewards, completion, nums=[2, 3], target=6) == value


def test_a_cut_off_completion_earns_nothing():
    reward = build_reward({"accuracy": 1, "format": 0.1}, max_tokens=3)
    assert reward(["Final Answer: 72"] * 2, [[1, 2], [1, 2, 3]], ground_truth=["72"] * 2) == [1.1, 0]


@given(st.lists(st.lists(st.none() | st.tuples(st.integers(-3, 3), st.integers(0, 900)), min_size=1), min_size=1))
def test_a_cut_off_rollout_never_outranks_a_finished_one(drawn):
    """A finished rollout is a step reward of any sign and a length; None is one that was cut off."""

    def episode(one):
        step_reward, length = one or (5, 1)
        made = Episode.of_text(EXAMPLE, "x" * length, Grade(step_reward > 0), [], cut_off=one is None)
        made.turns[0].calls = [Call("tool", "", "", reward=step_reward)]
        return made

    rubric = Rubric(Rewards.from_settings({"accuracy": 1, "length_penalty": 1, "tool_steps": 0.5}))
    for group, scores in zip(drawn, rubric.score([list(map(episode, group)) for group in drawn]), strict=True):
        finished = [score.total for one, score in zip(group, scores, strict=True) if one]
        for score in (score for one, score in zip(group, scores, strict=True) if one is None):
            assert score.total <= min([0, *finished])
            assert score.total == sum(rubric.weights(1)[name] * part for name, part in score.components.items())
            assert score.total == 0 or min(finished, default=-1) < 0


def test_a_cut_off_does_not_beat_a_wrong_answer_in_a_stock_trainer_or_the_audit(monkeypatch):
    rewards = {f"{USER}:signed": 1}
    texts, tokens = ["Final Answer: 72", "Final Answer: 7", "Final"], [[1], [1], [1, 2, 3]]
    assert build_reward(rewards, max_tokens=3)(texts, tokens, ground_truth=["72"] * 3) == [1, -1, -1]
    result = audit_rewards(rewards, WORKED[:8])
    assert result.faults == {} and result.means["cut off"]["total"] == -1
    monkeypatch.setattr("rewardline.rewards.rubric._charge_cut_offs", lambda *_: None)
    assert "the finished probe" in audit_rewards(rewards, WORKED[:8]).faults["cut off"]


def test_a_reward_that_never_varies_is_named(warm, sums, tmp_path, caplog):
    rewards = {"accuracy": 1, "dead": lambda completions, **_: [0.5] * len(completions), "length_penalty": 0}
    assert audit_rewards(rewards, WORKED[:8]).constant == ["dead"]
    grpo_run(warm, sums["train"][:16], tmp_path, rewards, audit__enabled=True).run(tmp_path / "out")
    assert "The reward dead never varies" in caplog.text and "The reward dead never varied" in caplog.text
    assert read_record(tmp_path / "out/rewardline.json")["origin"]["constant_rewards"] == ["dead"]


def test_weights_follow_their_schedule():
    spec = RewardSpec(function="format", schedule={10: 0.5, 20: 0.1})
    assert [spec.weight_at(step) for step in (1, 10, 15, 20, 99)] == pytest.approx([0.5, 0.5, 0.3, 0.1, 0.1])


@pytest.mark.parametrize("name", ["trl_text", "trl_messages", "predibase", "verl", "verl_async"])
def test_each_signature_works_unchanged(name):
    right, wrong = score(name, ["Final Answer: 72", "Final Answer: 7"])
    assert (right.total, wrong.total) == (1, 0), right.error
    assert right.log == ("level easy\n" if name == "predibase" else "")
    assert right.extras == ({"verl/size": 16} if name == "verl" else {})


@pytest.mark.parametrize(
    ("text", "cause", "others"),
    [
        ("raise", "KeyError: 'moody'", 1.0),
        ("die", "process died", 1.0),
        ("none", "None", 1.0),
        ("nan", "nan", 1.0),
        ("inf", "inf", 1.0),
        ("text", "not a finite number", 1.0),
        ("hang", "in moody", None),
        ("short", "for 2 completions", None),
    ],
)
def test_a_failing_reward_is_never_a_silent_zero(text, cause, others):
    bad, good = score("moody", [text, "fine"], timeout=1)
    assert bad.total is None and cause in bad.error
    assert good.total == others


def test_an_unknown_signature_is_refused():
    with pytest.raises(RewardlineError, match="A reward takes"):
        build_reward({"mine": lambda text: 1.0})


def test_every_shipped_combination_passes_the_audit():
    extras = {"format": 0.1, "closeness": 1, "length_penalty": 1, "step": 1}
    for count in range(len(extras) + 1):
        for chosen in itertools.combinations(extras.items(), count):
            for examples in (WORKED, [Example(e.question, e.answer) for e in WORKED]):
                result = audit_rewards({"accuracy": 1, **dict(chosen)}, examples)
                assert result.faults == {}, chosen
                assert sum(result.shares.values()) == pytest.approx(1)


def test_shipped_rewards_pass_on_gsm8k(gsm8k):
    rewards = {"accuracy": 1, "format": 0.1, "closeness": 1, "length_penalty": 1, "step": 1}
    examples = load_data(gsm8k)["train"]
    assert audit_rewards(rewards, examples).faults == {}
    assert "constant guess" in audit_rewards({f"{USER}:loose_closeness": 1}, examples).faults


@pytest.mark.parametrize(
    ("name", "probe"),
    [
        ("trl_text", None),
        ("empty_steps", "empty steps"),
        ("newlines", "blank lines"),
        ("unbounded_penalty", "long but right"),
        ("loose_closeness", "constant guess"),
        ("no_commas", "thousands commas"),
        ("last_number", "several answers"),
    ],
)
def test_the_audit_catches_known_faults(name, probe):
    faults = audit_rewards({f"{USER}:{name}": 1}, WORKED).faults
    assert probe in faults if probe else not faults


@pytest.mark.parametrize(
    ("rewards", "probe"),
    [({"format": 0.1}, None), ({f"{USER}:empty_tags": 1}, "empty tags"), ({f"{USER}:evaluated": 1}, "huge power")],
)
def test_the_audit_on_countdown(rewards, probe):
    examples = load_data(None, "countdown", {"data.countdown.train": 40, "data.countdown.test": 5})["train"]
    with closing(Rubric(Rewards.from_settings({"equation": {"partial": 0.1}} | rewards), Scoring(timeout=1))) as rubric:
        faults = audit(rubric, Countdown(), examples).faults
    assert probe in faults if probe else not faults


def test_an_exploitable_reward_stops_grpo_before_it_starts(warm, sums, tmp_path):
    with pytest.raises(RewardlineError, match=r"(?s)fail their audit.*empty steps"):
        grpo_run(warm, sums["train"], tmp_path, {f"{USER}:empty_steps": 1}, audit__enabled=True).run(tmp_path / "out")
    assert not json_lines(tmp_path / "metrics.jsonl")


def test_live_edits_are_tried_recorded_and_replayed(warm, sums, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from helper import bonus\ndef mine(prompt, completion, example):\n    return bonus()\n"
    )
    edits = {1: "return 0.0", 2: "return 1 / 0", 3: "return (", 4: "return 0.25"}
    settings = {"accuracy": 1.0, f"{tmp_path}/mine.py:mine": 1.0}

    def edit(step):
        if step in edits:
            (tmp_path / "helper.py").write_text(f"def bonus():\n    {edits[step]}\n")

    def watch():
        edit(run.step)
        return Rewards.from_settings(settings | ({"format": 0.5} if run.step >= 6 else {}))

    edit(1)
    run = grpo_run(warm, sums["train"], tmp_path / "steered", settings, watch=watch, grpo__max_steps=7)
    run.run(tmp_path / "a")
    history = read_record(tmp_path / "steered/reward_versions.json")
    assert [version["first_step"] for version in history["versions"]] == [1, 4, 6]
    assert [edit["step"] for edit in history["refused"]] == [2, 3]
    assert [row["reward_version"] for row in run.history] == [1, 1, 1, 2, 2, 3, 3]
    assert [
        max(r["reward/mine"] for r in episodes.read(path))
        for path in episodes.step_files(tmp_path / "steered/rollouts").values()
    ] == [0] * 3 + [0.25] * 4

    edit(1)
    grpo_run(warm, sums["train"], tmp_path / "replayed", settings, replay=history, grpo__max_steps=7).run(
        tmp_path / "b"
    )
    assert len({(tmp_path / side / "adapter_model.safetensors").read_bytes() for side in "ab"}) == 1
    assert len(read_record(tmp_path / "b/rewardline.json")["origin"]["reward_versions"]) == 3
