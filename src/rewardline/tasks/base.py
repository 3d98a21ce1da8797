"""A task: where its examples come from, how they are asked, and whether an answer is right."""

from abc import ABC, abstractmethod

from rewardline.config.schema import Data, Prompt
from rewardline.errors import RewardlineError
from rewardline.types import Example, Grade, Message, Style

NO_SOURCE = "Set data.source to a file, a folder or a Hub data set, such as openai/gsm8k."


class Task(ABC):
    """Subclass this for a task of your own. Only `grade` is required."""

    formats: tuple[str, ...] = ("own",)
    """The answer formats that `instruction` can ask a baseline for."""

    def __init__(self, prompt: Prompt | None = None) -> None:
        self.prompt = prompt or Prompt()

    @abstractmethod
    def grade(self, example: Example, text: str) -> Grade | bool:
        """The only judge of correctness: rewards, tools, evaluation and promotion all ask it."""

    def instruction(self, style: Style, answer_format: str) -> str:
        """What follows the question."""
        return {"direct": "Reply with the answer only.", "cot": "Think step by step, then answer."}.get(style, "")

    def messages(self, example: Example, style: Style = "trained", answer_format: str = "own") -> list[Message]:
        system = self.prompt.system or example.columns.get("system")
        content = f"{example.question}\n\n{self.instruction(style, answer_format)}".strip()
        return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": content}]

    def state(self, answer: str) -> str:
        """An answer alone, in the task's format."""
        return answer

    def completion(self, example: Example, answer: str | None = None) -> str:
        """The example's worked steps and then its right answer, or the one given. SFT trains on this."""
        return "\n".join([*example.steps, self.state(self.right_answer(example) if answer is None else answer)])

    def right_answer(self, example: Example) -> str:
        return example.answer

    def generate(self, data: Data) -> dict[str, list[Example]]:
        """`train` and `test` examples, for a task that needs no `data.source`."""
        raise RewardlineError(NO_SOURCE)

    def prepare(self, example: Example) -> Example:
        """Complete an example that was read from a file."""
        return example

    def judge(self, example: Example, text: str) -> Grade:
        """`grade`, always as a Grade."""
        grade = self.grade(example, text)
        if isinstance(grade, Grade):
            return grade
        if grade not in (True, False):
            raise RewardlineError(f"{type(self).__name__}.grade must return True, False or a Grade, not {grade!r}.")
        answer = text.strip() or None
        return Grade(bool(grade), answer, well_formed=answer is not None, valid=answer is not None)
