"""Reading, checking and editing `params.yaml`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml.comments import CommentedMap

from rewardline.config import yaml_text
from rewardline.config.assignments import key_path
from rewardline.config.rewards import RewardsOnly, RewardSpec
from rewardline.config.schema import Params
from rewardline.errors import RewardlineError, suggest

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
M = TypeVar("M", bound=BaseModel)


def load_params(path: Path = Path("params.yaml")) -> Params:
    return validate(_settings_in(_read(path), path), str(path))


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
    text = _read(path)
    if settings:
        document, meant = yaml_text.parse(text, path, "rt"), _settings_in(text, path)
        for key, value in settings.items():
            assign(meant, key, _written_out(value, key, path))
            assign(document, key, yaml_text.quoted(value))
        text = yaml_text.dump(document)
        if len(text.encode(errors="replace")) > yaml_text.MOST_BYTES:
            raise RewardlineError(f"{path} would be larger than the limit of 1 MB.")
        if not _reads_as(text, meant):  # ruamel does not write back every layout faithfully; values come first
            text = yaml_text.dump(yaml_text.quoted(meant))
    validate(_settings_in(text, path), str(path))
    return text


def assign(document: Any, key: str, value: Any) -> None:
    *sections, last = key_path(key)
    is_shared = False
    for depth, section in enumerate(sections):
        if not isinstance(document, dict):
            break
        inner = document.get(section)
        if inner is None:
            inner = document[section] = {}
        elif sections[0] == "rewards" and depth == 1 and isinstance(inner, int | float):
            inner = document[section] = {} if last == "schedule" else {"weight": inner}
        elif isinstance(inner, CommentedMap) and isinstance(document, CommentedMap):
            # What an alias or a merge also shows elsewhere is copied, so that only this key changes.
            is_shared = is_shared or bool(inner.anchor.value) or section not in dict(document.non_merged_items())
            if is_shared:
                inner = document[section] = CommentedMap(inner.items())
        document = inner
    if not isinstance(document, dict):
        raise RewardlineError(f"{key} cannot be set: what it lies in is a value, not a section.")
    document[last] = value


def parse_value(text: str, key: str) -> Any:
    return yaml_text.parse(text, f"The value of {key}")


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
    if path.stat().st_size > yaml_text.MOST_BYTES:
        raise RewardlineError(f"{path} is larger than the limit of 1 MB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RewardlineError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _settings_in(text: str, path: Path) -> Any:
    return _written_out(yaml_text.parse(text, path), "", path)


def _written_out(value: Any, key: str, path: Path) -> Any:
    """A copy in which nothing is shared. It refuses what DVC, which reads the whole file, would fail on."""
    if isinstance(value, dict):
        return {
            _written_out(name, key, path): _written_out(inner, f"{key}.{name}".lstrip("."), path)
            for name, inner in value.items()
        }
    if isinstance(value, list):
        return [_written_out(inner, key, path) for inner in value]
    if isinstance(value, str) and _HALF_A_CHARACTER.search(value):
        raise RewardlineError(f"Fix {path}:\n  {key!r} holds text that is not valid Unicode.")
    if not isinstance(value, str | int | float | None):
        kind = type(value).__name__
        raise RewardlineError(f"Fix {path}:\n  {key}: YAML reads {str(value)[:40]} as a {kind}. Put quotes around it.")
    return value


def _reads_as(text: str, meant: Any) -> bool:
    try:
        return _spelled(yaml_text.parse(text, "")) == _spelled(meant)
    except yaml_text.InvalidYamlError:
        return False


def _spelled(value: Any) -> Any:
    """For comparing: `1`, `1.0` and `true` differ, and one `.nan` is like another."""
    if isinstance(value, dict):
        return {repr(name): _spelled(inner) for name, inner in value.items()}
    return [_spelled(inner) for inner in value] if isinstance(value, list) else repr(value)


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
