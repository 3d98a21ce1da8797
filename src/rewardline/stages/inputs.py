"""What a stage depends on beyond its settings: the files that users' code reads, and their own entries in `dvc.yaml`.

Which files the code reads is known only once it has run. So a stage notes them among its outputs, and `configure` puts
their digests into the stage's settings file from then on.
"""

import ast
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rewardline import layout, opened, sources
from rewardline.storage import file_digest, read_if_present, read_record, write_record
from rewardline.types import digest

FILE = "inputs.json"
CHANGED = "changed while the stage ran"
COMPILED_READS = (".safetensors", ".bin", ".pt", ".onnx", ".gguf", ".model", "tokenizer.json", ".parquet", ".arrow")
SHIPPED_STAGES = Path(__file__).parents[1] / "presets" / "stages.yaml"


def code_of(record: dict[str, Any]) -> sources.Snapshot:
    """All of the user's code that a stage runs."""
    return record.get("user_code", {}) | record.get("rewards", {}).get("code", {})


def digests(stage: str, code: sources.Snapshot) -> dict[str, str | None]:
    """Of the files that this code names, and of those that it opened when the stage last ran it."""
    if not code:
        return {}
    last = read_if_present(layout.output_folder(stage) / FILE)
    paths = _named(code) | set(last["opened"] if last.get("code") == digest(code) else ())
    for folder in (layout.RAW, layout.SPLITS, *layout.RECORDS.glob("*/"), *layout.EVALUATIONS.glob("*/")):
        paths -= set(read_if_present(folder / FILE).get("written", ()))
    return {path: opened.content(Path(path)) for path in sorted(paths)}


@contextmanager
def recording(stage: str, record: dict[str, Any], rank: int) -> Iterator[None]:
    """Run a stage, and leave its settings file true to what it read."""
    opened.begin(layout.state("opened", f"{rank}.jsonl"))
    for path in record.get("inputs", ()):
        opened.note(path)
    yield
    if rank == 0 and code_of(record):
        _settle(stage, record)


def packages(code: sources.Snapshot) -> dict[str, str]:
    """For each package that this code imports from outside the workspace, its version or a digest of its source."""
    found = {}
    for name in sorted(sources.outside_imports(sources.revealed(code))):
        spec = importlib.util.find_spec(name)
        if spec is None:  # an import that the code tries, and can do without
            continue
        for place in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            if "site-packages" in place.parts or "dist-packages" in place.parts:
                found[name] = _version(name)
            else:  # an editable install, whose version says nothing
                files = sorted(place.rglob("*.py")) if place.is_dir() else [place]
                found[name] = digest([file_digest(file) for file in files if file.is_file()])
    return found


@functools.cache
def declared(stage: str) -> str:
    """A digest of what the user has added to this stage in `dvc.yaml`. Empty if nothing."""
    if Path("dvc.yaml").read_bytes() == SHIPPED_STAGES.read_bytes():  # which spares importing DVC
        return ""
    from dvc.repo import Repo

    with Repo() as repo:
        entry = repo.stage.get_target(stage)
        added = [dep for dep in entry.deps if not any(map(Path(dep.def_path).is_relative_to, layout.OUTPUTS))]
        found = [(dep.def_path, dep.get_hash().value) for dep in added]
    return digest([entry.cmd, found]) if found or entry.cmd != f"rewardline stage {stage}" else ""


def _settle(stage: str, record: dict[str, Any]) -> None:
    code, log = code_of(record), opened.current_log()
    states = opened.read_log(log)
    written = {path for path in states if opened.WRITTEN in states[path]}
    # A file that came and went was some program's scratch.
    scratch = {path for path in states if None not in states[path] and not Path(path).exists()}
    read = states.keys() - written - (scratch - record.get("inputs", {}).keys()) - code.keys()
    named = _named(code)
    if read - named or written & named:
        note = {"code": digest(code), "opened": sorted(read - named), "written": sorted(written & named)}
        write_record(layout.output_folder(stage) / FILE, note)
    # A file that git ignores is read from the disk, where it may have changed since `configure`.
    now = sources.concealed(sources.revealed(code))
    changed = read.intersection(opened.changed(log)) | {path for path in code if code[path] != now[path]}
    found = digests(stage, code) | dict.fromkeys(changed, CHANGED)
    if found != record.get("inputs", {}):
        # DVC hashes a stage's inputs after it ran, so this is what dvc.lock and the run cache will go by.
        stored = read_record(layout.settings_file(stage))
        write_record(layout.settings_file(stage), stored | {"inputs": dict(sorted(found.items()))})


def _named(code: sources.Snapshot) -> set[str]:
    """The workspace's files that a string in this code names. Compiled libraries open files without an audit event."""
    found: set[str | None] = set()
    for file, source in sources.revealed(code).items():
        for text in () if "site-packages" in Path(file).parts else _strings(source):
            for path in {Path(text), Path(file).parent / text}:
                found.update(opened.in_workspace(one, Path.cwd()) for one in _files_at(path))
    return {path for path in found if path and path not in code}


def _files_at(path: Path) -> list[Path]:
    """Of a folder, such as a reward model's, those that Python itself would not open."""
    if os.path.isfile(path):  # noqa: PTH113  (unlike Path's, these never raise)
        return [path]
    if os.path.isdir(path) and opened.in_workspace(path, Path.cwd()) not in (None, "."):  # noqa: PTH112
        return [file for file in path.rglob("*") if file.name.endswith(COMPILED_READS) and file.is_file()]
    return []


@functools.cache
def _strings(source: str) -> set[str]:
    constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str) and 0 < len(value) < 256}


@functools.cache
def _version(module: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(module).partition("+")[0]
    return " ".join(sorted({metadata.version(name) for name in metadata.packages_distributions().get(module, ())}))
