"""Validating GRPO as it trains, and keeping the weights of its best step."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardline.card import Card
from rewardline.engine import ranks
from rewardline.records import episodes, metrics
from rewardline.rollout.episodes import Roller
from rewardline.training import checkpoints
from rewardline.types import Example

log = logging.getLogger(__name__)


class Validation:
    def __init__(self, roller: Roller, examples: Sequence[Example], new_tokens: int, folder: Path, card: Card) -> None:
        self.roller, self.examples, self.folder, self.card = roller, examples, folder, card
        self.demand = roller.demand(roller.prompts(examples), len(examples), 1, new_tokens)
        self.rows = ranks.on_first(lambda: metrics.read(folder / metrics.VALIDATION))

    def best(self, until: float = float("inf")) -> dict[str, Any] | None:
        """Step 0 is not GRPO's work, so it never counts. Of equals, the latest wins."""
        trained = [row for row in self.rows if 0 < row["step"] <= until]
        return max(trained, key=lambda row: (row["accuracy"], row["step"]), default=None)

    def weights(self, step: int) -> Path:
        return self.folder / f"best-{step}"

    def run(self, step: int) -> None:
        if any(row["step"] == step for row in self.rows):
            return
        self.roller.prepare(self.demand, "evaluate.max_new_tokens")
        answers = [episode for (episode,) in self.roller.run(self.examples, self.demand)]
        values = {
            "accuracy": fmean(episode.first_grade.correct for episode in answers),
            "length": fmean(episode.length for episode in answers),
            "truncated": fmean(episode.truncated for episode in answers),
        }
        self.rows.append({"step": step, **values})
        if ranks.index() == 0:
            if self.best() is self.rows[-1]:
                self.roller.policy.save(self.weights(step), self.card)
            rows = [{"step": step, **episodes.row(episode)} for episode in answers]
            episodes.write(episodes.step_file(self.folder / episodes.VALIDATIONS, step), rows)
            metrics.append(self.folder / metrics.VALIDATION, step, values)
            log.info("validation at step %d: accuracy %.1f%%", step, 100 * values["accuracy"])
            self._prune(step)

    def _prune(self, step: int) -> None:
        """Keep what is best now, and what was best at each point that a later run may go on from."""
        points = [step, step - 1, *checkpoints.steps(self.folder)]
        kept = {self.weights(best["step"]) for point in points if (best := self.best(point))}
        for folder in set(self.folder.glob("best-*")) - kept:
            shutil.rmtree(folder)
