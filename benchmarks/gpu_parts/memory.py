"""The `gsm8k` preset's shapes under a cap of 16 GB. Random weights write to the limit, which is the worst case.

Validation and evaluation get fewer problems than in the preset, but more than the cache holds at once.
"""

from contextlib import closing, contextmanager
from importlib.resources import files

import torch
import workloads
from ruamel.yaml import YAML

import rewardline
from gpu_parts.watch import fast_path_only
from rewardline.engine.hardware import GIB
from rewardline.records import metrics

CAP_GB = 16
STEPS = 2  # the second runs beside Adam's moments
REHEARSAL = {
    "sft": {"batch_size": 4},
    "grpo": {"prompts_per_step": 2, "max_new_tokens": 8},
    "evaluate": {"max_new_tokens": 16},
}


def sft(box, findings):
    preset = _preset(box)
    examples = _longest(box, "train", STEPS * preset["sft"]["batch_size"])
    settings = {"lora": preset["lora"], "sft.batch_size": preset["sft"]["batch_size"], "runtime": box.runtime(CAP_GB)}
    with _capped(box, findings):
        trained = rewardline.train("sft", box.model, examples, box.folder / "capped-sft", settings=settings)
    findings.add(steps=len(trained.history))


def grpo(box, findings):
    preset, folder = _preset(box), box.folder / "capped-records"
    settings = {name: preset[name] for name in ("lora", "evaluate")}
    settings |= {"grpo": preset["grpo"] | {"max_steps": STEPS}, "audit": {"enabled": False}}
    examples = _longest(box, "train", preset["grpo"]["prompts_per_step"])
    validation = _longest(box, "test", box.size(48, 4))
    with _capped(box, findings):
        setup = workloads.our_setup(box.arguments(), runtime=box.runtime(CAP_GB), **settings)
        run = workloads.our_grpo(setup, {"random": workloads.random_reward}, examples, validation, folder)
        workloads.score_as_finished(run)
        with closing(run.rubric):
            run.run(box.folder / "capped-grpo")
    history = metrics.read(folder / metrics.TRAINING)
    findings.add(steps=len(history), rows=run.demand.rows, prompt_tokens=run.demand.prompt_tokens)
    findings.add(length=history[-1]["length"], tokens_per_pass=run.trainer.capacity, step_s=history[-1]["seconds"])
    findings.require(all(row["trained_share"] == 1 for row in history), "Some rows skipped the gradient pass.")


def evaluation(box, findings):
    settings = {"evaluate": _preset(box)["evaluate"], "runtime": box.runtime(CAP_GB)}
    with _capped(box, findings):
        answers = rewardline.evaluate(box.model, _longest(box, "test", box.size(24, 2)), settings=settings)
    findings.add(answers=len(answers.test) + len(answers.samples))


@contextmanager
def _capped(box, findings):
    with fast_path_only(findings, box.compile):
        yield
    held = torch.cuda.max_memory_reserved() / GIB if box.is_gpu else workloads.peak_gb()
    findings.add(held_gb=held, cap_gb=CAP_GB)
    findings.require(held <= CAP_GB, "It held more memory than the cap.")


def _preset(box):
    preset = YAML(typ="safe").load((files("rewardline") / "presets/gsm8k.yaml").read_text())
    for section, smaller in box.size({}, REHEARSAL).items():
        preset[section] |= smaller
    return preset


def _longest(box, split, count):
    return sorted(workloads.gsm8k(box.arguments(), split), key=lambda example: -len(example.question))[:count]
