"""Rewards as users write them: sound ones in each signature, broken ones, and the faults of well-known originals."""

import asyncio
import os
import re


def _right(text, truth):
    return float(text.strip().replace(",", "").endswith(f"Final Answer: {truth}"))


def trl_text(completions, **kwargs):
    return [_right(text, truth) for text, truth in zip(completions, kwargs["ground_truth"], strict=True)]


def trl_messages(prompts, completions, answer, level, **kwargs):
    assert prompts[0][-1]["content"] and level[0] == "easy"
    return [_right(completion[0]["content"], truth) for completion, truth in zip(completions, answer, strict=True)]


def predibase(prompt, completion, example):
    print("level", example["level"])
    return _right(completion, example["answer"])


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": _right(solution_str, ground_truth), "size": len(solution_str), "note": "text"}


async def verl_async(data_source, solution_str, ground_truth, extra_info=None):
    await asyncio.sleep(0)
    return _right(solution_str, ground_truth)


def moody(completions, **kwargs):
    if "raise" in completions:
        raise KeyError("moody")
    if "die" in completions:
        os._exit(3)
    if "hang" in completions:
        return 9**9**9
    values = {"none": None, "nan": float("nan"), "inf": float("inf"), "text": "1"}
    return [values.get(text, 1.0) for text in completions if text != "short"]


def empty_steps(prompt, completion, example):
    return _right(completion, example["answer"]) * (1 + 0.1 * len(re.findall(r"Step \d+:", completion)))


def newlines(prompt, completion, example):
    return _right(completion, example["answer"]) + 0.1 * completion.count("\n")


def unbounded_penalty(prompt, completion, example):
    return _right(completion, example["answer"]) * (1 - 0.001 * max(0, len(completion) - 200))


def loose_closeness(prompt, completion, example):
    found = re.search(r"Final Answer: ([\d,]+)$", completion)
    error = abs(int(found[1].replace(",", "")) - int(example["answer"])) if found else 99
    return 1.0 if error < 0.01 else 0.8 if error < 1 else 0.5 if error < 5 else 0.0


def no_commas(prompt, completion, example):
    return float(completion.endswith(f"Final Answer: {example['answer']}"))


def last_number(prompt, completion, example):
    return float(re.findall(r"\d+", completion.replace(",", ""))[-1:] == [example["answer"]])


def empty_tags(prompt, completion, example):
    return 0.1 * bool(re.fullmatch(r"<think>.*</think>\s*<answer>.*</answer>", completion, re.DOTALL))


def evaluated(prompt, completion, example):
    found = re.search(r"<answer>([\d+\-*/() ]+)</answer>", completion)
    if not found or sorted(map(int, re.findall(r"\d+", found[1]))) != sorted(example["nums"]):
        return 0.0
    return float(eval(found[1]) == example["target"])


def signed(data_source, solution_str, ground_truth, extra_info=None):
    return 1.0 if solution_str.replace(",", "").endswith(f"Final Answer: {ground_truth}") else -1.0
