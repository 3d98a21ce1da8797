"""What GRPO's time would have bought as further SFT. Run it in a finished workspace; the last line is JSON."""

import tempfile

import workloads

import rewardline
from rewardline import layout
from rewardline.config.loading import load_params
from rewardline.evaluation.statistics import paired
from rewardline.records import evaluations, metrics
from rewardline.records.examples import read_examples
from rewardline.tasks.identity import sample_examples

if __name__ == "__main__":
    params = load_params()
    sft, grpo = (metrics.read(layout.RECORDS / stage / metrics.TRAINING) for stage in ("sft", "grpo"))
    seconds = sum(row["seconds/sampling"] + row["seconds/gradient"] for row in grpo)
    per_step = (sft[-1]["time"] - sft[1]["time"]) / (len(sft) - 2)
    train, test = (read_examples(layout.SPLITS / f"{split}.jsonl") for split in ("train", "test"))
    settings = params.sft.model_dump(exclude_defaults=True, exclude={"max_samples", "min_accuracy"})
    count = round(seconds / per_step * params.sft.batch_size)
    seen = {example.id for example in sample_examples(train, params.sft.max_samples)}
    train = sorted(train, key=lambda example: example.id in seen)[:count]  # those that the warm start left come first
    settings["epochs"] = count / len(train)
    with tempfile.TemporaryDirectory() as folder:
        start, limit = layout.ADAPTERS / "sft", {"evaluate.max_new_tokens": params.evaluate.max_new_tokens}
        history = rewardline.train("sft", start, train, folder, task=params.task, settings={"sft": settings}).history
        answers = rewardline.evaluate(folder, sample_examples(test, params.evaluate.max_samples), params.task, limit)
    outcomes = {row["example_id"]: row["correct"] for row in answers.test}
    results = {"grpo_s": seconds, "sft_s": history[-1]["time"] - history[0]["time"], "examples": count}
    results |= {name: answers.figures[name] for name in ("accuracy", "accuracy_low", "accuracy_high")}
    pair = paired(outcomes, evaluations.outcomes(layout.EVALUATIONS / "grpo", "test"))
    workloads.report(results | {"vs_grpo": pair.difference, "vs_grpo_low": pair.low, "vs_grpo_high": pair.high})
