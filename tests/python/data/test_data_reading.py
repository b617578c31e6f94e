"""Files, folders and objects give the same rows, and errors name the bad ones."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import burnish
from burnish.data import MissingSplit, read_rows
from burnish.errors import InputError

ROWS = [{"text": "naïve 🌊"}, {"text": "one\u2028row\x85still"}, {"text": "a\r\nb"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    ("content", "locations"),
    [
        (JSONL, [1, 2, 3]),
        (JSONL.rstrip(), [1, 2, 3]),
        (JSONL + "\x1a", [1, 2, 3]),
        *((JSONL.encode(e), [1, 2, 3]) for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *((JSONL.replace("\n", end), [1, 2, 3]) for end in ("\r\n", "\r", "\n\ufeff")),
        ("\n" + JSONL.replace("\n", "\n \t\n"), [2, 4, 6]),
        (json.dumps(ROWS), [1, 2, 3]),
        (json.dumps(ROWS, indent=1), [2, 5, 8]),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), [1, 4, 7]),
    ],
)
def test_encodings_and_layouts_give_the_same_rows(tmp_path, name, content, locations):
    write(tmp_path, {name: content})
    rows = read_rows(tmp_path / name, split="test")
    assert (rows.rows, rows.locations) == (ROWS, locations)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + '{"text": "cut\n' + JSONL, "line 4, column 10: not valid JSON"),
        (JSONL + '{"text":\n' + JSONL, "line 4, column 9: not valid JSON"),
        (JSONL + "{'text': 1}", "line 4, column 2: not valid JSON"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3, column 1: not valid JSON"),
        ('[{"text": "a"},\n', "line 2, column 1: not valid JSON"),
        ('[{"text": "a"}', "line 1, column 15: not valid JSON"),
        (JSONL + '{"text": "a", "text": "b"}', "line 4: the key 'text' appears twice"),
        (JSONL + '{"a":' * 200_000, "line 4: the row is nested too deeply"),
        (JSONL.encode() + '{"text": "é"}'.encode("cp1252"), "line 4: this is not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        *((empty, "has no rows") for empty in ("", "\n\n", "[]")),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_bad_files_are_named(tmp_path, content, message):
    write(tmp_path, {"a.jsonl": content})
    with pytest.raises(InputError, match=rf"a\.jsonl.*{message}"):
        read_rows(tmp_path / "a.jsonl")


def test_corrupt_arrays_are_read_as_the_json_module_reads_them(tmp_path):
    rng, whole, path = random.Random(0), json.dumps(ROWS, indent=1), tmp_path / "a.json"
    for _ in range(300):
        at = rng.randrange(1, len(whole))
        path.write_text(whole[:at] + rng.choice(["", *',]}" ']) + whole[at + rng.randrange(3) :])
        try:
            expected = json.loads(path.read_text())
        except ValueError:
            with pytest.raises(InputError, match=r"line \d+, column \d+"):
                read_rows(path)
        else:
            assert read_rows(path).rows == expected


@pytest.mark.parametrize(
    ("files", "split", "expected"),
    [
        ("train.jsonl test.jsonl", "train", "train.jsonl"),
        ("train.jsonl test.jsonl", "test", "test.jsonl"),
        ("b.json a.jsonl README.md .hidden.jsonl", "train", "a.jsonl b.json"),
        ("contest.jsonl test.jsonl", "train", "contest.jsonl"),
        ("x_train-1.jsonl x_train-0.jsonl dev.jsonl", "train", "x_train-0.jsonl x_train-1.jsonl"),
        ("train.jsonl dev.jsonl", "validation", "dev.jsonl"),
        ("train/a.jsonl test/a.jsonl", "test", "test/a.jsonl"),
        ("train_sft.jsonl train_gen.jsonl", "train_sft", "train_sft.jsonl"),
        ("a.jsonl", "test", None),
        ("test.jsonl", "train", None),
    ],
)
def test_folder_splits(tmp_path, files, split, expected):
    write(tmp_path, {name: json.dumps({"text": name}) for name in files.split()})
    if expected is None:
        with pytest.raises(MissingSplit, match=split):
            read_rows(tmp_path, split=split)
    else:
        assert [row["text"] for row in read_rows(tmp_path, split=split).rows] == expected.split()


def test_rows_of_several_files_can_be_found_and_unread_files_are_reported(tmp_path):
    write(tmp_path, {"train-a.jsonl": JSONL, "train-b.jsonl": "\n" + JSONL, "more.jsonl": JSONL})
    rows = read_rows(tmp_path)
    assert rows.locations == [1, 2, 3, 5, 6, 7]
    assert rows.location_prefix.endswith("(train-a.jsonl from 1, train-b.jsonl from 4), line ")
    assert rows.location(2).endswith("train-a.jsonl, line 3")
    assert rows.location(3).endswith("train-b.jsonl, line 2")
    assert "more.jsonl" in rows.notices[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.jsonl", "no such file"),
        ("./missing", "no such file"),
        ("", "no such file"),
        ("a.xlsx", "save it as CSV"),
        ("empty", "has no data file"),
        ("both", "named for two splits"),
        ("owner/name", "pip install datasets"),
        ({"text": ["a"]}, "one dict for each row"),
        (7, "Pass a path or a list"),
        ([], "train_dataset has no rows"),
    ],
)
def test_bad_sources(tmp_path, monkeypatch, source, message):
    write(
        tmp_path, {"a.xlsx": "PK\x03\x04", "empty/README.md": "a", "both/train_test.jsonl": JSONL}
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=message):
        read_rows(source)


def test_objects_give_the_rows_that_went_in():
    import datasets

    given = [{"a": [{"x": 1}], "b": "text"}, {"a": [{"y": {"z": "2"}}], "b": None}]
    data = datasets.Dataset.from_list(given)
    splits = datasets.DatasetDict(train=data)
    for source in (given, iter(given), data, data.to_iterable_dataset(), splits):
        rows = read_rows(source, name="mine")
        assert (rows.rows, rows.location(1)) == (given, "mine, row 1")
    with pytest.raises(MissingSplit, match="train"):
        read_rows(splits, split="test")


def test_hub_names_go_to_datasets(tmp_path, monkeypatch):
    import datasets

    write(tmp_path, {"train.jsonl": JSONL})
    load = datasets.load_dataset

    def load_locally(name, config, split):
        assert (name, config) == ("owner/name", "main")
        return load(str(tmp_path), split=split, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    assert read_rows("owner/name", config="main").rows == ROWS
    with pytest.raises(MissingSplit):
        read_rows("owner/name", config="main", split="test")


def test_local_files_need_no_heavy_import(tmp_path):
    write(tmp_path, {"a.jsonl": JSONL})
    code = "import sys, burnish.data as d; d.read_rows(sys.argv[1]); print(*sys.modules)"
    env = {**os.environ, "PYTHONPATH": str(Path(burnish.__file__).parents[1])}
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=env, text=True)
    assert not {"datasets", "torch", "transformers"} & set(loaded.split())
