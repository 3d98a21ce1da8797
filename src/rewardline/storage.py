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


class TornRecordError(RewardlineError):
    """The file is empty, cut short or otherwise no record, as a power cut may leave it."""


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is complete.

    A power cut can leave a renamed file empty, unless its contents reached the disk first. `durable=False` saves that
    wait, for what is written often and means nothing after a restart.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_record(path: Path, record: dict[str, Any], durable: bool = True) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n", durable)


def read_record(path: Path) -> dict[str, Any]:
    try:
        return checked(json.loads(path.read_bytes()), path)
    except (ValueError, AttributeError) as error:
        raise TornRecordError(f"{path} is not a record of Rewardline's: {error}") from None


def read_if_present(path: Path) -> dict[str, Any]:
    """A torn record counts as one that was never written."""
    try:
        return read_record(path)
    except (FileNotFoundError, TornRecordError):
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
