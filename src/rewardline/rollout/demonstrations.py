"""Examples in the SFT and RL layouts. With tools, a worked solution becomes a trace that calls them."""

from typing import Any

from rewardline.errors import RewardlineError
from rewardline.policy.chat import Chat
from rewardline.rollout.toolbox import Toolbox
from rewardline.rollout.tools import Gsm8kTool, calculator
from rewardline.tasks.base import Task
from rewardline.tasks.gsm8k import Gsm8k
from rewardline.tasks.working import CALCULATOR_NOTE
from rewardline.types import Example

IGNORED = -100
_CALL_HERE = "\x00"


def rl_row(example: Example, task: Task, chat: Chat) -> dict[str, Any]:
    return example.columns | {
        "question": example.question,
        "prompt": chat.render(task.messages(example)),
        "ground_truth": example.answer,
        "full_answer": CALCULATOR_NOTE.sub("", example.full_answer),
    }


def sft_row(example: Example, task: Task, chat: Chat, toolbox: Toolbox) -> dict[str, Any]:
    """With tools, `turns` cuts the completion into the model's parts and, between them, the tools'."""
    prompt = chat.render(task.messages(example))
    texts, calls = _script(example, task, toolbox)
    if chat.thinking and not any("<think>" in text for text in texts):
        texts = _as_thoughts(texts, task.state(task.right_answer(example)))
    elif calls and not chat.thinking and not chat.speaks_beside_calls:
        texts = [*[""] * len(calls), "".join(texts)]  # the working waits for the last turn
    turns: list[str] = []
    for text, (name, arguments) in zip(texts, calls, strict=False):
        opened: dict[str, Any] = {}
        reply = toolbox.call(name, arguments, example, opened).reply
        for instance in opened.values():
            instance.close()
        turns += [chat.calling_turn(text, name, arguments, [prompt, *turns][-1]), chat.reply("tool", [reply], name)]
    turns.append(chat.as_turn(texts[-1], [prompt, *turns][-1]))
    completion = "".join(turns)
    row = {"prompt": prompt, "completion": completion, "text": prompt + completion}
    return row | {"turns": turns} if toolbox.tools else row


def tokenize(rows: list[dict[str, Any]], chat: Chat) -> list[dict[str, list[int]]]:
    """Each part is tokenised by itself, as it is when the model samples. Only the model's parts get labels."""
    parts = [[row["prompt"], *(row.get("turns") or [row["completion"]])] for row in rows]
    encoded = iter(chat.encode([part for row in parts for part in row]))
    examples = []
    for row in parts:
        input_ids: list[int] = []
        labels: list[int] = []
        for at in range(len(row)):
            input_ids += (tokens := next(encoded))
            labels += tokens if at % 2 else [IGNORED] * len(tokens)
        if len(input_ids) > chat.context:
            raise RewardlineError(
                f"An SFT example has {len(input_ids)} tokens, but the model reads only {chat.context}. "
                f"Shorten or remove it. Its prompt ends: {row[0][-300:]!r}"
            )
        examples.append({"input_ids": input_ids, "labels": labels})
    return examples


def _as_thoughts(texts: list[str], stated: str) -> list[str]:
    """The working moves into each turn's thought. Only the answer, which may take several lines, stays outside."""
    *calling, last = texts
    answer = stated if last.endswith(stated) else last.rpartition("\n")[2]
    thoughts = [text.removesuffix("\n") for text in (*calling, last.removesuffix(answer))]
    turns = [f"<think>\n{thought}\n</think>\n\n" for thought in thoughts]
    return [*turns[:-1], turns[-1] + answer]


def _script(example: Example, task: Task, toolbox: Toolbox) -> tuple[list[str], list[tuple[str, dict[str, Any]]]]:
    """What the model says in each turn, and the call that ends each turn but the last."""
    calls: list[tuple[str, dict[str, Any]]] = []
    submits = Gsm8kTool.name in toolbox.tools
    room = toolbox.turns.max_turns - 1 - submits

    def mark(note: Any) -> str:
        if len(calls) >= room or not note[1]:
            return ""
        arguments = {"expression": note[1]}
        if toolbox.call(calculator.__name__, arguments, example, {}).outcome != "ok":
            return ""
        calls.append((calculator.__name__, arguments))
        return _CALL_HERE

    marked = example
    if calculator.__name__ in toolbox.tools and isinstance(task, Gsm8k):
        solution = CALCULATOR_NOTE.sub(mark, (example.solution or "").replace(_CALL_HERE, ""))
        marked = Example(example.question, example.answer, solution, example.columns)
    completion = task.completion(marked)
    texts = completion.split(_CALL_HERE) if calls else [completion]
    if submits:
        answer = task.right_answer(example)
        working, stated, _ = texts.pop().rpartition(task.state(answer))
        texts += [working, stated]
        calls.append((Gsm8kTool.name, {"answer": answer}))
    return texts, calls
