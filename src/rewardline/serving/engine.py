"""One thread that owns the model, and batches whatever requests are open."""

import logging
import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers.decoders import DecodeStream

from rewardline.card import Card
from rewardline.config.schema import Runtime
from rewardline.policy.chat import Chat
from rewardline.policy.model import load_policy
from rewardline.rollout.conversations import Conversations
from rewardline.rollout.dialogue import Dialogue
from rewardline.rollout.episodes import Roller
from rewardline.rollout.toolbox import Toolbox
from rewardline.sampling.base import Continuation, Demand
from rewardline.tasks.base import Task
from rewardline.tasks.carried import Carried
from rewardline.types import Example, Message

ROWS = 64
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Choice:
    """One answer being written. `emit` gets each new piece of text, and the reason once it has ended."""

    row: Continuation
    prompt: str
    stops: list[str]
    emit: Callable[[str, str | None], None]
    cancelled: bool = False
    held: str = ""
    read: int = 0
    stream: DecodeStream = field(default_factory=lambda: DecodeStream(skip_special_tokens=False))


class Engine:
    def __init__(
        self, weights: Path, task: Task, runtime: Runtime, prompt_tokens: int, new_tokens: int, raw: bool = False
    ) -> None:
        card = Card.load_usable(weights)
        self.task, self.raw = task, raw
        turns = card.turns.model_copy(update={"interaction": False})
        self.toolbox = Toolbox(turns, task, Carried.load(weights).code, truthful=False)
        self.chat = Chat(card.model, self.toolbox.schemas, card.bare_template)
        new_tokens = min(new_tokens, self.chat.context // 2)
        self.demand = Demand(ROWS, 1, min(prompt_tokens, self.chat.context - new_tokens), new_tokens)
        roller = Roller.alone(load_policy(card.model, self.chat, runtime, weights), self.task, self.toolbox)
        roller.prepare(self.demand, "--max-new-tokens or --max-prompt-tokens")
        assert roller.sampler
        self.conversations = Conversations(roller.sampler)
        self.inbox: queue.SimpleQueue[Choice] = queue.SimpleQueue()
        self.open: dict[Continuation, Choice] = {}

    def render(self, messages: list[Message]) -> str:
        """The last question is asked as in training, unless it already is."""
        question = messages[-1]["content"]
        if (
            not self.raw
            and messages[-1]["role"] == "user"
            and (self.task.instruction("trained", "own") or "\0") not in question
        ):
            asked = self.task.messages(Example(question, ""))
            system = [m for m in messages[:1] if m["role"] == "system"] or [m for m in asked if m["role"] == "system"]
            earlier = messages[messages[0]["role"] == "system" : -1]
            messages = [*system, *earlier, *(m for m in asked if m["role"] != "system")]
        return self.chat.render(messages)

    def run(self) -> None:
        while True:
            with suppress(queue.Empty):
                while True:
                    self._admit(self.inbox.get(block=not self.open, timeout=0.2))
            try:
                self._step()
            except Exception:
                log.exception("Sampling failed; the open requests get an error.")
                for choice in list(self.open.values()):
                    self._end(choice, "", "error")

    def _admit(self, choice: Choice) -> None:
        self.open[choice.row] = choice
        dialogue = Dialogue(Example("", ""), choice.prompt, self.task, self.chat, self.toolbox)
        self.conversations.add({choice.row: dialogue})

    def _step(self) -> None:
        for choice in [choice for choice in self.open.values() if choice.cancelled]:
            self._end(choice, "", "stop")
        dialogues = dict(self.conversations.dialogues)
        moved, ended = self.conversations.step()
        for row in dict.fromkeys(moved + ended):
            choice, dialogue = self.open[row], dialogues[row]
            if self.toolbox.tools:  # only a whole turn tells the model's words from its calls
                turns = dialogue.turns[choice.read :]
                choice.held += "".join(turn.text for turn in turns)
                choice.read += len(turns)
            else:
                tokens = [token for token in row.tokens[choice.read :] if token not in self.chat.unspoken_ids]
                backend = self.chat.tokenizer.backend_tokenizer
                choice.held += "".join(choice.stream.step(backend, token) or "" for token in tokens)
                choice.read = len(row.tokens)
            if found := [at for stop in choice.stops if (at := choice.held.find(stop)) >= 0]:
                self._end(choice, choice.held[: min(found)], "stop")
            elif row in ended:
                self._end(choice, choice.held, "stop" if dialogue.stop_reason == "stop" else "length")
            # The end of the text may be the start of a stop sequence, so it is held back.
            elif (ready := len(choice.held) - max(map(len, choice.stops), default=1) + 1) > 0:
                choice.emit(choice.held[:ready], None)
                choice.held = choice.held[ready:]

    def _end(self, choice: Choice, text: str, reason: str) -> None:
        del self.open[choice.row]
        if choice.row in self.conversations.dialogues:
            self.conversations.drop(choice.row)
        choice.emit(text, reason)
