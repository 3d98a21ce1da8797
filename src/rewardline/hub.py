"""Models and data sets on the Hugging Face Hub."""

import json
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Literal

from rewardline.errors import RewardlineError, UnreachableError

Kind = Literal["model", "dataset"]

TIMEOUT_SECONDS = 10
TIMEOUT_SECONDS_IF_KNOWN = 2
_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.codes"]
_OTHER_FOLDERS = [f"*/{pattern}" for pattern in (*_SMALL_FILES, "*.safetensors", "*.bin") if pattern != "*.jinja"]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
"""In order of preference: the name of a model in one file, and the pattern that also finds its shards."""
_OLDER_VOCABULARIES = ["vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "tekken.json"]
_VOCABULARIES = ["tokenizer.json", "*.model", *_OLDER_VOCABULARIES]
_SETTINGS = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
_ADVICE = {
    "model": "Set model.name to a model that you can reach or to a folder that holds one",
    "dataset": "Set data.source to a data set that you can reach, to a file, or to a folder with train and test files",
}


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name) is not None


def resolve(kind: Kind, name: str, revision: str | None, last: str | None = None) -> str:
    """The commit behind a revision. Without the Hub it is the one used `last`, or the one in the local cache."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    known = last or _cached_commit(kind, name, revision)
    try:
        return _ask(kind, name, revision, TIMEOUT_SECONDS_IF_KNOWN if known else TIMEOUT_SECONDS)
    except Exception as error:
        if known:
            return known
        raise failure(kind, name, error) from None


def failure(kind: str, name: str, error: Exception, retry: bool = True) -> RewardlineError:
    """What to tell the user. A refusal is never worth another try."""
    from huggingface_hub import errors

    causes = _causes(error)
    # `datasets` has no class for a gated data set, and says so in words.
    if any(isinstance(cause, errors.GatedRepoError) or "is a gated dataset" in str(cause) for cause in causes):
        page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{name}"
        return RewardlineError(
            f"{name} is gated. Accept its licence at {page}, and set HF_TOKEN to a token of the same account."
        )
    statuses = {cause.response.status_code for cause in causes if isinstance(cause, errors.HfHubHTTPError)}
    is_refused = bool(statuses & {401, 403, 404})
    reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)[:160]
    message = f"{name} is not a local path, and the Hub did not give it ({reason}).\n{_ADVICE[kind]}"
    kind_of_error = UnreachableError if retry and not is_refused else RewardlineError
    return kind_of_error(f"{message}, or set HF_TOKEN if it is private.")


def fetch_model(name: str, revision: str | None, weights: bool = True) -> Path:
    """The model's folder in the Hub's cache. The Hub is asked only if a file is missing there."""
    from huggingface_hub import snapshot_download

    commit = _cached_commit("model", name, revision)
    if commit and _is_fetched(name, commit, weights):
        return _repository("model", name) / "snapshots" / commit
    commit = resolve("model", name, revision)

    def download(patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_FOLDERS)
            )
        except Exception as error:
            raise failure("model", name, error) from None

    folder = download(_SMALL_FILES)
    for pattern in _WEIGHTS.values():
        if weights and not _has_weights(folder):
            download([pattern])
    if weights and not _has_weights(folder):
        raise RewardlineError(f"model.name: {name} holds no weights that transformers can load.")
    return folder


def _ask(kind: Kind, name: str, revision: str | None, seconds: float) -> str:
    """The client's own timeout starts again with each retry and each byte, and does not cover the name lookup."""
    from huggingface_hub import HfApi

    answer: Future[str] = Future()

    def ask() -> None:
        try:
            answer.set_result(str(HfApi().repo_info(name, repo_type=kind, revision=revision, timeout=seconds).sha))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()  # an executor's thread would hold up the exit
    return answer.result(seconds)


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _repository(kind: Kind, name: str) -> Path:
    from huggingface_hub import constants, file_download

    return Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=name, repo_type=kind))


def _cached_commit(kind: Kind, name: str, revision: str | None) -> str | None:
    if revision and _COMMIT.fullmatch(revision):
        return revision
    repository = _repository(kind, name)
    reference = repository / "refs" / (revision or "main")
    if reference.is_file():
        return reference.read_text().strip()
    snapshots = list(repository.glob("snapshots/*"))
    if revision is None and snapshots:  # a download by commit leaves no reference
        return max(snapshots, key=lambda path: path.stat().st_mtime).name
    return None


def _is_fetched(name: str, commit: str, weights: bool) -> bool:
    from huggingface_hub import errors, get_cached_repo_tree

    folder = _repository("model", name) / "snapshots" / commit
    has_vocabulary = any(file.is_file() for pattern in _VOCABULARIES for file in folder.glob(pattern))
    try:
        listed = {file.path for file in get_cached_repo_tree(name, revision=commit)}
        needed = listed.intersection(_SETTINGS if "tokenizer.json" in listed else _SETTINGS + _OLDER_VOCABULARIES)
    except errors.CachedRepoTreeNotFoundError:  # only some ways of downloading leave a listing
        needed = {"tokenizer_config.json"}
    is_whole = all((folder / file).is_file() for file in {"config.json", *needed})
    return has_vocabulary and is_whole and (not weights or _has_weights(folder))


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return True
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = json.loads(index.read_text())["weight_map"].values()
            return all((folder / shard).is_file() for shard in set(shards))
    return False
