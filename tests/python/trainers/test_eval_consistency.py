"""A saved model is evaluated as it was trained: same base model, loss masks and config."""

import copy
import io
import json
import shutil

import layouts
import multimodal_checkpoints
import oracle
import pytest
import tiny
import torch
from mtp_models import with_mtp_layers
from PIL import Image

from burnish import AutoModelForCausalLM, SFTConfig, SFTTrainer
from burnish.data.errors import RowError
from burnish.data.vision import image_io
from burnish.errors import InputError

CHATS = [
    {
        "messages": [
            {"role": "user", "content": "ab " * n},
            {"role": "assistant", "content": "c" * n},
        ]
    }
    for n in range(1, 9)
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def change_weights(folder):
    multimodal_checkpoints.edit_weights(folder, {"model.norm.weight": torch.ones(60)})


def test_an_adapter_on_another_base_stops_every_command(burnish, tiny_model, tmp_path):
    base, adapter = shutil.copytree(tiny_model(), tmp_path / "base"), tmp_path / "adapter"
    layouts.make("SFT", base, adapter, {}, max_steps=1).train()
    change_weights(base)
    data = ["--dataset_name", write(tmp_path / "rows.jsonl", CHATS)]
    text = ["--prompt", "a", "--max_new_tokens", 1]
    for argv in (
        ["eval", *data],
        ["generate", *text],
        ["chat", *text],
        ["export", "--output_dir", tmp_path / "export"],
        ["sft", *data, "--max_steps", 1, "--output_dir", tmp_path / "further"],
    ):
        _, err = burnish(*argv, "--model_name_or_path", adapter, status=2)
        assert "other weights" in err and "allow_other_base" in err
        burnish(*argv, "--model_name_or_path", adapter, "--allow_other_base")
    with pytest.raises(InputError, match="allow_other_base"):
        AutoModelForCausalLM.from_pretrained(adapter)
    assert AutoModelForCausalLM.from_pretrained(adapter, allow_other_base=True).native.has_adapter
    burnish("eval", *data, "--model_name_or_path", tmp_path / "further")


def test_an_adapter_after_a_full_run_on_one_object_records_that_result(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    layouts.make("SFT", model, tmp_path / "full", max_steps=1).train()
    layouts.make("SFT", model, tmp_path / "adapter", {}, max_steps=1).train()
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert again.source.folder == tmp_path / "full" and not again.native.notices


def test_the_base_is_checked_with_and_without_its_mtp_layers(tiny_model, tmp_path):
    with_mtp_layers(tiny_model("glm4_moe"), base := tmp_path / "base", 1)
    oracle.load(base, lora={"base_model_name_or_path": str(base)}, mtp=True).save(
        str(tmp_path / "a")
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "a").native.has_adapter
    change_weights(base)
    for mtp in (False, True):
        with pytest.raises(InputError, match="allow_other_base"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "a", mtp=mtp)


def test_eval_reuses_the_runs_data_options(burnish, tiny_model, tmp_path):
    rows = write(tmp_path / "rows.jsonl", [{"dialog": row["messages"]} for row in CHATS])
    out, flags = tmp_path / "out", ["--max_steps", 1, "--save_steps", 1, "--bf16", "false"]
    flags += ["--assistant_only_loss", "--dataset_columns", '{"messages": "dialog"}']
    flags += ["--max_length", 48, "--eval_dataset_name", rows, "--eval_strategy", "epoch"]
    burnish(
        "sft",
        "--model_name_or_path",
        tiny_model(),
        "--dataset_name",
        rows,
        "--output_dir",
        out,
        *flags,
    )
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    (expected,) = (line["eval_loss"] for line in lines if "eval_loss" in line)

    def evaluate(folder, data, *more):
        return burnish(
            "eval", "--model_name_or_path", folder, "--dataset_name", data, "--json", *more
        )

    for folder in (out, out / "checkpoint-1"):
        masked, err = evaluate(folder, rows)
        assert masked["loss"] == pytest.approx(expected, rel=1e-5)
        assert "--assistant_only_loss true" in err and "--max_length 48" in err
    whole, err = evaluate(out, rows, "--assistant_only_loss", "false")
    assert whole["supervised_tokens"] > masked["supervised_tokens"]
    assert "--assistant_only_loss" not in err
    assert evaluate(out, write(tmp_path / "usual.jsonl", CHATS))[0] == pytest.approx(
        masked, rel=1e-5
    )
    plain, err = evaluate(out, write(tmp_path / "text.jsonl", [{"text": "abc"}]))
    assert plain["supervised_tokens"] == 3 and "had assistant_only_loss" in err


def test_eval_scores_prompts_if_the_run_trained_on_them(burnish, tiny_model, tmp_path):
    data = [
        "--dataset_name",
        write(tmp_path / "rows.jsonl", [{"prompt": "abc", "completion": "d"}]),
    ]
    flags = ["--max_steps", 1, "--completion_only_loss", "false", "--output_dir", tmp_path / "out"]
    burnish("sft", "--model_name_or_path", tiny_model(), *data, *flags)
    counts = [
        burnish("eval", "--model_name_or_path", folder, *data, "--json")[0]["supervised_tokens"]
        for folder in (tiny_model(), tmp_path / "out")
    ]
    assert counts == [2, 4]


def loss_of(burnish, folder, data, *more):
    return burnish("eval", "--model_name_or_path", folder, "--dataset_name", data, "--json", *more)[
        0
    ]["loss"]


def test_eval_of_a_run_checkpoint_and_export_matches_the_runs_eval_loss(
    burnish, tiny_model, tmp_path
):
    rows = [row | {"context": "left out", "label": False} for row in CHATS]
    data, out, served = write(tmp_path / "rows.jsonl", rows), tmp_path / "out", tmp_path / "served"
    flags = ["--max_steps", 1, "--bf16", "false", "--assistant_only_loss", "--seed", 7]
    flags += ["--ignore_columns", "context", "label", "--test_split_size", 3, "--output_dir", out]
    burnish("sft", "--model_name_or_path", tiny_model(), "--dataset_name", data, *flags)
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    (expected,) = (line["eval_loss"] for line in lines if "eval_loss" in line)
    export = ["export", "--check_tokens", 0, "--overwrite_output_dir", "--model_name_or_path"]
    burnish(*export, out, "--output_dir", served)
    burnish(*export, served, "--output_dir", tmp_path / "again")
    for folder in (out, out / "checkpoint-1", served, tmp_path / "again"):
        got = loss_of(burnish, folder, data, "--test_split_size", 3)
        assert got == pytest.approx(expected, rel=1e-5)
    assert loss_of(burnish, out, data, "--test_split_size", 3, "--seed", 42) != got
    burnish(*export, tiny_model(), "--output_dir", served)
    assert not (served / "burnish_eval.json").exists()


def test_eval_of_a_saved_copy_uses_the_runs_loss_mask(burnish, tiny_model, tmp_path):
    args = SFTConfig(tmp_path / "out", max_steps=1, assistant_only_loss=True, bf16=False)
    trainer = SFTTrainer(tiny_model(), args, train_dataset=CHATS)
    trainer.train()
    trainer.save_model(tmp_path / "copy")
    data = write(tmp_path / "rows.jsonl", CHATS)
    expected = trainer.evaluate(CHATS)["eval_loss"]
    assert loss_of(burnish, tmp_path / "copy", data) == pytest.approx(expected, rel=1e-5)


def test_an_unfinished_run_is_not_taken_for_a_model(burnish, tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint-{step}").mkdir()
    assert "checkpoint-10." in burnish("chat", "--model_name_or_path", tmp_path, status=2)[1]


def test_an_exports_options_in_version_1_are_read(burnish, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "served")
    (folder / "burnish_eval.json").write_text(
        '{"format_version": 1, "options": {"assistant_only_loss": true, "max_length": 48}}'
    )
    data, flags = (
        write(tmp_path / "rows.jsonl", CHATS),
        ["--assistant_only_loss", "--max_length", 48],
    )
    assert loss_of(burnish, folder, data) == loss_of(burnish, tiny_model(), data, *flags)


@pytest.mark.parametrize(
    ("lora", "options"),
    [({"lora_dropout": 0}, {"qat": "int4"}), (None, {"qat": "int8", "qat_activations": True})],
    ids=["int4", "w8a8"],
)
def test_eval_after_qat_scores_the_fake_quantized_model(
    burnish, tiny_model, tmp_path, lora, options
):
    base, out = tiny_model("llama", hidden_size=96, intermediate_size=160), tmp_path / "out"
    trainer = layouts.make("SFT", base, out, lora, rows=CHATS, max_steps=1, **options)
    trainer.train()
    expected = trainer.evaluate(CHATS)["eval_loss"]
    burnish("export", "--model_name_or_path", out, "--output_dir", tmp_path / "served")
    trainer.model.native.set_fake_quant(8 * (lora is None), 0, False)
    gap = abs(trainer.evaluate(CHATS)["eval_loss"] - expected)
    data = write(tmp_path / "rows.jsonl", CHATS)
    for folder in (out, tmp_path / "served"):
        assert abs(loss_of(burnish, folder, data) - expected) < gap / 4


def test_an_adapter_records_a_copy_of_a_base_whose_folder_is_gone(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    trainer = layouts.make("SFT", model, tmp_path / "scratch", max_steps=1)
    trainer.train()
    shutil.rmtree(tmp_path / "scratch")
    given = {"trainer": {"processing_class": tiny.tokenizer()}, "max_steps": 1}
    with pytest.raises(InputError, match="needs its base on disk"):
        layouts.make("SFT", model, tmp_path / "adapter", {}, **given)
    trainer.save_model(tmp_path / "kept")
    layouts.make("SFT", model, tmp_path / "adapter", {}, max_steps=1).train()
    again, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), [[3, 5, 9]]
    assert again.source.folder == tmp_path / "kept"
    assert again.native.logits(ids).equal(model.native.logits(ids))


def test_a_change_to_the_config_is_saved_or_rejected(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    config = model.config
    config.use_cache, config.pretraining_tp, config.output_router_logits = False, 1, False
    config.hidden_size, config.pad_token_id, config.eos_token_id = 60, tiny.PAD, [1, tiny.EOS]
    assert copy.deepcopy(config).to_dict() == config.to_dict()
    for name, value in {"attention_dropout": 0.5, "sliding_window": 4, "rope_theta": 9.0}.items():
        with pytest.raises(InputError, match=f"config.{name} cannot be changed"):
            setattr(config, name, value)
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 1)
    assert config.vocab_size == tiny.VOCAB_SIZE + 1
    layouts.make("SFT", model, tmp_path / "out", max_steps=1).train()
    saved = oracle.reference(tmp_path / "out").config
    assert (saved.pad_token_id, saved.eos_token_id) == (tiny.PAD, [1, tiny.EOS])
    config.rope_parameters["rope_theta"] = 9.0
    with pytest.raises(InputError, match=r"config\.rope_parameters cannot be changed"):
        layouts.make("SFT", model, tmp_path / "again", max_steps=1).train()


@pytest.mark.parametrize("kind", ["TIFF", "GIF"])
def test_an_image_with_several_pages_is_a_bad_row(kind):
    first, second = (Image.new("RGB", (4, 4), color) for color in ("red", "blue"))
    first.save(content := io.BytesIO(), kind, save_all=True, append_images=[second])
    with pytest.raises(RowError, match="several frames or pages"):
        image_io.decode(
            image_io.ImageBytes("scan", content.getvalue()), image_io.ImageLimits(100, False)
        )
