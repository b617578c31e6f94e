"""By default, no save rounds away a fine-tune, as judged by transformers' logits."""

import json
import shutil

import adapters
import gguf
import layouts
import oracle
import peft
import pytest
import tiny
import torch
from adapters import ALL, IDS, LORA
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import burnish
from burnish.models.drift import PROBE_TEXTS

pytestmark = pytest.mark.filterwarnings("ignore")
EVEN = {"hidden_size": 96, "intermediate_size": 160}
TINY_LR, LARGE_LR = 3e-6, 1e-2  # for steps far below and far above the spacing of bf16


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    tiny.build("llama", **EVEN).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny_lr_run(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("faint")
    layouts.make("SFT", base, out, learning_rate=TINY_LR).train()
    return out


def adapter(base, folder, size, seed=0):
    """A LoRA from PEFT, whose change to each weight is about `size`."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(oracle.reference(base), adapters.config_of(LORA | ALL))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=6 * size)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model, rows=IDS):
    """A folder is loaded in the dtype that its config names, like a server's `auto`."""
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype="auto").float()
    return torch.cat([oracle.reference_forward(model, ids) for ids in rows])


def relative_error(base, trained, saved):
    before, expected, got = map(logits, (base, trained, saved))
    return ((got - expected).norm() / (expected - before).norm()).item()


def saved_dtype(folder):
    name = json.loads((folder / "config.json").read_text())["dtype"]
    assert {t.dtype for t in load_file(folder / "model.safetensors").values()} == {
        getattr(torch, name)
    }
    return name


@pytest.mark.parametrize("size", [1e-5, 1e-4, 4e-4, 1e-3, 2e-2])
def test_a_default_export_or_merge_keeps_a_change_of_any_size(base, tmp_path, capsys, size):
    trained = adapter(base, tmp_path / "adapter", size, seed=round(size * 1e5))
    recipe = {"merge_method": "passthrough", "models": [{"model": str(tmp_path / "adapter")}]}
    for write, model in ((burnish.export, tmp_path / "adapter"), (burnish.merge, recipe)):
        result = write(model, out := tmp_path / write.__name__)
        assert relative_error(base, trained, out) < 0.2
        assert result["dtype"] == saved_dtype(out)
        err = capsys.readouterr().err
        assert f"serve: in {result['dtype']}" in err
        assert "warning" not in err
        if size == 1e-5:
            assert "--dtype float32" in err
            assert "--dtype float32" in (out / "README.md").read_text()
        if size == 2e-2:
            assert result["dtype"] == "bfloat16"


def test_a_default_gguf_keeps_a_small_change(base, tmp_path):
    adapter(base, tmp_path / "adapter", 1e-5)
    result = burnish.export(tmp_path / "adapter", tmp_path / "out", format="gguf")
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32"}
    assert result["quantization"] == "f32"
    assert result["drift"]["change_lost"] < 0.01


def test_an_export_without_a_logits_check_keeps_a_small_change(base, tmp_path):
    adapter(base, tmp_path / "adapter", 1e-5)
    assert (
        burnish.export(tmp_path / "adapter", tmp_path / "out", check_tokens=0)["dtype"] == "float32"
    )


def test_a_qlora_export_merges_into_the_dequantized_base(base, tmp_path):
    trainer = layouts.make("SFT", base, tmp_path / "run", {}, learning_rate=1e-4, load_in_4bit=True)
    trainer.train()
    burnish.export(tmp_path / "run", tmp_path / "out")
    adapters.assert_same_logits(logits(tmp_path / "out"), trainer.model.native.logits(IDS))


@pytest.mark.parametrize("size", [1e-5, 1e-4, 1e-3])
def test_the_reported_loss_is_that_of_the_margin(base, tmp_path, capsys, size):
    trained = adapter(base, tmp_path / "adapter", size)
    drift = burnish.export(tmp_path / "adapter", tmp_path / "out", dtype="bfloat16")["drift"]
    assert saved_dtype(tmp_path / "out") == "bfloat16"
    texts = tiny.tokenizer()(list(PROBE_TEXTS))["input_ids"]
    before, expected, got = (
        logits(model, [ids[:-1] for ids in texts]).double().log_softmax(1)
        for model in (base, trained, tmp_path / "out")
    )
    shift = expected.exp() - before.exp()
    kept = (shift * (got - before)).sum() / (shift * (expected - before)).sum()
    assert drift["change_lost"] == pytest.approx(abs(1 - kept.item()), abs=0.01)
    assert ("warning: rounding to bfloat16 loses" in capsys.readouterr().err) == (kept < 0.9)


def test_noise_larger_than_the_change_in_the_weights_is_no_loss(base, tmp_path, capsys):
    """Training changes the directions that affect the outputs, and rounding noise mostly not."""
    layouts.make("SFT", base, tmp_path / "run", learning_rate=1e-4).train()
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, layouts.rows_for("SFT"))))
    options = {"quantization": "q8_0", "eval_dataset_name": str(tmp_path / "held.jsonl")}
    drift = burnish.export(tmp_path / "run", tmp_path / "out", **options)["drift"]
    before, after = (load_file(f / "model.safetensors") for f in (base, tmp_path / "run"))
    change = sum((after[name] - before[name]).square().sum() for name in after)
    assert drift["weight_error"] ** 2 * sum(t.square().sum() for t in after.values()) > change
    assert drift["change_lost"] < 0.05
    assert "warning" not in capsys.readouterr().err


def test_a_full_fine_tune_is_measured_against_its_recorded_base(tiny_lr_run, tmp_path, capsys):
    for name, model in (("final", tiny_lr_run), ("checkpoint", tiny_lr_run / "checkpoint-3")):
        assert (
            burnish.export(model, tmp_path / name, dtype="bfloat16")["drift"]["change_lost"] > 0.5
        )
        assert "warning: rounding to bfloat16 loses" in capsys.readouterr().err
    moved = shutil.copytree(tiny_lr_run, tmp_path / "moved")
    oracle.edit_json(moved / "burnish_run.json", model={"name": str(tmp_path / "gone")})
    assert "change_lost" not in burnish.export(moved, tmp_path / "out", dtype="bfloat16")["drift"]


def test_a_merge_with_a_float32_fine_tune_is_float32(base, tiny_lr_run, tmp_path, capsys):
    models = [{"model": str(tiny_lr_run), "parameters": {"weight": 1}}]
    recipe = {"merge_method": "task_arithmetic", "base_model": str(base), "models": models}
    burnish.merge(recipe, tmp_path / "default")
    assert relative_error(base, tiny_lr_run, tmp_path / "default") < 0.01
    result = burnish.merge(recipe | {"dtype": "bfloat16"}, tmp_path / "named")
    assert saved_dtype(tmp_path / "named") == "bfloat16"
    assert result["drift"]["change_lost"] > 0.5
    assert "warning: rounding to bfloat16 loses" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "auto"}, {"dtype": "bfloat16"}, {"model_init_kwargs": {"dtype": "bfloat16"}}],
    ids=str,
)
def test_a_run_keeps_a_small_change(base, tiny_lr_run, tmp_path, capsys, options):
    trainer = layouts.make("SFT", base, tmp_path / "out", learning_rate=TINY_LR, **options)
    trainer.train()
    assert "vLLM needs `--dtype float32`" in capsys.readouterr().err
    trainer.save_model(tmp_path / "copy")
    trainer.model.save_pretrained(tmp_path / "model")
    for name in ("out", "out/checkpoint-3", "copy", "model"):
        assert relative_error(base, tiny_lr_run, tmp_path / name) == 0


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_a_run_saves_in_the_dtype_that_keeps_its_change(base, tmp_path, capsys, dtype):
    options = {
        "learning_rate": LARGE_LR,
        "dtype": dtype,
        "new_tokens": [f"<{n}>" for n in range(9)],
    }
    layouts.make("SFT", base, tmp_path, **options).train()
    assert saved_dtype(tmp_path) == "bfloat16"
    assert "rounding to bfloat16 loses" in capsys.readouterr().err


def test_a_small_second_run_on_one_object_is_not_hidden_by_the_first(base, tmp_path, capsys):
    model = burnish.AutoModelForCausalLM.from_pretrained(base)
    layouts.make("SFT", model, tmp_path / "first", learning_rate=LARGE_LR).train()
    capsys.readouterr()
    layouts.make("SFT", model, tmp_path / "second", learning_rate=TINY_LR, dtype="bfloat16").train()
    assert saved_dtype(tmp_path / "second") == "float32"
    assert "vLLM needs `--dtype float32`" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "dtype"), [(TINY_LR, "float32"), (LARGE_LR, "bfloat16")])
def test_an_export_keeps_what_an_adapters_last_run_added(base, tmp_path, rate, dtype):
    adapter(base, tmp_path / "first", 2e-2)
    layouts.make("SFT", tmp_path / "first", tmp_path / "second", learning_rate=rate).train()
    assert burnish.export(tmp_path / "second", tmp_path / "out")["dtype"] == dtype


def test_a_corrupt_base_tokenizer_does_not_stop_the_measurement(base, tmp_path):
    damaged = shutil.copytree(base, tmp_path / "base")
    (damaged / "tokenizer.json").write_text("{")
    options = {"learning_rate": LARGE_LR, "dtype": "bfloat16", "tokenizer_name_or_path": str(base)}
    layouts.make("SFT", damaged, tmp_path / "out", **options).train()
    assert saved_dtype(tmp_path / "out") == "bfloat16"


def test_an_export_that_clearly_needs_float32_is_written_once(base, tmp_path, monkeypatch):
    from burnish.weights.export import SafetensorsWriter

    adapter(base, tmp_path / "adapter", 1e-5)
    dtypes, write = [], SafetensorsWriter.write

    def counted(self, destination):
        dtypes.append(self.settings["dtype"])
        return write(self, destination)

    monkeypatch.setattr(SafetensorsWriter, "write", counted)
    burnish.export(tmp_path / "adapter", tmp_path / "out")
    assert dtypes == ["float32"]


@pytest.mark.parametrize("name", ["gpt2", *tiny.ZOO])
def test_every_family_is_measured(tmp_path, capsys, name):
    tiny.build(name).bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    options = {"learning_rate": TINY_LR, "max_steps": 1, "save_strategy": "no", "dtype": "bfloat16"}
    layouts.make("SFT", base, tmp_path / "out", rows=layouts.rows_for("SFT", 2), **options).train()
    assert "bfloat16 would lose" in capsys.readouterr().err
    models = [{"model": str(folder)} for folder in (base, tmp_path / "out")]
    recipe = {"merge_method": "linear", "models": models, "parameters": {"weight": 1}}
    result = burnish.merge(recipe | {"dtype": "bfloat16"}, tmp_path / "merged")
    assert result["drift"]["change_lost"] > 0.5


@pytest.mark.parametrize(("rate", "dtype"), [(TINY_LR, "float32"), (LARGE_LR, "bfloat16")])
def test_ranks_agree_on_the_dtype(ranks, base, tmp_path, rate, dtype):
    size, layout = layouts.layout("d2 z3")
    options = {"learning_rate": rate, "dtype": "bfloat16", **layout}
    ranks(size)(layouts.train, "SFT", str(base), tmp_path, **options)
    assert saved_dtype(tmp_path) == dtype


def test_a_dtype_given_to_save_pretrained_is_used_and_measured(base, tmp_path, capsys):
    trainer = layouts.make("SFT", base, tmp_path / "out", learning_rate=TINY_LR)
    trainer.train()
    loaded = burnish.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for name, model in (("trained", trainer.model), ("loaded", loaded)):
        model.save_pretrained(tmp_path / name, dtype="bfloat16")
        assert saved_dtype(tmp_path / name) == "bfloat16"
        assert "warning: rounding to bfloat16 loses" in capsys.readouterr().err


@pytest.mark.parametrize("use", ["saved", "resized", "trained"])
def test_loading_in_bf16_does_not_erase_a_fine_tune(tiny_lr_run, tmp_path, use):
    model = burnish.AutoModelForCausalLM.from_pretrained(tiny_lr_run, dtype="bfloat16")
    if use == "resized":
        model.resize_token_embeddings(tiny.VOCAB_SIZE + 1)
    if use == "trained":
        layouts.make("SFT", model, tmp_path / "run", learning_rate=0, bf16=True).train()
    model.save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out/model.safetensors")
    for name, weight in load_file(tiny_lr_run / "model.safetensors").items():
        assert torch.equal(saved[name][: len(weight)], weight)
    assert model.dtype == torch.bfloat16


def test_an_untouched_bf16_model_is_saved_in_bf16(base, tmp_path):
    burnish.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path)
    assert saved_dtype(tmp_path) == "bfloat16"


@pytest.mark.parametrize(
    "lora",
    [{"init_lora_weights": "pissa"}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_an_adapter_that_holds_part_of_its_base_is_not_rounded(base, tmp_path, capsys, lora):
    trainer = layouts.make(
        "SFT", base, tmp_path / "out", lora, learning_rate=1e-5, dtype="bfloat16"
    )
    trainer.train()
    expected, before = trainer.model.native.logits(IDS), logits(base)
    got = logits(adapters.load_in_peft(base, tmp_path / "out"))
    assert (got - expected).norm() < 0.01 * (expected - before).norm()
    trainer.model.save_pretrained(tmp_path / "named", dtype="bfloat16")
    stored = load_file(tmp_path / "named/adapter_model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    assert "rounding to bfloat16 loses" in capsys.readouterr().err


def test_a_rounded_checkpoint_gives_a_warning(base, tmp_path, capsys):
    layouts.make("SFT", base, tmp_path / "run", checkpoint_quantization="int8").train()
    burnish.export(tmp_path / "run/checkpoint-3", tmp_path / "out", check_tokens=0)
    assert "saved with checkpoint_quantization" in capsys.readouterr().err
