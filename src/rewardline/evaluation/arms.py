"""Having one arm answer the validation and test problems."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardline.config.schema import Evaluate
from rewardline.engine import ranks
from rewardline.evaluation.scores import summarise, tool_use
from rewardline.records import episodes
from rewardline.records.progress import Progress
from rewardline.rollout.episodes import Roller
from rewardline.types import Example, Message, Style


@dataclass
class Answers:
    test: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    answer_format: str
    figures: dict[str, float]


@dataclass
class Arm:
    name: str
    roller: Roller
    new_tokens: int
    style: Style = "trained"
    shots: Sequence[Example] = field(default_factory=list)

    def evaluate(
        self, test: Sequence[Example], validation: Sequence[Example], settings: Evaluate, seed: int
    ) -> Answers:
        """A baseline answers the test problems in the format that served it best on validation."""
        formats: list[str] = [name for name in settings.baseline_formats if name in self.roller.task.formats]
        if self.style == "trained" or self.shots or not formats:
            formats = ["own"]
        if len(formats) == 1 or not validation:  # one batch keeps more rows running than two
            best, rows = formats[0], self.answer([(example, formats[0]) for example in [*validation, *test]])
            checked, answers = rows[: len(validation)], rows[len(validation) :]
        else:
            rows = self.answer([(example, name) for name in formats for example in validation], " (validation)")
            tried = {name: rows[at * len(validation) :][: len(validation)] for at, name in enumerate(formats)}
            best = max(formats, key=lambda name: sum(row["correct"] for row in tried[name]))
            checked, answers = tried[best], self.answer([(example, best) for example in test])
        samples = []
        if settings.samples:
            asked = [(example, best) for example in test]
            samples = self.answer(asked, " (samples)", settings.samples, settings.temperature, seed)
        figures = summarise(answers, samples) if answers else {}
        if answers and self.roller.toolbox.turns.enabled:
            figures |= tool_use(answers)
        if checked:
            figures["validation_accuracy"] = sum(row["correct"] for row in checked) / len(checked)
        return Answers(answers, checked, samples, best, figures)

    def answer(
        self, asked: list[tuple[Example, str]], label: str = "", samples: int = 1, temperature: float = 0, seed: int = 0
    ) -> list[dict[str, Any]]:
        """Stored rows for each example, asked in the answer format beside it."""
        if not asked:
            return []
        chat = self.roller.policy.chat
        prompts = [chat.render(self._messages(*pair), thinking=self.style != "direct") for pair in asked]
        demand = self.roller.demand(prompts, len(asked), samples, self.new_tokens)
        self.roller.prepare(demand, "evaluate.max_new_tokens")
        progress = Progress(f"evaluate {self.name}{label}", len(asked))

        def report(share: float) -> None:
            if ranks.index() == 0 and share > 0.1:  # the first answers to end say little about the rest
                progress.update(round(share * len(asked)))

        groups = self.roller.run([example for example, _ in asked], demand, temperature, (seed,), prompts, report)
        return [episodes.row(episode) for group in groups for episode in group]

    def _messages(self, example: Example, answer_format: str) -> list[Message]:
        task = self.roller.task
        *system, question = task.messages(example, self.style, answer_format)
        shown = [
            message
            for shot in self.shots
            for message in (
                task.messages(shot, self.style)[-1],
                {"role": "assistant", "content": task.completion(shot)},
            )
        ]
        return [*system, *shown, question]
