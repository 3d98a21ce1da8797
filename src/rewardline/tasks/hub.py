"""Models and data sets on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Literal

from rewardline.errors import RewardlineError, UnreachableError

TIMEOUT_SECONDS = 5
_MODEL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_ADVICE = {
    "model": "Set model.name to a model that you can reach or to a folder that holds one",
    "dataset": "Set data.source to a data set that you can reach, to a file, or to a folder with train and test files",
}


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name) is not None


def resolve(kind: Literal["model", "dataset"], name: str, revision: str | None, last: str | None = None) -> str:
    """The commit behind a revision. Without the Hub it is the one used `last`, or the one in the local cache."""
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import HfApi, constants, errors, file_download

    try:
        return str(HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=TIMEOUT_SECONDS).sha)
    except Exception as error:
        folder = file_download.repo_folder_name(repo_id=name, repo_type=kind)
        cached = Path(constants.HF_HUB_CACHE, folder, "refs", revision or "main")
        if last or cached.is_file():
            return last or cached.read_text().strip()
        if revision is None and (snapshots := list(cached.parents[1].glob("snapshots/*"))):
            return max(snapshots, key=lambda path: path.stat().st_mtime).name  # a download by commit leaves no ref
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        raise failure(kind, name, error, retry=not refused) from None


def failure(kind: str, name: str, error: Exception, retry: bool = True) -> RewardlineError:
    reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)[:160]
    message = f"{name} is not a local path, and the Hub did not give it ({reason}).\n{_ADVICE[kind]}"
    return (UnreachableError if retry else RewardlineError)(f"{message}, or set HF_TOKEN if it is private.")


def fetch_model(name: str, revision: str | None) -> None:
    """Into the Hub's cache, from which every later stage loads it without the network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if isinstance(try_to_load_from_cache(name, "model.safetensors", revision=revision), str):
        return
    try:
        snapshot_download(name, revision=revision, allow_patterns=_MODEL_FILES, ignore_patterns=["*/*"])
    except Exception as error:
        raise failure("model", name, error) from None
