"""Messages as text and tokens, through the model's chat template. Training, evaluation and serving all use this."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rewardline.config.schema import Model
from rewardline.errors import RewardlineError
from rewardline.policy.calls import Request, choose_calls, user_reply
from rewardline.policy.ending import Ending, eos_ids
from rewardline.policy.files import model_folder, unloadable
from rewardline.policy.template import Template, any_of
from rewardline.policy.thoughts import CLOSE, OPEN, Thoughts
from rewardline.types import Message

_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", OPEN, CLOSE)
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Templates drop the thoughts of earlier turns, and with them the working of a few-shot example.
_HIDDEN_TAGS = {OPEN: "7b0e4d1", CLOSE: "7b0e4d2"}


class Chat:
    def __init__(self, model: Model, tools: Sequence[dict[str, Any]] = (), bare: bool = False) -> None:
        """`bare` adds nothing to the template's text, for an adapter whose card says that it was trained so."""
        try:
            self.tokenizer, config, configured_stops = _load(model_folder(model, weights=False))
        except (OSError, ValueError, ImportError) as error:
            raise unloadable(model, error) from None
        if self.tokenizer.eos_token is None:
            raise RewardlineError(
                f"model.name: {model.name} has no token that ends a text. Choose a causal language model."
            )
        self.thinking, self.tools, self.bare = model.thinking, list(tools), bare
        lengths = [getattr(config, name, None) or 0 for name in _CONTEXT_NAMES]
        self.context: int = next((length for length in lengths if length > 0), 2**20)

        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | set(self.tokenizer.all_special_tokens)
        self._template = Template(self.tokenizer, bare)
        self._ending = Ending(self._template, special - {OPEN, CLOSE}, configured_stops)
        self.end_of_turn, self.stop_ids = self._ending.token, self._ending.ids
        self.unspoken_ids = self.stop_ids | set(self.encode([self._ending.tail.strip()])[0])
        """What closes a turn, for one who shows tokens as they come to leave out."""
        self._special = any_of(special - {OPEN, CLOSE})
        self._structural = any_of({*special, *_TOOL_TAGS, *(t.content for t in added if t.content.strip()[1:])})
        self._thoughts = Thoughts(self._template, self._special)
        if model.thinking and not self._thoughts.can_switch:
            raise RewardlineError(f"model.thinking: the chat template of {model.name} has no thinking mode.")
        self._calls = choose_calls(self._template, self._ending, self.tools)

    def render(self, messages: Sequence[Message], thinking: bool = True) -> str:
        """The prompt up to the model's turn. Control tokens inside a message stay text."""
        thinking = thinking and self.thinking
        prompt = self._template.prompt(self._calls.announce([self._shield(m) for m in messages]), thinking)
        prompt = self._lead(prompt, thinking)
        for tag, hidden in _HIDDEN_TAGS.items():
            prompt = prompt.replace(hidden, tag)
        return prompt

    def encode(self, texts: list[str]) -> list[list[int]]:
        chunks = (texts[at : at + 2048] for at in range(0, len(texts), 2048))  # the tokenizer keeps much per text
        return [
            ids for chunk in chunks for ids in self.tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids
        ]

    def decode(self, tokens: list[int], prompt: str = "") -> str:
        """A turn's text, without its stop token. A thought is in `<think>` tags, also one that the prompt opened."""
        text = self.tokenizer.decode(tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens)
        return self._thoughts.read(text.removesuffix(self._ending.tail), prompt)

    def as_turn(self, text: str, prompt: str = "") -> str:
        """What the model should write to say this text after this prompt, with its stop token."""
        return "".join(self._written(text, prompt)) + self._ending.tail + self.end_of_turn

    def calling_turn(self, text: str, name: str, arguments: dict[str, Any], prompt: str = "") -> str:
        """`as_turn` for a turn that ends in a call."""
        thought, words = self._written(text, prompt)
        return thought + (words if self.speaks_beside_calls else "") + self._calls.write(name, arguments)

    @cached_property
    def speaks_beside_calls(self) -> bool:
        """A call that no tag opens must be all that its turn says, apart from a thought."""
        return self._calls.write("name", {}).lstrip().startswith("<")

    def reply(self, role: str, contents: Sequence[str], name: str | Sequence[str] = "") -> str:
        """What the template puts between the model's stop token and its next turn, given these messages.

        `name` is the tool that replies, or one for each reply.
        """
        contents = [_defuse(self._structural, content) for content in contents]
        if role == "tool":
            names = [name] * len(contents) if isinstance(name, str) else name
            text = self._calls.reply(contents, [_defuse(self._structural, one) for one in names], self.thinking)
        else:
            text = user_reply(self._template, self._ending, contents, self.thinking)
        return self._lead(text, self.thinking)

    def read_calls(self, tokens: list[int], prompt: str) -> tuple[str, list[Request]]:
        """A turn's own words, and the calls that it makes outside its thinking."""
        text = self.decode(tokens, prompt)
        if not self.tools or text.rfind(OPEN) > text.rfind(CLOSE):
            return text, []
        thought, closing, rest = text.rpartition(CLOSE)
        words, calls = self._calls.read(rest, tokens, prompt)
        return thought + closing + words, calls

    def _shield(self, message: Message) -> Message:
        content = _defuse(self._special, message["content"])
        if message["role"] == "assistant":
            for tag, hidden in _HIDDEN_TAGS.items():
                content = content.replace(tag, hidden)
        return message | {"content": content}

    def _lead(self, prompt: str, thinking: bool) -> str:
        """Without thinking, the model is led to where its answer starts, unless a call would start otherwise."""
        if thinking or self.bare:
            return prompt
        return self._thoughts.shut(prompt) + ("" if self._template.tools else self._thoughts.header)

    def _written(self, text: str, prompt: str) -> tuple[str, str]:
        """The thought and the words."""
        thought, words = self._thoughts.write(_defuse(self._special, text), prompt, self.thinking)
        header = self._thoughts.header
        return thought, words if prompt.endswith(header) else header + words


def _load(folder: Path) -> tuple[Any, Any, list[int]]:
    """The tokenizer, the configuration of the model's text part, and the ids at which the model says it stops."""
    tokenizer, whole = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    config = whole.get_text_config(decoder=True)
    generation = GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").is_file() else None
    # A configuration that names no EOS gets its class's default, which may be any ordinary token.
    stops = eos_ids(generation) + [token for token in eos_ids(whole, config) if token in tokenizer.added_tokens_decoder]
    if tokenizer.eos_token is None and stops:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    return tokenizer, config, stops


def _defuse(tokens: re.Pattern[str], text: str) -> str:
    """A zero-width space after its first character keeps a control token from being read as one."""
    return tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
