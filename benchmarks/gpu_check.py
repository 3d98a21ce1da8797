"""Check the GPU path: agreement with the plain path, learning, speed and memory. It needs no network or weights.

Each result is printed as it comes, and the last line is JSON. Its `gpu_passed` is true only if every part passed
on a card. A fall back to a slower path is a failure.
"""

import argparse
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gpu_parts.box import Box
from gpu_parts.jobs import Job, Runner

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "src"))

PARTS = ("agreement", "learning", "speed", "memory")
COMPARISONS = ("sampler", "gradient", "compiled_sampler", "compiled_gradient")
STAGES = ("grpo", "sft", "evaluation")
# The untimed jobs share a machine that has this much. Their caps on memory add up to 64 GB.
SHARED_FROM = {"memory_gb": 72, "cores": 8}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(PARTS), help="parts to run, of %(default)s")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU with a tiny model; not a GPU result")
    parser.add_argument("--compile", action="store_true", help="compile in the rehearsal too, as a GPU always does")
    parser.add_argument("--minutes", type=float, default=8.8, help="for the whole check; a process may take 60%% of it")
    parser.add_argument("--results", type=Path, help="a file that gets each result as a line of JSON")
    args = parser.parse_args()
    args.only = [name.strip().lower() for name in args.only.split(",")]
    if unknown := [name for name in args.only if name not in PARTS]:
        parser.error(f"--only: {unknown[0]!r} is not one of {', '.join(PARTS)}")
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    if args.results and not args.results.parent.is_dir():
        parser.error(f"--results: there is no folder {args.results.parent}")
    return args


def untimed_jobs(box):
    comparisons = COMPARISONS if box.compile else COMPARISONS[:2]
    return [
        Job("agreement", comparisons, "bf16"),
        Job("agreement", comparisons, "fp32"),
        Job("learning", ("sft", "grpo", "resume", "evaluation")),
        Job("memory", ("sft", "grpo", "evaluation")),
    ]


def check(box, runner, parts):
    runner.run([Job("setup", ("prepare",))])
    machine = runner.results["setup/prepare"]
    if not machine["passed"]:
        return
    is_shared = box.is_gpu and all(machine[name] >= least for name, least in SHARED_FROM.items())
    runner.run([job for job in untimed_jobs(box) if job.part in parts], together=is_shared)
    if "speed" in parts:
        runner.run([Job("speed", STAGES, "ours"), Job("speed", STAGES, "stock")])


def speed_ratios(results):
    ratios = {}
    for stage in STAGES:
        ours, stock = (results.get(f"speed/{side}/{stage}", {}).get("rate") for side in ("ours", "stock"))
        if ours and stock:
            ratios[stage] = round(ours / stock, 2)
    return ratios


def summary(box, results, parts, seconds):
    failed = [name for name, result in results.items() if not result["passed"]]
    return {
        "passed": not failed,
        "gpu_passed": not failed and box.is_gpu and set(parts) == set(PARTS),
        "device": results["setup/prepare"].get("device"),
        "parts": parts,
        "failed": failed,
        "seconds": round(seconds),
        "times_stock": speed_ratios(results),
        # Tracebacks were printed as they came.
        "results": {name: {key: one[key] for key in one if key != "tracebacks"} for name, one in results.items()},
    }


def import_before_forking():
    """Saves each process its imports. Not for a GPU: an import may start CUDA, which a fork cannot inherit."""
    with suppress(ImportError):  # the setup reports it
        for name in ("rewardline.training.grpo", "rewardline.training.sft"):
            importlib.import_module(name)
    gc.freeze()  # or each process would copy every page by collecting its garbage


def main():
    args, started = arguments(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are ended too
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        box = Box(Path(scratch), is_gpu=not args.cpu, compile=args.compile or not args.cpu)
        tempfile.tempdir = scratch
        os.environ.update(TMPDIR=scratch, HF_HUB_OFFLINE="1", HF_HOME=f"{scratch}/hub")
        # Empty caches, so that the seconds of compilation are those of a first run.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{scratch}/compiled", TRITON_CACHE_DIR=f"{scratch}/triton")
        if args.cpu:
            print("A rehearsal on the CPU with a tiny model. It says nothing about a GPU.", flush=True)
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            import_before_forking()
        runner = Runner(box, 60 * args.minutes, started, args.results)
        check(box, runner, args.only)
    gc.unfreeze()  # or Triton reports leaks after the last line
    outcome = summary(box, runner.results, args.only, time.monotonic() - started)
    runner.store(outcome)
    print(json.dumps(outcome), flush=True)
    return 0 if outcome["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
