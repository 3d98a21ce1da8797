"""How a model ends its turn."""

import re
from typing import Any

from rewardline.policy.template import MARK, Template, any_of, said

TAUGHT = "rewardline_turn_end"
"""In a saved tokenizer's settings. The model beside it lists every stop token, learned or not."""


class Ending:
    """The template's turn end if the model is known to write it, and otherwise the model's own EOS.

    A base model often ships its instruct sibling's template, whose turn end it never learned. LoRA leaves the head
    frozen and so could not teach it. The sign of such a token is that the model's configuration does not stop at it.
    """

    def __init__(self, template: Template, special: set[str], configured: list[int]) -> None:
        """`configured` holds the EOS ids of the model's configuration and generation configuration."""
        tokenizer = template.tokenizer
        added = tokenizer.added_tokens_decoder
        listed = [added[token].content for token in configured if token in added]
        learned = listed or [tokenizer.eos_token]
        self._control = any_of(special | set(listed))
        exchange = [said("user", "?"), said("assistant", MARK)]
        last = template.after(exchange, False)
        followed = template.after([*exchange, said("user", "?")], False)
        if not self._control.search(last):  # GLM ends its turn by opening the user's
            last = followed.partition("?")[0]

        first, known = self._control.search(last), any_of(set(learned)).search(last)
        self.tail = ""
        """What the model writes between its words and its stop token."""
        self.templates_token: str | None = first[0] if first else None
        if first and known and known.start() > first.start() and followed.startswith(last[: known.end()]):
            self.tail, self.templates_token = last[: known.start()], known[0]

        own = tokenizer.eos_token if tokenizer.eos_token in learned else learned[0]
        chosen = self.templates_token if self.templates_token in learned else own
        self.token: str = tokenizer.init_kwargs.setdefault(TAUGHT, chosen)
        """The stop token that SFT teaches."""
        names = {self.token, self.templates_token or self.token, tokenizer.eos_token}
        self.ids: set[int] = {*configured, *tokenizer.convert_tokens_to_ids(list(names))}
        self.pattern = any_of(names | set(listed))
        """Finds any stop token."""

    def skip(self, text: str) -> str:
        """Of what the template puts after the model's words, the part that the model has not written itself."""
        for ending in (f"{re.escape(self.tail)}\\s*(?:{self.pattern.pattern})", f"\\s*(?:{self._control.pattern})"):
            if found := re.match(ending, text):
                return text[found.end() :]
        return text


def eos_ids(*configs: Any) -> list[int]:
    ids: list[int] = []
    for config in configs:
        listed = getattr(config, "eos_token_id", None)
        ids += [listed] if isinstance(listed, int) else listed or []
    return ids
