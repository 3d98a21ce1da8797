"""How a model calls tools and hears their replies: in its template's format where that works, or else in ours."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rewardline.policy.ending import Ending
from rewardline.policy.template import MARK, RefusedMessagesError, Template, said
from rewardline.policy.thoughts import CLOSE
from rewardline.types import Message

PLAIN_TOOLS = 'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call> and stop. Tools:'
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_ASKED = said("user", "?")


class Request(NamedTuple):
    """A call as the model wrote it. Without a name, it could not be read."""

    name: str | None
    arguments: Any


class PlainCalls:
    """JSON in <tool_call> tags, which the system message asks for and the user answers."""

    def __init__(self, template: Template, ending: Ending, tools: list[dict[str, Any]]) -> None:
        self.template, self.ending, self.tools = template, ending, tools

    def announce(self, messages: list[Message]) -> list[Message]:
        if not self.tools:
            return messages
        listing = "\n".join([PLAIN_TOOLS, *map(_signature, self.tools)])
        if messages[0]["role"] == "system":
            return [said("system", f"{messages[0]['content']}\n\n{listing}"), *messages[1:]]
        return [said("system", listing), *messages]

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """A call, up to and with its stop token."""
        call = json.dumps({"name": name, "arguments": arguments})
        return f"<tool_call>{call}</tool_call>{self.ending.tail}{self.ending.token}"

    def read(self, words: str, tokens: list[int], prompt: str) -> tuple[str, list[Request]]:
        """`words` is what follows the thought in a turn of these tokens. Returns them without the calls, and those."""
        return _TAGGED_CALL.sub("", words), [_read_call(body) for body in _TAGGED_CALL.findall(words)]

    def reply(self, contents: Sequence[str], names: Sequence[str], thinking: bool) -> str:
        responses = "\n".join(f"<tool_response>{content}</tool_response>" for content in contents)
        return user_reply(self.template, self.ending, [responses], thinking)


class TaggedCalls(PlainCalls):
    """The same tags, in a template that lists tools and shows their replies itself."""

    def announce(self, messages: list[Message]) -> list[Message]:
        return messages

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        whole = self.template.apply([_ASKED, _calling([name], arguments)], False)
        return self._until_stop(whole[whole.rindex("<tool_call>") :])

    def reply(self, contents: Sequence[str], names: Sequence[str], thinking: bool) -> str:
        called = list(dict.fromkeys(names))
        replies = [_replying(text, name, called.index(name)) for text, name in zip(contents, names, strict=True)]
        after = self.template.after([_ASKED, _calling(called, {"value": MARK}), *replies], True, thinking)
        return self.ending.pattern.split(after, maxsplit=1)[-1]

    def works(self) -> bool:
        """Whether the prompt names the tools, a call is read as it was written, and its reply is shown."""
        name = self.tools[0]["function"]["name"]
        try:
            prompts = [
                self.template.apply([*system, _ASKED], True, False, self.tools)
                for system in ([], [said("system", "?")])
            ]
            call = self.write(name, {"value": MARK})
            reply = self.reply(["reply"], [name], False)
        except (RefusedMessagesError, ValueError):
            return False
        listed = all(tool["function"]["name"] in prompt for tool in self.tools for prompt in prompts)
        tokens = self.template.tokenizer.encode(call, add_special_tokens=False)
        prompt = prompts[0] + (CLOSE if prompts[0].rstrip().endswith("<think>") else "")
        is_read = self.read(call, tokens, prompt)[1] == [Request(name, {"value": MARK})]
        return listed and is_read and "reply" in reply and MARK not in reply

    def _until_stop(self, call: str) -> str:
        stop = self.ending.pattern.search(call)
        if stop is None:
            raise ValueError("The model would not stop after this call.")
        return call[: stop.start()] + (self.ending.token if stop[0] == self.ending.templates_token else stop[0])


class ParsedCalls(TaggedCalls):
    """Any other format of a template's own that TRL can read."""

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        # GLM ends a call by opening the reply, so one follows. The call starts where an answer's text would differ.
        calling, answering = (
            _TAG_OR_CHARACTER.findall(self.template.apply([_ASKED, *turns], False))
            for turns in ([_calling([name], arguments), _replying("?", name, 0)], [said("assistant", MARK)])
        )
        pairs = enumerate(zip(calling, answering, strict=False))
        call = "".join(calling[next((at for at, (one, other) in pairs if one != other), 0) :])
        return self._until_stop(call).rpartition(CLOSE)[2]

    def read(self, words: str, tokens: list[int], prompt: str) -> tuple[str, list[Request]]:
        from trl.chat_template_utils import parse_response

        tokenizer = self.template.tokenizer
        message = parse_response(tokenizer, tokens, tokenizer.encode(prompt, add_special_tokens=False), self.tools)
        calls = [Request(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or []]
        if calls:
            return self.ending.pattern.sub("", message["content"].rpartition(CLOSE)[2]), calls
        return words, [Request(None, words)] if any(tool["function"]["name"] in words for tool in self.tools) else []

    def works(self) -> bool:
        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):
            add_response_schema(self.template.tokenizer)
        return bool(getattr(self.template.tokenizer, "response_template", None)) and super().works()


def choose_calls(template: Template, ending: Ending, tools: list[dict[str, Any]]) -> PlainCalls:
    if tools and "tool" in str(template.tokenizer.chat_template):
        for kind in (TaggedCalls, ParsedCalls):
            if (calls := kind(template, ending, tools)).works():
                template.tools = tools
                return calls
    return PlainCalls(template, ending, tools)


def user_reply(template: Template, ending: Ending, contents: Sequence[str], thinking: bool) -> str:
    messages = [_ASKED, said("assistant", MARK), *(said("user", content) for content in contents)]
    return ending.skip(template.after(messages, True, thinking))


def _calling(names: Sequence[str], arguments: dict[str, Any]) -> Message:
    calls = [
        {"type": "function", "id": _call_id(at), "function": {"name": name, "arguments": arguments}}
        for at, name in enumerate(names)
    ]
    return said("assistant", "") | {"tool_calls": calls}


def _replying(content: str, name: str, call: int) -> Message:
    return said("tool", content) | {"name": name, "tool_call_id": _call_id(call)}


def _call_id(index: int) -> str:
    return f"call{index:05d}"  # Mistral wants nine letters or digits


def _read_call(body: str) -> Request:
    try:
        call = json.loads(body)
        arguments = call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call["name"], str) and isinstance(arguments, dict):
            return Request(call["name"], arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        pass
    return Request(None, body)


def _signature(tool: dict[str, Any]) -> str:
    function = tool["function"]
    parameters = function.get("parameters", {}).get("properties", {})
    listed = ", ".join(f"{name}: {schema.get('type', 'any')}" for name, schema in parameters.items())
    return f"{function['name']}({listed}): {function.get('description', '')}"
