"""Files and rows that would be left out of training, and the cost of finding that out."""

import json
import pickle

import pytest

from burnish.data import read_rows
from burnish.data.readers.files import DataFile
from burnish.data.readers.text_reader import read_plain_text
from burnish.data.values import MAX_LITERAL, FloatLiteral, parse_structured
from burnish.errors import InputError

CONTENT = {
    "jsonl": '{"text": "calm", "id": 1}\n',
    "csv": "text\ncalm\n",
    "txt": "calm\n",
    "json": '{"version": 2}',
}


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(CONTENT[name.rpartition(".")[2]])
    return root


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b.csv",
        "train-1.jsonl train-2.csv",
        "a.jsonl 2024/01/02/b.jsonl",
        "train/a.jsonl train/more/b.jsonl",
        "emma.txt more/persuasion.txt",
        "emma.txt the-test-of-time.txt",
    ],
)
def test_a_folder_that_would_lose_rows_like_those_read_is_rejected(tmp_path, names):
    with pytest.raises(InputError, match=f"{names.split()[-1]} has rows like those of"):
        read_rows(folder_of(tmp_path, names))
    assert len(read_rows(tmp_path / "**" / "*.*")) == 2


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl a.csv",
        "a.jsonl notes.txt",
        "a.jsonl meta/about.json",
        "a.jsonl benchmark-test.jsonl",
        "train.jsonl all.jsonl",
        "train.jsonl other/train.jsonl",
        "emma.txt out/merges.txt out/config.json",
    ],
)
def test_files_that_are_plainly_something_else_are_only_named(tmp_path, names):
    found = read_rows(folder_of(tmp_path, names))
    assert len(found) == 1 and "were not read" in found.notices[0]


@pytest.mark.parametrize("inside", [".", "out"])
def test_a_run_in_its_datas_folder_resumes(burnish, tiny_model, tmp_path, inside):
    (tmp_path / "rows.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    words = ["sft", "--model_name_or_path", tiny_model(), "--dataset_name", tmp_path]
    words += ["--output_dir", tmp_path / inside]
    burnish(*words, "--max_steps", 1)
    assert "not read" not in burnish(*words, "--max_steps", 2, "--resume_from_checkpoint=true")[1]


def test_data_above_a_cell_that_looks_like_a_header_is_not_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("word\nferry\ntide\nharbour\ntext\ncalm\n")
    with pytest.raises(InputError, match="line 5 looks like the header, but 4 rows above"):
        read_rows(tmp_path / "a.csv")


def test_an_object_with_two_lists_of_rows_is_rejected(tmp_path):
    path, rows = tmp_path / "a.json", [{"text": "calm"}]
    path.write_text(json.dumps({"data": rows, "examples": rows}))
    with pytest.raises(InputError, match="both 'data' and 'examples'"):
        read_rows(path)
    path.write_text(json.dumps({"data": [{"version": 1}], "examples": rows}))
    assert read_rows(path).rows == rows


def test_a_document_past_the_limit_is_rejected_before_its_end():
    class Endless(DataFile):
        def lines(self):
            for number in range(1, 100):
                yield number, "calm\n"
            pytest.fail("it read on")

    _, row = next(read_plain_text(Endless(None, "a.txt", limit=50), "document", "text"))
    assert "more than 50 characters" in str(row)


def test_each_of_many_files_names_its_own_rows(tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}.jsonl").write_text(CONTENT["jsonl"] * (number % 3 * 30))
    rows = read_rows(tmp_path)
    assert [rows.location(i) for i in range(len(rows))] == [
        f"{tmp_path}/{number:02}.jsonl, line {line + 1}"
        for number in range(40)
        for line in range(number % 3 * 30)
    ]


def test_a_python_literal_has_a_limit_and_json_has_not():
    cell = [{"role": "a" * MAX_LITERAL}]
    assert parse_structured(json.dumps(cell), "the cell") == cell
    with pytest.raises(InputError, match="Write it as JSON"):
        parse_structured(repr(cell), "the cell")


def test_a_number_keeps_its_digits_on_the_way_to_a_worker():
    assert pickle.loads(pickle.dumps(FloatLiteral("1.50"))).text == "1.50"


@pytest.mark.parametrize("name", ["metrics.jsonl", "completions.jsonl"])
def test_a_users_file_with_a_logs_name_is_data_even_in_a_run_folder(tmp_path, name):
    (tmp_path / "burnish_run.json").write_text('{"format_version": 1}')
    (folder_of(tmp_path, "a.jsonl") / name).write_text(CONTENT["jsonl"])
    assert len(read_rows(tmp_path)) == 2
