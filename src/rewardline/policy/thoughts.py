"""How a template sets a thought apart from an answer. Tasks and graders know only `<think>`."""

import re

from rewardline.policy.template import MARK, Template, said

OPEN, CLOSE = "<think>", "</think>"
_THOUGHT, _ANSWER = "5d1e8b", "2c6f4a"
# Gemma 4's first templates show a thought only beside a call, so the probe does not find these.
_GEMMA_MARKS = ("<|channel>thought\n", "\n<channel|>")


class Thoughts:
    def __init__(self, template: Template, special: re.Pattern[str]) -> None:
        asked = [said("user", MARK)]
        source = str(template.tokenizer.chat_template)
        quiet, thinking = (template.after(asked, True, switch) for switch in (False, True))

        answered = template.after([*asked, said("assistant", _ANSWER)], False)
        header = _between(answered, quiet, _ANSWER)
        self.header = header if special.search(header) and CLOSE not in header else ""
        """What the model writes before an answer, such as the name of a channel."""

        reasoned = said("assistant", _ANSWER) | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        shown = template.after([*asked, reasoned], False, True)
        opening = _between(shown, thinking, _THOUGHT)
        closing = shown.partition(_THOUGHT)[2].partition(_ANSWER)[0].removesuffix(self.header)
        self.opening, self.closing = f"{OPEN}\n", f"\n{CLOSE}\n\n"
        if special.search(opening) and special.search(closing) and CLOSE not in closing:
            self.opening, self.closing = opening, closing
        elif _GEMMA_MARKS[0].strip() in source:
            self.opening, self.closing = _GEMMA_MARKS
        self.is_own = CLOSE not in self.closing
        """The template has marks of its own in place of `<think>`."""
        self.can_switch = (
            "enable_thinking" in source or quiet != thinking or self.is_open(quiet) or bool(self.header and self.is_own)
        )

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((OPEN, self.opening.strip()))

    def shut(self, prompt: str) -> str:
        """For thinking switched off. Some templates open a thought whatever they are told."""
        if not self.is_open(prompt):
            return prompt
        return prompt + (self.closing if prompt.endswith("\n") else self.closing.strip())

    def write(self, text: str, prompt: str, thinking: bool) -> tuple[str, str]:
        """A text's leading thought as the model writes it after this prompt, and the rest of the text."""
        is_open = self.is_open(prompt)
        thought, closed, rest = text.partition(CLOSE)
        if not closed or not (is_open or (thinking and thought.startswith(OPEN))):
            return self.shut(prompt).removeprefix(prompt), text
        if self.is_own:
            thought = thought.removeprefix(OPEN).strip("\n")
            return ("" if is_open else self.opening) + thought + self.closing, rest.lstrip("\n")
        words = rest.lstrip("\n")
        thought = text.removesuffix(words)
        return thought.removeprefix(OPEN).lstrip("\n") if is_open else thought, words

    def read(self, text: str, prompt: str) -> str:
        """What the model wrote after this prompt, with any thought in `<think>` tags."""
        opening, closing = self.opening.strip(), self.closing.strip()
        if self.is_open(prompt):
            # An empty thought that the template asked for is not the model's, and would count against its format.
            is_empty = text.lstrip().startswith(closing)
            text = text.lstrip().removeprefix(closing).lstrip("\n") if is_empty else self.opening + text
        if self.is_own and text.lstrip().startswith(opening):
            thought, closed, rest = text.lstrip().removeprefix(opening).partition(closing)
            ending = f"\n{CLOSE}\n\n{rest.removeprefix(self.header)}" if closed else ""
            return f"{OPEN}\n{thought.strip()}{ending}"
        return text.removeprefix(self.header)


def _between(text: str, start: str, mark: str) -> str:
    """What lies between the text's start and the mark; nothing if it starts otherwise or has no mark."""
    before, found, _ = text.partition(mark)
    return before.removeprefix(start) if found and before.startswith(start) else ""
