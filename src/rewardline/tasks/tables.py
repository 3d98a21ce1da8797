"""Rows from the files that people really save. Each row comes with its place, for error messages."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError

MOST_FILE_BYTES = 2**30
MOST_ROW_CHARS = 2**20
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
    _check_size(path, path.stat().st_size)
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
            raise RewardlineError(f"{place}: the row is longer than the limit of {MOST_ROW_CHARS:,} characters.")
        yield place, row


def _check_size(path: Path, size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise RewardlineError(f"{path} holds more than the limit of 1 GB. Split it into several files in one folder.")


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
            io.StringIO(source), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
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
            return _under_header(lines(separator, text, strict=True), is_header, f"{path}, line")
    first = text.lstrip().partition("\n")[0][:100]
    raise RewardlineError(f"{path}: no row names the columns {wanted}. The file starts with {first!r}.")


def _workbook(path: Path, is_header: IsHeader, wanted: str) -> Iterator[Placed]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise RewardlineError(f"{path} is not an xlsx workbook: {error}") from None

    def lines(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
        return enumerate(([_shown(cell) for cell in cells] for cells in sheet.iter_rows()), 1)

    sheets = [sheet for sheet in book.worksheets if _has_header(lines(sheet), is_header)]
    if not sheets:
        raise RewardlineError(f"{path}: no sheet has a row that names the columns {wanted}.")
    if len(sheets) > 1:
        names = ", ".join(sheet.title for sheet in sheets)
        raise RewardlineError(f"{path}: several sheets hold examples ({names}). Save each as a file of its own.")
    return _under_header(lines(sheets[0]), is_header, f"{path}, row")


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
        file = pq.ParquetFile(path)
        _check_size(path, sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)))
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(1024))
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise RewardlineError(f"{path} is not a parquet file: {error}") from None


def _has_header(lines: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader) -> bool:
    return any(is_header([key(cell) for cell in cells]) for _, cells in islice(lines, HEADER_WITHIN))


def _under_header(lines: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader, place: str) -> Iterator[Placed]:
    header: list[str] = []
    for number, raw in lines:
        cells = ["" if cell is None else cell.strip() if isinstance(cell, str) else cell for cell in raw]
        if not header:
            if is_header([key(cell) for cell in cells]):
                header = [str(cell) for cell in cells]
                if len({key(name) for name in header if name}) < sum(map(bool, header)):
                    raise RewardlineError(f"{place} {number}: two columns have the same name.")
        elif any(cell != "" for cell in cells[len(header) :]):
            raise RewardlineError(
                f"{place} {number}: more cells than the header has. Put quotes around text that holds the separator."
            )
        elif any(cell != "" for cell in cells) and cells[: len(header)] != header:
            padded = chain(cells, [""] * len(header))
            yield f"{place} {number}", {name: cell for name, cell in zip(header, padded, strict=False) if name}
