"""From a row in any known layout (raw, SFT, RL, verl, Countdown) to an example."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError
from rewardline.tasks import puzzles, tables
from rewardline.tasks.gsm8k import OWN_INSTRUCTION
from rewardline.types import Example

WANTED = "question and answer (or nums and target); map other names with data.columns"
QUESTIONS = ("question", "prompt")
ANSWERS = ("ground_truth", "answer", "reward_model", "completion")
_USED = {*QUESTIONS, *ANSWERS, "solution", "full_answer", "text", "nums", "target"}
_USER_TURN = re.compile(
    r"(?:<\|im_start\|>user\n|user<\|end_header_id\|>\n\n|<start_of_turn>user\n|<\|user\|>\n|\[INST\] ?)"
    r"(.*?)(?:<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<\|end\|>|</s>|\[/INST\]|\Z)",
    re.DOTALL,
)
_END_TOKENS = re.compile(r"(?:<\|\w+\|>|</s>|<end_of_turn>)\s*$")
_FINAL = re.compile(r"(?s)(.*)(?:####|^Final Answer:)(.*)", re.MULTILINE)
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_STEP_LABEL = re.compile(r"(?m)^Step \d+: ?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([, \u00a0\u202f'’])\d{3}(?:\1\d{3})*)(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|-?0,\d+|-?\d{1,3}(?:\.\d{3})+,\d+|-?\d{1,3}(?:\.\d{3}){2,}")


def read_examples(path: Path, columns: Mapping[Any, str] | None = None) -> list[Example]:
    renames = _renames(columns)
    rows = tables.read_rows(path, lambda keys: _is_header({renames.get(key, key) for key in keys}), WANTED)
    examples = to_examples(rows, columns)
    if not examples:
        raise RewardlineError(f"{path} holds no examples.")
    return examples


def to_examples(rows: Iterable[tables.Placed], columns: Mapping[Any, str] | None = None) -> list[Example]:
    renames, examples = _renames(columns), []
    for place, row in rows:
        try:
            examples.append(_example(row, renames))
        except ValueError as error:
            raise RewardlineError(f"{place}: {error}.") from None
    return examples


def parse_nums(value: Any) -> list[int]:
    parts = re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not parts:
        raise ValueError(f"nums must be a list of numbers, not {str(value)[:40]!r}")
    return [parse_whole(part, "each of nums") for part in parts]


def parse_whole(value: Any, name: str) -> int:
    if not re.fullmatch(r"-?\d{1,18}", text := clean_answer(value)):
        raise ValueError(f"{name} must be a whole number, not {text[:40]!r}")
    return int(text)


def clean_answer(value: Any) -> str:
    """`1,200` as `1200` and `7.0` as `7`. Any other text stays as it is."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    text = format(Decimal(str(value)), "f") if isinstance(value, float) else str(value).strip()
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return re.sub(r"^(-?\d+)\.0{1,2}$", r"\1", re.sub(r"^−(?=\d)", "-", text))


def _renames(columns: Mapping[Any, str] | None) -> dict[str, str]:
    return {tables.key(theirs): ours for ours, theirs in (columns or {}).items()}


def _is_header(keys: set[str]) -> bool:
    return {"nums", "target"} <= keys or (not keys.isdisjoint(QUESTIONS) and not keys.isdisjoint(ANSWERS))


def _example(row: tables.Row, renames: dict[str, str]) -> Example:
    named = {tables.key(name): cell for name, cell in row.items()}
    if missing := renames.keys() - named.keys():
        raise ValueError(f"data.columns names {', '.join(sorted(missing))}, but the row has {', '.join(row)}")
    cells = {name: cell for name, cell in named.items() if name not in renames}
    cells |= {ours: named[theirs] for theirs, ours in renames.items()}
    if not _is_header(set(cells)):
        raise ValueError(f"the row has {', '.join(map(str, row)) or 'no fields'}, but needs {WANTED}")
    is_puzzle = {"nums", "target"} <= cells.keys()
    # A column is spent only if this layout reads it; the rest reach the rewards.
    spent = (_USED if is_puzzle else _USED - {"nums", "target"}) - (set() if "completion" in cells else {"text"})
    extra = {name: cell for name, cell in row.items() if tables.key(name) not in spent | renames.keys()}
    extra = json.loads(json.dumps(extra, default=str)) if extra else extra
    if is_puzzle:
        asked = puzzles.puzzle(parse_nums(cells["nums"]), parse_whole(cells["target"], "target"))
        return Example(asked.question, asked.answer, columns=extra | asked.columns)

    info = cells["extra_info"] if isinstance(cells.get("extra_info"), dict) else {}
    question = cells.get("question") or info.get("question") or _user_text(cells.get("prompt"), extra)
    if not isinstance(question, str | int | float) or not str(question).strip():
        raise ValueError("the question is empty or is not text")
    given = cells["answer"] if "answer" in renames.values() else next(cells[name] for name in ANSWERS if name in cells)
    if "reward_model" in cells and isinstance(given, dict):
        given = given.get("ground_truth")
    solution, answer = _split(given)
    for worked in (cells.get("full_answer"), info.get("answer"), cells.get("answer"), cells.get("completion")):
        solution = solution or _split(worked)[0]
    if isinstance(cells.get("solution"), str):
        solution = _split(cells["solution"])[0] or cells["solution"].strip() or solution
    if not answer:
        raise ValueError("the answer is empty")
    if _DECIMAL_COMMA.fullmatch(answer):
        raise ValueError(f"the answer {answer!r} is ambiguous; write decimals with a point, and lists with a space")
    if _HALF_A_CHARACTER.search(f"{question}{answer}{solution}"):
        raise ValueError("the text is not valid Unicode")
    return Example(str(question).strip(), answer, solution or None, extra)


def _split(value: Any) -> tuple[str, str]:
    """A worked solution's steps, and its answer."""
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        value = value[-1].get("content")
    if not isinstance(value, str):
        return "", clean_answer(value)
    text = _END_TOKENS.sub("", value).replace("\r\n", "\n")
    steps, answer = final.groups() if (final := _FINAL.match(text)) else ("", text)
    return _STEP_LABEL.sub("", steps).strip(), clean_answer(answer)


def _user_text(prompt: Any, extra: dict[str, Any]) -> Any:
    """The question inside chat messages, or inside a prompt that a chat template has rendered."""
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        by_role = {message.get("role"): message.get("content") for message in prompt}
        if len(by_role) < len(prompt) or not by_role.keys() <= {"system", "user"}:
            raise ValueError("the prompt must be one user message, with at most one system message")
        if "system" in by_role:
            extra["system"] = by_role["system"]
        return by_role.get("user")
    if isinstance(prompt, str):
        return OWN_INSTRUCTION.sub("", [prompt, *_USER_TURN.findall(prompt)][-1])
    return prompt
