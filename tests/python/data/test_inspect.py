"""`burnish inspect`, and the short form that runs print."""

import json
import random
import shutil

import pytest
import tiny

from burnish.cli.inspect import histogram


def chat(prompt, completion):
    return {
        "messages": [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
    }


ROWS = [
    chat("a", "b"),
    chat("c", "d" * 50),
    chat("e" * 50, "f"),
    chat("a", "b"),
    chat("[red]\x1b[2J", "g"),
]
DATA = [
    "--model_name_or_path=model",
    "--dataset_name=data",
    "--max_length=48",
    "--assistant_only_loss",
]


@pytest.fixture(autouse=True)
def here(tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model(), tmp_path / "model")
    (tmp_path / "data").mkdir()
    for name, rows in {"train": ROWS, "test": [chat("x", "y"), ROWS[1], chat("a", "z")]}.items():
        (tmp_path / "data" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_json_has_the_counts_and_the_first_examples(burnish, here):
    (here / "model" / "model.safetensors").unlink()
    found, _ = burnish("inspect", *DATA, "--json")
    counts = [found[name] for name in ("rows", "dropped_rows", "truncated_rows", "duplicate_rows")]
    assert counts == [5, 1, 1, 1]
    tokenizer, examples = tiny.tokenizer(), found["examples"]
    kept = [ROWS[i]["messages"] for i in (0, 1, 3, 4)]
    assert [e["input_ids"] for e in examples] == [
        tokenizer.apply_chat_template(m)["input_ids"][:48] for m in kept
    ]
    trained = [[label for label in e["labels"] if label != -100] for e in examples]
    assert tokenizer.decode(trained[0]) == "b<|im_end|>\n"
    assert found["tokens"] == sum(len(e["input_ids"]) for e in examples)
    assert found["supervised_tokens"] == sum(map(len, trained))
    assert sum(bar["rows"] for bar in found["lengths"]["histogram"]) == 5
    held_out = found["eval"]["eval"]
    assert (held_out["rows_also_in_train"], held_out["prompts_also_in_train"]) == (1, 2)


def test_a_run_trains_on_what_was_shown_and_gives_the_same_warnings(burnish):
    found, _ = burnish("inspect", *DATA, "--packing", "--json")
    assert found["packing_efficiency"] == found["tokens"] / (48 * found["packed_rows"])
    result, err = burnish(
        "sft", *DATA, "--packing", "--num_train_epochs=1", "--eval_strategy=epoch", "--json"
    )
    assert result["num_tokens"] == found["tokens"]
    assert f"{found['packing_efficiency']:.1%} full" in err and "1 duplicates" in err
    warnings = found["warnings"] + found["eval"]["eval"]["warnings"]
    assert all(f"warning: {warning}" in err for warning in warnings)
    for words in (
        "no token to learn from: data/train.jsonl, line 3",
        "(first: data/train.jsonl, line 4, as data/train.jsonl, line 1): it repeats",
        "(first: data/train.jsonl, line 2): truncated to 48",
        "(first: data/train.jsonl, line 2): the stop token <|im_end|> is cut off",
        "(first: data/test.jsonl, line 2, as data/train.jsonl, line 2): the held-out example is "
        "also",
    ):
        assert any(words in warning for warning in warnings), words


def test_a_stop_token_that_is_never_trained_is_named(burnish):
    found, _ = burnish("inspect", *DATA, "--max_length=21", "--json")
    assert any("<|im_end|> is never trained" in warning for warning in found["warnings"])


def test_trained_tokens_are_marked_and_users_text_stays_text(burnish, monkeypatch):
    out, _ = burnish("inspect", *DATA)
    assert "assistant\n\u27e6b<|im_end|>\n\u27e7" in out
    assert "[red]\\x1b[2J" in out and "\x1b" not in out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out, _ = burnish("inspect", *DATA)
    assert "\x1b[1;32mb<|im_end|>" in out and "\x1b[2J" not in out


def test_pretrainings_defaults_and_families_that_cannot_be_trained_yet(burnish, here):
    (here / "model" / "config.json").write_text('{"model_type": "gemma"}')
    found, _ = burnish("inspect", *DATA[:3], "--method=pretrain", "--json")
    assert found["dropped_rows"] == found["truncated_rows"] == 0
    tokens = sum(
        len(tiny.tokenizer().apply_chat_template(r["messages"])["input_ids"]) for r in ROWS
    )
    assert found["packed_rows"] == -(-tokens // 48)


@pytest.mark.parametrize("seed", range(30))
def test_a_histogram_has_few_bars_and_every_example(seed):
    rng = random.Random(seed)
    top = 10 ** rng.randrange(1, 7)
    lengths = {
        rng.randrange(rng.choice([0, top // 2]), top): rng.randrange(1, 9)
        for _ in range(rng.randrange(1, 40))
    }
    bars = histogram(lengths)
    assert len(bars) <= 22 and sum(bar["rows"] for bar in bars) == sum(lengths.values())


def test_a_mapping_to_a_name_that_nothing_reads_is_rejected(burnish):
    _, err = burnish("inspect", *DATA, "--dataset_columns=mesages=chat", status=2)
    assert "the nearest is 'messages'" in err
