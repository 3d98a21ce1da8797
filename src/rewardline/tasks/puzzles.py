"""Making and solving Countdown puzzles, with worked traces."""

import random
from collections.abc import Sequence
from fractions import Fraction
from itertools import permutations
from typing import NamedTuple

from rewardline.config.schema import Puzzles
from rewardline.errors import RewardlineError
from rewardline.tasks.arithmetic import OPERATIONS
from rewardline.types import Example

MOST_NUMBERS = 6
PATIENCE = 20000


class Term(NamedTuple):
    value: Fraction
    text: str
    steps: tuple[str, ...] = ()
    is_sum: bool = False

    @property
    def working(self) -> str:
        return ", ".join(self.steps)


def puzzle(nums: list[int], target: int) -> Example:
    question = f"Make {target} from {', '.join(map(str, nums))}."
    return Example(question, str(target), columns={"nums": nums, "target": target})


def generate(settings: Puzzles) -> dict[str, list[Example]]:
    """Each puzzle is built from its solution. The same numbers in another order are the same puzzle."""
    rng = random.Random(settings.seed)
    examples: dict[tuple[int, ...], Example] = {}
    misses = 0
    while len(examples) < settings.test + settings.train:
        nums = [rng.randint(1, settings.largest) for _ in range(rng.choice(settings.numbers))]
        if settings.largest_first:
            nums.sort(reverse=True)
        solution = _guess(nums, settings, rng)
        target = int(solution.value) if solution else 0
        key = (target, *sorted(nums))
        if solution is None or not 0 < target <= settings.largest_target or key in examples:
            misses += 1
            if misses > PATIENCE:
                raise RewardlineError(
                    f"Only {len(examples)} different puzzles were found. Lower data.countdown.train or "
                    "data.countdown.test, or raise data.countdown.largest."
                )
            continue
        misses = 0
        guesses = [_guess(nums, settings, rng) for _ in range(rng.randint(0, settings.tries))]
        failed = {guess.value: guess for guess in guesses if guess and guess.value != target}
        asked = puzzle(nums, target)
        columns = asked.columns | {"equation": solution.text}
        worked = _search([*failed.values(), solution], target) if settings.tries else solution.working
        examples[key] = Example(asked.question, asked.answer, worked, columns)
    made = rng.sample(list(examples.values()), len(examples))  # the likeliest puzzles were found first
    return {"test": made[: settings.test], "train": made[settings.test :]}


def _search(tries: list[Term], target: int) -> str:
    """The target stands next to each result, so that checking a try is a comparison of neighbours."""
    return "\n".join(f"{term.working}, target {target}, {'yes' if term.value == target else 'no'}" for term in tries)


def solve(nums: Sequence[int], target: int) -> Term | None:
    """Search every way to combine the numbers, fractions included."""
    seen: set[tuple[Fraction, ...]] = set()

    def search(terms: list[Term]) -> Term | None:
        if len(terms) == 1:
            return terms[0] if terms[0].value == target else None
        key = tuple(sorted(term.value for term in terms))
        if key in seen:
            return None
        seen.add(key)
        for sign in OPERATIONS:
            for i, j in permutations(range(len(terms)), 2):
                if (sign in "+*" and i > j) or (sign == "/" and not terms[j].value):
                    continue
                rest = [term for at, term in enumerate(terms) if at not in (i, j)]
                if found := search([_combine(terms[i], sign, terms[j]), *rest]):
                    return found
        return None

    return search([Term(Fraction(n), str(n)) for n in nums]) if len(nums) <= MOST_NUMBERS else None


def _guess(nums: list[int], settings: Puzzles, rng: random.Random) -> Term | None:
    """A random chain of operations whose every result is a positive integer, if that is what chance gives."""
    order = nums if settings.largest_first else rng.sample(nums, len(nums))
    term, *rest = [Term(Fraction(n), str(n)) for n in order]
    for other in rest:
        sign = rng.choice(settings.operators)
        term = _combine(other, sign, term) if sign in "-/" and other.value > term.value else _combine(term, sign, other)
        if term.value <= 0 or term.value.denominator != 1:
            return None
    return term


def _combine(left: Term, sign: str, right: Term) -> Term:
    value = OPERATIONS[sign](left.value, right.value)
    wrap_left = sign in "*/" and left.is_sum
    wrap_right = bool(right.steps) and (sign == "/" or (sign != "+" and right.is_sum))
    text = f"{f'({left.text})' if wrap_left else left.text} {sign} {f'({right.text})' if wrap_right else right.text}"
    a, b = (f"({side})" if side < 0 or side.denominator != 1 else side for side in (left.value, right.value))
    return Term(value, text, (*left.steps, *right.steps, f"{a} {sign} {b} = {value}"), sign in "+-")
