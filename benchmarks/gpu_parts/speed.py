"""The benchmarks of GRPO, SFT and evaluation, for our side or for stock's. `rate` is what the two are compared by."""

import evaluation as evaluation_benchmark
import grpo_step
import sft_speed
import torch

from gpu_parts import watch
from gpu_parts.profile import StepProfile
from rewardline.rollout.fast_path import TOLERANCE


def grpo(box, findings, side):
    small = {"prompts": 2, "new_tokens": 8, "steps": 2}
    args = grpo_step.arguments(box.words(**box.size({}, small)))
    profile = StepProfile(box)
    with _watched(box, findings, side):
        figures = grpo_step.ours(args, profile) if side == "ours" else grpo_step.stock(args)
    findings.add(**figures, rate=figures["tokens"] / figures["s"], unit="tokens/s")
    if side == "ours":
        findings.add(warm_graphs=profile.warm_graphs, **profile.figures())
        findings.require(not profile.warm_graphs, "It compiled again after the first step.")
        findings.require(findings.figures["kernels"], "The profiler saw no kernel.")
        is_close = figures["logprob_gap"] <= TOLERANCE[torch.bfloat16][0]
        findings.require(is_close, "The sampler and the gradient pass disagree.")


def sft(box, findings, side):
    args = sft_speed.arguments(box.words(**box.size({"steps": 20}, {"steps": 1, "batch": 2, "stock_batch": 2})))
    with _watched(box, findings, side):
        figures = getattr(sft_speed, side)(args)
    findings.add(rate=figures["examples_per_s"], unit="examples/s")


def evaluation(box, findings, side):
    args = evaluation_benchmark.arguments(box.words(**box.size({}, {"problems": 4, "new_tokens": 8})))
    with _watched(box, findings, side):
        if side == "ours":  # the first one compiles
            findings.add(first_s=evaluation_benchmark.ours(args)["s"])
        figures = getattr(evaluation_benchmark, side)(args)
    findings.add(s=figures["s"], tokens=figures["tokens"], rate=figures["tokens"] / figures["s"], unit="tokens/s")


def _watched(box, findings, side):
    return watch.fast_path_only(findings, box.compile) if side == "ours" else watch.peak_memory(findings)
