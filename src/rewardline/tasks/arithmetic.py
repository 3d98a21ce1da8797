"""Exact arithmetic on text: + - * / and parentheses, in one pass, without recursion or `eval`."""

import operator
import re
from fractions import Fraction
from typing import NamedTuple

from rewardline.tasks import numbers

MOST_BITS = 4000
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_RANK = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, "negate": 3}
_TOKEN = re.compile(r"[0-9]++(?:\.[0-9]*+)?|\.[0-9]++|\S")


class Operation(NamedTuple):
    left: Fraction
    sign: str
    right: Fraction
    result: Fraction


class Calculation(NamedTuple):
    value: Fraction
    operands: list[str]
    operations: list[Operation]


def calculate(expression: str) -> Calculation:
    """Raises ValueError, saying why, for anything that is not arithmetic."""
    values: list[Fraction] = []
    pending: list[str] = []
    operands: list[str] = []
    done: list[Operation] = []
    wants_operand = True
    for token in _TOKEN.findall(numbers.plain_signs(expression)):
        if wants_operand and token[-1] in "0123456789." and token != ".":
            if len(token) > numbers.MOST_DIGITS:
                raise ValueError("a number is too large")
            values.append(Fraction(token))
            operands.append(token)
            wants_operand = False
        elif wants_operand and token in "(-+":
            pending += {"(": ["("], "-": ["negate"], "+": []}[token]
        elif not wants_operand and token in OPERATIONS:
            _reduce(values, pending, done, _RANK[token])
            pending.append(token)
            wants_operand = True
        elif not wants_operand and token == ")":
            _reduce(values, pending, done, 1)
            if not pending:
                raise ValueError("a parenthesis is never opened")
            pending.pop()
        else:
            raise ValueError(f"unexpected {token[:20]!r}; only numbers, + - * / and parentheses are allowed")
    if wants_operand:
        raise ValueError("the expression is incomplete")
    _reduce(values, pending, done, 1)
    if pending:
        raise ValueError("a parenthesis is never closed")
    return Calculation(values[0], operands, done)


def _reduce(values: list[Fraction], pending: list[str], done: list[Operation], rank: int) -> None:
    while pending and _RANK[pending[-1]] >= rank:
        sign, right = pending.pop(), values.pop()
        if sign == "/" and not right:
            raise ValueError("division by zero")
        if sign == "negate":
            values.append(-right)
            continue
        result = OPERATIONS[sign](left := values.pop(), right)
        if max(result.numerator.bit_length(), result.denominator.bit_length()) > MOST_BITS:
            raise ValueError("a number is too large")
        values.append(result)
        done.append(Operation(left, sign, right, result))
