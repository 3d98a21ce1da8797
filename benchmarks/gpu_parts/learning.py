"""A small model from random weights learns Countdown: SFT, GRPO, a resume and an evaluation.

SFT trains every weight, and teaches it to give up on two answers in three. GRPO must undo that with an adapter, which
is a rise far above chance. A card and the CPU run the same model, so the rehearsal shows what a card should reach.
"""

import functools
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import torch
import workloads

import rewardline
from gpu_parts.watch import fast_path_only
from rewardline.pipeline import smoke
from rewardline.records import metrics
from rewardline.rollout.fast_path import TOLERANCE
from rewardline.tasks.countdown import Countdown

MEMORY_GB = 4
PUZZLES = {"train": 64, "test": 16, "numbers": [2], "largest": 9, "operators": "+-", "largest_first": True, "tries": 0}
SFT = {"lora.enabled": False, "sft.learning_rate": 5e-3, "sft.epochs": 14, "sft.batch_size": 12}
GRPO = {"learning_rate": 2e-3, "prompts_per_step": 12, "group_size": 8, "max_new_tokens": 40, "validate_every": 3}
STEPS = 12
LEAST_RISE = 0.2
ANSWERS = {"max_new_tokens": 40}


def sft(box, findings):
    task, train = Countdown(), _puzzles()["train"]
    texts = [text for one in train for text in (task.messages(one)[-1]["content"], task.completion(one))]
    smoke.write_model(box.folder / "small", texts)
    given_up = [replace(one, columns=one.columns | {"equation": "0"}) for one in train]
    with fast_path_only(findings, box.compile):
        settings = SFT | {"runtime": box.runtime(_cap(box))}
        trained = rewardline.train(
            "sft", box.folder / "small", train + 2 * given_up, box.folder / "warm", task="countdown", settings=settings
        )
    first, last = trained.history[0]["loss"], trained.history[-1]["loss"]
    findings.add(steps=len(trained.history), first_loss=first, last_loss=last)
    findings.require(last < first / 4, "The loss did not fall.")


def grpo(box, findings):
    _run_until(box, findings, STEPS // 2)


def resume(box, findings):
    start, history = _run_until(box, findings, STEPS)
    findings.add(resumed_from=start)
    findings.require(start == STEPS // 2, "It did not go on from the last checkpoint.")
    early, late = ([row["reward"] for row in rows] for rows in (history[: STEPS // 4], history[-STEPS // 4 :]))
    findings.add(first_reward=fmean(early), last_reward=fmean(late))
    findings.require(fmean(late) - fmean(early) >= LEAST_RISE, "The reward did not rise.")


def evaluation(box, findings):
    """On the problems that it trained on: so small a model learns them by heart."""
    with fast_path_only(findings, box.compile):
        settings = {"evaluate": ANSWERS, "runtime": box.runtime(_cap(box))}
        answers = rewardline.evaluate(box.folder / f"tuned-{STEPS}", _puzzles()["train"], "countdown", settings)
    findings.add(problems_asked=len(answers.test), accuracy=answers.figures["accuracy"])
    findings.require(answers.figures["accuracy"] >= 0.5, "The saved adapter solves too few of its training problems.")


def _run_until(box, findings, steps):
    """The step that it went on from, and every step's metrics."""
    folder, puzzles = box.folder / "records", _puzzles()
    settings = {"task": "countdown", "grpo": GRPO | {"max_steps": steps}, "evaluate": ANSWERS}
    with fast_path_only(findings, box.compile):
        args = box.arguments(model=box.folder / "warm")
        setup = workloads.our_setup(args, runtime=box.runtime(_cap(box)), **settings)
        run = workloads.our_grpo(setup, {"equation": 1.0}, puzzles["train"], puzzles["validation"], folder)
        with closing(run.rubric):
            run.run(box.folder / f"tuned-{steps}")
    history, validations = (metrics.read(folder / name) for name in (metrics.TRAINING, metrics.VALIDATION))
    gap = max(row["logprob_gap"] for row in history)
    findings.add(steps=len(history), validations=len(validations), logprob_gap=gap)
    findings.require([row["step"] for row in history] == list(range(1, steps + 1)), "A step is missing or repeated.")
    wanted = list(range(0, steps + 1, GRPO["validate_every"]))
    findings.require([row["step"] for row in validations] == wanted, "A validation is missing or repeated.")
    findings.require(gap <= TOLERANCE[torch.bfloat16][0], "The sampler does not follow the weights as they train.")
    return run.start, history


def _cap(box):
    return box.size(MEMORY_GB, None)


@functools.cache
def _puzzles():
    return rewardline.load_data(None, "countdown", {"data.countdown": PUZZLES})
