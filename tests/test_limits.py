"""Small files that stand for very large ones are refused before they are expanded."""

import re
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.xml.constants import SHARED_STRINGS

from rewardline.config.assignments import parse_assignments
from rewardline.config.loading import load_params
from rewardline.errors import RewardlineError
from rewardline.pipeline.sweep import sweep
from rewardline.tasks import limits, tables

LONG = "x" * 500_000
HEADER = '<row r="1"><c t="s"><v>0</v></c><c t="s"><v>1</v></c></row>'


def first_row(path):
    return next(tables.read_rows(path, lambda keys: "question" in keys, "question"))[1]


def tower(first, next_level, levels=12):
    steps = [f"k{at}: &k{at} " + next_level.replace("*", f"*k{at - 1}") for at in range(1, levels)]
    return "{" + ", ".join([f"k0: &k0 {first}", *steps]) + "}"


@pytest.mark.parametrize(
    "value",
    [
        tower("[]", "[*, *, *, *, *, *, *, *, *]"),
        tower("{a: 1}", "{<<: [*, *, *, *, *, *, *, *, *]}"),
        tower("x" * 2000, "[*, *, *, *, *, *, *, *, *]", 5),
        tower("1", "[*]", 200),
        "&a [*a]",
        "[" * 5000 + "]" * 5000,
    ],
    ids=["lists", "merges", "text", "chain", "cycle", "depth"],
)
def test_yaml_is_limited_by_what_it_expands_to(tmp_path, value):
    (tmp_path / "params.yaml").write_text(f"user:\n  x: {value}")
    with pytest.raises(RewardlineError, match=r"limit|no end"):
        load_params(tmp_path / "params.yaml")
    with pytest.raises(RewardlineError, match=r"limit|no end"):
        parse_assignments([f"user.x={value}"])


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    (tmp_path / "params.yaml").write_text("sft: &both {learning_rate: 1e-4}\ngrpo: {<<: *both, max_steps: 3}")
    assert load_params(tmp_path / "params.yaml").grpo.learning_rate == 1e-4


def test_a_grid_is_counted_before_it_is_made():
    with pytest.raises(RewardlineError, match="limit of 1000 runs"):
        sweep([f"user.k{at}=0,1,2,3,4,5,6,7,8,9" for at in range(12)], [])


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [LONG])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: repeated(100_000), "limit of 1 GB"),
        (lambda: pa.StructArray.from_arrays([repeated(100_000)], ["inner"]), "limit of 1 GB"),
        (lambda: pa.ListArray.from_arrays([0, 1, 100_000], repeated(100_000)), "row 2: the row is longer"),
        (lambda: pa.MapArray.from_arrays([0, 9999], np.arange(9999), repeated(9999)), "row 1: the row is longer"),
        (lambda: pa.nulls(limits.CELLS + 1), "5,000,000 cells"),
        (lambda: pa.ListArray.from_arrays([0, limits.VALUES + 1], pa.nulls(limits.VALUES + 1)), "20,000,000 values"),
    ],
    ids=["dictionary", "struct", "list", "map", "runs", "items"],
)
def test_parquet_is_limited_by_what_it_expands_to(tmp_path, make, message):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"question": make()}), path, store_schema=False, compression="zstd", write_statistics=False)
    assert path.stat().st_size < 100_000
    with pytest.raises(RewardlineError, match=message):
        first_row(path)


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_of_every_type_and_encoding_is_still_read(tmp_path, encoding):
    columns = {
        "question": pa.array(["é?", None]),
        "large": pa.array(["a", None], pa.large_string()),
        "view": pa.array(["a", None], pa.string_view()),
        "json": pa.array(["{}", None], pa.json_()),
        "bytes": pa.array([b"ab", None], pa.binary(2)),
        "category": pa.array(["a", None]).dictionary_encode(),
        "messages": pa.array([[{"role": "user", "content": "a"}, None], None]),
        "pair": pa.array([["a", "b"], ["c", None]], pa.list_(pa.string(), 2)),
        "map": pa.array([[("a", "b")], None], pa.map_(pa.string(), pa.string())),
        "nothing": pa.array([None, None], pa.string()),
    }
    options = {"use_dictionary": False, "column_encoding": {"question": encoding}} if encoding else {}
    pq.write_table(table := pa.table(columns), path := tmp_path / "a.parquet", row_group_size=1, **options)
    assert [row for _, row in tables.read_rows(path, bool, "")] == table.to_pylist()


def workbook(path, rows, prolog="", sheets=1):
    """With these rows under a header. The shared text number 2 is long."""
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    texts = "".join(f"<si><t>{text}</t></si>" for text in ("question", "answer", LONG))
    parts["xl/sharedStrings.xml"] = f"<sst {space}>{texts}</sst>"
    parts["xl/worksheets/sheet1.xml"] = f"{prolog}<worksheet {space}><sheetData>{HEADER}{rows}</sheetData></worksheet>"
    named = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", named)
    before, sheet, after = re.split("(<sheet .*?>)", parts["xl/workbook.xml"])
    parts["xl/workbook.xml"] = before + sheet * sheets + after
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": '<row r="2000000000"><c><v>1</v></c></row>'}, "1,048,576 rows"),
        ({"rows": '<row><c r="XFD2"/></row>' * 9999}, "20,000,000 values"),
        ({"rows": '<row><c r="ZZZZZZZ2"/></row>'}, "not an xlsx workbook"),
        ({"rows": '<row><c t="s"><v>2</v></c></row>' * 9999}, "limit of 1 GB"),
        ({"rows": "<row>" + '<c t="s"><v>2</v></c>' * 9999 + "</row>"}, "row 2: the row is longer"),
        ({"rows": "<row>" + "<c/>" * 3_000_000 + "</row>"}, "XML tags"),
        ({"rows": "", "prolog": '<!DOCTYPE x [<!ENTITY a "aaaa">]>'}, "XML entities"),
        ({"rows": "", "sheets": 999}, "several times"),
    ],
    ids=["row", "column", "no column", "shared", "shared in a row", "tags", "entities", "sheets"],
)
def test_a_workbook_is_limited_by_what_it_expands_to(tmp_path, options, message):
    with pytest.raises(RewardlineError, match=message):
        first_row(workbook(tmp_path / "a.xlsx", **options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question," + ",".join(f"c{at}" for at in range(9999)) + "\nq" * 9999, "5,000,000 cells"),
        (f"question,{LONG}" + "\nq" * 9999, "limit of 1 GB"),
        ("question\nq" + "," * 4_000_000, "line 2: the row is longer"),
    ],
    ids=["wide", "long name", "separators"],
)
def test_a_csv_file_is_limited_by_what_its_rows_are_filled_out_to(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(RewardlineError, match=message):
        first_row(tmp_path / "a.csv")
