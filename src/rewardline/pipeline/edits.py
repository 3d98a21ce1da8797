"""Checking a command line's settings against the workspace, before any is written."""

import re
from collections.abc import Mapping
from typing import Any

from rewardline import layout, privacy, sources
from rewardline.config.assignments import key_path
from rewardline.config.loading import parse_value, validate, with_settings
from rewardline.errors import RewardlineError, suggest


def checked(settings: Mapping[str, Any]) -> str:
    """The text of `params.yaml` with these settings. A mistyped key can pass for a reward, so its code must exist."""
    text = with_settings(layout.PARAMS, settings)
    edited = parse_value(text, str(layout.PARAMS))
    privacy.refuse_secrets(edited)
    if any(key_path(key)[0] == "rewards" for key in settings):
        for spec in validate(edited).rewards.values():
            if not spec.is_built_in:
                _check_defined(spec.function)
    return text


def _check_defined(reference: str) -> None:
    place, _, name = reference.rpartition(":")
    code = "\n".join(sources.snapshot([reference]).values())
    if not re.search(rf"\b{name}\b|import \*", code):
        raise RewardlineError(f"{place} does not define {name}. {suggest(name, re.findall(r'def (.+?)[(]', code))}")
