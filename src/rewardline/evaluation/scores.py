"""An arm's figures, from its stored answers."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from statistics import fmean, median
from typing import Any

from rewardline.evaluation.statistics import interval, pass_at
from rewardline.tasks import numbers
from rewardline.tasks.arithmetic import calculate

Rows = Sequence[dict[str, Any]]
DIFFICULTIES = {"1_2_steps": (1, 2), "3_4_steps": (3, 4), "5_or_more_steps": (5, 10**9)}
MISTAKES = ("cut_off", "no_answer", "false_calculation", "other")
_ARITHMETIC = re.compile(r"[-+*/(). \d=]++")
_RESULT = re.compile(r" *(-?\d+(?:\.(\d+))?)(?:\.(?: .*)?| *)")


def summarise(answers: Rows, samples: Rows = ()) -> dict[str, float]:
    """`answers` has one greedy answer per problem, and `samples` any sampled ones."""
    right, total = sum(row["correct"] for row in answers), len(answers)
    low, high = interval(right, total)
    mistakes = Counter(mistake(row) for row in answers if not row["correct"])
    figures = {
        "accuracy": right / total,
        "accuracy_low": low,
        "accuracy_high": high,
        "strict_accuracy": fmean(row["correct"] and row["well_formed"] for row in answers),
        "problems": total,
        "mean_length": fmean(row["tokens"] for row in answers),
        "mean_steps": fmean(max(0, _lines(row["completion"]) - 1) for row in answers),
        "truncated": fmean(row["stop_reason"] == "length" for row in answers),
        **{f"wrong_{kind}": mistakes[kind] for kind in MISTAKES},
    }
    if errors := [row["error"] for row in answers if row["error"] is not None]:
        figures |= {"numeric_error_mean": fmean(errors), "numeric_error_median": median(errors)}
    for name, (fewest, most) in DIFFICULTIES.items():
        if band := [row["correct"] for row in answers if fewest <= _lines(row["solution"] or "") <= most]:
            figures |= {f"accuracy_{name}": fmean(band), f"problems_{name}": len(band)}
    return figures | _sampled(samples)


def tool_use(rows: Rows) -> dict[str, float]:
    dialogues: list[Rows] = [json.loads(row["turns"]) if row["turns"] else [{"calls": []}] for row in rows]
    outcomes = Counter(call["outcome"] for turns in dialogues for turn in turns for call in turn["calls"])
    figures = {
        "accuracy_after_feedback": fmean(row["solved"] for row in rows),
        "mean_turns": fmean(map(len, dialogues)),
        "mean_calls": outcomes.total() / len(rows),
        "turn_limit": fmean(row["stop_reason"] == "turns" for row in rows),
        **{f"calls_{kind}": outcomes[kind] for kind in ("malformed", "unknown", "raised", "timeout", "oversized")},
    }
    return figures | ({"valid_calls": outcomes["ok"] / outcomes.total()} if outcomes else {})


def mistake(row: dict[str, Any]) -> str:
    if row["extracted"] is None:
        return "cut_off" if row["stop_reason"] == "length" else "no_answer"
    return "false_calculation" if has_false_calculation(row["completion"]) else "other"


def has_false_calculation(text: str) -> bool:
    """Whether some `a + b = c` of bare numbers is false, beyond the rounding of `c`."""
    text = re.sub(r"(?<=\d),(?=\d{3})|[$€£]", "", numbers.strip_markup(numbers.plain_signs(text)))
    text = re.sub(r"(?<=\d) x (?=\d)", " * ", text)
    for run in _ARITHMETIC.finditer(text):
        left, equals, right = run[0].partition("=")
        result = equals and _RESULT.fullmatch(right.partition("=")[0])
        # What follows a word, as in `3 boxes * 4 + 2 = 14` or `20% of 50 + 1 = 11`, may be only part of a sum.
        before = text[max(0, run.start() - 4) : run.start()]
        if (
            not result
            or left.lstrip()[:1] in "+-*/"
            or before.endswith(("of", "%", "^"))
            or (left[0] != " " and before[-1:].isalpha())
        ):
            continue
        if text[run.end() : run.end() + 1] == "%" or len(result[1]) > 40:
            continue
        try:
            value, operands, _ = calculate(left.rpartition(". ")[2])
        except ValueError:
            continue
        if len(operands) > 1 and abs(value - Fraction(result[1])) >= Fraction(1, 10 ** len(result[2] or "")):
            return True
    return False


def _lines(text: str) -> int:
    return sum(any(map(str.isalnum, re.sub(r"</?\w+>", "", line))) for line in text.split("\n"))


def _sampled(samples: Rows) -> dict[str, float]:
    groups = defaultdict(list)
    for row in samples:
        groups[row["example_id"]].append(row)
    if not groups:
        return {}
    size = len(samples) // len(groups)
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    counts = [sum(row["correct"] for row in group) for group in groups.values()]
    figures = {f"pass_at_{k}": fmean(pass_at(k, right, size) for right in counts) for k in ks}
    return figures | {"majority_vote": fmean(map(_vote, groups.values()))}


def _vote(group: Rows) -> float:
    """The chance that the commonest answer is right, when a tie is settled by lot."""
    given = [(" ".join(row["extracted"].casefold().split()), row["correct"]) for row in group if row["extracted"]]
    votes = Counter(given)
    most = max(votes.values(), default=0)
    return fmean(correct for (_, correct), count in votes.items() if count == most) if votes else 0.0
