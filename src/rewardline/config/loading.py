"""Reading, checking and editing `params.yaml`."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from rewardline.config.rewards import RewardsOnly, RewardSpec
from rewardline.config.schema import Params
from rewardline.errors import RewardlineError, suggest

MOST_BYTES = 2**20
M = TypeVar("M", bound=BaseModel)


def load_params(path: Path = Path("params.yaml")) -> Params:
    return validate(_parse(_read(path), path, "safe"), str(path))


def validate(settings: Any, origin: str = "the settings") -> Params:
    return _checked(Params, settings, origin)


def validate_rewards(rewards: Any) -> dict[str, RewardSpec]:
    """The `rewards` section by itself, without the checks that look at the other sections."""
    return _checked(RewardsOnly, {"rewards": rewards}, "the rewards").rewards


def _checked(model: type[M], settings: Any, origin: str) -> M:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise RewardlineError(f"Fix {origin}:\n" + "\n".join(f"  {line}" for line in problems)) from None


def with_settings(path: Path, settings: Mapping[str, Any]) -> str:
    """The file's text with dotted keys set and its comments kept. The result is checked; the file is not touched."""
    document = _parse(_read(path), path, "rt")
    for key, value in settings.items():
        assign(document, key, value)
    text = io.StringIO()
    YAML().dump(document, text)
    validate(_parse(text.getvalue(), path, "safe"), str(path))
    return text.getvalue()


def assign(document: Any, key: str, value: Any) -> None:
    *sections, last = ["rewards", key.removeprefix("rewards.")] if ":" in key else key.split(".")
    for depth, section in enumerate(sections):
        if not isinstance(document, dict):
            break
        if document.get(section) is None:
            document[section] = {}
        elif sections[0] == "rewards" and depth == 1 and isinstance(document[section], int | float):
            document[section] = {} if last == "schedule" else {"weight": document[section]}
        document = document[section]
    if not isinstance(document, dict):
        raise RewardlineError(f"{key} cannot be set: what it lies in is a value, not a section.")
    document[last] = value


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise RewardlineError(f"Write a setting as KEY=VALUE, such as grpo.max_steps=50, not {assignment!r}.")
        is_text = key.strip() in ("prompt.answer_marker", "prompt.system") and value not in ("", "null")
        settings[key.strip()] = value if is_text else parse_value(value, key)
    return settings


def parse_value(text: str, key: str) -> Any:
    return _parse(text, f"The value of {key}", "safe")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def setting_names(section: type[BaseModel] = Params, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from setting_names(type(field.default), f"{prefix}{name}.")


def _read(path: Path) -> str:
    if not path.is_file():
        raise RewardlineError(f"There is no {path.name} here. Make a workspace with `rewardline init DIR`.")
    if path.stat().st_size > MOST_BYTES:
        raise RewardlineError(f"{path} is larger than the limit of 1 MB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RewardlineError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str, origin: object, kind: str) -> Any:
    """YAML 1.2, as DVC reads it: `1e-6` is a number."""
    try:
        return YAML(typ=kind, pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        raise RewardlineError(f"{origin} is not valid YAML: {error}") from None


def _explain(problem: Mapping[str, Any]) -> str:
    place = [str(part) for part in problem["loc"] if "[" not in str(part)]
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        in_reward = place[0] == "rewards" and len(place) == 3
        names = list(setting_names(RewardSpec, f"rewards.{place[1]}.") if in_reward else setting_names())
        same = [name for name in names if name.split(".")[-1] == place[-1]]
        return f"{key} is not a setting. {suggest(key, same or names)}"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
        return message if message.startswith(key) else f"{key}: {message}"
    if problem["type"] == "model_type":
        return f"{key or 'The file'} should hold `key: value` lines, not {str(problem['input'])[:80]}."
    hint = ""
    if problem["type"] == "literal_error":
        hint = suggest(str(problem["input"]), problem["ctx"]["expected"].split("'")[1::2])
    return f"{key}: {problem['msg'].replace('Input', 'it')}, not {repr(problem['input'])[:80]}. {hint}".strip()
