"""The commands as a user runs them, on tiny models."""

import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
import torch
import transformers

from burnish.hub import ModelSource
from burnish.logging.progress import ProgressDisplay
from burnish.tokenizer.auto import load_tokenizer

TEXTS = [f"{n} and {n} make {2 * n}." for n in range(12)]


@pytest.fixture
def workdir(tmp_path, tiny_model, monkeypatch):
    """A working folder that holds `model` and `rows.jsonl`."""
    shutil.copytree(tiny_model(), tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    monkeypatch.chdir(tmp_path)
    return tmp_path


MODEL = ["--model_name_or_path", "model"]
SFT = ["sft", *MODEL, "--dataset_name", "rows.jsonl", "--output_dir", "out", "--max_steps", 4]
SFT += ["--per_device_train_batch_size", 2, "--learning_rate", "1e-2", "--logging_steps", 1]
EVAL = ["eval", "--dataset_name", "rows.jsonl", "--json"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def append(path, text):
    path.write_text(path.read_text() + text)


WEIGHTS = "model/model.safetensors"
BAD_INPUTS = {
    "missing weights": (lambda root: (root / WEIGHTS).unlink(), [], "safetensors"),
    "truncated weights": (
        lambda root: os.truncate(root / WEIGHTS, 50_000),
        [],
        "model.safetensors",
    ),
    "pickled weights": (
        lambda root: (root / WEIGHTS).rename(root / "model/model.bin"),
        [],
        "pickled",
    ),
    "architecture": (lambda root: edit_json(root / "model/config.json", model_type="t5"), [], "t5"),
    "config field": (
        lambda root: edit_json(root / "model/config.json", hidden_act="mish"),
        [],
        "hidden_act",
    ),
    "broken config": (lambda root: append(root / "model/config.json", "}"), [], "config.json"),
    "no tokenizer": (lambda root: (root / "model/tokenizer.json").unlink(), [], "tokenizer.json"),
    "tokenizer elsewhere": (
        lambda root: edit_json(
            root / "model/tokenizer_config.json", fast_tokenizer_files=["../tokenizer.1.0.json"]
        ),
        [],
        "not in this folder",
    ),
    "huge heads": (
        lambda root: edit_json(root / "model/config.json", head_dim=2**30),
        [],
        "head_dim",
    ),
    "GGUF": (lambda root: (root / "a.gguf").touch(), ["--model_name_or_path", "."], "llama-cli"),
    "malformed row": (
        lambda root: append(root / "rows.jsonl", '{"text": "cut'),
        [],
        "jsonl, line 13",
    ),
    "wrong row": (lambda root: append(root / "rows.jsonl", '{"txt": "a"}'), [], "jsonl, line 13"),
    "misspelled option": (None, ["--lerning_rate", 1], "'learning_rate'"),
    "abbreviation": (None, ["--learn", 1], "unknown option"),
    "no value": (None, ["--seed"], "--seed"),
    "out of range": (None, ["--per_device_train_batch_size", 0], "per_device_train_batch_size"),
    "schedule": (None, ["--lr_scheduler_type", "cosin"], "cosine"),
    "unwritable output": (None, ["--output_dir", "rows.jsonl/out"], "rows.jsonl/out"),
    "missing model": (None, ["--model_name_or_path", "./nowhere"], "no such folder"),
    "missing data": (None, ["--dataset_name", "nowhere.jsonl"], "no such file"),
    "missing config": (None, ["--config", "nowhere.yaml"], "nowhere.yaml"),
    "no held-out data": (None, ["--eval_strategy", "epoch"], "--eval_dataset_name"),
    "EOS token": (None, ["--eos_token", "<eot>"], "<eot>"),
    "device": (None, ["--device", "abacus"], "abacus"),
    "nothing to resume": (None, ["--resume_from_checkpoint", "./nowhere"], "nowhere"),
    "LoRA target": (None, ["--use_peft", "--lora_target_modules", "q_prog"], "q_prog"),
    "not UTF-8": (None, ["--eos_token", "\udcff"], "UTF-8"),
    "escapes": (None, ["--dataset_name", "\x1b[2J.jsonl"], r"\x1b[2J"),
}
AFTER_LOADING = {"nothing to resume", "LoRA target"}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_reported_before_training(burnish, workdir, monkeypatch, case):
    damage, words, message = BAD_INPUTS[case]
    if damage:
        damage(workdir)
    if case not in AFTER_LOADING:
        monkeypatch.setattr("burnish._engine.Model", lambda *_: pytest.fail("weights were read"))
    out, err = burnish(*SFT, *words, "--json", status=2)
    assert message in err.partition("error: ")[2]
    assert out == "" and "\x1b" not in err
    assert not list(workdir.glob("out/*"))


def test_a_finished_model_is_overwritten_only_when_asked(burnish, workdir):
    burnish(*SFT)
    before = contents(workdir / "out")
    assert "overwrite_output_dir" in burnish(*SFT, "--seed", 1, status=2)[1]
    burnish(*SFT, "--seed", 1, "--resume_from_checkpoint", "false", status=2)
    assert contents(workdir / "out") == before
    burnish(*SFT, "--seed", 1, "--overwrite_output_dir")
    assert contents(workdir / "out")["model.safetensors"] != before["model.safetensors"]


@pytest.mark.parametrize("words", [[], ["--no_bf16", "--packing"], ["--use_peft"]])
def test_training_lowers_the_loss_and_reports_once(burnish, workdir, words):
    held_out = ["--eval_dataset_name", "rows.jsonl", "--eval_strategy", "steps", "--eval_steps", 4]
    result, err = burnish(*SFT, *words, *held_out, "--torch_compile", "--json")
    assert result["global_step"] == 4
    for text in [
        "kernels:",
        "train: 12 examples",
        "peak memory",
        "torch_compile",
        "step 3/4",
        "mean loss",
    ]:
        assert err.count(text) == 1, text
    last = json.loads((workdir / "out/metrics.jsonl").read_text().splitlines()[-1])
    before = burnish(*EVAL, *MODEL)[0]["loss"]
    after = burnish(*EVAL, "--model_name_or_path", "out")[0]["loss"]
    assert after < before
    # bf16 keeps 8 bits, and `eval` computes in fp32.
    assert after == pytest.approx(last["eval_loss"], rel=1e-5 if "--no_bf16" in words else 2**-8)


def test_eval_gives_the_loss_of_transformers_and_takes_a_training_config(burnish, workdir):
    (workdir / "run.yaml").write_text("learning_rate: 1e-3\nwarmup_ratio: 0.1\nuse_peft: true")
    result, err = burnish(*EVAL, *MODEL, "--config", "run.yaml")
    model, tokenizer = tiny.build("llama"), tiny.tokenizer()
    rows = [torch.tensor([[*tokenizer(text)["input_ids"], tiny.EOS]]) for text in TEXTS]
    count = sum(row.numel() - 1 for row in rows)
    loss = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows) / count
    assert result["supervised_tokens"] == count
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert "no effect from learning_rate, warmup_ratio, use_peft" in err


def test_eval_takes_the_test_split_of_a_source_that_a_run_trains_on(burnish, workdir):
    (workdir / "splits").mkdir()
    shutil.copy(workdir / "rows.jsonl", workdir / "splits/train.jsonl")
    (workdir / "splits/test.jsonl").write_text('{"text": "abc"}')
    (workdir / "run.yaml").write_text("datasets: [{path: splits, split: train}]")
    result, err = burnish("eval", *MODEL, "--config", "run.yaml", "--json")
    assert result["supervised_tokens"] < 5
    assert "so 'test' is scored" in err
    result, err = burnish("eval", *MODEL, "--config=run.yaml", "--dataset_train_split=a", "--json")
    assert result["supervised_tokens"] > 100
    assert "'train', and that is scored here" in err


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "a", "rejected": "b"},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {
            key: [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
            for key in ["chosen", "rejected"]
        },
    ],
)
def test_the_advice_for_pairs_in_sft_works(burnish, workdir, row):
    (workdir / "rows.jsonl").write_text(json.dumps(row))
    err = burnish(*SFT, status=2)[1]
    assert "burnish dpo" in err
    columns = err[err.index("{") : err.index("}") + 1]
    assert burnish(*SFT, "--dataset_columns", columns, "--json")[0]["global_step"] == 4


def test_an_adapter_is_read_beside_a_gguf_file(burnish, workdir):
    burnish(*SFT, "--use_peft")
    before = burnish(*EVAL, "--model_name_or_path", "out")[0]["loss"]
    for path in workdir.glob("out/tokenizer*"):
        path.unlink()
    (workdir / "out/adapter.gguf").touch()
    assert burnish(*EVAL, "--model_name_or_path", "out")[0]["loss"] == before


def test_an_adapters_template_keeps_the_other_named_templates(burnish, workdir):
    burnish(*SFT, "--use_peft")
    for path in workdir.glob("out/tokenizer*"):
        path.unlink()
    (workdir / "out/chat_template.jinja").write_text("mine")
    (workdir / "model/additional_chat_templates").mkdir()
    (workdir / "model/additional_chat_templates/tool_use.jinja").write_text("tools")
    found = load_tokenizer(ModelSource.find("out")).chat_template
    assert found == {"default": "mine", "tool_use": "tools"}


def test_chat_takes_an_adapters_template_without_its_tokenizer(burnish, workdir):
    burnish(*SFT, "--use_peft")
    for path in workdir.glob("out/tokenizer*"):
        path.unlink()
    (workdir / "out/chat_template.jinja").write_text("{{ raise_exception('mine') }}")
    assert "mine" in burnish("chat", "--model_name_or_path", "out", "--prompt", "a", status=2)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_that_resumes_exactly(burnish, workdir, monkeypatch, number):
    burnish(*SFT, "--output_dir", "whole")
    handler, show = signal.getsignal(number), ProgressDisplay.on_step

    def interrupt(self, step):
        show(self, step)
        if step["step"] == 2:
            signal.raise_signal(number)

    monkeypatch.setattr(ProgressDisplay, "on_step", interrupt)
    assert "--resume_from_checkpoint true" in burnish(*SFT, status=1)[1]
    assert signal.getsignal(number) is handler
    assert (workdir / "out/checkpoint-2").is_dir() and not (
        workdir / "out/model.safetensors"
    ).exists()
    burnish(*SFT, "--resume_from_checkpoint", "true")
    whole, resumed = contents(workdir / "whole"), contents(workdir / "out")
    assert resumed["model.safetensors"] == whole["model.safetensors"]


def test_a_terminal_gets_a_bar(burnish, workdir, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = burnish(*SFT)[1]
    assert "step 3/4" not in err
    assert all(text in err for text in ["4/4", "loss", "tokens/s", "B  ", "left"])


def greedy(ids, count):
    model = tiny.build("llama")
    return model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def test_generate_is_greedy_or_seeded(burnish, workdir):
    words = ["generate", *MODEL, "--prompt", "Hello", "--max_new_tokens", 12]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    ids = greedy(tokenizer("Hello")["input_ids"], 12)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    assert burnish(*words, "--temperature", 0, "--json")[0] == {"text": text, "token_ids": ids}
    assert burnish(*words)[0] == text + "\n"
    a, b, c = (burnish(*words, "--temperature", 1, "--seed", s, "--json")[0] for s in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_stop_string_ends_the_text(burnish, workdir, command):
    words = [command, *MODEL, "--prompt", "Hello", "--max_new_tokens", 40, "--json"]
    text = burnish(*words)[0]["text"]
    stop = [letter for letter in text if letter.isascii() and letter.isalpha()][1]
    cut = burnish(*words, "--stop_strings", "never said", stop)[0]["text"]
    assert cut == text[: text.index(stop) + 1] != text


def test_chat_remembers_the_conversation(burnish, workdir, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Lost\n/clear\nHi\n\nMore\n"))
    result = burnish("chat", *MODEL, "--system_prompt", "Be", "--max_new_tokens", 5, "--json")[0]
    *asked, _ = result["messages"]
    assert [turn["content"] for turn in asked if turn["role"] != "assistant"] == [
        "Be",
        "Hi",
        "More",
    ]
    ids = tiny.tokenizer().apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert result["token_ids"] == greedy(ids, 5)


def test_inspect_takes_its_file_as_a_positional_and_plan_asks_for_a_method(burnish, workdir):
    assert burnish("inspect", "rows.jsonl", *MODEL, "--json")[0]["rows"] == len(TEXTS)
    assert "`burnish plan sft`" in burnish("plan", *MODEL, status=2)[1]


def test_models_lists_the_families(burnish):
    assert {row["model_type"] for row in burnish("models", "--json")[0]} >= set(tiny.FAMILIES)
    assert "LlamaForCausalLM" in burnish("models")[0]


def test_a_fresh_process_prints_only_json_and_imports_no_other_trainer(workdir):
    command = [sys.executable, "-X", "importtime", "-m", "burnish", *map(str, SFT), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout)["global_step"] == 4
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in loaded
    assert not loaded & {"datasets", "peft", "trl", "transformers.modeling_utils"}
