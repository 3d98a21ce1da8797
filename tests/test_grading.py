import json
import re
import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Workspace, json_lines

from rewardline.config.schema import Data, Puzzles
from rewardline.tasks import numbers, puzzles
from rewardline.tasks.arithmetic import calculate
from rewardline.tasks.countdown import Countdown
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.layouts import read_examples
from rewardline.tasks.splits import make_splits
from rewardline.types import Example


def is_right(completion, truth):
    return Gsm8k().grade(Example("", truth), completion).correct


@pytest.mark.parametrize(("task", "name"), [("gsm8k", "grading"), ("countdown", "countdown")])
def test_the_command_grades_every_labelled_case(task, name):
    path = ROOT / f"tests/cases/{name}.jsonl"
    printed = [json.loads(line) for line in Workspace(ROOT).rewardline("grade", path, "--task", task).splitlines()]
    assert [
        case for case, row in zip(json_lines(path), printed, strict=True) if case["correct"] != row["correct"]
    ] == []
    assert all("answer" in row for row in printed)


def test_no_published_label_is_contradicted(gsm8k):
    rows = json_lines(gsm8k / "example_model_solutions.jsonl")
    cases = [
        (one, row["ground_truth"].rpartition("A: ")[2]) for row in rows for one in row.values() if isinstance(one, dict)
    ]
    assert len(cases) == 5276
    assert all(is_right(one["solution"], truth) == one["is_correct"] for one, truth in cases)


def test_every_gold_solution_is_accepted(gsm8k):
    examples = read_examples(gsm8k / "train.jsonl") + read_examples(gsm8k / "test.jsonl")
    assert len(examples) == 8792
    for example in examples:
        completion = Gsm8k().completion(example)
        assert "<<" not in completion
        assert Gsm8k().grade(example, completion).well_formed
        assert is_right(completion, example.answer) and is_right(example.full_answer, example.answer)


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("Final Answer: 72 (or 73)", None),
        ("Final Answer: 72 apples or 73 apples", None),
        ("Final Answer: 72. Or maybe 73.", None),
        ("Final Answer: 72\nor 73", None),
        ("Final Answer: 72 and 73", None),
        ("Final Answer: between 70 and 75", None),
        ("Final Answer: 72; 73", None),
        ("\\boxed{6}, \\boxed{8}", None),
        ("\\boxed{8} or \\boxed{8}", "8"),
        ("<answer>6</answer> or <answer>8</answer>", None),
        ("Final Answer: 5 * 7", None),
        ("\\boxed{\\sqrt{4}}", None),
        ("\\boxed{2\\pi}", None),
        ("Final Answer: I do not know. 3 + 4 = 7 was a start.\nFinal Answer: unknown", None),
        ("Final Answer: In 3 days she earns $72", "72"),
        ("Final Answer: 72, because 48 + 24 = 72", "72"),
        ("Final Answer: x = 12", "12"),
        ("Final Answer: 18 dollars a day for 7 days", "18"),
        ("Answer: First, 3 + 4 = 7.\nTwice that is 14.", "14"),
        ("The total is 9.\nI hope the answer is clear.", "9"),
        ("The final answer is: $\\boxed{1{,}200}$", "1200"),
        ("Final Answer:\r\n\r\n42\r\n", "42"),
        ("Final Answer: 2½", "2.5"),
        ("Final Answer: −½", "-0.5"),
        ("\\boxed{-\\frac{3}{4}}", "-0.75"),
        ("Final Answer: negative five", "-5"),
        ("Final Answer: one hundred and five", "105"),
        ("Final Answer: .5", "0.5"),
        ("seventy-two", "72"),
        ("1k", "1000"),
        ("Final Answer: 5<think>or 6</think>", "5"),
        ("Final Answer: 1E999999999", None),
    ],
)
def test_the_answer_found(completion, answer):
    assert Gsm8k().grade(Example("", "1"), completion).answer == answer


@pytest.mark.parametrize(
    ("completion", "truth", "right"),
    [
        ("It lies on the Seine.\nFinal Answer: **paris**.", "Paris", True),
        ("Paris", "Paris", True),
        ("Final Answer: Paris or Rome", "Paris", False),
        ("\\boxed{\\text{New York}}", "new york", True),
        ('Final Answer: {"b": 2,\n "a": 1}', '{"a": 1, "b": 2}', True),
        ("", "Paris", False),
    ],
)
def test_text_answers(completion, truth, right):
    assert is_right(completion, truth) == right


@pytest.mark.parametrize(
    "unit",
    [
        "9",
        "(",
        "1,",
        "9**",
        "\\boxed{",
        "<think></think>a",
        "<answer>",
        "#### ",
        " ",
        "\n",
        "one ",
        "1 or ",
        "1*",
        "<<",
        "1e",
    ],
)
def test_hostile_text_is_graded_quickly(unit):
    started = time.process_time()
    for text in (unit * 100_000, f"Final Answer: {unit * 100_000}", f"<answer>{unit * 100_000}</answer>"):
        assert not is_right(text, "7") and not is_right(text, "seven hills")
        assert not Countdown().grade(puzzles.puzzle([3, 4], 7), text).correct
    assert time.process_time() - started < 5  # a quadratic pass would take minutes


def test_deep_parentheses_are_still_arithmetic():
    assert Countdown().grade(puzzles.puzzle([3, 4], 7), f"<answer>{'(' * 5000}3 + 4{')' * 5000}</answer>").correct


@given(
    st.fractions(max_denominator=1000).filter(lambda n: abs(n) < 10**30),
    st.sampled_from(["#### {}", "\\boxed{{{}}}", "The answer is {}."]),
)
def test_a_written_number_is_read_back(number, form):
    assert is_right(form.format(numbers.write(number)), str(number))
    assert not is_right(form.format(numbers.write(number + Fraction(1, 10**12))), str(number))


@given(
    st.lists(
        st.sampled_from(
            [
                "Final Answer:",
                "\\boxed{",
                "}",
                "<think>",
                "</think>",
                "<answer>",
                "</answer>",
                "0",
                "1/",
                "^",
                "e",
                "-",
                ".",
                "٣",
                "²",
            ]
        )
        | st.text(max_size=3)
    )
)
def test_no_text_breaks_a_grader(parts):
    for grade in (
        Gsm8k().grade(Example("", "5"), "".join(parts)),
        Countdown().grade(puzzles.puzzle([2, 3], 5), "".join(parts)),
    ):
        assert grade.answer is not None or not grade.correct


def _joined(inner):
    def join(left, sign, right):
        return f"({left[0]} {sign} {right[0]})", {
            "+": left[1] + right[1],
            "-": left[1] - right[1],
            "*": left[1] * right[1],
        }[sign]

    return st.builds(join, inner, st.sampled_from("+-*"), inner)


@given(st.recursive(st.integers(0, 99).map(lambda n: (str(n), n)), _joined))
def test_arithmetic_is_exact(case):
    text, value = case
    assert calculate(f"1 - {text} / 3 * 2").value == 1 - Fraction(value, 3) * 2


def test_puzzles_are_solvable_repeatable_and_in_one_split():
    data, task = Data(countdown=Puzzles(train=600, test=200, largest=12)), Countdown()
    assert task.generate(data) == task.generate(data)
    splits, removed = make_splits(task, task.generate(data), data)
    examples = [example for split in splits.values() for example in split]
    assert not removed
    assert len({(example.answer, *sorted(example.columns["nums"])) for example in examples}) == 800
    assert all(task.grade(example, task.completion(example)).well_formed for example in examples)


def test_traces_say_yes_only_to_the_target():
    for example in puzzles.generate(Puzzles(train=200, test=1, tries=4))["train"]:
        checks = [re.fullmatch(r".* = (\d+), target (\d+), (yes|no)", line).groups() for line in example.steps]
        assert [(value == target == example.answer, word) for value, target, word in checks] == [
            *[(False, "no")] * (len(checks) - 1),
            (True, "yes"),
        ]


def test_largest_first_puzzles_are_worked_in_their_order():
    settings = Puzzles(train=100, test=1, numbers=[3], largest=12, operators="+-", largest_first=True, tries=0)
    for example in puzzles.generate(settings)["train"]:
        first, second, third = example.columns["nums"]
        assert first >= second >= third and re.match(rf"{first} [-+] {second} =", example.solution)


def test_a_puzzle_from_a_file_gets_a_solution():
    example = Countdown().prepare(puzzles.puzzle([3, 3, 8, 8], 24))
    assert Countdown().grade(example, Countdown().completion(example)).correct
