"""The vocabulary that every layer shares."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Message = dict[str, Any]
Style = Literal["direct", "cot", "trained"]


def digest(value: Any) -> str:
    """A short, stable fingerprint of JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Example:
    question: str
    answer: str
    solution: str | None = None
    """Worked steps, one per line, without the final answer."""
    columns: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        return digest([self.question, self.answer])

    @property
    def steps(self) -> list[str]:
        return [line.strip() for line in (self.solution or "").split("\n") if line.strip()]

    @property
    def full_answer(self) -> str:
        return f"{self.solution}\n#### {self.answer}" if self.solution else self.answer


@dataclass(frozen=True)
class Grade:
    """A task's judgement of one completion."""

    correct: bool
    answer: str | None = None
    """What the completion gave as its answer, or None if it gave none."""
    well_formed: bool = False
    """The task's answer format was kept."""
    valid: bool = False
    """The answer follows the task's rules, right or not."""
    error: float | None = None
    """The distance from the truth, where both are numbers."""
    scale: float = 0.0
    """The size of that truth."""


@dataclass(frozen=True)
class Call:
    """One use of a tool."""

    name: str
    arguments: str
    reply: str
    outcome: Literal["ok", "malformed", "unknown", "raised", "timeout", "oversized"] = "ok"
    reward: float = 0.0


@dataclass
class Turn:
    """What the model said, and what came back."""

    text: str
    calls: list[Call] = field(default_factory=list)
    feedback: str | None = None


@dataclass
class Episode:
    """One attempt at an example. The ids are the truth and are never tokenised again."""

    example: Example
    prompt: str
    turns: list[Turn]
    grade: Grade
    """Of the last answer."""
    first_grade: Grade
    """Of the answer given before anything that knows the truth replied."""
    stop_reason: Literal["stop", "length", "turns"] = "stop"
    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    """Per token: the model chose it, rather than a tool or the environment."""
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0

    @classmethod
    def of_text(
        cls, example: Example, text: str, grade: Grade, tokens: list[int], cut_off: bool = False, prompt: str = ""
    ) -> "Episode":
        """For a completion that our sampler did not write."""
        stop_reason: Literal["length", "stop"] = "length" if cut_off else "stop"
        return cls(example, prompt, [Turn(text)], grade, grade, stop_reason, [], tokens, [True] * len(tokens))

    @property
    def text(self) -> str:
        return "\n".join(turn.text for turn in self.turns)

    @property
    def calls(self) -> list[Call]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def length(self) -> int:
        return sum(self.sampled)

    @property
    def truncated(self) -> bool:
        return self.stop_reason == "length"
