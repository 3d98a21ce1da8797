"""YAML 1.2 as DVC reads it, where `1e-6` is a number, within limits that hold for what aliases expand to."""

import io
import re
import sys
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from rewardline.errors import RewardlineError

MOST_BYTES = 2**20
MOST_ALIASED_VALUES = 50_000
MOST_DEPTH = 50
_HARMLESS = re.compile(r"[A-Za-z][\w./-]*", re.ASCII)


class InvalidYamlError(RewardlineError):
    """The text is no YAML, as opposed to YAML that is too large."""


class _DatesAsText(SafeConstructor):
    pass


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    depth: int = 0


def parse(text: str, origin: object, kind: str = "safe", dates_as_text: bool = False) -> Any:
    reader = YAML(typ=kind, pure=True)
    reader.preserve_quotes = True
    if dates_as_text:
        reader.Constructor = _DatesAsText
    try:
        _check_expansion(text, origin)
        return reader.load(text)
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:  # ruamel raises all of these
        raise InvalidYamlError(f"{origin} is not valid YAML: {error}") from None


def dump(document: Any) -> str:
    text, writer = io.StringIO(), YAML()
    writer.width = sys.maxsize  # ruamel can add a space where it folds a line
    writer.dump(document, text)
    return text.getvalue()


def quoted(value: Any) -> Any:
    """With its text in double quotes, the one style in which every character can be written, in any place."""
    if isinstance(value, dict):
        return {quoted(key): quoted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [quoted(inner) for inner in value]
    if isinstance(value, str) and not _HARMLESS.fullmatch(value):
        return DoubleQuotedScalarString(value)
    return value


def _check_expansion(text: str, origin: object) -> None:
    """Adds up sizes over the parser's events, so nothing is expanded. A merge (`<<`) is an alias like any other."""
    anchors: dict[str, _Size] = {}
    unfinished = [_Size()]
    aliased = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.AliasEvent):
            size = anchors.get(event.anchor, _Size())
            if any(size is outer for outer in unfinished):
                raise RewardlineError(f"{origin}: the alias *{event.anchor} is inside its own value, so it has no end.")
            aliased += size.values
        elif isinstance(event, events.ScalarEvent):
            size = anchors[event.anchor] = _Size(characters=len(event.value))
        elif isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = _Size()
            unfinished.append(anchors[event.anchor])
            size = _Size(values=0)
        elif isinstance(event, events.CollectionEndEvent):
            size = unfinished.pop()
        else:
            continue
        parent = unfinished[-1]
        parent.values += size.values
        parent.characters += size.characters
        parent.depth = max(parent.depth, size.depth + 1)
        if len(unfinished) - 1 + size.depth > MOST_DEPTH:
            raise RewardlineError(f"{origin} is nested deeper than the limit of {MOST_DEPTH} levels.")
        if aliased > MOST_ALIASED_VALUES:
            raise RewardlineError(f"{origin}: aliases repeat more than the limit of {MOST_ALIASED_VALUES:,} values.")
        if parent.characters > MOST_BYTES:
            raise RewardlineError(f"{origin}, with its aliases written out, is larger than the limit of 1 MB.")
