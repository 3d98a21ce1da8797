"""Models, prompts and process handling that the benchmarks share."""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = {"vocab_size": 151936, "num_hidden_layers": 28, "tie_word_embeddings": True, "max_position_embeddings": 32768}
ARCHITECTURES = {
    # Random weights next to never stop, so completions run to the limit.
    "smollm2-135m": {
        "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    },
    "qwen3-0.6b": QWEN | {
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    },
    "qwen3-tiny": QWEN | {
        "model_type": "qwen3", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 2000,
    },
    "qwen2.5-1.5b": QWEN | {
        "model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960,
        "num_attention_heads": 12, "num_key_value_heads": 2,
    },
}  # fmt: skip


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--workload", choices=["cpu", "gpu"], default="cpu")
    options.add_argument("--model", help=f"a Hub name, a folder, or random weights: {', '.join(ARCHITECTURES)}")
    options.add_argument("--tokenizer", default=SMOL, help="for random weights")
    options.add_argument("--data", default=os.environ.get("REWARDLINE_GSM8K"), help="GSM8K's folder; default: the Hub")
    options.add_argument("--sides", default="ours,stock")
    options.add_argument("--stock-autocast", action=argparse.BooleanOptionalAction, default=True)
    options.add_argument("--compile", action=argparse.BooleanOptionalAction, help="runtime.compile, on our side")
    options.add_argument("--side", help=argparse.SUPPRESS)
    return options


def model_folder(args):
    name = args.model or {"cpu": SMOL, "gpu": "qwen3-0.6b"}[args.workload]
    if name not in ARCHITECTURES:
        return name
    folder = Path(tempfile.gettempdir(), f"rewardline-random-{name}")
    if not (folder / "tokenizer.json").exists():
        write_random_model(name, args.tokenizer, folder)
    return str(folder)


def write_random_model(name, tokenizer, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(**ARCHITECTURES[name])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def gsm8k(args, split):
    from rewardline.config.schema import Data
    from rewardline.tasks.gsm8k import Gsm8k
    from rewardline.tasks.source import read_source

    beside = Path(__file__).resolve().parents[2] / "shared" / "gsm8k"
    return read_source(Gsm8k(), Data(source=args.data or (str(beside) if beside.is_dir() else "openai/gsm8k")))[split]


def random_reward(completions, **_):
    """Every group carries signal, and the gradient pass can skip nothing."""
    return [random.random() for _ in completions]


def peak_gb():
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare(args, sides):
    """Run each side in a process of its own, one after the other, so that each has its own peak memory."""
    if args.side:
        print(json.dumps(sides[args.side](args) | {"peak_gb": peak_gb()}))
        sys.exit()
    results = {}
    for side in args.sides.split(","):
        output = subprocess.run([sys.executable, *sys.argv, "--side", side], stdout=subprocess.PIPE, check=True).stdout
        results |= {f"{side}_{name}": value for name, value in json.loads(output.splitlines()[-1]).items()}
    return results


def per_token(results):
    """The two sides sample different numbers of tokens."""
    if not {"ours_s", "stock_s"} <= results.keys():
        return results
    return results | {
        "ratio": results["stock_s"] / results["stock_tokens"] / (results["ours_s"] / results["ours_tokens"])
    }


def report(results):
    print(json.dumps({name: round(value, 3) for name, value in results.items()}))


def stock_setup(args):
    """The best stock settings found: bf16 weights, no activation checkpointing, no cuDNN attention."""
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    import rewardline  # noqa: F401  (switches telemetry off)

    torch.backends.cuda.enable_cudnn_sdp(False)
    device = "cuda" if args.workload == "gpu" else "cpu"
    model = AutoModelForCausalLM.from_pretrained(model_folder(args), dtype=torch.bfloat16).to(device)
    options = {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": device == "cpu",
        "bf16": args.stock_autocast,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), options


def our_setup(args, train=True, **settings):
    from rewardline.card import Card
    from rewardline.config.loading import validate
    from rewardline.policy.chat import Chat
    from rewardline.policy.model import load_policy
    from rewardline.rollout.toolbox import Toolbox
    from rewardline.tasks.registry import load_task

    runtime = {"device": "cuda" if args.workload == "gpu" else "cpu", "precision": "bf16", "compile": args.compile}
    runtime |= settings.get("runtime", {})
    params = validate(settings | {"model": {"name": model_folder(args)}, "runtime": runtime})
    task = load_task(params.task, params.prompt)
    toolbox = Toolbox(params.turns, task)
    chat = Chat(params.model, toolbox.schemas)
    policy = load_policy(params.model, chat, params.runtime, train=params.lora if train else None)
    card = Card(model=params.model, task=params.task, prompt=params.prompt, turns=params.turns)
    return params, task, toolbox, policy, card


def our_grpo(setup, rewards, examples, validation, folder):
    """A run of `our_setup`'s policy. It goes on from any checkpoint in `folder`."""
    from rewardline.rewards.rubric import Rewards
    from rewardline.training.grpo import GrpoJob, GrpoRun
    from rewardline.training.rewarding import audited_rubric

    params, task, toolbox, policy, card = setup
    rubric = audited_rubric(Rewards.from_settings(rewards), params, task, examples, policy.chat.encode, folder)
    return GrpoRun(GrpoJob(params, policy, task, toolbox, examples, validation, rubric, card, folder))


def score_as_finished(run, silent_groups=0):
    """Completions that are cut off leave a group without signal. Here only the first `silent_groups` may be."""
    score = run.rubric.score

    def score_all(groups, step):
        reasons = ["length" if at < silent_groups else "stop" for at in range(len(groups))]
        return score(
            [[replace(one, stop_reason=reasons[at]) for one in group] for at, group in enumerate(groups)], step
        )

    run.rubric.score = score_all


def step_clock():
    """A trainer callback, and the list to which it adds each step's seconds."""
    import time

    import torch
    from transformers import TrainerCallback

    seconds = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.began = self.last = time.perf_counter()

        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.last)
            self.last = time.perf_counter()

    return Clock(), seconds
