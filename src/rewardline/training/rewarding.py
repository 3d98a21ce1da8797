"""The rewards of a GRPO run, new or resumed. They need no model, so a fault shows before one is loaded."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rewardline.config.schema import Params
from rewardline.engine import ranks
from rewardline.evaluation.audit import Encode, audit
from rewardline.rewards import live
from rewardline.rewards.rubric import Rewards, Rubric
from rewardline.storage import write_record
from rewardline.tasks.base import Task
from rewardline.training import checkpoints
from rewardline.types import Example

log = logging.getLogger(__name__)


def audited_rubric(
    rewards: Rewards,
    params: Params,
    task: Task,
    examples: Sequence[Example],
    encode: Encode,
    folder: Path,
    replay: dict[str, Any] | None = None,
    watch: Callable[[], Rewards] | None = None,
) -> live.LiveRubric:
    """It follows the history in `folder`. A new run's history is `replay`, or else `rewards` alone."""

    def enforce(rubric: Rubric, step: int) -> None:
        if params.audit.enabled:
            result = audit(rubric, task, examples, encode, step)
            for warning in result.warnings():
                log.warning(warning)
            result.enforce(params.audit)

    def begin() -> int:
        if not (folder / live.FILE).exists():
            write_record(folder / live.FILE, replay or live.first_history(rewards))
        return max(checkpoints.steps(folder), default=0) + 1

    next_step = ranks.on_first(begin)
    rubric = live.LiveRubric(folder / live.FILE, params.scoring, enforce, watch, rewards.functions)
    try:
        ranks.on_first(lambda: enforce(rubric.at(next_step), next_step))
    except BaseException:
        rubric.close()
        raise
    return rubric
