"""One GRPO step, ours and stock TRL's. The last line is JSON; `ratio` compares seconds per sampled token."""

import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import workloads


def problems(args):
    examples = workloads.gsm8k(args, "train")
    wanted = examples[: args.prompts * (args.steps + 1)]
    # A long prompt is its question after others, different for each.
    return [
        replace(
            one, question=" ".join([*(e.question for e in examples[-(at + 1) * 30 :][: args.preamble]), one.question])
        )
        for at, one in enumerate(wanted)
    ]


def ours(args, observer=None):
    """`observer` is a trainer callback. It gets one more step, which is not timed."""
    from rewardline.records import metrics

    grpo = {"max_steps": args.steps + 1 + bool(observer), "learning_rate": 1e-6, "prompts_per_step": args.prompts}
    grpo |= {"group_size": args.group, "max_new_tokens": args.new_tokens}
    setup = workloads.our_setup(args, grpo=grpo, audit={"enabled": False})
    folder, started = Path(tempfile.mkdtemp()), time.perf_counter()
    run = workloads.our_grpo(setup, {"random": workloads.random_reward}, problems(args), [], folder)
    workloads.score_as_finished(run, args.silent_groups)
    clock, seconds = workloads.step_clock()
    for callback in filter(None, (clock, observer)):
        run.trainer.add_callback(callback)
    with closing(run.rubric):
        run.run(folder / "adapter")
    warm = metrics.read(folder / metrics.TRAINING)[1 : args.steps + 1]
    assert all(row["trained_share"] == 1 - args.silent_groups / args.prompts for row in warm)
    return {
        "s": fmean(seconds[1 : args.steps + 1]),
        "first_s": seconds[0],
        "startup_s": clock.began - started,
        "tokens": fmean(row["length"] for row in warm) * args.prompts * args.group,
        "sampling_s": fmean(row["seconds/sampling"] for row in warm),
        "gradient_s": fmean(row["seconds/gradient"] for row in warm),
        "rewards_and_records_s": fmean(row["seconds/rewards"] + row["seconds/records"] for row in warm),
        "logprob_gap": fmean(row["logprob_gap"] for row in warm),
    }


def stock(args):
    model, lora, options = workloads.stock_setup(args)
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from rewardline.tasks.gsm8k import Gsm8k

    sampling, skipped = [], min(1, args.stock_steps)

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            started = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            sampling.append((int(batch["completion_mask"].sum()), time.perf_counter() - started))
            return batch

    rows = args.prompts * args.group
    micro = min(rows, args.stock_batch or {"cpu": 8, "gpu": 32}[args.workload])
    config = GRPOConfig(
        **options,
        max_steps=args.stock_steps + 1,
        num_generations=args.group,
        max_completion_length=args.new_tokens,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=rows // micro,
        pad_to_multiple_of=None,
    )
    prompts = Dataset.from_list([{"prompt": Gsm8k().messages(example)} for example in problems(args)])
    clock, seconds = workloads.step_clock()
    Timed(model, workloads.random_reward, config, prompts, peft_config=lora, callbacks=[clock]).train()
    tokens, sampling_s = (fmean(column) for column in zip(*sampling[skipped:], strict=True))
    step = fmean(seconds[skipped:])
    return {
        "s": step,
        "first_s": seconds[0],
        "tokens": tokens,
        "sampling_s": sampling_s,
        "gradient_s": step - sampling_s,
    }


def arguments(words=None):
    parser = workloads.parser(__doc__)
    parser.add_argument("--prompts", type=int)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--new-tokens", type=int)
    parser.add_argument("--preamble", type=int, default=0, help="questions put before each; 12 give about 800 tokens")
    parser.add_argument("--steps", type=int, default=4, help="our warm steps, after the first")
    parser.add_argument("--silent-groups", type=int, default=0, help="groups without signal, on our side only")
    parser.add_argument("--stock-batch", type=int, help="rows per micro-batch of stock's gradient pass")
    parser.add_argument("--stock-steps", type=int, default=1, help="stock's warm steps; 0 times its first")
    args = parser.parse_args(words)
    args.prompts = args.prompts or {"cpu": 8, "gpu": 32}[args.workload]
    args.new_tokens = args.new_tokens or {"cpu": 192, "gpu": 256}[args.workload]
    return args


if __name__ == "__main__":
    workloads.report(workloads.per_token(workloads.compare(arguments(), {"ours": ours, "stock": stock})))
