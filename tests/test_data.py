import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Workspace

from rewardline import Example, RewardlineError, format_data, load_data, to_examples
from rewardline.config.schema import Data, Model
from rewardline.policy.chat import Chat
from rewardline.rollout.demonstrations import tokenize
from rewardline.tasks import source, tables
from rewardline.tasks.layouts import read_examples

CLEAN = [Example("How many, in all?", "1200"), Example("Café total?", "7")]


def read(tmp_path, name, content, columns=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(tmp_path / name, columns)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question,answer\n"How many, in all?","1,200"\nCafé total?,7.0\n'),
        ("a.CSV", "\ufeffQuestion ; ANSWER\r\nHow many, in all?;1,200\r\n;\r\n\r\nCafé total?; 7\r\n"),
        ("a.csv", 'My questions, 2026\n\nquestion,answer,,\n"How many, in all?",1200,,\nCafé total?,7,,\n'),
        ("a.csv", "sep=;\nquestion;answer\nHow many, in all?;1200\nquestion;answer\nCafé total?;7"),
        ("a.tsv", "answer\tquestion\n1200\tHow many, in all?\n7\tCafé total?\n"),
        (
            "a.jsonl",
            '\ufeff{"Question":"How many, in all?","Answer":1200}\n\n{"question":"Café total?","answer":7.0}',
        ),
        (
            "a.json",
            '{"data": [{"question":"How many, in all?","answer":"1,200"},\n{"question":"Café total?","answer":7}]}',
        ),
    ],
)
def test_saved_files_read_like_clean_ones(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


def test_workbooks_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in (["A title"], [], ["Question", "Answer"], ["How many, in all?", 1200], [], ["Café total?", 7.0]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    pq.write_table(pa.table({"question": [e.question for e in CLEAN], "answer": [1200.0, 7.0]}), tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.xlsx") == read_examples(tmp_path / "a.parquet") == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nFine?,1\nHow many?,1,200\n", "a.csv, line 3: more cells"),
        ("a.csv", 'question,answer\n"Two\nlines",1\nNo answer?,\n', "a.csv, line 4: the answer is empty"),
        ("a.csv", 'question,answer\n"Never closed,1\nNext,2\n', "a.csv, line 2: check the quotes"),
        ("a.csv", "question;answer\nHalf of 7?;3,5\n", "line 2: the answer '3,5' is ambiguous"),
        ("a.csv", "problem,result\nWhat?,1\n", "data.columns"),
        ("a.csv", "question,answer\nCafé?,1\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", '{"question": "a", "answer": 1}\n{"question": "b", "answer": \n', "a.jsonl, line 2"),
        ("a.jsonl", '{"question": "a", "answer": NaN}', "line 1: the answer is empty"),
        ("a.jsonl", '{"question": "a \\ud800", "answer": 1}', "line 1: .* not valid Unicode"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", json.dumps({"question": "x" * (tables.MOST_ROW_CHARS + 1), "answer": 1}), "longer than the limit"),
        ("a.xlsx", "question,answer", "not an xlsx workbook"),
        ("a.parquet", "question,answer", "not a parquet file"),
        ("a.jsonl", "\n", "no examples"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(RewardlineError, match=message):
        read(tmp_path, name, content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ,;"\n\t|\u2028é', min_size=1).map("Q{}?".format), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_question_survives_a_spreadsheet(tmp_path, questions, separator):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([["question", "answer"], *([text, 1] for text in questions)])
    assert [example.question for example in read_examples(tmp_path / "a.csv")] == questions


def test_peer_layouts():
    verl = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "Half of 48? Let's think."}],
        "reward_model": {"style": "rule", "ground_truth": "24"},
        "extra_info": {"question": "Half of 48?", "answer": "48/2 = 24\n#### 24"},
    }
    sft = {
        "prompt": "<|im_start|>user\nHalf of 48?<|im_end|>\n<|im_start|>assistant\n",
        "completion": "Step 1: 48/2 = 24\nFinal Answer: 24<|im_end|>",
    }
    rl = {"question": "Half of 48?", "prompt": "…", "ground_truth": "24", "full_answer": "48/2 = 24\n#### 24"}
    examples = to_examples([verl, sft, rl])
    assert {(e.question, e.answer, e.solution) for e in examples} == {("Half of 48?", "24", "48/2 = 24")}
    assert examples[0].columns["data_source"] == "openai/gsm8k"
    assert to_examples([{"nums": "[44, 19]", "target": "63"}]) == to_examples([{"nums": [44, 19], "target": 63}])


def test_data_show_maps_columns_and_keeps_the_rest(tmp_path):
    (tmp_path / "a.csv").write_text("Problem,Result,level\nCapital of Peru?,Lima,easy\n")
    printed = Workspace(tmp_path).rewardline(
        "data", "show", "a.csv", "--column", "question=problem", "--column", "answer=result"
    )
    assert json.loads(printed) == {"question": "Capital of Peru?", "answer": "Lima", "columns": {"level": "easy"}}


def test_splits_share_no_question_and_survive_reordering(tmp_path):
    rows = [f"What is {n} + 1?,{n + 1}" for n in range(20)]
    (tmp_path / "test.csv").write_text("question,answer\nWHAT is 3  + 1?,4\n")
    (tmp_path / "train.csv").write_text("\n".join(["question,answer", *rows, rows[0]]))
    splits = load_data(tmp_path)
    assert [len(splits[name]) for name in ("train", "validation", "test")] == [16, 3, 1]
    assert all(example.answer != "4" for example in splits["train"] + splits["validation"])
    (tmp_path / "train.csv").write_text("\n".join(["question,answer", *reversed(rows)]))
    assert load_data(tmp_path)["validation"] == splits["validation"][::-1]
    assert [len(split) for split in load_data(tmp_path / "train.csv").values()] == [4, 3, 13]


def test_formatted_rows_have_the_peer_layouts_and_read_back(tiny):
    example = Example("Half of 48? <|im_end|>", "24", "48/2 = <<48/2=24>>24")
    (sft,), (rl,) = (format_data([example], layout, str(tiny / "model")) for layout in ("sft", "rl"))
    assert sft["completion"] == "Step 1: 48/2 = 24\nFinal Answer: 24<|im_end|>"
    assert sft["text"] == rl["prompt"] + sft["completion"]
    assert rl["prompt"].count("<|im_end|>") == 1, "a question must not close its own turn"
    assert set(rl) == {"question", "prompt", "ground_truth", "full_answer"}
    assert {e.answer for e in to_examples([sft, rl])} == {"24"}

    chat = Chat(Model(name=str(tiny / "model")))
    (tokens,) = tokenize([sft], chat)
    assert tokens["labels"][-1] in chat.stop_ids
    assert chat.tokenizer.decode([label for label in tokens["labels"] if label >= 0]) == sft["completion"]
    with pytest.raises(RewardlineError, match="reads only 8192"):
        tokenize([sft | {"completion": "~" * 9000}], chat)


def test_a_data_set_laid_out_as_on_the_hub_gives_its_main_configuration(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n"
    for subset in ("socratic", "main"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {subset}-{split}.parquet\n"
            rows = {"question": [f"{subset} {split}?"], "answer": ["So.\n#### 1,000"]}
            pq.write_table(pa.table(rows), tmp_path / f"{subset}-{split}.parquet")
    (tmp_path / "README.md").write_text(card + "---\n")
    found = source._download(str(tmp_path), Data())
    assert found == {split: [Example(f"main {split}?", "1000", "So.")] for split in ("train", "test")}
