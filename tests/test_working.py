"""Worked solutions with their arithmetic spelled out."""

import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardline import RewardlineError, evaluate, format_data, load_data
from rewardline.config.schema import Prompt
from rewardline.tasks.arithmetic import calculate
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.working import spell_out
from rewardline.types import Example

SETTING = {"prompt.spell_out_arithmetic": True}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("Half is 18/2=<<18/2=9>>9 pens.", "Half is 18 / 2 = 9 pens."),
        ("It costs $3x4 = $<<3*4=12>>12", "It costs $3 x 4 = $12"),
        ("2 cats + 5 dogs = <<2+5=7>>7 pets", "2 cats + 5 dogs = [2 + 5 = 7] 7 pets"),
        ("9+14+13=$<<9+14+13=36>>36", "9 + 14 + 13 = [9 + 14 = 23, 23 + 13 = 36] $36"),
        ("2/3*90 = <<2/3*90=60>>60", "2 / 3 * 90 = [2 * 90 = 180, 180 / 3 = 60] 60"),
        ("A third of 90 is <<90*(1/3)=30>>30", "A third of 90 is [90 / 3 = 30] 30"),
        ("He owes <<-4+1-2=-5>>-5", "He owes [-4 + 1 = -3, -3 - 2 = -5] -5"),
        ("Rounded, it is <<10/3+1=4.33>>4.33", "Rounded, it is 4.33"),
        ("A slip gives <<1+2+3=7>>7", "A slip gives 7"),
        ("She has <<8=8>>8 and <<x+1=y>>more", "She has 8 and more"),
        ("3/4 of those aged 5-10 have x>=2 or y==1", "3/4 of those aged 5-10 have x>=2 or y==1"),
    ],
)
def test_a_step_is_spelled_out(step, expected):
    assert spell_out(step) == expected


def _check_working(text):
    for working in re.findall(r"\[([-+*/=,.\d ]+ = [-.\d]+)\] ", text):
        for left, right in (equation.split(" = ") for equation in working.split(", ")):
            assert calculate(left).value == calculate(right).value and len(calculate(left).operations) == 1


@given(st.lists(st.tuples(st.sampled_from("+-*/"), st.integers(1, 12)), min_size=2, max_size=5))
def test_the_working_is_true_and_ends_in_the_result(terms):
    expression = "60" + "".join(f"{sign}{number}" for sign, number in terms)
    value = calculate(expression).value
    text = spell_out(f"It is <<{expression}={value}>>{value}")
    _check_working(text)
    assert text == f"It is {value}" or calculate(re.search(r"= (\S+)\] ", text)[1]).value == value


@pytest.mark.parametrize("piece", ["1", " ", "1+", "1 ,", "=", "<<1+1=2>>", "<"])
def test_a_long_step_takes_linear_time(piece):
    started = time.process_time()
    spell_out(piece * (100_000 // len(piece)) + "=")
    assert time.process_time() - started < 2


def test_the_setting_reaches_sft_and_leaves_calls_to_the_calculator(tiny):
    example = Example("Sum?", "6", "1+2+3=<<1+2+3=6>>6")
    (plain,) = format_data([example], "sft", tiny / "model", settings=SETTING)
    assert plain["completion"].startswith("Step 1: 1 + 2 + 3 = [1 + 2 = 3, 3 + 3 = 6] 6\nFinal Answer: 6")
    (calling,) = format_data([example], "sft", tiny / "model", settings=SETTING | {"turns.tools": ["calculator"]})
    assert calling["turns"][0].startswith("Step 1: 1 + 2 + 3 =") and '"1+2+3"' in calling["turns"][0]
    assert "[" not in calling["completion"]


def test_the_setting_is_refused_where_it_would_do_nothing(tiny):
    example = Example("Sum?", "6")
    with pytest.raises(RewardlineError, match="no effect in this call"):
        evaluate(tiny / "model", [example], settings=SETTING)
    with pytest.raises(RewardlineError, match="no effect on a Task object"):
        format_data([example], "sft", tiny / "model", Gsm8k(), SETTING)
    with pytest.raises(RewardlineError, match="needs task: gsm8k"):
        format_data([example], "sft", tiny / "model", "countdown", SETTING)


def test_gsm8k_stays_right_when_spelled_out(gsm8k):
    task = Gsm8k(Prompt(spell_out_arithmetic=True))
    for example in load_data(gsm8k)["train"]:
        _check_working(text := task.completion(example))
        assert task.grade(example, text).correct and "<<" not in text
