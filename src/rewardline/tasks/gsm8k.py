"""Questions whose answer is a number, as in GSM8K, or a short text."""

import json
import re
from functools import partial

from rewardline.tasks import answers, numbers
from rewardline.tasks.base import Task
from rewardline.tasks.working import CALCULATOR_NOTE, spell_out
from rewardline.types import Example, Grade, Style

OWN_INSTRUCTION = re.compile(r'\n\nThink step by step\. End with the line "[^"\n]+"\.$')
_TEXT_COMMAND = re.compile(r"\\text\{([^{}]*)\}")


class Gsm8k(Task):
    formats = ("own", "boxed", "free")

    def instruction(self, style: Style, answer_format: str) -> str:
        how = "Give only the answer, with no working." if style == "direct" else "Think step by step."
        ending = {
            "own": f' End with the line "{self.prompt.answer_marker} <answer>".',
            "boxed": " Put the final answer in \\boxed{}.",
            "free": "",
        }
        return how + ending[answer_format]

    def state(self, answer: str) -> str:
        return f"{self.prompt.answer_marker} {answer}"

    def completion(self, example: Example, answer: str | None = None) -> str:
        written = spell_out if self.prompt.spell_out_arithmetic else partial(CALCULATOR_NOTE.sub, "")
        steps = [f"Step {at}: {written(step)}" for at, step in enumerate(example.steps, 1)]
        return "\n".join([*steps, self.state(example.answer if answer is None else answer)])

    def grade(self, example: Example, text: str) -> Grade:
        shown = answers.visible(text)
        if shown is None:
            return Grade(False)
        _, marker, stated = ("\n" + shown).rpartition("\n" + self.prompt.answer_marker)
        truth = numbers.parse(example.answer)
        if truth is None:
            given = answers.final_text(shown)
            if not _plain(given):
                return Grade(False)
            well_formed = bool(marker) and stated.strip() == given
            return Grade(_plain(given) == _plain(example.answer), given, well_formed, valid=True)
        number = answers.final_number(shown)
        if number is None:
            return Grade(False)
        well_formed = bool(marker) and numbers.parse(stated.strip().removesuffix(".")) == number
        error, scale = numbers.size(number - truth), numbers.size(truth)
        return Grade(number == truth, numbers.write(number), well_formed, True, error, scale)


def _plain(answer: str) -> str:
    """Without what does not change a text answer: case, spacing, quotes, emphasis, a full stop, JSON's layout."""
    answer = _TEXT_COMMAND.sub(r"\1", answer).strip().removeprefix("```json").strip("` \n")
    if answer[:1] in ("{", "["):
        try:
            return json.dumps(json.loads(answer), sort_keys=True).casefold()
        except (ValueError, RecursionError):
            pass
    return " ".join(answer.casefold().split()).strip("\"'“”*_$ ").rstrip(".!\"'”*_ ") or answer.strip("*_ ")
