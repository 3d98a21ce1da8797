import runpy

import pytest
from support import ROOT

from rewardline.evaluation.gate import gate
from rewardline.evaluation.scores import has_false_calculation, summarise
from rewardline.evaluation.statistics import interval, paired, pass_at
from rewardline.evaluation.verdict import judge
from rewardline.records import episodes
from rewardline.storage import write_record
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.types import Episode, Example, Grade


def outcomes(both, fixed, broken, neither):
    pairs = [(True, True)] * both + [(True, False)] * fixed + [(False, True)] * broken + [(False, False)] * neither
    return [{str(at): pair[side] for at, pair in enumerate(pairs)} for side in (0, 1)]


def answer(text, steps=1, question="Q", cut_off=False):
    example = Example(question, "10", "step\n" * steps)
    return episodes.row(
        Episode.of_text(example, text, Grade(False) if cut_off else Gsm8k().grade(example, text), [0] * 4, cut_off)
    )


def test_intervals_and_the_exact_test():
    assert interval(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    pair = paired(*outcomes(20, 12, 2, 16))
    assert (pair.difference, pair.fixed, pair.broken) == (0.2, 12, 2)
    assert (pair.low, pair.high) == pytest.approx((0.0562, 0.3292), abs=1e-4)
    assert pair.p_value == pytest.approx(2 * (1 + 14 + 91) / 2**14)
    same = paired(*outcomes(5, 0, 0, 5))
    assert same.low < 0 < same.high and same.p_value == 1


@pytest.mark.parametrize(
    ("counts", "promote"),
    [((20, 12, 2, 16), True), ((20, 8, 5, 16), False), ((0, 3, 0, 0), False), ((20, 2, 12, 16), False)],
)
def test_the_gate_needs_evidence(counts, promote):
    candidate, rival = outcomes(*counts)
    assert gate(candidate, {"cot": rival}).promote == promote
    decision = gate(candidate, {"cot": dict.fromkeys(rival, False)}, rival)
    assert decision.promote == promote and "95% interval" in decision.reason


def test_beating_a_weak_champion_is_not_enough():
    candidate, champion = outcomes(10, 20, 0, 20)
    stronger = {key: int(key) < 31 for key in candidate}
    decision = gate(candidate, {"direct": champion, "cot": stronger}, champion)
    assert not decision.promote and "fewer than the best baseline, the base model thinking" in decision.reason
    assert gate(candidate, {"direct": champion, "cot": candidate}, champion).promote


def test_with_no_real_gain_the_best_of_ten_checkpoints_is_rarely_promoted():
    rate = runpy.run_path(str(ROOT / "benchmarks/gate_simulation.py"))["rate"]
    assert rate(300, test=256) <= 0.05 < rate(100, test=0, judged_on=slice(256))


@pytest.mark.parametrize(
    ("right", "start", "headline"),
    [
        ({"cot": 0, "sft": 35, "grpo": 48}, "sft", "Training helped: "),
        ({"cot": 0, "sft": 35, "grpo": 34}, "sft", "Training helped, though GRPO added nothing clear to SFT"),
        (
            {"cot": 0, "sft": 35, "grpo": 15},
            "sft",
            "GRPO did harm: it made its start worse, taking SFT's 70.0% to 30.0%",
        ),
        ({"cot": 0, "sft": 35, "grpo": 0}, "sft", "GRPO did harm"),
        ({"cot": 0, "grpo": 15, "step 0": 35}, "base", "GRPO did harm: on validation"),
        ({"cot": 35, "grpo": 15, "step 0": 15}, "base", "Training did harm"),
    ],
)
def test_the_headline_says_when_grpo_made_its_start_worse(tmp_path, right, start, headline):
    rows = {
        arm: [answer("10" if at < count else "0", question=str(at)) for at in range(50)] for arm, count in right.items()
    }
    for arm in right.keys() - {"step 0"}:
        episodes.write(tmp_path / arm / "test.parquet", rows[arm])
        write_record(tmp_path / arm / "summary.json", {"figures": summarise(rows[arm]) | {"validation_accuracy": 0}})
    for step, arm in enumerate(["step 0", "grpo"] if "step 0" in rows else []):
        episodes.write(episodes.step_file(tmp_path / "validations", step), rows[arm])
    origin = {"start": start, "step": 1, "reward_versions": [{}], "constant_rewards": ["layout"]}
    verdict = judge(tmp_path, origin, tmp_path)
    assert verdict["sentence"].startswith(headline) and "The reward layout never varied" in verdict["notes"][-1]


def test_an_arms_figures():
    answers = [
        answer("Step 1: fine\nFinal Answer: 10"),
        answer("It is 10.", steps=3),
        answer("3 + 4 = 8\nFinal Answer: 8", steps=3),
        answer("3 + 4 = 7\nFinal Answer: 7", steps=5),
        answer("No idea.", steps=5),
        answer("So far 10", steps=6, cut_off=True),
    ]
    votes = {"A": ["10", "10.0", "3", "4"], "B": ["10", "3", "3", "none"]}
    figures = summarise(answers, [answer(text, question=name) for name, texts in votes.items() for text in texts])
    wanted = {"accuracy": 2 / 6, "strict_accuracy": 1 / 6, "truncated": 1 / 6, "numeric_error_mean": 5 / 4}
    wanted |= {"accuracy_1_2_steps": 1, "accuracy_3_4_steps": 0.5, "accuracy_5_or_more_steps": 0}
    wanted |= {f"wrong_{kind}": 1 for kind in ("cut_off", "no_answer", "false_calculation", "other")}
    wanted |= {"pass_at_1": 3 / 8, "pass_at_2": (5 / 6 + 1 / 2) / 2, "pass_at_4": 1, "majority_vote": 0.5}
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted)
    assert pass_at(2, 0, 4) == 0


@pytest.mark.parametrize(
    ("text", "is_false"),
    [
        ("She has 3 + 4 = 8 apples.", True),
        ("3 + 4 = 8", True),
        ("So $1,200 x 2 = $2,500.", True),
        ("$6 \\times 7 = 42$", False),
        ("10 / 3 = 3.33", False),
        ("3 boxes * 4 + 2 = 14", False),
        ("2 + 3 = 10 / 2", False),
        ("1 / 4 = 25%", False),
    ],
)
def test_only_what_can_be_checked_is_called_false(text, is_false):
    assert has_false_calculation(text) == is_false
