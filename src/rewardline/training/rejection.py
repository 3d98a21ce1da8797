"""Rejection sampling: SFT examples from the model's own right answers."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rewardline.config.schema import Params
from rewardline.engine import ranks
from rewardline.errors import RewardlineError
from rewardline.policy.model import Policy
from rewardline.records import episodes
from rewardline.records.progress import Progress
from rewardline.rollout.demonstrations import IGNORED
from rewardline.rollout.episodes import Roller
from rewardline.rollout.toolbox import Toolbox
from rewardline.tasks.base import Task
from rewardline.tasks.identity import sample_examples
from rewardline.types import Episode, Example

SAMPLES_PER_FILE = {"cpu": 1024, "cuda": 16384}
log = logging.getLogger(__name__)


def own_answers(
    policy: Policy, task: Task, toolbox: Toolbox, examples: Sequence[Example], params: Params, folder: Path
) -> list[dict[str, list[int]]]:
    """Tokenised SFT examples. Every sample is stored in `folder`, and those already there are not drawn again."""
    roller, settings = Roller.alone(policy, task, toolbox), params.sft.sampling
    examples = sample_examples(examples, params.sft.max_samples)
    size = max(1, SAMPLES_PER_FILE[policy.hardware.device.type] // settings.samples)
    parts = [examples[at : at + size] for at in range(0, len(examples), size)]
    files = [episodes.step_file(folder / episodes.SAMPLES, at) for at in range(len(parts))]
    done = ranks.on_first(lambda: sum(file.exists() for file in files))
    demand = roller.demand(roller.prompts(examples), len(parts[0]), settings.samples, settings.max_new_tokens)
    progress = Progress("sft (sampling)", len(parts), done)
    for at in range(done, len(parts)):
        roller.prepare(demand, "sft.sampling.max_new_tokens")
        groups = roller.run(parts[at], demand, settings.temperature, (params.seed, 0, at))
        if ranks.index() == 0:
            episodes.write(files[at], [row for group in groups for row in _rows(group, settings.keep)])
            progress.update(at + 1)

    del roller
    gc.collect()  # training needs the cache's room
    columns = ["kept", "example_id", "prompt_ids", "token_ids", "sampled"]
    kept = ranks.on_first(lambda: [row for file in files for row in episodes.read(file, columns) if row["kept"]])
    if not kept:
        raise RewardlineError(
            f"The model got none of its {len(examples) * settings.samples} samples right, so SFT has nothing to learn "
            "from. Set sft.source: reference, raise sft.sampling.max_new_tokens, or choose a stronger model.name."
        )
    solved = len({row["example_id"] for row in kept})
    log.info("SFT trains on %d of the model's own answers, to %d of %d problems.", len(kept), solved, len(examples))
    return [
        {
            "input_ids": row["prompt_ids"] + row["token_ids"],
            "labels": [IGNORED] * len(row["prompt_ids"])
            + [token if own else IGNORED for token, own in zip(row["token_ids"], row["sampled"], strict=True)],
        }
        for row in kept
    ]


def _rows(group: list[Episode], keep: int) -> list[dict[str, Any]]:
    """Of a problem's distinct right answers, those in the task's format are kept first."""
    right = {episode.text: at for at, episode in enumerate(group) if episode.grade.correct}
    kept = sorted(right.values(), key=lambda at: not group[at].grade.well_formed)[:keep]
    return [
        episodes.row(episode)
        | {"kept": at in kept, "prompt_ids": episode.prompt_ids}
        | {"token_ids": episode.token_ids, "sampled": episode.sampled}
        for at, episode in enumerate(group)
    ]
