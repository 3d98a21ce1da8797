"""The tools that ship with Rewardline."""

import uuid
from dataclasses import dataclass
from typing import Any, Self

from rewardline.tasks import numbers
from rewardline.tasks.arithmetic import calculate
from rewardline.tasks.base import Task
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.layouts import clean_answer
from rewardline.types import Example

NO_IMPROVEMENT = -0.05


class ToolResponse(str):
    """Text that also answers to `.text`, as verl's responses do."""

    @property
    def text(self) -> Self:
        return self


@dataclass
class _Attempts:
    example: Example
    score: float = 0.0
    best: float = 0.0


class Gsm8kTool:
    """Tells the model whether an answer is right, by the task's own grader. It has verl's life cycle."""

    name = "calc_gsm8k_reward"
    knows_truth = True

    def __init__(self, task: Task | None = None) -> None:
        self.task = task or Gsm8k()
        self.instances: dict[str, _Attempts] = {}

    def get_openai_tool_schema(self) -> dict[str, Any]:
        answer = {"type": "string", "description": "The answer to check."}
        parameters = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
        description = "Check an answer. The score is 1 if it is right and 0 if not."
        return {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }

    async def create(
        self, instance_id: str | None = None, ground_truth: Any = None, create_kwargs: Any = None, **kwargs: Any
    ) -> tuple[str, ToolResponse]:
        truth = (create_kwargs or {}).get("ground_truth") if ground_truth is None else ground_truth
        if truth is None:
            raise ValueError("create needs a ground_truth, by itself or in create_kwargs")
        instance_id = instance_id or str(uuid.uuid4())
        self.instances[instance_id] = _Attempts(kwargs.get("example") or Example("", clean_answer(truth)))
        return instance_id, ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        attempts = self.instances[instance_id]
        grade = self.task.judge(attempts.example, submission(self.task, parameters))
        attempts.score = float(grade.correct)
        # Against the best so far: going back and forth between a wrong and a right answer improves nothing.
        step_reward = 0.0 if attempts.score > attempts.best else NO_IMPROVEMENT
        attempts.best = max(attempts.best, attempts.score)
        return ToolResponse(f"answer={(grade.answer or 'none')[:200]} score={attempts.score}"), step_reward, {}

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return self.instances[instance_id].score

    async def release(self, instance_id: str, **_: Any) -> None:
        self.instances.pop(instance_id, None)


def submission(task: Task, parameters: dict[str, Any]) -> str:
    """The `answer` argument of a call, stated in the task's format."""
    return task.state(clean_answer(parameters.get("answer")).removeprefix("####").strip())


def calculator(expression: str) -> str:
    """Calculate exactly with + - * / and parentheses."""
    return numbers.write(calculate(expression.replace(",", "")).value)
