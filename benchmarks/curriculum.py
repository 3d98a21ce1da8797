"""The share of groups without signal, with and without `grpo.curriculum`. Run it in a finished workspace."""

import argparse
import tempfile
from statistics import fmean

import workloads

import rewardline
from rewardline import layout
from rewardline.config.loading import load_params
from rewardline.records.examples import read_examples

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    args, params, results = parser.parse_args(), load_params(), {}
    examples, start = read_examples(layout.SPLITS / "train.jsonl"), layout.ADAPTERS / "sft"
    for name, curriculum in (("plain", False), ("curriculum", True)):
        grpo = params.grpo.model_dump(exclude_defaults=True) | {"max_steps": args.steps, "curriculum": curriculum}
        with tempfile.TemporaryDirectory() as folder:
            history = rewardline.train(
                "grpo", start, examples, folder, task=params.task, settings={"grpo": grpo}
            ).history
        results[f"{name}_no_signal"] = fmean(row["no_signal"] for row in history)
    workloads.report(results)
