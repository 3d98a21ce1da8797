"""How much a data file may hold once it is expanded. A few bytes of a packed format can stand for gigabytes."""

import zipfile
from itertools import chain
from pathlib import Path
from typing import Any

from rewardline.errors import RewardlineError

MOST_FILE_BYTES = 2**30
MOST_ROW_CHARS = 2**20
MOST_SHEET_ROWS = 2**20
"""A spreadsheet's own limit."""

# Each of these is allowed to any file, however small. A large file is allowed more, in proportion to its size.
CELLS, CELLS_PER_BYTE = 5_000_000, 4
VALUES, VALUES_PER_BYTE = 20_000_000, 4
XML_TAGS, XML_TAGS_PER_BYTE = 2_000_000, 4
XML_BYTES, XML_BYTES_PER_BYTE = 2**27, 100

_SPLIT = "Split it into several files in one folder."


def check_size(path: Path, size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise RewardlineError(f"{path} holds more than the limit of 1 GB. {_SPLIT}")


def most_cells(path: Path) -> int:
    """Rows times columns."""
    return max(CELLS, CELLS_PER_BYTE * path.stat().st_size)


def most_values(path: Path) -> int:
    """Counting what costs less than a cell too: the items of lists, and a sheet's blanks."""
    return max(VALUES, VALUES_PER_BYTE * path.stat().st_size)


def too_many(path: Path, most: int, things: str) -> RewardlineError:
    return RewardlineError(f"{path} expands to more than the limit of {most:,} {things}. {_SPLIT}")


def row_too_long(place: str) -> RewardlineError:
    return RewardlineError(f"{place}: the row is longer than the limit of {MOST_ROW_CHARS:,} characters.")


def check_workbook(path: Path) -> None:
    """Before openpyxl sees it, which builds an object for every tag of a row, a text or a style."""
    from openpyxl.reader.excel import ExcelReader

    most_bytes = max(XML_BYTES, XML_BYTES_PER_BYTE * path.stat().st_size)
    most_tags = max(XML_TAGS, XML_TAGS_PER_BYTE * path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        unpacked, tags = sum(entry.file_size for entry in archive.infolist()), 0
        check_size(path, unpacked)
        if unpacked > most_bytes:
            raise too_many(path, most_bytes, "bytes")
        for entry in archive.infolist():
            with archive.open(entry) as part:
                tail = b""
                while chunk := part.read(2**20):
                    if (tags := tags + chunk.count(b"<")) > most_tags:
                        raise too_many(path, most_tags, "XML tags")
                    text = tail + chunk.replace(b"\0", b"")  # so that UTF-16 is seen too
                    if b"<!ENTITY" in text:
                        raise RewardlineError(f"{path} defines XML entities, which can expand without limit.")
                    tail = text[-8:]
    with path.open("rb") as file:
        reader = ExcelReader(file, read_only=True, keep_links=False)
        reader.read_manifest()
        reader.read_workbook()
        parts = [relation.target for _, relation in reader.parser.find_sheets()]
    if len(set(parts)) < len(parts):
        raise RewardlineError(f"{path} lists one sheet several times, which can expand without limit.")


def check_parquet(path: Path) -> None:
    """From the file's own counts, before any value is read."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    columns = [metadata.schema.column(at) for at in range(metadata.num_columns)]
    chunks = [[group.column(at) for group in groups] for at in range(len(columns))]
    rows = sum(group.num_rows for group in groups)
    values = [sum(chunk.num_values for chunk in of_column) for of_column in chunks]
    names = metadata.schema.to_arrow_schema().names
    if rows * max(1, len(names)) > most_cells(path):
        raise too_many(path, most_cells(path), "cells")
    if sum(values) > most_values(path):
        raise too_many(path, most_values(path), "values")
    if sum(values) > max(1, rows) * MOST_ROW_CHARS:
        raise row_too_long(f"{path}, on average")
    check_size(path, sum(chunk.total_uncompressed_size for of_column in chunks for chunk in of_column))
    check_size(path, sum(count * max(0, column.length) for count, column in zip(values, columns, strict=True)))
    check_size(path, rows * sum(map(len, names)))
    _check_parquet_rows(path, columns, chunks, rows)


def _check_parquet_rows(path: Path, columns: list[Any], chunks: list[list[Any]], rows: int) -> None:
    """Text is read as dictionaries, in which a repeated value is held only once."""
    import numpy as np
    import pyarrow.parquet as pq

    # Whole groups where possible: Arrow copies a growing dictionary into every batch.
    batch_rows, as_dictionary = max(1, rows), []
    batch_bytes = max(2**25, 256 * path.stat().st_size)
    for at, column in enumerate(columns):
        if column.physical_type != "BYTE_ARRAY":
            continue
        encodings = " ".join(encoding for chunk in chunks[at] for encoding in chunk.encodings)
        if "DELTA" in encodings:  # Arrow cannot read it as a dictionary, and a value may be as long as its chunk
            most_bytes = sum(chunk.total_uncompressed_size * chunk.num_values for chunk in chunks[at])
            batch_rows = min(batch_rows, max(1, batch_bytes * rows // max(1, most_bytes)))
        elif "DICTIONARY" in encodings:
            as_dictionary.append(at)
    file = pq.ParquetFile(path, read_dictionary=as_dictionary)
    number = total = 0
    # One group at a time, since Arrow cannot join the dictionaries of a nested column.
    for batch in chain.from_iterable(file.iter_batches(batch_rows, [at]) for at in range(file.num_row_groups)):
        lengths = sum(map(_lengths, batch.columns), np.zeros(batch.num_rows, np.int64))
        if lengths.max(initial=0) > MOST_ROW_CHARS:
            raise row_too_long(f"{path}, row {number + int((lengths > MOST_ROW_CHARS).argmax()) + 1}")
        number, total = number + batch.num_rows, total + int(lengths.sum())
        check_size(path, total)


def _lengths(array: Any) -> Any:
    """The least number of characters that each value of an Arrow array takes when it is written out."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _lengths(array.storage)
    if pa.types.is_dictionary(kind):
        known = np.append(_lengths(array.dictionary), 0)
        return known[_numbers(array.indices)] * _numbers(array.is_valid())
    if pa.types.is_struct(kind):
        fields = (len(field.name) + _lengths(inner) for field, inner in zip(kind, array.flatten(), strict=True))
        return sum(fields, np.zeros(len(array), np.int64)) * _numbers(array.is_valid())
    if pa.types.is_map(kind):
        return _lengths(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_nested(kind):
        counts = _numbers(pc.list_value_length(array))
        up_to = np.append(0, np.cumsum(_lengths(array.flatten()) + 1))
        return np.diff(up_to[np.append(0, np.cumsum(counts))])
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return _numbers(pc.utf8_length(array.cast(pa.large_string())))
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return _numbers(pc.binary_length(array.cast(pa.large_binary())))
    return np.ones(len(array), np.int64)


def _numbers(array: Any) -> Any:
    """As NumPy integers, with 0 for null. Arrow's own `to_numpy` would spend half a second importing pandas."""
    import numpy as np
    import pyarrow as pa

    numbers = np.zeros(len(array), np.int64)
    if array.null_count < len(array):
        is_valid = np.from_dlpack(array.is_valid().cast(pa.int8())).astype(bool)
        numbers[is_valid] = np.from_dlpack(array.drop_null().cast(pa.int64()))
    return numbers
