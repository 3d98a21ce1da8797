"""Messages as text and tokens, through the model's chat template. Training, evaluation and serving all use this."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rewardline import layout
from rewardline.config.schema import Model
from rewardline.errors import RewardlineError
from rewardline.types import Message

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{{ '\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
PLAIN_TOOLS = 'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call> and stop. Tools:'
_MARK = "9f3a7c"
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class Request(NamedTuple):
    """A call as the model wrote it. Without a name, it could not be read."""

    name: str | None
    arguments: Any


class Chat:
    def __init__(self, model: Model, tools: Sequence[dict[str, Any]] = ()) -> None:
        source = {"pretrained_model_name_or_path": layout.locate(model.name), "revision": model.revision}
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(**source)
            config = AutoConfig.from_pretrained(**source).get_text_config()
        except (OSError, ValueError) as error:
            raise RewardlineError(f"model.name: {model.name} cannot be loaded. {str(error)[:300]}") from None
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        if model.thinking and "enable_thinking" not in str(self.tokenizer.chat_template):
            raise RewardlineError(f"model.thinking: the chat template of {model.name} has no thinking mode.")
        self.thinking, self.tools = model.thinking, list(tools)
        self.context: int = getattr(config, "max_position_embeddings", None) or 2**20
        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | set(self.tokenizer.all_special_tokens)
        self._special = _any_of(special)
        self._structural = _any_of({*special, *_TOOL_TAGS, *(t.content for t in added if t.content.strip()[1:])})

        closing = self._template([_said("user", "?"), _said("assistant", _MARK)], False).partition(_MARK)[2]
        turn_end = self._special.search(closing)
        self.end_of_turn: str = turn_end[0] if turn_end else self.tokenizer.eos_token
        self.stop_ids = {self.tokenizer.convert_tokens_to_ids(self.end_of_turn), self.tokenizer.eos_token_id} - {None}
        with suppress(OSError):
            listed = (
                GenerationConfig.from_pretrained(layout.locate(model.name), revision=model.revision).eos_token_id or []
            )
            self.stop_ids |= {listed} if isinstance(listed, int) else set(listed)

    def render(self, messages: Sequence[Message], thinking: bool = True) -> str:
        """The prompt up to the model's turn. Control tokens inside a message stay text."""
        messages = [m | {"content": _defuse(self._special, m["content"])} for m in messages]
        if self.tools and self._call_format == "plain":
            listing = "\n".join([PLAIN_TOOLS, *map(_signature, self.tools)])
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, _said("system", "\n\n".join([*system, listing])))
        tools = self.tools if self.tools and self._call_format != "plain" else None
        return self._template(messages, True, thinking and self.thinking, tools)

    def encode(self, texts: list[str]) -> list[list[int]]:
        chunks = (texts[at : at + 2048] for at in range(0, len(texts), 2048))  # the tokenizer keeps much per text
        return [
            ids for chunk in chunks for ids in self.tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids
        ]

    def decode(self, tokens: list[int], prompt: str = "") -> str:
        """A turn's text, without its stop token. A `<think>` that the prompt left open is put back."""
        text = self.tokenizer.decode(tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens)
        return "<think>\n" + text if prompt.rstrip().endswith("<think>") else text

    def as_turn(self, text: str, prompt: str = "") -> str:
        """What the model should write to say this text after this prompt, with its stop token."""
        if prompt.rstrip().endswith("<think>"):
            text = text.removeprefix("<think>").lstrip("\n")
        return _defuse(self._special, text) + self.end_of_turn

    def reply(self, role: str, contents: Sequence[str], name: str = "") -> str:
        """What the template puts between the model's stop token and its next turn, given these messages."""
        contents = [_defuse(self._structural, content) for content in contents]
        if role == "tool" and self._call_format == "plain":
            role, contents = "user", ["\n".join(f"<tool_response>{content}</tool_response>" for content in contents)]
        before = [_said("user", "?"), _calling(_MARK, {}) if role == "tool" else _said("assistant", _MARK)]
        replies = [_said(role, content) | ({"name": name} if role == "tool" else {}) for content in contents]
        after = self._template(before + replies, True, self.thinking).partition(_MARK)[2]
        return after[self._stop_pattern.search(after).end() :]  # type: ignore[union-attr]

    def calling_turn(self, text: str, name: str, arguments: dict[str, Any], prompt: str = "") -> str:
        """`as_turn` for a turn that ends in a call. Some templates have no room for text beside a call."""
        if self._call_format == "plain":
            call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>{self.end_of_turn}"
        else:
            opening = self._template([_said("user", "?")], True)
            whole = self._template([_said("user", "?"), _calling(name, arguments)], False)
            call = whole[whole.rindex("<tool_call>") :] if self._call_format == "tagged" else whole[len(opening) :]
            call = call[: self._stop_pattern.search(call).end()]  # type: ignore[union-attr]
            if not call.lstrip().startswith("<"):
                return call
        return self.as_turn(text, prompt).removesuffix(self.end_of_turn) + call

    def read_calls(self, tokens: list[int], prompt: str) -> tuple[str, list[Request]]:
        """A turn's own words, and the calls that it makes outside its thinking."""
        text = self.decode(tokens, prompt)
        if not self.tools or text.rfind("<think>") > text.rfind("</think>"):
            return text, []
        if self._call_format == "parsed":
            from trl.chat_template_utils import parse_response

            message = parse_response(self.tokenizer, tokens, self.encode([prompt])[0], self.tools)
            calls = [Request(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", [])]
            if calls:
                return message["content"], calls
            return text, [Request(None, text)] if any(tool["function"]["name"] in text for tool in self.tools) else []
        thought, closing, rest = text.rpartition("</think>")
        return thought + closing + _TAGGED_CALL.sub("", rest), [_read_call(body) for body in _TAGGED_CALL.findall(rest)]

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        return _any_of(set(self.tokenizer.convert_ids_to_tokens(list(self.stop_ids))) - {None})

    @cached_property
    def _call_format(self) -> str:
        """`tagged` is JSON in <tool_call> tags; `parsed` any other format that TRL can read; `plain` our own."""
        if "tool" not in str(self.tokenizer.chat_template):
            return "plain"
        from trl.chat_template_utils import add_response_schema, supports_tool_calling

        if not supports_tool_calling(self.tokenizer):
            return "plain"
        sample = self._template([_said("user", "?"), _calling(_MARK, {})], False)
        if any(_read_call(body).name == _MARK for body in _TAGGED_CALL.findall(sample)):
            return "tagged"
        with suppress(ValueError):
            add_response_schema(self.tokenizer)
        return "parsed" if getattr(self.tokenizer, "response_template", None) else "plain"

    def _template(self, messages: list[Message], opened: bool, thinking: bool = False, tools: Any = None) -> str:
        # Some templates print today's date, which would change every prompt overnight.
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=opened,
            enable_thinking=thinking,
            date_string="26 Jul 2024",
        )


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(name: str, arguments: dict[str, Any]) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return _said("assistant", "") | {"tool_calls": [call]}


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


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _defuse(tokens: re.Pattern[str], text: str) -> str:
    """A zero-width space after its first character keeps a control token from being read as one."""
    return tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
