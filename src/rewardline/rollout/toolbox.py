"""Tools by name, each callable within a time limit. Whatever goes wrong becomes a short message to the model."""

import asyncio
import inspect
import json
import math
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call

from rewardline import privacy, sources
from rewardline.config.schema import Turns
from rewardline.errors import RewardlineError
from rewardline.rollout.tools import Gsm8kTool, calculator
from rewardline.tasks.base import Task
from rewardline.types import Call, Example
from rewardline.workers import WorkerPool

MOST_ERROR_CHARS = 200


class ToolError(Exception):
    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class FunctionTool:
    """A typed function. It never sees the truth. A user's runs in a worker process, so that it can be ended."""

    knows_truth = False

    def __init__(self, function: Any, pool: WorkerPool | None) -> None:
        self.pool, self.run = pool, _checked(lambda: function)
        try:
            parameters = TypeAdapter(function).json_schema()
        except Exception as error:
            raise RewardlineError(f"turns.tools: give {function.__name__} types that JSON can hold. {error}") from None
        properties = {k: {a: b for a, b in v.items() if a != "title"} for k, v in parameters["properties"].items()}
        described = {
            "name": function.__name__,
            "description": inspect.getdoc(function) or "",
            "parameters": parameters | {"properties": properties},
        }
        self.schema: dict[str, Any] = {"type": "function", "function": described}

    def open(self, _example: Example) -> "FunctionTool":
        return self

    def call(self, arguments: dict[str, Any]) -> tuple[str, float]:
        if self.pool is None:
            outcome, text = self.run(arguments)
        elif (result := self.pool.call(arguments)).failure:
            hung = result.failure == "timeout"
            outcome, text = ("timeout", "the tool took too long") if hung else ("raised", "the tool crashed")
        else:
            outcome, text = result.value
        if outcome != "ok":
            raise ToolError(outcome, text)
        return text, 0.0

    def close(self) -> None:
        pass


class ClassTool:
    """An object with verl's life cycle. It counts as knowing the truth unless it sets `knows_truth = False`."""

    def __init__(self, tool: Any, timeout: float | None) -> None:
        self.tool, self.timeout = tool, timeout
        self.knows_truth = getattr(tool, "knows_truth", True)
        schema = tool.get_openai_tool_schema()
        self.schema: dict[str, Any] = schema if isinstance(schema, dict) else schema.model_dump(exclude_none=True)

    def open(self, example: Example) -> "_Instance":
        return _Instance(self, example)


class _Instance:
    """One episode's instance. It has its own event loop, so that a call that blocks holds up no other episode."""

    def __init__(self, owner: ClassTool, example: Example) -> None:
        self.owner, self.loop = owner, asyncio.new_event_loop()
        truth = {"ground_truth": example.answer, "example": example} if owner.knows_truth else {}
        accepted = inspect.signature(owner.tool.create).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            truth = {name: value for name, value in truth.items() if name in accepted}
        try:
            self.id, _ = self._await(partial(owner.tool.create, **truth))
        except ToolError:
            self._close_loop()
            raise

    def call(self, arguments: dict[str, Any]) -> tuple[str, float]:
        required = self.owner.schema["function"].get("parameters", {}).get("required", [])
        if missing := [name for name in required if name not in arguments]:
            raise ToolError("malformed", f"missing argument {', '.join(missing)}")

        async def execute() -> tuple[str, float]:
            response, reward, _ = await self.owner.tool.execute(self.id, arguments)
            if not math.isfinite(reward):
                raise ValueError(f"the step reward is {reward}")
            return str(getattr(response, "text", response)), float(reward)

        return self._await(execute)

    def close(self) -> None:
        try:
            self._await(partial(self.owner.tool.release, self.id))
        finally:
            self._close_loop()

    def _close_loop(self) -> None:
        if not self.loop.is_running():
            self.loop.close()

    def _await(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        if self.loop.is_running():  # an earlier call never returned
            self.loop = asyncio.new_event_loop()
        loop, timeout = self.loop, self.owner.timeout
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(loop.run_until_complete(asyncio.wait_for(start(), timeout)))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(timeout and timeout + 1)
        except TimeoutError:
            raise ToolError("timeout", "the tool took too long") from None
        except (Exception, SystemExit) as error:
            raise ToolError("raised", f"{type(error).__name__}: {error}") from None


class Toolbox:
    def __init__(self, turns: Turns, task: Task, code: sources.Snapshot | None = None, truthful: bool = True) -> None:
        """Without `truthful`, tools that know the truth are left out, as they must be in serving."""
        self.turns = turns
        self.tools: dict[str, FunctionTool | ClassTool] = {}
        self.is_trusted = all(":" not in name for name in turns.tools)
        for reference in turns.tools:
            tool = self._load(reference, task, code)
            name = tool.schema["function"]["name"]
            if name in self.tools:
                raise RewardlineError(f"turns.tools: two tools are called {name}.")
            if truthful or not tool.knows_truth:
                self.tools[name] = tool

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self.tools.values()]

    def call(self, name: str | None, arguments: Any, example: Example, opened: dict[str, Any]) -> Call:
        """`opened` holds the episode's instances; one is made at its tool's first call."""
        written = (json.dumps(arguments, ensure_ascii=False) if name else str(arguments))[: self.turns.max_reply_chars]
        try:
            if name is None:
                raise ToolError("malformed", "the call cannot be read; give a name and arguments")
            if name not in self.tools:
                raise ToolError("unknown", f"no such tool; use {', '.join(self.tools)}")
            if name not in opened:
                opened[name] = self.tools[name].open(example)
            reply, reward = opened[name].call(arguments)
            if len(reply) > self.turns.max_reply_chars:
                raise ToolError("oversized", f"the reply is longer than {self.turns.max_reply_chars} characters")
            reply = reply if self.is_trusted else privacy.without_secrets(reply)
            return Call(name, _encodable(written), _encodable(reply), "ok", reward)
        except ToolError as error:
            message = _encodable(privacy.redact(f"Error: {error}")[: min(MOST_ERROR_CHARS, self.turns.max_reply_chars)])
            return Call(_encodable((name or "")[:100]), _encodable(written), message, error.outcome)  # type: ignore[arg-type]

    def close(self) -> None:
        for tool in self.tools.values():
            if isinstance(tool, FunctionTool) and tool.pool:
                tool.pool.close()

    def _load(self, reference: str, task: Task, code: sources.Snapshot | None) -> FunctionTool | ClassTool:
        if reference == "answer":
            return ClassTool(Gsm8kTool(task), None)
        if reference == "calculator":
            return FunctionTool(calculator, None)
        code = code or sources.snapshot([reference])
        found = sources.load(reference, code)
        if inspect.isfunction(found):
            make = partial(_checked, partial(sources.load, reference, code))
            return FunctionTool(found, WorkerPool(make, 8, self.turns.timeout))
        needed = ("get_openai_tool_schema", "create", "execute", "release")
        if not all(hasattr(found, method) for method in needed):
            raise RewardlineError(f"turns.tools: {reference} must be a function, or a class with {', '.join(needed)}.")
        return ClassTool(found() if isinstance(found, type) else found, self.turns.timeout)


def _checked(load: Callable[[], Callable[..., Any]]) -> Callable[[dict[str, Any]], tuple[str, str]]:
    function = validate_call(config={"coerce_numbers_to_str": True})(load())

    def run(arguments: dict[str, Any]) -> tuple[str, str]:
        try:
            result = function(**arguments)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            return "ok", result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except ValidationError as error:
            return "malformed", "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except Exception as error:
            return "raised", f"{type(error).__name__}: {error}"

    return run


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no tokenizer or file takes."""
    return text.encode(errors="replace").decode()
