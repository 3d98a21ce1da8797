"""Digests of files that may be large. Reading gigabytes on every run would be slow, so theirs are remembered."""

import os
from contextlib import suppress
from pathlib import Path

from rewardline.storage import file_digest, write_text
from rewardline.types import digest

LARGE_BYTES = 2**25
_MODEL_FILES = (".json", ".jinja", ".safetensors", ".bin", ".model", ".tiktoken", ".py", "merges.txt", "vocab.txt")


def lasting_digest(file: Path) -> str:
    """`file_digest`, kept until the file is touched."""
    facts = file.stat()
    if facts.st_size < LARGE_BYTES:
        return file_digest(file)
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rewardline", "digests")
    memo = cache / digest([str(file.resolve()), facts.st_size, facts.st_ctime_ns])
    with suppress(OSError):
        if known := memo.read_text():
            return known
    found = file_digest(file)
    with suppress(OSError):
        write_text(memo, found)
    return found


def model_digest(folder: Path, every_file: bool = False) -> str:
    """Of the files that make up a model, not its licence or notes. Cards hold it, so its form must not change."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    files = [file for file in files if every_file or file.name.endswith(_MODEL_FILES)]
    return digest([(file.name, digest([(".", lasting_digest(file))])) for file in files])
