"""A worked step with its arithmetic spelled out, in the one form that a small model computes well: `48 / 2 = 24`."""

import re

from rewardline.tasks import numbers
from rewardline.tasks.arithmetic import Operation, calculate

CALCULATOR_NOTE = re.compile(r"<<([^<>=\n]*)=([^<>\n]*)>>|<<[^<>\n]*>>")
_PRICED_NOTE = re.compile(rf"(?P<currency>[$€£]?)(?P<note>{CALCULATOR_NOTE.pattern})")
_FORMULA = re.compile(r"[-+*/x×÷\d$€£.,%() ]++(=?)|=")
_SIGN = re.compile(r"(?<=[\d)%]) *+([-+*/x×÷]) *+(?=[$€£(.\d])")
_ONE_OPERATION = re.compile(r"[\d.] ?[-+*/x×÷] ?[$€£]?[\d.,]++ ?= ?$")
_NEAR = 60


def spell_out(step: str) -> str:
    """Calculator notes become one operation at a time, in brackets, unless the text already is that."""

    def working(match: re.Match[str]) -> str:
        operations = _operations(match["note"])
        before = step[max(0, match.start() - _NEAR) : match.start()]
        if not operations or (len(operations) == 1 and _ONE_OPERATION.search(before)):
            return match["currency"]
        space = " " if before[-1:].strip() else ""
        return f"{space}[{', '.join(map(_write, operations))}] {match['currency']}"

    spaced = _FORMULA.sub(_spaced, _PRICED_NOTE.sub(working, step))
    return re.sub(r"(?<![<>=!]) ?= ?(?![=>])", " = ", spaced).strip()


def _spaced(formula: re.Match[str]) -> str:
    """Only the left side of an equation: elsewhere, `3/4` and `5-10` are not calculations."""
    return _SIGN.sub(r" \1 ", formula[0]) if formula[1] else formula[0]


def _operations(note: str) -> list[Operation]:
    """Empty for a note that is wrong, or that passes through a number with no exact decimal."""
    expression, _, claimed = note.strip("<>").partition("=")
    try:
        calculation = calculate(expression)
    except ValueError:
        return []
    operations: list[Operation] = []
    for operation in calculation.operations:
        left, sign, right, result = operation
        last = operations[-1] if operations else None
        if sign == "*" and last and last.sign == "/" and last.result.denominator > 1 and last.result in (left, right):
            # A fraction of a number: multiplying first keeps to whole numbers.
            whole = right if left == last.result else left
            product = last.left * whole
            operations[-1:] = [Operation(last.left, "*", whole, product)] if last.left != 1 else []
            operation = Operation(product, "/", last.right, result)
        operations.append(operation)
    exact = all("/" not in numbers.write(operation.result) for operation in operations)
    return operations if exact and numbers.parse(claimed) == calculation.value else []


def _write(operation: Operation) -> str:
    left, sign, right, result = operation
    return f"{numbers.write(left)} {sign} {numbers.write(right)} = {numbers.write(result)}"
