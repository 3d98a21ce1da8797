"""`problems.json`: which problems some weights have met, so that they are never judged on those."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rewardline.storage import read_if_present, write_record
from rewardline.tasks.identity import fingerprint
from rewardline.types import Example

FILE = "problems.json"


@dataclass(frozen=True)
class Exposure:
    """Problems by their fingerprints."""

    trained_on: frozenset[str] = frozenset()
    chosen_on: frozenset[str] = frozenset()
    held_out: frozenset[str] | None = None
    """For weights registered without this file: the problems known to have been kept from their training."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**{name: frozenset(problems) for name, problems in read_if_present(folder / FILE).items()})

    def save(self, folder: Path) -> None:
        write_record(folder / FILE, {name: sorted(some) for name, some in vars(self).items() if some is not None})

    def was_trained_on(self, problem: str) -> bool:
        return problem in self.trained_on or (self.held_out is not None and problem not in self.held_out)

    def has_met(self, problem: str) -> bool:
        return self.was_trained_on(problem) or problem in self.chosen_on


def record(output: Path, start: Path, train: Iterable[Example], validation: Iterable[Example] = ()) -> None:
    """For weights trained from `start`, an adapter's or a model's folder: they inherit what it has met."""
    before = Exposure.load(start) if start.is_dir() else Exposure()
    trained_on = before.trained_on.union(map(fingerprint, train))
    Exposure(trained_on, before.chosen_on.union(map(fingerprint, validation)), before.held_out).save(output)
