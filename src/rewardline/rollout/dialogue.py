"""One episode's side of the conversation: what answers each of the model's turns, and how it is graded."""

import logging
from typing import Any, Literal

from rewardline.policy.chat import Chat
from rewardline.rollout.toolbox import Toolbox, ToolError
from rewardline.rollout.tools import submission
from rewardline.tasks.base import Task
from rewardline.types import Call, Example, Grade, Turn

TRY_AGAIN = "That is not right. Check your work and try again."
MOST_CALLS_PER_TURN = 8
log = logging.getLogger(__name__)


class Dialogue:
    def __init__(self, example: Example, prompt: str, task: Task, chat: Chat, toolbox: Toolbox) -> None:
        self.example, self.prompt, self.task, self.chat, self.toolbox = example, prompt, task, chat, toolbox
        self.turns: list[Turn] = []
        self.stop_reason: Literal["stop", "length", "turns"] = "stop"
        self.first_grade: Grade | None = None
        self.submitted = Grade(False)
        self.attempt: list[str] = []
        self.instances: dict[str, Any] = {}
        self.lead = prompt
        self.is_unfinished = False

    def hear(self, tokens: list[int], cut_off: bool) -> str | None:
        """Take the model's turn. Returns the text to put before its next one, or None if the episode is over."""
        text, requests = self.chat.read_calls(tokens, self.lead)
        turn = Turn(text)
        self.turns.append(turn)
        self.attempt.append(text)
        settings = self.toolbox.turns
        if cut_off:
            self.stop_reason = "length"
            return None
        if not requests and (not settings.interaction or self.grade().correct):
            return None
        if len(self.turns) >= settings.max_turns:
            self.stop_reason, self.is_unfinished = "turns", bool(requests)
            return None
        if requests:
            turn.calls = [self._call(*request) for request in requests[:MOST_CALLS_PER_TURN]]
            if len(requests) > MOST_CALLS_PER_TURN:
                turn.calls.append(Call("", "", f"Error: at most {MOST_CALLS_PER_TURN} calls per turn", "malformed"))
            replies, names = [call.reply for call in turn.calls], [call.name for call in turn.calls]
            self.lead = self.chat.reply("tool", replies, names)
        else:
            self.first_grade = self.first_grade or self.grade()
            turn.feedback, self.attempt, self.submitted = TRY_AGAIN, [], Grade(False)
            self.lead = self.chat.reply("user", [TRY_AGAIN])
        return self.lead

    def grade(self) -> Grade:
        """Of the current attempt: its own words if they hold an answer, and otherwise what it last submitted."""
        if self.stop_reason == "length":
            return Grade(False)
        if self.submitted.answer is not None and self.task.judge(self.example, self.attempt[-1]).answer is None:
            return self.submitted
        own = self.task.judge(self.example, "\n".join(self.attempt))
        # Stopped in the middle of a call, the last number of its working is not an answer.
        return self.submitted if self.is_unfinished and not own.well_formed else own

    def close(self) -> None:
        while self.instances:
            name, instance = self.instances.popitem()
            try:
                instance.close()
            except ToolError as error:
                log.warning("Releasing the tool %s failed: %s", name, error)

    def _call(self, name: str | None, arguments: Any) -> Call:
        tool = self.toolbox.tools.get(name or "")
        call = self.toolbox.call(name, arguments, self.example, self.instances)
        # Even an error may give the truth away, so the first attempt ends with the first call that reached the tool.
        if tool and tool.knows_truth and call.outcome != "malformed":
            if "answer" in arguments:
                self.submitted = self.task.judge(self.example, submission(self.task, arguments))
            self.first_grade = self.first_grade or (self.submitted if "answer" in arguments else self.grade())
        return call
