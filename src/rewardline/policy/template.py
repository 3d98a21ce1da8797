"""A model's chat template, made to give the same prompt on any day, with BOS and with every message in it."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

from jinja2 import TemplateError

from rewardline.errors import RewardlineError
from rewardline.types import Message

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{{ '\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
MARK = "9f3a7c"
"""Stands for a message's text, to find out what a template puts around it."""
TODAY = datetime(2024, 7, 26)
Tools = Sequence[dict[str, Any]] | None


class RefusedMessagesError(RewardlineError, TemplateError):
    """The template raised an error over these messages, or would leave one out."""


class Template:
    def __init__(self, tokenizer: Any, bare: bool = False) -> None:
        self.tokenizer, self.start = tokenizer, "" if bare else _start(tokenizer)
        if not tokenizer.chat_template:
            tokenizer.chat_template = self.start + PLAIN_TEMPLATE
        self.tools: Tools = None
        """Those that the template itself lists. Set before the first prompt."""
        self._keeps_all = lru_cache(maxsize=64)(self._probe_roles)
        # The templates of some multimodal models skip a text that is not in a list of parts.
        self.wants_parts = False
        if not self._probe_roles(("user",), False):
            self.wants_parts = True

    def prompt(self, messages: list[Message], thinking: bool) -> str:
        """The text up to the model's turn. Where there is no room for a system message, the user says it."""
        for form in (messages, _without_system(messages)):
            roles = tuple(message["role"] for message in form)
            if self._keeps_all(roles, thinking):
                text = self.apply(form, True, thinking, self.tools)
                return text if text.lstrip().startswith(self.start) else self.start + text
        self.apply(messages, True, thinking, self.tools)  # the template may have a reason of its own to give
        roles = tuple(message["role"] for message in messages)
        raise RefusedMessagesError(f"The model's chat template would leave out one of: {', '.join(roles)[:200]}.")

    def apply(self, messages: list[Message], opened: bool, thinking: bool = False, tools: Tools = None) -> str:
        """What the template makes of these messages as they are. `opened` adds the start of the model's turn."""
        if self.wants_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_stopped_clock() + source if "strftime_now" in source else source,
                tokenize=False,
                add_generation_prompt=opened,
                enable_thinking=thinking,
                thinking=thinking,  # DeepSeek's name for the switch
                date_string=f"{TODAY:%d %b %Y}",
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RefusedMessagesError(f"The model's chat template fails: {error}") from None

    def after(self, messages: list[Message], opened: bool, thinking: bool = False) -> str:
        """What follows `MARK`, which one of these messages holds."""
        return self.apply(messages, opened, thinking).partition(MARK)[2]

    def _probe_roles(self, roles: tuple[str, ...], thinking: bool) -> bool:
        """Marks stand in for the texts, since a template may trim or escape those."""
        marked = [said(role, f"{MARK}{at}x") for at, role in enumerate(roles)]
        try:
            text = self.apply(marked, True, thinking, self.tools)
        except RefusedMessagesError:
            return False
        return all(message["content"] in text for message in marked)


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _start(tokenizer: Any) -> str:
    """What the tokenizer puts before every text, and the model has therefore always seen there."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    before = whole[: whole.index(bare[0])] if bare else []
    return "".join(tokenizer.convert_ids_to_tokens(before))


def _without_system(messages: list[Message]) -> list[Message]:
    """Each system message opens the user's next one."""
    kept: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user":
            kept.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            kept.append(message)
    return [*kept, said("user", "\n\n".join(waiting))] if waiting else kept


@cache
def _stopped_clock() -> str:
    """A macro that hides transformers' `strftime_now`. A function cannot be passed to a template."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyYzZ"]
    filters = "".join(f"|replace('{code}', '{TODAY.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
