"""The token cache: tokens are computed once, are deterministic, and are never stale."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import datasets
import oracle
import pytest
import tiny
from megatron_files import write_megatron

from burnish import SFTConfig, SFTTrainer
from burnish._native import engine
from burnish.data.cache import folder, lazy_tokenizer
from burnish.data.tokenize import encoder
from burnish.errors import InputError, RunError

FIXTURES = Path(__file__).parents[2] / "fixtures"


def chat(n):
    turns = [("user", f"Twice {n}?"), ("assistant", str(2 * n) * (1 + n % 7))]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def here(tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model(), tmp_path / "model")
    write(tmp_path / "rows.jsonl", map(chat, range(12)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    return tmp_path


def make(data="rows.jsonl", tokenizer=None, formatting_func=None, **options):
    args = SFTConfig(**{"output_dir": "out", "bf16": False} | options)
    return SFTTrainer(
        "model",
        args,
        train_dataset=data,
        processing_class=tokenizer,
        formatting_func=formatting_func,
    )


def prepared(*data, **options):
    """The data's fingerprint, and whether its tokens came from the cache."""
    examples = make(*data, **options)._train
    return examples.dataset.fingerprint, examples.sources[0][1].was_cached


def edit_keeping_size_and_time(path, old, new):
    before = path.stat()
    path.write_text(path.read_text().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def swap_two_tokens():
    path = Path("model/tokenizer.json")
    whole = json.loads(path.read_text())
    vocab = whole["model"]["vocab"]
    vocab["T"], vocab["w"] = vocab["w"], vocab["T"]
    path.write_text(json.dumps(whole))


CHANGES = {
    "a row": lambda: edit_keeping_size_and_time(Path("rows.jsonl"), "Twice", "Twine"),
    "the template": lambda: edit_keeping_size_and_time(
        Path("model/chat_template.jinja"), "\\n", "::"
    ),
    "the vocabulary": swap_two_tokens,
    "the mask": lambda: {"assistant_only_loss": True},
    "the length": lambda: {"max_length": 20},
    "packing": lambda: {"packing": True},
    "the order": lambda: {"shuffle_dataset": True},
    "the split": lambda: {"test_split_size": 2},
    "new tokens": lambda: {"new_tokens": ["Twice"]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_stale_tokens_are_never_served(here, change, monkeypatch):
    monkeypatch.setattr(folder, "_MEMOIZE_FROM_BYTES", 0)  # as if the files were large and old
    monkeypatch.setattr(folder, "_SETTLE_SECONDS", -1)
    first, _ = prepared()
    assert prepared() == (first, True)
    options = CHANGES[change]() or {}
    assert first != prepared(**options)[0] == prepared(dataset_cache=False, **options)[0]


def test_a_template_file_and_the_date_are_part_of_the_key(here, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2031, 1, 1)

    template = here / "own.jinja"
    template.write_text(tiny.CHATML)
    plain, _ = prepared(chat_template_path=template)
    template.write_text("{{ strftime_now('%Y') }}" + tiny.CHATML)
    options = {"chat_template_path": template, "max_steps": 2, "save_steps": 1}
    dated, _ = prepared(**options)
    assert dated != plain and prepared(**options) == (dated, True)
    make(**options).train()
    monkeypatch.setattr(lazy_tokenizer, "datetime", Later)
    assert prepared(**options, output_dir="other")[0] not in (plain, dated)
    make(**options).train(resume_from_checkpoint="out/checkpoint-1")  # It keeps its own date.


def test_objects_are_keyed_by_content(here):
    tokenizer, data = tiny.tokenizer(), datasets.Dataset.from_list(list(map(chat, range(12))))
    first, _ = prepared(data, tokenizer)
    assert prepared(data, tokenizer) == (first, True)
    other = data.map(lambda row: chat(1), new_fingerprint=data._fingerprint)
    assert (
        prepared(other, tokenizer)[0]
        != first
        != prepared(data.select(range(11, -1, -1)), tokenizer)[0]
    )
    tokenizer.chat_template += "!"
    assert prepared(data, tokenizer)[0] != first
    results = {prepared(formatting_func=lambda row, word=word: word) for word in ("ab", "ab", "cd")}
    assert len(results) == 2 and not any(cached for _, cached in results)


@pytest.mark.parametrize("suffix", [".tokens", ".rows", ".tokenizer"])
def test_a_corrupt_cache_is_rebuilt(here, suffix):
    first, _ = prepared()
    (path,) = (here / "cache").glob(f"*{suffix}")
    whole = path.read_bytes()
    for at in range(5, len(whole), len(whole) // 7):
        for corrupted in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(corrupted)
            assert prepared()[0] == first


def test_a_second_run_needs_neither_transformers_nor_datasets_and_ends_the_same(here):
    code = "import sys, burnish.cli.main as c; c.main(sys.argv[1:]); print(*sys.modules)"
    words = ["sft", "--model_name_or_path=model", "--dataset_name=rows.jsonl", "--max_steps=2"]
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code, *words, f"--output_dir={out}"],
            capture_output=True,
            text=True,
            check=True,
        )
        for out in "ab"
    )
    assert "transformers" in first.stdout.split()
    assert not {"transformers", "datasets", "pyarrow", "jinja2"} & set(second.stdout.split())
    for path in (here / "a").glob("*.*"):
        assert (
            path.name in ("metrics.jsonl", "burnish_run.json")
            or path.read_bytes() == (here / "b" / path.name).read_bytes()
        )


def test_a_folder_that_cannot_be_written_is_only_a_note(here, capsys):
    assert prepared(dataset_cache_dir="rows.jsonl/cache") == (prepared()[0], False)
    assert "tokens are not cached" in capsys.readouterr().err


def test_only_its_own_old_files_are_pruned(here):
    prepared()
    (here / "cache" / "mine.tokens").write_text("keep")
    for path in (here / "cache").iterdir():
        os.utime(path, (0, 0))
    write(here / "rows.jsonl", [chat(1)])
    prepared()
    assert len(list((here / "cache").glob("*.tokens"))) == 2  # the new one, and the foreign file


def test_a_file_that_changes_while_it_is_read_is_rejected(here, monkeypatch):
    chunk = encoder.Encoder.chunk

    def meddle(self, rows):
        edit_keeping_size_and_time(here / "rows.jsonl", "Twice", "Twine")
        return chunk(self, rows)

    monkeypatch.setattr(encoder.Encoder, "chunk", meddle)
    with pytest.raises(InputError, match="changed while it was read"):
        make()
    assert not list((here / "cache").glob("*.tokens*"))


def test_any_number_of_processes_give_the_same_tokens_and_notices(here):
    rows = [chat(n) if n % 997 else {"messages": []} for n in range(4500)]
    rows[3333]["messages"][0]["content"] = "<|im_end|>"
    write(here / "rows.jsonl", rows)
    options = {"dataset_cache": False, "skip_bad_rows": True, "assistant_only_loss": True}
    alone, parallel = (make(dataset_num_proc=n, **options)._train for n in (1, 3))
    assert (alone.dataset.fingerprint, alone.notices) == (
        parallel.dataset.fingerprint,
        parallel.notices,
    )
    assert parallel.skipped == 5 and "(first: rows.jsonl, line 3334)" in parallel.notices[-1]
    write(here / "rows.jsonl", rows[1:997] * 3 + rows)
    with pytest.raises(InputError, match=r"rows.jsonl, line 2989: 'messages' is an empty array"):
        make(dataset_num_proc=3)


def test_a_worker_that_dies_is_reported(here):
    parent = os.getpid()
    with pytest.raises(RunError, match="died"):
        make(
            [{"a": 1}] * 3000,
            formatting_func=lambda _: "a" if os.getpid() == parent else os._exit(9),
            dataset_num_proc=2,
        )


def test_an_endless_stream_is_read_as_far_as_max_steps_needs(here, burnish, monkeypatch):
    def load(name, config, split, streaming):
        assert (name, split, streaming) == ("owner/endless", "train", True)
        return datasets.IterableDataset.from_generator(lambda: map(chat, itertools.count()))

    monkeypatch.setattr(datasets, "load_dataset", load)
    words = [
        "--model_name_or_path=model",
        "--dataset_name=owner/endless",
        "--dataset_streaming",
        "--json",
    ]
    found, _ = burnish("inspect", *words, "--max_steps=300")
    assert found["rows"] == 3000 and "only the first 3,000 rows" in found["warnings"][-1]
    found, _ = burnish("inspect", *words, "--max_steps=100", "--packing", "--max_length=200")
    assert 800 <= found["packed_rows"] < 1200


def documents_of(corpus):
    data = engine.Dataset.mixed([(corpus, "{}")], "{}", '{"max_length": 0}')
    return [(d["place"], d["input_ids"], d["labels"]) for d in data.first_documents(99)]


def test_the_stored_formats_still_open():
    corpus = engine.Corpus.open(str(FIXTURES / "tokens-v1" / "a.tokens"))
    expected = [
        ("a, line 2", [5, 6, 7], [-100, -100, 7]),
        ("b, line 1", [65535, 1, 2], [-100, 9, 2]),
    ]
    assert documents_of(corpus) == expected
    before = (FIXTURES / "tokens-v1" / "a.rows").read_bytes()
    data = engine.Dataset.mixed([(corpus, "{}")], "{}", "{}", FIXTURES / "tokens-v1" / "a.rows")
    assert data.sequence_lengths() == [6]  # It was packed, which these options do not ask for.
    assert (FIXTURES / "tokens-v1" / "a.rows").read_bytes() == before


@pytest.mark.parametrize("kind", ["uint16", "int32"])
def test_megatrons_own_files_are_read(kind):
    """Megatron Core wrote them. The second document is two sequences."""
    found = documents_of(engine.Corpus.open_megatron(str(FIXTURES / "megatron" / kind)))
    largest = {"uint16": 65535, "int32": 70000}[kind]
    assert [ids for _, ids, _ in found] == [[1, 2, 3, 258], [4, 5, 6, 7, 258], [largest, 258]]
    assert all(labels[1:] == ids[1:] for _, ids, labels in found)
    assert found[1][0].endswith(f"{kind}.bin, document 1")


def test_megatron_files_train_as_their_ids_do(here):
    documents = [ids for ids, _ in oracle.random_rows()]
    (here / "shards").mkdir()
    write_megatron("whole", documents)
    write_megatron("shards/a", documents[:2])
    write_megatron("shards/b", documents[2:])
    options = {"packing": True, "packing_strategy": "fill", "max_length": 32}
    expected, _ = prepared([{"input_ids": ids} for ids in documents], **options)
    for name in ("whole", "whole.bin", "whole.idx", "shards", "shards/*"):
        assert prepared(name, **options)[0] == expected
    write_megatron("whole", [[1, 2], [3, 999]])
    with pytest.raises(InputError, match=r"whole.bin, document 1 has the id 999"):
        make("whole").train()


def test_a_corrupt_megatron_index_is_rejected_or_harmless(tmp_path):
    whole = (FIXTURES / "megatron" / "uint16.idx").read_bytes()
    shutil.copy(FIXTURES / "megatron" / "uint16.bin", tmp_path / "a.bin")
    rejected = 0
    for at, byte in itertools.product(range(len(whole)), (None, 1, 0x80)):
        tail = b"" if byte is None else bytes([whole[at] ^ byte]) + whole[at + 1 :]
        (tmp_path / "a.idx").write_bytes(whole[:at] + tail)
        try:
            assert engine.Corpus.open_megatron(str(tmp_path / "a")).tokens == 11
        except InputError as error:
            rejected += str(tmp_path / "a") in str(error)
    assert rejected > 2.8 * len(whole)


def test_a_packed_run_of_the_first_release_resumes(here):
    """Its 1,200 shuffled examples are enough for packing to be refined."""
    shutil.copytree(FIXTURES / "packed-v2", here / "out")
    run = json.loads((here / "out" / "run.json").read_text())
    rows = [{"input_ids": [1 + (n + i) % 15 for i in range(20 + n * n % 23)]} for n in range(1200)]
    trainer = SFTTrainer(
        FIXTURES / "checkpoint-v1" / "base",
        SFTConfig("out", **run["options"]),
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
    )
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(run["next_loss"], rel=1e-5)
