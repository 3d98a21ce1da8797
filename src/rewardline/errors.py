"""Failures that the user can fix. They are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class RewardlineError(Exception):
    exit_code = 1


class UnreachableError(RewardlineError):
    """A source did not answer. Unlike a wrong setting, this is worth another try."""

    exit_code = 75


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the known word nearest to a mistyped one."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"Did you mean {nearest[0]}?" if nearest else ""
