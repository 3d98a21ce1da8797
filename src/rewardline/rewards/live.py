"""Rewards that change while training runs. Every version is stored with its first step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rewardline import privacy
from rewardline.config.schema import Scoring
from rewardline.errors import RewardlineError
from rewardline.rewards.rubric import Rewards, Rubric, Score
from rewardline.storage import read_if_present, write_record
from rewardline.types import Episode, digest

FILE = "reward_versions.json"
log = logging.getLogger(__name__)


def first_history(rewards: Rewards) -> dict[str, Any]:
    return {"versions": [_version(rewards, 1)], "refused": []}


def ends_with(history: dict[str, Any], rewards_digest: str) -> bool:
    """Whether these rewards are the last that a run took up or was offered."""
    return any(
        one["digest"] == rewards_digest for kind in ("versions", "refused") for one in history.get(kind, [])[-1:]
    )


class LiveRubric:
    """Follows the history in `path`, and adds to it what `watch` returns, once that has passed its trial."""

    def __init__(
        self,
        path: Path,
        scoring: Scoring,
        audit: Callable[[Rubric, int], None],
        watch: Callable[[], Rewards] | None = None,
        functions: dict[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.path, self.scoring, self.audit, self.watch, self.functions = path, scoring, audit, watch, functions or {}
        self.history = read_if_present(path)
        self.number = 0
        self.rubric: Rubric | None = None
        self.last_offer = ""

    def at(self, step: int) -> Rubric:
        """The rubric on record for this step."""
        number = sum(version["first_step"] <= step for version in self.history["versions"])
        if self.rubric is None or number != self.number:
            rewards = replace(Rewards.from_record(self.history["versions"][number - 1]), functions=self.functions)
            self._switch(Rubric(rewards, self.scoring), number)
        assert self.rubric
        return self.rubric

    def score(self, groups: Sequence[Sequence[Episode]], step: int) -> list[list[Score]]:
        rubric = self.at(step)
        scores = rubric.score(groups, step)
        if self.watch is None or self.number < len(self.history["versions"]):
            return scores
        candidate, offer = None, ""
        try:
            rewards = self.watch()
            offer = rewards.digest
            if offer in (rubric.rewards.digest, self.last_offer):
                self.last_offer = offer
                return scores
            candidate = Rubric(rewards, self.scoring)
            trial = candidate.score(groups, step)
            pairs = (pair for olds, news in zip(scores, trial, strict=True) for pair in zip(olds, news, strict=True))
            if broken := [new.error for old, new in pairs if new.error and not old.error]:
                raise RewardlineError(f"It fails on {len(broken)} of this step's rollouts. {broken[0]}")
            self.audit(candidate, step)
        except (RewardlineError, OSError) as error:
            if candidate:
                candidate.close()
            self._refuse(offer or digest(str(error)), privacy.redact(str(error)), step)
            return scores
        self.last_offer = offer
        self.history["versions"].append(_version(rewards, step))
        write_record(self.path, self.history)
        self._switch(candidate, len(self.history["versions"]))
        log.warning("Reward version %d takes effect at step %d.", self.number, step)
        return trial

    def close(self) -> None:
        if self.rubric:
            self.rubric.close()

    def _switch(self, rubric: Rubric, number: int) -> None:
        self.close()
        self.rubric, self.number = rubric, number

    def _refuse(self, offer: str, reason: str, step: int) -> None:
        if offer != self.last_offer:
            self.last_offer = offer
            self.history["refused"].append({"step": step, "digest": offer, "reason": reason})
            write_record(self.path, self.history)
            log.warning("The reward edit is refused at step %d; version %d stays. %s", step, self.number, reason)


def _version(rewards: Rewards, first_step: int) -> dict[str, Any]:
    return {"first_step": first_step, "digest": rewards.digest, **rewards.record()}
