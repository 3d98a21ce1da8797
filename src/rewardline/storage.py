"""Small stored records. Each names its format version, and is written whole or not at all."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError
from rewardline.types import digest

FORMAT = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        return checked(json.loads(path.read_bytes()), path)
    except (ValueError, AttributeError) as error:
        raise RewardlineError(f"{path} is not a record of Rewardline's: {error}") from None


def read_if_present(path: Path) -> dict[str, Any]:
    try:
        return read_record(path)
    except FileNotFoundError:
        return {}


def checked(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := int(record.pop("format", FORMAT))) > FORMAT:
        raise RewardlineError(f"{path} has format {version}, from a newer Rewardline. Upgrade to read it.")
    return record


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    """Of a file, or of the names and contents of a folder's files."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return digest([(file.relative_to(path).as_posix(), file_digest(file)) for file in files])
