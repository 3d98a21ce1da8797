"""Moving many conversations through one sampler. While one waits for a tool, the others go on."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rewardline.rollout.dialogue import Dialogue
from rewardline.sampling.base import Continuation, Sampler


class Conversations:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.dialogues: dict[Continuation, Dialogue] = {}
        self.turn_starts: dict[Continuation, int] = {}
        self.replies: dict[Future[str | None], Continuation] = {}
        self.threads = ThreadPoolExecutor(64, "tool")

    def add(self, group: dict[Continuation, Dialogue]) -> None:
        self.dialogues |= group
        self.sampler.add(list(group))

    def step(self) -> tuple[list[Continuation], list[Continuation]]:
        """Returns the rows that gained tokens, and those whose episode ended."""
        moved, ended = self.sampler.step(), []
        for row in moved:
            if row.stop_reason:
                dialogue = self.dialogues[row]
                turn = (row.tokens[self.turn_starts.get(row, 0) :], row.stop_reason == "length")
                # Built-in tools answer at once, which keeps the batch, and so every bit of the result, repeatable.
                if dialogue.toolbox.is_trusted:
                    ended += self._continue(row, dialogue.hear(*turn))
                else:
                    self.replies[self.threads.submit(dialogue.hear, *turn)] = row
        if self.replies:
            for reply in wait(self.replies, 0 if moved else 0.05, FIRST_COMPLETED).done:
                if (row := self.replies.pop(reply)) in self.dialogues:
                    ended += self._continue(row, reply.result())
        return moved, ended

    def drop(self, row: Continuation) -> None:
        """End an episode wherever it is. Its tools are always released."""
        dialogue = self.dialogues.pop(row)
        self.turn_starts.pop(row, None)
        self.sampler.release(row)
        if dialogue.toolbox.is_trusted:
            dialogue.close()
        elif busy := [reply for reply, waiting in self.replies.items() if waiting is row]:
            busy[0].add_done_callback(lambda _: dialogue.close())
        elif dialogue.instances:
            self.threads.submit(dialogue.close)

    def close(self) -> None:
        for row in list(self.dialogues):
            self.drop(row)
        self.threads.shutdown()

    def _continue(self, row: Continuation, reply: str | None) -> list[Continuation]:
        dialogue = self.dialogues[row]
        if reply is not None:
            (tokens,) = dialogue.chat.encode([reply])
            if len(row.tokens) + len(tokens) < row.limit:
                row.force(tokens)
                self.turn_starts[row] = len(row.tokens)
                return []
            dialogue.stop_reason = "length"
        self.drop(row)
        return [row]
