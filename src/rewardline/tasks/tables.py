"""Rows from the files that people really save. Each row comes with its place, for error messages."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError
from rewardline.tasks import limits
from rewardline.tasks.limits import MOST_ROW_CHARS

HEADER_WITHIN = 30
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")

Row = dict[str, Any]
Placed = tuple[str, Row]
IsHeader = Callable[[list[str]], bool]


def key(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff\u200b \t\r\n\u00a0").casefold())


def read_rows(path: Path, is_header: IsHeader, wanted: str) -> Iterator[Placed]:
    """`is_header` recognises the header by its keys; `wanted` says in words which columns it looks for."""
    if not path.is_file():
        raise RewardlineError(f"There is no file {path}.")
    limits.check_size(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        rows = _json(path)
    elif suffix in (".csv", ".tsv"):
        rows = _delimited(path, is_header, wanted)
    elif suffix == ".xlsx":
        rows = _workbook(path, is_header, wanted)
    elif suffix == ".parquet":
        rows = _parquet(path)
    else:
        raise RewardlineError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}.")
    for place, row in rows:
        if not isinstance(row, dict):
            raise RewardlineError(f"{place}: a row must be an object with named fields, not {str(row)[:40]!r}.")
        if sum(len(str(cell)) for cell in row.values()) > MOST_ROW_CHARS:
            raise limits.row_too_long(place)
        yield place, row


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RewardlineError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise RewardlineError(f"{path} is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text


def _json(path: Path) -> Iterator[Placed]:
    """Objects one after another, however they are laid out, or a list of them."""
    text, decoder, gap = _text(path), json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    at = counted = 0
    line = 1
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = line if text[counted] == "{" and path.suffix.lower() != ".json" else error.lineno
            raise RewardlineError(f"{path}, line {where}: this is not valid JSON: {error.msg}.") from None
        except (RecursionError, ValueError):
            raise RewardlineError(
                f"{path}, line {line}: the JSON is nested too deeply or a number is too long."
            ) from None
        if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
            value = inner  # such as {"data": [...]}
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _delimited(path: Path, is_header: IsHeader, wanted: str) -> Iterator[Placed]:
    """The separator is the one under which a header appears."""
    text = _text(path)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARS))

    def lines(separator: str, source: str, strict: bool) -> Iterator[tuple[int, Sequence[Any]]]:
        # Tab-separated files are as often written without quoting, so there a quote may be plain text.
        bare = separator == "\t" and not re.search(r'(?m)(?:^|\t)"(?:[^"]|"")*+"(?:\t|$)', source)
        quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        reader = csv.reader(
            _short_lines(source, path), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
        )
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise RewardlineError(f"{path}, line {start}: check the quotes and size of this row ({error}).") from None

    for separator in ",;\t|":
        if _has_header(lines(separator, text[:100_000], strict=False), is_header):
            return _under_header(lines(separator, text, strict=True), is_header, path, "line")
    first = text.lstrip().partition("\n")[0][:100]
    raise RewardlineError(f"{path}: no row names the columns {wanted}. The file starts with {first!r}.")


def _short_lines(text: str, path: Path) -> Iterator[str]:
    """A line of separators alone would become a list many times its size. Quoting can double a row's length."""
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > 3 * MOST_ROW_CHARS:
            raise limits.row_too_long(f"{path}, line {number}")
        yield line


def _workbook(path: Path, is_header: IsHeader, wanted: str) -> Iterator[Placed]:
    import openpyxl

    try:
        limits.check_workbook(path)
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if _has_header(_sheet_lines(sheet, path), is_header)]
        if not sheets:
            raise RewardlineError(f"{path}: no sheet has a row that names the columns {wanted}.")
        if len(sheets) > 1:
            names = ", ".join(sheet.title for sheet in sheets)
            raise RewardlineError(f"{path}: several sheets hold examples ({names}). Save each as a file of its own.")
        yield from _under_header(_sheet_lines(sheets[0], path), is_header, path, "row")
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError, TypeError) as error:
        raise RewardlineError(f"{path} is not an xlsx workbook: {error}") from None


def _sheet_lines(sheet: Any, path: Path) -> Iterator[tuple[int, Sequence[Any]]]:
    """openpyxl fills in every row and cell that the file skips, and a cell may name a long text that is stored once."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
    most_values = limits.most_values(path)
    count = characters = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > limits.MOST_SHEET_ROWS:
            raise limits.too_many(path, limits.MOST_SHEET_ROWS, "rows")
        if not row:
            yield number, ()
            continue
        if (count := count + len(row)) > most_values:
            raise limits.too_many(path, most_values, "values")
        cells = [None if cell is EMPTY_CELL else _shown(cell) for cell in row]
        length = sum(len(cell) for cell in filter(None, cells) if isinstance(cell, str))
        if length > MOST_ROW_CHARS:
            raise limits.row_too_long(f"{path}, row {number}")
        limits.check_size(path, characters := characters + length)
        yield number, cells


def _shown(cell: Any) -> Any:
    """A cell as the spreadsheet shows it, where the stored value differs. An error value counts as empty."""
    if cell.data_type == "e":
        return None
    if hasattr(cell.value, "isoformat"):
        return cell.value.isoformat().removesuffix("T00:00:00")
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{cell.value * 100:.15g}%"
    return float(f"{cell.value:.15g}") if isinstance(cell.value, float) else cell.value


def _parquet(path: Path) -> Iterator[Placed]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        limits.check_parquet(path)
        file = pq.ParquetFile(path)
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise RewardlineError(f"{path} is not a parquet file: {error}") from None


def _has_header(lines: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader) -> bool:
    return any(is_header(_keys(cells)) for _, cells in islice(lines, HEADER_WITHIN))


def _keys(cells: Sequence[Any]) -> list[str]:
    return [key(cell) for cell in cells if cell is not None]


def _under_header(
    lines: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader, path: Path, unit: str
) -> Iterator[Placed]:
    lines = iter(lines)
    number, first = next(((number, cells) for number, cells in lines if is_header(_keys(cells))), (0, ()))
    header = [str(cell) for cell in _trimmed(first)]
    if len({key(name) for name in header if name}) < sum(map(bool, header)):
        raise RewardlineError(f"{path}, {unit} {number}: two columns have the same name.")
    for number, raw in _filled_lines(lines, header, path):
        cells = _trimmed(raw)
        if any(cell != "" for cell in cells[len(header) :]):
            raise RewardlineError(
                f"{path}, {unit} {number}: more cells than the header has. "
                "Put quotes around text that holds the separator."
            )
        if any(cell != "" for cell in cells) and cells[: len(header)] != header:
            padded = chain(cells, [""] * len(header))
            yield f"{path}, {unit} {number}", {name: cell for name, cell in zip(header, padded, strict=False) if name}


def _filled_lines(
    lines: Iterable[tuple[int, Sequence[Any]]], header: list[str], path: Path
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each row gets every column's name, however short it is. So all are counted before the first is filled out."""
    most_cells, names = limits.most_cells(path), sum(map(len, header))
    kept: deque[tuple[int, Sequence[Any]]] = deque()
    for number, cells in lines:
        if cells.count(None) < len(cells):
            kept.append((number, cells))
            if len(kept) * len(header) > most_cells:
                raise limits.too_many(path, most_cells, "cells")
            limits.check_size(path, len(kept) * names)
    while kept:
        yield kept.popleft()


def _trimmed(cells: Sequence[Any]) -> list[Any]:
    return ["" if cell is None else cell.strip() if isinstance(cell, str) else cell for cell in cells]
