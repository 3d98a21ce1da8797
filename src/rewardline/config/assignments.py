"""What `KEY=VALUE` on a command line means: the place that the key names, and the value that the text stands for."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from rewardline.config import yaml_text
from rewardline.config.schema import Params
from rewardline.errors import RewardlineError

_VERBATIM = ("prompt.answer_marker", "prompt.system")
_REWARD = re.compile(r"([^:]+:\w+)(?:\.(.+))?")
_QUOTED = re.compile(r"""\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')\s*""", re.DOTALL)
_BARE_WORD = re.compile(r"\s*[\w.+-]+\s*")


def key_path(key: str) -> list[str]:
    """The sections that a dotted key leads through. The dots in a reward's `file.py:function` part nothing."""
    in_rewards = key.startswith("rewards.") and not key.startswith("rewards.py:")
    reward = _REWARD.fullmatch(key.removeprefix("rewards.") if in_rewards else key)
    names_a_file = reward and ".py:" in key and (key.count(".", 0, key.index(":")) == 1 or not key.startswith("user."))
    if reward and (in_rewards or names_a_file):
        path = ["rewards", reward[1], *(reward[2].split(".") if reward[2] else [])]
    elif ":" in key and not key.startswith("user."):
        raise RewardlineError(f"{key} is not a setting. Set a reward of yours as rewards.FILE.py:FUNCTION=WEIGHT.")
    else:
        path = key.split(".")
    if not all(path):
        raise RewardlineError(f"{key!r} is not a setting: a name is missing beside a dot.")
    return path


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not (key := key.strip()):
            raise RewardlineError(f"Write a setting as KEY=VALUE, such as grpo.max_steps=50, not {assignment!r}.")
        settings[key] = text if key in _VERBATIM and text not in ("", "null") else _value(key, text)
    return settings


def parse_grid(entries: Iterable[str]) -> dict[str, list[Any]]:
    """Each key's values. A comma inside quotes or brackets belongs to its value."""
    axes = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        values = [_value(key.strip(), part.strip()) for part in _between_commas(text) if part.strip()]
        if not values or not key.strip():
            raise RewardlineError(f"Write a grid as KEY=A,B, such as grpo.learning_rate=1e-5,3e-5, not {entry!r}.")
        axes[key.strip()] = values
    return axes


def _value(key: str, text: str) -> Any:
    """Where a setting may hold text, what only happens to look like YAML is kept as it was typed."""
    is_text, is_free = _takes_only_text(key), key.startswith("user.")
    try:
        value = yaml_text.parse(text, f"The value of {key}", dates_as_text=True)
    except yaml_text.InvalidYamlError:
        if is_text or is_free:
            return text
        raise
    if not (is_text or is_free) or _QUOTED.fullmatch(text):
        return value
    if text.strip().lower() in ("", "~", "null"):
        return value
    if is_free and isinstance(value, int | float) and _BARE_WORD.fullmatch(text):
        return value
    is_list = isinstance(value, list) and text.lstrip().startswith("[") and text.rstrip().endswith("]")
    is_mapping = isinstance(value, dict) and text.lstrip().startswith("{") and text.rstrip().endswith("}")
    is_placeholder = is_mapping and value and ":" not in text  # such as {question}
    return value if is_free and (is_list or is_mapping) and not is_placeholder else text


def _takes_only_text(key: str) -> bool:
    annotation: Any = Params
    for name in key.split("."):
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif isinstance(annotation, type) and issubclass(annotation, BaseModel) and name in annotation.model_fields:
            annotation = annotation.model_fields[name].annotation
        else:
            return False
    return _is_text(annotation)


def _is_text(annotation: Any) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_text(parts[0])
    if type(None) in parts:
        return all(_is_text(part) for part in parts if part is not type(None))
    return annotation is str or origin is Literal


def _between_commas(text: str) -> list[str]:
    parts = []
    start = at = depth = 0
    while at < len(text):
        begins_a_value = at == start or (depth > 0 and text[at - 1] in "[{,:")
        if begins_a_value and (quotation := _QUOTED.match(text, at)):
            at = quotation.end()
            continue
        if text[at] in "[{":
            depth += 1
        elif text[at] in "]}":
            depth = max(0, depth - 1)
        elif text[at] == "," and not depth:
            parts.append(text[start:at])
            start = at + 1
        at += 1
    if depth and "," in text[start:]:
        raise RewardlineError(f"A bracket in {text[start:][:80]!r} is not closed. Put quotes around that value.")
    return [*parts, text[start:]]
