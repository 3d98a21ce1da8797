"""Held-out problems stay held out, and samples are fair."""

import pytest

from rewardline import Example, RewardlineError
from rewardline.config.schema import Data
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.identity import fingerprint, sample_examples
from rewardline.tasks.splits import History, make_splits


def sums(numbers):
    return [Example(f"What is {n} + 1?", str(n + 1)) for n in numbers]


def split(history, train, test=(), **settings):
    splits, _ = make_splits(Gsm8k(), {"train": sums(train), "test": sums(test)}, Data(**settings), history)
    return {name: {int(example.answer) - 1 for example in examples} for name, examples in splits.items()}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"train": range(6000)}, {"train": range(600)}),
        ({"train": range(5000)}, {"train": range(8000)}),
        ({"train": range(500), "validation_samples": 16}, {"train": range(500), "validation_samples": 80}),
        ({"train": range(500), "validation_samples": 80}, {"train": range(500), "validation_samples": 16}),
        ({"train": range(500), "max_samples": 40}, {"train": range(500)}),
        ({"train": range(500), "test": range(500, 600)}, {"train": range(500)}),
        ({"train": range(500), "test": range(500, 600)}, {"train": range(600)}),
        ({"train": range(500)}, {"train": range(500), "test": range(500, 600)}),
    ],
    ids=["shrunk", "grown", "more validation", "less", "uncapped", "no test file", "files merged", "a test file"],
)
def test_no_problem_crosses_between_training_and_testing(before, after):
    history = History()
    first, second = split(history, **before), split(history, **after)
    assert second["train"].isdisjoint(first["test"] | first["validation"])
    assert second["test"].isdisjoint(first["train"]) and len(second["test"]) >= 80
    assert len(second["validation"]) == after.get("validation_samples", len(second["validation"]))
    assert split(history, **after) == second, "the same data gives the same splits again"


def test_new_rows_are_mostly_trained_on_while_the_test_split_is_short():
    history = History()
    split(history, range(500), range(500, 600), validation_samples=30)
    split(history, range(500), validation_samples=30)
    assert (
        len(split(history, [*range(500), *range(1000, 1050)], validation_samples=30)["train"] - set(range(500))) == 40
    )


def test_data_that_was_all_held_out_is_refused():
    history = History()
    split(history, range(50), range(50, 100))
    with pytest.raises(RewardlineError, match="held out every problem"):
        split(history, range(50, 100), range(100, 110))


@pytest.mark.parametrize(
    "retyped",
    [
        "Ann’s well–known shop sold 1,200 pens. How many?",
        "ann's well-known shop sold 1200 pens, how many",
        "“Ann's well-known shop sold １２００ pens!”\u00a0How\u200b many？",
    ],
)
def test_a_retyped_question_does_not_cross_splits(retyped):
    asked = Example("Ann's well-known shop sold 1,200 pens. How many?", "1200")
    splits, removed = make_splits(
        Gsm8k(), {"test": [asked], "train": [Example(retyped, "1200"), *sums(range(9))]}, Data()
    )
    assert removed == {"train examples that are also in test": 1} and splits["test"] == [asked]


def test_signs_and_decimals_tell_problems_apart():
    questions = ["3 + 4", "3 - 4", "3 * 4", "34", "3.4", "3,4", "-34", "(3 + 4) * 2", "3 + 4 * 2", "34%", "?", "!"]
    assert len({fingerprint(Example(question, "1")) for question in questions}) == len(questions)


def test_a_sorted_file_gives_a_fair_sample():
    kept = split(History(), range(4000), range(4000, 4010), max_samples=400)
    for name in ("train", "validation"):
        assert 0.35 < sum(n < 2000 for n in kept[name]) / len(kept[name]) < 0.65
    examples = sums(range(1000))
    assert sample_examples(examples[::-1], 50) == sample_examples(examples, 50)[::-1]
    assert {e.id for e in sample_examples(examples, 50)} < {e.id for e in sample_examples(examples, 60)}


def test_format_checks_every_length_without_holding_every_rows_tokens(fresh, monkeypatch):
    from rewardline.pipeline.configure import configure
    from rewardline.stages import download, format
    from rewardline.stages.context import Context

    monkeypatch.chdir(fresh.path)
    configure()
    download.run(Context.load("download"))
    sizes, tokenize = [], format.tokenize
    monkeypatch.setattr(format, "CHECKED_AT_ONCE", 100)
    monkeypatch.setattr(format, "tokenize", lambda rows, chat: sizes.append(len(rows)) or tokenize(rows, chat))
    format.run(Context.load("format"))
    assert (sum(sizes), max(sizes)) == (576, 100)
