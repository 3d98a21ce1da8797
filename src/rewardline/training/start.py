"""Whether GRPO starts from the SFT adapter or from the base model."""

import gc
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rewardline.card import Card
from rewardline.config.schema import Params
from rewardline.engine import ranks
from rewardline.errors import RewardlineError
from rewardline.records import episodes, metrics
from rewardline.rollout.episodes import Roller
from rewardline.training.validation import Validation
from rewardline.types import Example

STARTS = "starts"
log = logging.getLogger(__name__)


def choose_start(
    load: Callable[[str], Roller], problems: Sequence[Example], params: Params, card: Card, folder: Path
) -> dict[str, Any]:
    """What the adapter's card says of its start. `load` takes `sft` or `base`; their answers go into `folder`."""
    accuracy: dict[str, float] = {}

    def measure(name: str) -> float:
        log.info("Validating %s as the start of GRPO.", {"sft": "the SFT adapter", "base": "the base model"}[name])
        validation = Validation(load(name), problems, params.evaluate.max_new_tokens, folder / STARTS / name, card)
        validation.run(0)
        accuracy[name] = validation.rows[0]["accuracy"]
        del validation
        gc.collect()  # the next model needs this one's room
        return accuracy[name]

    start, least = params.grpo.start, params.sft.min_accuracy
    if (start == "best" or least is not None) and measure("sft") < (least or 0):
        raise RewardlineError(
            f"Validation accuracy after SFT is {accuracy['sft']:.1%}, below sft.min_accuracy ({least:.1%}), "
            "so GRPO does not start."
        )
    if start == "best":
        start = "base" if measure("base") > accuracy["sft"] else "sft"
        if start == "base":
            log.warning("SFT is worse than the base model on validation, so GRPO starts from the base model.")
    if start in accuracy:
        ranks.on_first(lambda: _as_step_zero(folder / STARTS / start, folder))
    return {"start": start, "start_accuracy": accuracy}


def _as_step_zero(measured: Path, folder: Path) -> None:
    if not metrics.read(folder / metrics.VALIDATION):
        shutil.copytree(measured / episodes.VALIDATIONS, folder / episodes.VALIDATIONS, dirs_exist_ok=True)
        metrics.write(folder / metrics.VALIDATION, metrics.read(measured / metrics.VALIDATION))
