"""Python source as data: which files a module needs, and loading a user's code from a snapshot of them."""

import ast
import functools
import importlib
import importlib.abc
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from rewardline import opened, privacy
from rewardline.errors import RewardlineError, suggest
from rewardline.types import digest

Snapshot = dict[str, str]
"""Source text by path."""
_CONCEALED = "# Ignored by git, so not stored. Digest: "


def closure(files: Iterable[Path], root: Path) -> Snapshot:
    """These files, and those under `root` that they import, however indirectly."""
    found: Snapshot = {}
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        if file.as_posix() in found:
            continue
        found[file.as_posix()] = source = importlib.util.decode_source(file.read_bytes())
        for level, name in _imports(source, str(file)):
            base = file.parents[level - 1] if 0 < level <= len(file.parents) else root
            # Of what is installed beside a package, only the versions are kept.
            if root.name != "site-packages" or level or file.is_relative_to(root / name.partition(".")[0]):
                waiting += _module_files(base, name)
    return dict(sorted(found.items()))


def snapshot(references: Iterable[str]) -> Snapshot:
    """The code behind references such as `rewards.py:tolerant` or `package.module:name`."""
    found: Snapshot = {}
    for reference in references:
        file, root = _locate(reference)
        try:
            found |= closure([file], root)
        except (SyntaxError, ValueError) as error:
            raise RewardlineError(f"{reference} cannot be read: {error}") from None
        name, source = reference.rpartition(":")[2], found[file.as_posix()]
        if name not in source and "*" not in source:
            defined = [node.name for node in ast.parse(source).body if hasattr(node, "name")]
            raise RewardlineError(f"{file} does not define {name}. {suggest(name, defined)}")
    for path in found:
        privacy.note_user_file(path)
    return found


def concealed(code: Snapshot) -> Snapshot:
    """As it may be stored: a digest stands for each file that git ignores."""
    private = privacy.ignored(path for path, source in code.items() if not is_concealed(source))
    return code | {path: _CONCEALED + digest(code[path]) for path in private}


def is_concealed(source: str) -> bool:
    return source.startswith(_CONCEALED)


def revealed(code: Snapshot) -> Snapshot:
    """With the concealed files as they are now."""
    texts = {}
    for path in (path for path, source in code.items() if is_concealed(source)):
        if not Path(path).is_file():
            raise RewardlineError(f"{path} is missing. Git ignores it, so it was not stored; put it back.")
        privacy.note_user_file(path)
        texts[path] = importlib.util.decode_source(Path(path).read_bytes())
    return code | texts


def outside_imports(code: Snapshot) -> set[str]:
    """The top-level modules that this code imports and does not hold, apart from Python's and ours."""
    own = {part for path in code for part in Path(path).with_suffix("").parts}
    imports = (found for path, source in code.items() for found in _imports(source, path))
    names = {name.partition(".")[0] for level, name in imports if not level}
    return names - own - sys.stdlib_module_names - {"rewardline"}


def load(reference: str, code: Snapshot | None = None) -> Any:
    """The object that a reference names, from the snapshot's text even if the files have changed since."""
    place, _, name = reference.rpartition(":")
    if not code or (place.endswith(".py") and Path(place).as_posix() not in code):
        code = snapshot([reference])
    finder = _SnapshotFinder(revealed(code))
    opened.watch(finder.sources)
    sys.meta_path.insert(0, finder)  # it stays, for imports inside functions
    try:
        if place.endswith(".py"):
            sys.path.insert(0, str(Path(place).resolve().parent))
            spec = finder.spec(f"_rewardline_user_{Path(place).stem}", Path(place).resolve())
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            finder.exec_module(module)
        else:
            sys.path.append(str(Path.cwd()))
            module = importlib.import_module(place)
        return getattr(module, name)
    except Exception:
        raise RewardlineError(f"{reference} cannot be loaded:\n{privacy.redact(traceback.format_exc(-3))}") from None


class _SnapshotFinder(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, code: Snapshot) -> None:
        self.sources = {Path(path).resolve(): source for path, source in code.items()}
        self.files: dict[str, Path] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for file in self.sources:
            if file.stem == name.rpartition(".")[2] and any(
                file.parent == Path(at).resolve() for at in path or sys.path
            ):
                return self.spec(name, file)
        return None

    def spec(self, name: str, file: Path) -> ModuleSpec:
        self.files[name] = file
        spec = ModuleSpec(name, self, origin=str(file))
        spec.has_location = True
        return spec

    def get_filename(self, name: str | None = None) -> str:
        return str(self.files[name or ""])

    def get_data(self, path: str) -> bytes:
        return self.sources[Path(path)].encode()


def _locate(reference: str) -> tuple[Path, Path]:
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise RewardlineError(f"{reference}: there is no file {place}.")
        return Path(place), Path(place).parent
    top = PathFinder.find_spec(place.partition(".")[0], [".", *sys.path])
    if top is not None:
        root = Path(next(iter(top.submodule_search_locations or [top.origin or ""]))).parent
        root = Path() if root.resolve() == Path.cwd() else root
        if files := _module_files(root, place):
            return files[-1], root
    raise RewardlineError(f"{reference}: there is no module {place}. Write a file as {place}.py.")


def _module_files(root: Path, name: str) -> list[Path]:
    files = []
    for part in filter(None, name.split(".")):
        root /= part
        files += [file for file in (root / "__init__.py", root.with_suffix(".py")) if file.is_file()]
    return files


@functools.cache
def _imports(source: str, filename: str) -> list[tuple[int, str]]:
    def walk(body: Iterable[ast.AST]) -> Iterator[tuple[int, str]]:
        for node in body:
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
            elif not isinstance(node, ast.expr):
                yield from walk(ast.iter_child_nodes(node))

    return list(walk(ast.parse(source, filename).body))
