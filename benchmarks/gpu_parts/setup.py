"""The machine, and stand-ins for a model and for GSM8K."""

import json
import os
import platform
import random
from importlib import metadata

import torch
import workloads

from rewardline.engine import hardware
from rewardline.errors import RewardlineError
from rewardline.pipeline import smoke
from rewardline.records.examples import write_rows

PACKAGES = ("torch", "triton", "transformers", "trl", "peft")


def prepare(box, findings):
    _describe_machine(box, findings)
    _make_inputs(box, findings)


def _describe_machine(box, findings):
    found = hardware.detect(box.size("auto", "cpu"))
    if box.is_gpu and not found.is_gpu:
        raise RewardlineError("There is no GPU, so nothing was checked. --cpu rehearses the check on the CPU.")
    findings.add(device=found.name, cores=len(os.sched_getaffinity(0)), memory_gb=found.free_bytes() / hardware.GIB)
    findings.add(python=platform.python_version(), cuda=torch.version.cuda)
    for name in PACKAGES:
        if name != "triton" or box.is_gpu:
            findings.add(**{name: metadata.version(name)})


def _make_inputs(box, findings):
    rng = random.Random(0)
    splits = {"train": box.size(1200, 80), "test": box.size(1319, 16)}
    texts = []
    for split, count in splits.items():
        # GSM8K's questions have about 60 tokens, and its longest over 200.
        rows = [_problem(rng, 20 if at % 50 == 7 else rng.randint(1, 4)) for at in range(count)]
        write_rows(box.data / f"{split}.jsonl", rows)
        texts += [text for row in rows for text in row.values()]
    name, tokenizer = box.size("qwen3-0.6b", "qwen3-tiny"), box.folder / "tokenizer"
    smoke.write_model(tokenizer, texts)
    _fill_vocabulary(tokenizer / "tokenizer.json", workloads.ARCHITECTURES[name]["vocab_size"])
    workloads.write_random_model(name, tokenizer, box.model)
    findings.add(model=name, **splits)


def _problem(rng, events):
    name, things, total = rng.choice(smoke.NAMES), rng.choice(smoke.THINGS), rng.randint(2, 99)
    story, working = [f"{name} has {total} {things}."], []
    for _ in range(events):
        more = rng.randint(2, 99)
        story.append(f"Then {rng.choice(smoke.NAMES)} brings {more} more {things} to the table.")
        working.append(f"That makes {total} + {more} = {total + more} {things}.")
        total += more
    question = " ".join([*story, f"How many {things} are there now?"])
    return {"question": question, "answer": "\n".join([*working, f"#### {total}"])}


def _fill_vocabulary(file, size):
    """Random weights write any token. Each needs a text, or decoding and grading would cost nothing."""
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{number:x}_": number for number in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))
