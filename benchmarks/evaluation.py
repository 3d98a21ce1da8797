"""Greedy answers to GSM8K's test problems: ours, and batched `generate` on merged weights. The last line is JSON.

Our time includes the start-up check and loading compiled code. `--shots 5` is the check of the published figure.
"""

import time

import workloads


def ours(args):
    from rewardline.evaluation.arms import Arm
    from rewardline.evaluation.scores import summarise
    from rewardline.rollout.episodes import Roller

    _, task, toolbox, policy, _ = workloads.our_setup(args, train=False)
    shots = workloads.gsm8k(args, "train")[: args.shots]
    asked = [(example, "own") for example in workloads.gsm8k(args, "test")[: args.problems]]
    started = time.perf_counter()
    rows = Arm("cot", Roller.alone(policy, task, toolbox), args.new_tokens, "cot", shots).answer(asked)
    seconds, figures = time.perf_counter() - started, summarise(rows)
    shown = ("accuracy", "accuracy_low", "accuracy_high", "strict_accuracy", "truncated")
    return {"s": seconds, "tokens": sum(row["tokens"] for row in rows)} | {name: figures[name] for name in shown}


def stock(args):
    model, _, _ = workloads.stock_setup(args)
    from transformers import AutoTokenizer

    from rewardline.tasks.gsm8k import Gsm8k

    tokenizer = AutoTokenizer.from_pretrained(workloads.model_folder(args), padding_side="left")
    problems = sorted(workloads.gsm8k(args, "test")[: args.problems], key=lambda example: len(example.question))
    size, tokens, started = args.stock_batch or {"cpu": 64, "gpu": 512}[args.workload], 0, time.perf_counter()
    for at in range(0, len(problems), size):
        messages = [Gsm8k().messages(example, "cot") for example in problems[at : at + size]]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        stop = tokenizer.eos_token_id
        output = model.generate(
            **inputs, max_new_tokens=args.new_tokens, do_sample=False, eos_token_id=stop, pad_token_id=stop
        )
        tokens += int(((output[:, inputs.input_ids.shape[1] :] != stop).sum(1) + 1).clamp(max=args.new_tokens).sum())
    return {"s": time.perf_counter() - started, "tokens": tokens}


def arguments(words=None):
    parser = workloads.parser(__doc__)
    parser.add_argument("--problems", type=int, default=1319)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--shots", type=int, default=0, help="for our side only")
    parser.add_argument("--stock-batch", type=int)
    return parser.parse_args(words)


if __name__ == "__main__":
    workloads.report(workloads.per_token(workloads.compare(arguments(), {"ours": ours, "stock": stock})))
