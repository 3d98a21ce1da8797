"""Sampling episodes that call the calculator: ours, and stock TRL's tool loop. The last line is JSON.

Both sides run the model for every token, and are then made to say GSM8K's solutions, so their episodes are the same.
TRL cannot call tools through SmolLM2's template, so both use Qwen2.5's.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

import workloads

MOST_TURNS, NEW_TOKENS = 10, 1024


def with_tool_template(args):
    import trl
    from huggingface_hub import snapshot_download

    source = workloads.model_folder(args)
    source = source if Path(source).exists() else snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    args.model = shutil.copytree(source, Path(tempfile.mkdtemp(), "model"))
    shutil.copy(Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja", args.model / "chat_template.jinja")
    args.model = str(args.model)


def scripts(args, tokenizer):
    """For each problem, the tokens of each of the model's turns."""
    from rewardline.tasks.working import CALCULATOR_NOTE

    found = []
    for example in workloads.gsm8k(args, "train")[: args.prompts]:
        parts = CALCULATOR_NOTE.split(example.solution)
        calls = [json.dumps({"name": "calculator", "arguments": {"expression": one}}) for one in parts[1::3]]
        turns = [f"{text}\n<tool_call>\n{call}\n</tool_call>" for text, call in zip(parts[::3], calls, strict=False)]
        turns.append(f"{parts[-1]}\nFinal Answer: {example.answer}")
        found.append((example, [tokenizer.encode(turn + tokenizer.eos_token) for turn in turns]))
    return found


def ours(args):
    from rewardline.rollout.episodes import Roller
    from rewardline.sampling.base import Continuation

    with_tool_template(args)
    _, task, toolbox, policy, _ = workloads.our_setup(args, turns={"tools": ["calculator"], "max_turns": MOST_TURNS})
    examples, turns = zip(*scripts(args, policy.chat.tokenizer), strict=True)
    roller = Roller.alone(policy, task, toolbox)
    demand = roller.demand(roller.prompts(examples), args.prompts, args.group, NEW_TOKENS)
    roller.prepare(demand, "")
    said, append = [[token for turn in one for token in turn] for one in turns], Continuation.append
    Continuation.append = lambda row, _, *rest: append(row, said[row.seed[1]][sum(row.sampled)], *rest)
    started = time.perf_counter()
    roller.prepare(demand, "")
    played = [episode for group in roller.run(examples, demand, 1.0) for episode in group]
    return {
        "s": time.perf_counter() - started,
        "tokens": sum(e.length for e in played),
        "calls": sum(len(e.calls) for e in played),
    }


def stock(args):
    with_tool_template(args)
    model, lora, options = workloads.stock_setup(args)
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from rewardline.rollout import tools
    from rewardline.tasks.gsm8k import Gsm8k

    calls = []

    def calculator(expression: str) -> str:
        """Calculate exactly with + - * / and parentheses.

        Args:
            expression: What to calculate.
        """
        calls.append(expression)
        return tools.calculator(expression)

    config = GRPOConfig(
        **options,
        num_generations=args.group,
        per_device_train_batch_size=args.prompts * args.group,
        max_completion_length=NEW_TOKENS,
        pad_to_multiple_of=None,
    )
    trainer = GRPOTrainer(
        model,
        workloads.random_reward,
        config,
        Dataset.from_dict({"prompt": [[{"role": "user", "content": ""}]]}),
        peft_config=lora,
        tools=[calculator],
    )
    tokenizer, generate = trainer.processing_class, model.generate
    known = scripts(args, tokenizer)

    def scripted(input_ids, **rest):
        texts = tokenizer.batch_decode(input_ids)
        turns = [
            next(one for example, one in known if example.question in text)[text.count("<tool_response>")]
            for text in texts
        ]

        def force(ids, scores):
            at = ids.shape[1] - input_ids.shape[1]
            tokens = torch.tensor([[turn[min(at, len(turn) - 1)]] for turn in turns], device=scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

        return generate(input_ids=input_ids, logits_processor=[force], **rest)

    model.generate = scripted
    prompts = [Gsm8k().messages(example) for example, _ in known for _ in range(args.group)]
    trainer._sync_tool_dicts, trainer._async_tool_dicts = (
        [{"calculator": calculator}] * len(prompts),
        [{}] * len(prompts),
    )
    trainer.model.train()
    started = time.perf_counter()
    masks = trainer._generate(prompts)[2]
    return {"s": time.perf_counter() - started, "tokens": sum(map(sum, masks)), "calls": len(calls)}


if __name__ == "__main__":
    parser = workloads.parser(__doc__)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group", type=int, default=8)
    workloads.report(workloads.per_token(workloads.compare(parser.parse_args(), {"ours": ours, "stock": stock})))
