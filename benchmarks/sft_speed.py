"""SFT examples per second, ours and stock `SFTTrainer`'s, on the same tokens. The last line is JSON."""

import tempfile
from pathlib import Path

import workloads

WARM_UP = 2


def examples(args):
    return workloads.gsm8k(args, "train")[: args.batch * (args.steps + WARM_UP)]


def ours(args):
    from rewardline.records import metrics
    from rewardline.rollout.demonstrations import sft_row, tokenize
    from rewardline.training.sft import train_sft

    params, task, toolbox, policy, card = workloads.our_setup(args, sft={"batch_size": args.batch})
    folder = Path(tempfile.mkdtemp())
    rows = [sft_row(one, task, policy.chat, toolbox) for one in examples(args)]
    train_sft(policy, tokenize(rows, policy.chat), params, card, folder)
    times = [row["time"] for row in metrics.read(folder / metrics.TRAINING)]
    return {"examples_per_s": args.batch * args.steps / (times[-1] - times[WARM_UP - 1])}


def stock(args):
    model, lora, options = workloads.stock_setup(args)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from rewardline.tasks.gsm8k import Gsm8k

    task = Gsm8k()
    rows = [
        {"prompt": task.messages(one), "completion": [{"role": "assistant", "content": task.completion(one)}]}
        for one in examples(args)
    ]
    micro = args.stock_batch or {"cpu": 8, "gpu": args.batch}[args.workload]
    config = SFTConfig(
        **options,
        num_train_epochs=1,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=args.batch // micro,
    )
    clock, seconds = workloads.step_clock()
    SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[clock]).train()
    return {"examples_per_s": args.batch * args.steps / sum(seconds[WARM_UP:])}


def arguments(words=None):
    parser = workloads.parser(__doc__)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--stock-batch", type=int, help="rows per micro-batch of stock")
    args = parser.parse_args(words)
    args.batch = args.batch or {"cpu": 16, "gpu": 32}[args.workload]
    return args


if __name__ == "__main__":
    results = workloads.compare(arguments(), {"ours": ours, "stock": stock})
    if {"ours_peak_gb", "stock_peak_gb"} <= results.keys():
        results["ratio"] = results["ours_examples_per_s"] / results["stock_examples_per_s"]
    workloads.report(results)
