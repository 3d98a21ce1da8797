"""What a stage is given: its resolved settings, and nothing else of `params.yaml`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rewardline import layout, opened
from rewardline.card import Card
from rewardline.config.schema import Params
from rewardline.errors import RewardlineError
from rewardline.records import metrics
from rewardline.storage import content_digest, read_if_present
from rewardline.tasks.base import Task
from rewardline.tasks.registry import load_task
from rewardline.tasks.source import source_files
from rewardline.types import digest


@dataclass
class Context:
    name: str
    record: dict[str, Any]
    params: Params
    """Only the sections that the stage depends on, and the operational ones; reading another raises."""
    announce: Callable[[Path], None] = lambda _folder: None
    """Tells tracking in which folder the stage's curves grow."""

    @classmethod
    def load(cls, name: str) -> "Context":
        record, run = (read_if_present(layout.settings_file(stage)) for stage in (name, "run"))
        if not record or not run:
            raise RewardlineError(f"{name} has no settings yet. Run `rewardline run` or `dvc repro`.")
        sections = run["settings"] | record["settings"]
        for section in run["settings"].keys() & record["settings"].keys():
            sections[section] = run["settings"][section] | record["settings"][section]
        params = Params.model_construct()
        vars(params).clear()
        for section, values in sections.items():
            kind: Any = Params.model_fields[section].annotation
            vars(params)[section] = TypeAdapter(kind).validate_python(values)
        return cls(name, record, params)

    @property
    def user_code(self) -> dict[str, str]:
        return self.record["user_code"]

    def task(self) -> Task:
        return load_task(self.params.task, vars(self.params).get("prompt"), self.user_code)

    def card(self, **origin: Any) -> Card:
        params = self.params
        asking: dict[str, Any] = {name: getattr(params, name) for name in ("model", "task", "prompt", "turns")}
        return Card(**asking, base_digest=self.record["model_files"], origin=origin)

    def enter(self, folder: Path) -> None:
        """Make this the folder that the stage's checkpoints and curves grow in."""
        opened.move_to(folder)
        self.announce(folder)

    def leave_untrained(self) -> None:
        """The outputs of a training stage that is off; DVC needs them to exist."""
        self.card(stage=self.name).model_copy(update={"trained": False}).save(layout.ADAPTERS / self.name)
        metrics.write(layout.RECORDS / self.name / metrics.TRAINING, [])


def source_digest(source: str | None) -> str | None:
    """Of the local files behind `data.source`, if it names any."""
    files = source and source_files(layout.locate(source))
    return digest([(file.name, split, content_digest(file)) for file, split in files.items()]) if files else None
