"""Calling a user's reward in the signature that it was written for: TRL's, Predibase's or verl's."""

import asyncio
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

from rewardline import privacy
from rewardline.errors import RewardlineError
from rewardline.types import Episode

Kind = Literal["trl", "predibase", "verl"]
Value = tuple[float, dict[str, float]] | str
"""A score with any other numbers to log, or what is wrong with the returned value."""


class Text(str):
    """TRL passes text or chat messages, by the data set's layout, and rewards are written for either.

    This is the text, and `text[0]["content"]` is the text as well.
    """

    role = "assistant"

    def __getitem__(self, key: Any) -> str:
        if key in (0, -1):
            message = _Message(str.__getitem__(self, key) if self else "")
            message.fields = {"role": self.role, "content": str(self)}
            return message
        return str.__getitem__(self, key)


class _Message(str):
    fields: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        return self.fields[key] if isinstance(key, str) else str.__getitem__(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)


def describe(episode: Episode) -> dict[str, Any]:
    """What a user's reward may see of an episode."""
    example = episode.example
    columns = {name.lower(): value for name, value in example.columns.items()} | example.columns
    truth = {"answer": example.answer, "ground_truth": example.answer, "full_answer": example.full_answer}
    row = {"solution": example.solution} | columns | truth | {"question": example.question, "prompt": episode.prompt}
    return {"example": row, "completion": episode.text, "completion_ids": episode.token_ids}


def kind_of(function: Callable[..., Any]) -> Kind:
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters:
        return "verl"
    if "completions" in parameters:
        return "trl"
    if len([p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]) == 3:
        return "predibase"
    raise RewardlineError(
        "A reward takes (completions, **kwargs), (prompt, completion, example) or "
        f"(data_source, solution_str, ground_truth, extra_info); this one takes ({', '.join(parameters)})."
    )


def serve(load: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """The worker's side. Asked with no rollouts, it names the function's signature."""
    function = load()
    kind, parameters = kind_of(function), inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    loop = asyncio.new_event_loop()

    def call(*positional: Any, **named: Any) -> Any:
        result = function(*positional, **{k: v for k, v in named.items() if takes_any or k in parameters})
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def score(rollouts: list[dict[str, Any]], step: int) -> Kind | list[Value]:
        if not rollouts:
            return kind
        example, completion = rollouts[0]["example"], rollouts[0]["completion"]
        if kind == "predibase":
            return [_value(call(example["prompt"], completion, example))]
        if kind == "verl":
            info = example | {"answer": example["full_answer"]} | (example.get("extra_info") or {})
            source = example.get("data_source", "rewardline")
            truth = example["ground_truth"]
            return [_value(call(data_source=source, solution_str=completion, ground_truth=truth, extra_info=info))]
        logged: dict[str, float] = {}
        prompt = Text(example["prompt"])
        prompt.role = "user"
        columns = {name: [value] * len(rollouts) for name, value in example.items() if name != "prompt"}
        results = call(
            **columns
            | {
                "prompts": [prompt] * len(rollouts),
                "completions": [Text(rollout["completion"]) for rollout in rollouts],
                "completion_ids": [rollout["completion_ids"] for rollout in rollouts],
                "trainer_state": SimpleNamespace(global_step=step - 1),
                "log_metric": logged.__setitem__,
                "log_extra": print,
            }
        )
        if isinstance(results, str | dict) or not hasattr(results, "__len__") or len(results) != len(rollouts):
            return [f"It returned {_brief(results)} for {len(rollouts)} completions."] * len(rollouts)
        return [_value(result if isinstance(result, dict) else logged | {"score": result}) for result in results]

    return score


def _value(result: Any) -> Value:
    fields = result if isinstance(result, dict) else {"score": result}
    numbers = {str(name): float(value) for name, value in fields.items() if _is_number(value)}
    if "score" not in numbers:
        return f"It returned {_brief(fields.get('score', result))}, which is not a finite number."
    return numbers.pop("score"), numbers


def _brief(value: Any) -> str:
    """Redacted first, since part of a secret would no longer be recognised."""
    return privacy.redact(repr(value)[:10_000])[:80]


def _is_number(value: Any) -> bool:
    """Finite also as a float32, which is what the trainer holds."""
    try:
        return not isinstance(value, str | bytes) and math.fabs(value) < 1e30
    except (TypeError, ValueError, OverflowError):
        return False
