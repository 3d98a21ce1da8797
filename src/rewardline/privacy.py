"""Keeping secrets, and the text of files that git ignores, out of all that is stored or sent."""

import functools
import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from rewardline import layout
from rewardline.errors import RewardlineError

HIDDEN = "[hidden]"
SHORTEST_SECRET = 6
SHORTEST_LINE = 8
MOST_PRIVATE_BYTES = 2**16
"""A larger file is data, and no search is made for its lines."""
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|secret|private|license|auth|app|account|subscription)_?(?:key|token)"
    r"|secret|password|passwd|passphrase|pwd|credentials?|authorization|auth(?:_string)?|webhook(?:_url)?)$"
    r"|^(?:hf|hub|github|gitlab|slack|bearer|session|refresh)_token$|password$"
)
# In a setting, these are as often `sort_key` or `eos_token`, so there the value must look the part too.
_PERHAPS_SECRET_NAME = re.compile(r"(?:^|_)(?:keys?|token|pass|pat)(?:_id|_\d+)?$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{16})(?=.*[A-Za-z])[\w+=-]{20,}|(?:[0-9a-f]{4,12}-){4}[0-9a-f]{12}")
_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".md")
_KNOWN_KEY = re.compile(r"\b(?:sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,}|gh[pos]_\w{30,}|AKIA[A-Z0-9]{16})")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_URL_PARAMETER = re.compile(r"(?i)((?:\bpassword|[?&][\w-]*(?:key|token|secret|signature|sig))=)[^&\s'\"]+")
_ASSIGNMENT = re.compile(r"""([\w-]+)["']?\s*(?::\s*str\s*=|[=:])\s*["']?([^\s"',]+)""")
_QUOTED = re.compile(r""""([^"\n]+)"|'([^'\n]+)'""")
_CONSTANT = re.compile(r"""(?m)^(?:export )?\w+ *= *["']?(\w+)["']?$""")
_VARIABLE_NAME = re.compile(r"\$\{?[\w:.]+\}?|(?:[A-Z]+_)+(?:KEY|TOKEN|PASSWORD)")
_noted: set[str] = set()


class _Known(NamedTuple):
    secrets: frozenset[str]
    texts: frozenset[str]
    """The lines and values of ignored files."""


def ignored(paths: Iterable[str]) -> set[str]:
    """Those of these files that git ignores. Where git cannot tell, a file counts as ignored."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[(layout.home() / path).parent].append(path)
    found: set[str] = set()
    for folder, some in by_folder.items():
        names = _ignored_in(folder, tuple(Path(path).name for path in some))
        found.update(path for path in some if Path(path).name in names)
    return found


def note_user_file(path: str) -> None:
    """Have `redact` know this file, in every process of the workspace, if git ignores it."""
    if path not in _noted and "site-packages" not in Path(path).parts:
        _noted.add(path)
        with suppress(OSError), _list_file().open("a+", encoding="utf-8") as listing:
            listing.seek(0)
            if f"{path}\n" not in listing:
                listing.write(f"{path}\n")


def redact(text: str) -> str:
    """For logs and errors: without secrets, logins in addresses, and the text of ignored files."""
    if not text:
        return text
    known = _known()
    text = _pattern(known.secrets | known.texts).sub(HIDDEN, text)
    return _KNOWN_KEY.sub(HIDDEN, without_logins(text))


def without_logins(text: str) -> str:
    """For addresses."""
    return _URL_PARAMETER.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub("", text))


def without_secrets(text: str) -> str:
    """For a tool's reply, which may well come from an ignored data file."""
    return _pattern(_known().secrets).sub(HIDDEN, text)


def refuse_secrets(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Git, DVC and MLflow all keep `params.yaml`, so the only safe place for a secret is outside it."""
    for key, value in settings.items():
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, Mapping):
                refuse_secrets(one, f"{prefix}{key}.")
            elif _is_secret_setting(f"{prefix}{key}", one):
                raise RewardlineError(
                    f"{prefix}{key} holds a secret, and git, DVC and MLflow all keep the settings. "
                    "Remove it, and have your code read it from an environment variable or a git-ignored file."
                )


def _is_secret_setting(key: str, value: Any) -> bool:
    text = str(value)
    if value is None or isinstance(value, bool) or text in os.environ or _VARIABLE_NAME.fullmatch(text):
        return False
    # A password that is a plain word, such as `postgres`, may stand in a setting by chance.
    in_environment = (one for name, one in os.environ.items() if _is_named_secret(name, one) and not one.isalpha())
    if _URL_PASSWORD.search(text) or _KNOWN_KEY.search(text) or any(secret in text for secret in in_environment):
        return True
    if not key.startswith("user.") or not text or os.path.isfile(text):  # noqa: PTH113  (it never raises)
        return False
    name = _plain_name(key)
    looks_random = re.fullmatch(r"(?=.*[\d-])[\w+/=.-]{12,}|[A-Za-z]{16,}", text)
    return bool(
        _SECRET_NAME.search(name.removeprefix("user_"))
        or (_PERHAPS_SECRET_NAME.search(name) and looks_random)
        or _URL_PARAMETER.search(text)
    )


def _is_named_secret(name: str, value: str) -> bool:
    name = _plain_name(name)
    is_named = _SECRET_NAME.search(name) or _PERHAPS_SECRET_NAME.search(name)
    return bool(is_named) and len(value) >= SHORTEST_SECRET and not value.startswith(("/", "~"))


def _plain_name(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


def _secrets_among(pairs: Iterable[tuple[str, str]]) -> set[str]:
    found = set()
    for name, value in pairs:
        if _is_named_secret(name, value) or _RANDOM.fullmatch(value):
            found.update([value, *value.split()[1:]])  # as in `Bearer …`, or a key of several lines
        found.update(_URL_PASSWORD.findall(value))
    found = {value for value in found if len(value) >= SHORTEST_SECRET}
    spellings = (quote, quote_plus, lambda value: json.dumps(value)[1:-1], lambda value: repr(value)[1:-1])
    return found | {spell(value) for value in found if value.isprintable() for spell in spellings}


def _known() -> _Known:
    try:
        listed = _list_file().read_text(encoding="utf-8").splitlines()
    except OSError:
        listed = []
    files = _private_files(layout.home(), frozenset(_noted.union(listed)))
    return _read_known(frozenset(os.environ.items()), tuple((file, _changed_at(file)) for file in files))


@functools.lru_cache(1)
def _private_files(home: Path, paths: frozenset[str]) -> list[Path]:
    return [home / path for path in ignored(paths)]


@functools.lru_cache(1)
def _read_known(environment: frozenset[tuple[str, str]], files: tuple[tuple[Path, int], ...]) -> _Known:
    pairs = list(environment)
    texts: set[str] = set()
    for file, _ in files:
        with suppress(OSError, UnicodeDecodeError):
            text = file.read_text(encoding="utf-8") if file.stat().st_size <= MOST_PRIVATE_BYTES else ""
            assigned = _ASSIGNMENT.findall(text)
            quoted = [double or single for double, single in _QUOTED.findall(text)]
            lines = [line.strip() for line in text.splitlines()]
            # A bare word is more often a field's name, which other messages use too.
            texts.update(one for one in [*lines, *quoted, *(value for _, value in assigned)] if not one.isalpha())
            if file.suffix in _DATA_SUFFIXES and len(lines) > 1:  # its ids and keys are what a tool looks up
                pairs += [pair for pair in assigned if _SECRET_NAME.search(_plain_name(pair[0]))]
            else:
                pairs += assigned + [("", value) for value in quoted + lines]
                texts.update(_CONSTANT.findall(text), lines if len(lines) == 1 else ())
    long_enough = (text for text in texts if len(text) >= SHORTEST_LINE)
    return _Known(frozenset(_secrets_among(pairs)), frozenset(long_enough))


@functools.lru_cache(2)
def _pattern(texts: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


@functools.cache
def _ignored_in(folder: Path, names: tuple[str, ...]) -> set[str]:
    command = ["git", "check-ignore", "-z", "--stdin"]
    options: dict[str, Any] = {"cwd": folder, "env": os.environ | {"LC_ALL": "C"}, "capture_output": True}
    try:
        done = subprocess.run(command, input="\0".join(f"./{name}" for name in names), text=True, **options)
    except FileNotFoundError:  # no git, or no such folder
        return set()
    if done.returncode > 1:
        return set() if "not a git repository" in done.stderr else set(names)
    return {name.removeprefix("./") for name in done.stdout.split("\0")}


def _changed_at(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return 0


def _list_file() -> Path:
    return layout.state("user-files.txt")
