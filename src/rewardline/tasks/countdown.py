"""Countdown: reach a target from a few numbers, each used once."""

import re
from dataclasses import replace

from rewardline.config.schema import Data
from rewardline.errors import RewardlineError
from rewardline.tasks import answers, numbers, puzzles
from rewardline.tasks.arithmetic import calculate
from rewardline.tasks.base import Task
from rewardline.types import Example, Grade, Style

_TAG = re.compile(r"(</?(?:think|answer)>)")


class Countdown(Task):
    def instruction(self, style: Style, answer_format: str) -> str:
        rules = "Use each number once, with + - * / and parentheses."
        if style == "direct":
            return f"{rules} Reply with only the equation, in <answer> </answer> tags."
        how = "Think step by step" if style == "cot" else "Think"
        return f"{rules} {how} in <think> </think> tags, then put the equation in <answer> </answer> tags."

    def messages(self, example: Example, style: Style = "trained", answer_format: str = "own") -> list[dict[str, str]]:
        # The rules come first: every prompt then starts alike, and the packed pass computes them once.
        *system, user = super().messages(example, style, answer_format)
        return [*system, user | {"content": f"{self.instruction(style, answer_format)}\n\n{example.question}"}]

    def state(self, answer: str) -> str:
        return f"<answer>{answer}</answer>"

    def right_answer(self, example: Example) -> str:
        return example.columns["equation"]

    def completion(self, example: Example, answer: str | None = None) -> str:
        steps = "\n".join(example.steps)
        return f"<think>\n{steps}\n</think>\n{self.state(self.right_answer(example) if answer is None else answer)}"

    def generate(self, data: Data) -> dict[str, list[Example]]:
        return puzzles.generate(data.countdown)

    def prepare(self, example: Example) -> Example:
        if "nums" not in example.columns:
            raise RewardlineError("task: countdown needs the columns nums and target.")
        if "equation" in example.columns:
            return example
        solution = puzzles.solve(example.columns["nums"], example.columns["target"])
        if solution is None:
            raise RewardlineError(f"No equation of at most {puzzles.MOST_NUMBERS} numbers solves: {example.question}")
        trace = example.solution or solution.working
        return replace(example, solution=trace, columns=example.columns | {"equation": solution.text})

    def grade(self, example: Example, text: str) -> Grade:
        shown = answers.visible(text) or ""
        _, opened, rest = shown.rpartition("<answer>")
        inside, closed, _ = rest.partition("</answer>")
        # Without tags, a baseline's last line still counts; only the format is lost.
        stated = inside if opened else shown.strip().rpartition("\n")[2].rpartition(":")[2].strip(" .$`*")
        if not stated.strip() or (opened and not closed):
            return Grade(False)
        answer, target = stated.strip(), example.columns["target"]
        equation, equals, claimed = numbers.plain_signs(answer).partition("=")
        if equals and equation.strip() == str(target):
            equation, claimed = claimed, equation
        try:
            value, operands, _ = calculate(equation)
        except ValueError:
            return Grade(False, answer if opened else None)
        valid = sorted(operands) == sorted(map(str, example.columns["nums"]))
        correct = valid and value == target and (not equals or numbers.parse(claimed) == target)
        error = numbers.size(value - target) if valid else None
        return Grade(correct, answer, _is_well_formed(text), valid, error, abs(target))


def _is_well_formed(text: str) -> bool:
    parts = _TAG.split(text if "<think>" in text else "<think>" + text, maxsplit=5)
    if parts[1::2] != ["<think>", "</think>", "<answer>", "</answer>"]:
        return False
    before, thought, between, _, after = parts[::2]
    return any(map(str.isalnum, thought)) and not (answers.visible(before + between + after) or "").strip()
