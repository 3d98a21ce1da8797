"""`task.json`: a user's task as it was when an adapter was registered, so that the adapter is always asked that way.

It is run in a process of its own, in a view of the workspace in which the carried files stand in for today's.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rewardline import layout, privacy, sources
from rewardline.card import Card
from rewardline.errors import RewardlineError
from rewardline.storage import read_if_present, write_record
from rewardline.tasks.base import Task
from rewardline.tasks.registry import BUILT_IN, load_task
from rewardline.types import Example, Grade, Message, Style, digest
from rewardline.workers import WorkerPool

FILE = "task.json"
QUESTION = "{question}"
MOST_FILE_BYTES = 2**20
ASKING_SECONDS = 60.0


class Carried(BaseModel):
    code: sources.Snapshot = {}
    """Of the task and the tools."""
    files: dict[str, str] = {}
    """The small text files that the task reads. Large ones, and those that git ignores, stay in the workspace."""
    prompt: list[Message] | None = None
    """For a placeholder question. It shows whether what stayed in the workspace has changed the prompt."""

    @classmethod
    def load(cls, folder: Path) -> "Carried":
        return cls.model_validate(read_if_present(folder / FILE))

    def save(self, folder: Path) -> None:
        write_record(folder / FILE, self.model_dump())


class _Placeholders(dict[str, str]):
    """Stands in for the columns that a user's task puts in its prompt."""

    def __missing__(self, name: str) -> str:
        return f"{{{name}}}"


def placeholder() -> Example:
    return Example(QUESTION, "", columns=_Placeholders())


def carry(card: Card, evaluated: sources.Snapshot, inputs: Iterable[str]) -> Carried:
    """The card's task and tools: the code that the workspace `evaluated`, and the files that it read."""
    references = [name for name in (card.task, *card.turns.tools) if ":" in name]
    code = sources.concealed(sources.snapshot(references))
    carried = Carried(code={path: evaluated.get(path, source) for path, source in code.items()})
    if card.task in BUILT_IN:
        carried.prompt = load_task(card.task, card.prompt).messages(placeholder())
        return carried
    small = [path for path in inputs if Path(path).is_file() and Path(path).stat().st_size <= MOST_FILE_BYTES]
    for path in sorted(set(small) - privacy.ignored(small)):
        with suppress(UnicodeDecodeError):
            carried.files[path] = Path(path).read_bytes().decode()
    with closing(_AskedAsCarried(card, carried, None)) as task:
        carried.prompt = task.placeholder_prompt()
    return carried


@contextmanager
def task_of(folder: Path, card: Card, grader: Task | None = None) -> Iterator[Task]:
    """The task that asks as these weights were taught. Its answers are graded by `grader`, if there is one."""
    carried = Carried.load(folder)
    if card.task in BUILT_IN or not carried.code:
        yield load_task(card.task, card.prompt)
        return
    with closing(_AskedAsCarried(card, carried, grader)) as task:
        prompt = task.placeholder_prompt()
        if carried.prompt is not None and digest(prompt) != digest(carried.prompt):
            raise RewardlineError(
                f"{card.task} no longer gives the prompt in {folder / FILE}, which this adapter was trained on. "
                "A file that the task reads has changed, one that git ignores or that is too large to store. "
                "Put it back as it was."
            )
        yield task


class _AskedAsCarried(Task):
    def __init__(self, card: Card, carried: Carried, grader: Task | None) -> None:
        super().__init__(card.prompt)
        self.name, self.grader = card.task, grader
        self.view = tempfile.TemporaryDirectory()
        stored = {path: text for path, text in carried.code.items() if not sources.is_concealed(text)}
        _lay_out(Path(self.view.name), stored | carried.files)
        self.pool = WorkerPool(partial(_serve, self.view.name, card, carried.code), 1, ASKING_SECONDS)

    def messages(self, example: Example, style: Style = "trained", answer_format: str = "own") -> list[Message]:
        return self._ask("messages", example, style, answer_format)

    def instruction(self, style: Style, answer_format: str) -> str:
        return self._ask("instruction", style, answer_format)

    def grade(self, example: Example, text: str) -> Grade | bool:
        return self.grader.grade(example, text) if self.grader else self._ask("grade", example, text)

    def state(self, answer: str) -> str:
        return self.grader.state(answer) if self.grader else self._ask("state", answer)

    def placeholder_prompt(self) -> list[Message] | None:
        """None for a task that cannot ask a placeholder, as when it computes with a column."""
        self._ask("instruction", "trained", "own")  # a task that cannot be loaded must say so
        try:
            return self.messages(placeholder())
        except (RewardlineError, KeyError):
            return None

    def close(self) -> None:
        self.pool.close()
        self.view.cleanup()

    def _ask(self, method: str, *arguments: Any) -> Any:
        result = self.pool.call(method, *arguments)
        if result.failure:
            raise RewardlineError(f"The adapter's task {self.name} failed. {result.error}")
        if isinstance(result.value, KeyError):
            raise result.value
        return result.value


def _serve(view: str, card: Card, code: sources.Snapshot) -> Callable[..., Any]:
    os.chdir(view)
    sys.path.insert(0, view)
    task = load_task(card.task, card.prompt, code)

    def call(method: str, *arguments: Any) -> Any:
        try:
            return getattr(task, method)(*arguments)
        except KeyError as missing_column:
            return missing_column

    return call


def _lay_out(view: Path, texts: dict[str, str]) -> None:
    """Write these files, and link to the workspace for everything beside them."""
    inside = [Path(path) for path in texts if not Path(path).is_absolute() and ".." not in Path(path).parts]
    for path in inside:
        (view / path).parent.mkdir(parents=True, exist_ok=True)
        (view / path).write_bytes(texts[path.as_posix()].encode())
    for folder in {Path(), *(parent for path in inside for parent in path.parents)}:
        for entry in (layout.home() / folder).glob("*"):
            if entry.name != "__pycache__" and not (view / folder / entry.name).exists():
                (view / folder / entry.name).symlink_to(entry)
