"""Vision towers and MTP layers that are not loaded are copied into every save, bit for bit."""

import functools
import json
import os
import shutil
from pathlib import Path

import layouts
import multimodal_checkpoints
import oracle
import pytest
import tiny
import torch
from adapters import IDS, assert_same_logits
from mtp_models import with_mtp_layers
from multimodal_checkpoints import load_tensors, preserved_tensors
from test_checkpoint_formats import FP8, in_fp8, rewritten

import burnish
from burnish._native import engine
from burnish.errors import InputError, RunError

FIXTURE = Path(__file__).parents[2] / "fixtures/text-only-v2"
each_model = pytest.mark.parametrize("name", multimodal_checkpoints.TOWERS)


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(
        lambda name: multimodal_checkpoints.save(name, tmp_path_factory.mktemp(name))
    )


@pytest.fixture(scope="module")
def with_mtp(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp") / "model"
    with_mtp_layers(tiny_model("glm4_moe"), folder, 1)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def layer_of(folder, index):
    prefix = f"model.layers.{index}."
    return {
        k.removeprefix(prefix): v for k, v in load_tensors(folder).items() if k.startswith(prefix)
    }


def assert_identical(ours, theirs):
    assert theirs and {k: v.dtype for k, v in ours.items()} == {
        k: v.dtype for k, v in theirs.items()
    }
    oracle.assert_same_bits(ours, theirs)


def assert_complete(folder, base):
    assert load_tensors(folder).keys() == load_tensors(base).keys()
    assert_identical(preserved_tensors(folder), preserved_tensors(base))
    for key in ("model_type", "architectures", "vision_config"):
        assert config_of(folder)[key] == config_of(base)[key]
    assert {
        name: (folder / name).read_bytes() for name in multimodal_checkpoints.PROCESSOR
    } == multimodal_checkpoints.PROCESSOR
    theirs = multimodal_checkpoints.logits_of(multimodal_checkpoints.reference(folder), IDS[3])
    assert_same_logits(oracle.load(folder).logits([IDS[3]]), theirs)


@each_model
def test_a_run_and_its_checkpoints_keep_the_whole_model(base_of, tmp_path, name):
    trainer = layouts.make("SFT", base_of(name), tmp_path, max_steps=2, save_steps=1)
    trainer.train()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        assert_complete(folder, base_of(name))
    # The language model's own class still reads it.
    theirs = multimodal_checkpoints.logits_of(
        multimodal_checkpoints.language_model(tmp_path), IDS[3]
    )
    assert_same_logits(trainer.model.native.logits([IDS[3]]), theirs)


def test_a_distributed_run_keeps_the_whole_model(ranks, base_of, tmp_path):
    size, layout = layouts.layout("d2 z3")
    base = base_of("qwen3_5")
    ranks(size)(layouts.train, "SFT", str(base), tmp_path, max_steps=2, save_steps=1, **layout)
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        assert_complete(folder, base)


@each_model
def test_an_export_keeps_the_whole_model(base_of, tmp_path, name):
    layouts.make("SFT", base_of(name), tmp_path / "lora", {"lora_dropout": 0}, max_steps=1).train()
    burnish.export(tmp_path / "lora", tmp_path / "out", check_tokens=0)
    assert_complete(tmp_path / "out", base_of(name))


def test_a_quantized_export_skips_the_tower_and_gguf_is_rejected(base_of, tmp_path):
    base = base_of("qwen3_5")
    burnish.export(base, tmp_path / "int8", quantization="int8", check_tokens=0)
    assert_identical(preserved_tensors(tmp_path / "int8"), preserved_tensors(base))
    ignored = config_of(tmp_path / "int8")["quantization_config"]["ignore"]
    tower = multimodal_checkpoints.reference(base).model.visual.named_modules(prefix="model.visual")
    assert {name for name, part in tower if isinstance(part, torch.nn.Linear)} <= set(ignored)
    with pytest.raises(InputError, match=r"cannot be written as GGUF.*format hf"):
        burnish.export(base, tmp_path / "gguf", format="gguf")


def linear(*models):
    parts = [{"model": str(model), "parameters": {"weight": 1}} for model in models]
    return {"merge_method": "linear", "models": parts}


def test_a_merge_copies_identical_tensors_and_merges_the_rest(base_of, tmp_path):
    base, other = base_of("qwen3_5"), shutil.copytree(base_of("qwen3_5"), tmp_path / "other")
    burnish.merge(linear(base, other), tmp_path / "same")
    assert_complete(tmp_path / "same", base)
    before = preserved_tensors(base)
    moved = {name: before[name] + 1 for name in before if ".blocks.0.attn.qkv." in name}
    multimodal_checkpoints.edit_weights(other, moved)
    burnish.merge(linear(base, other), tmp_path / "mixed")
    after = preserved_tensors(tmp_path / "mixed")
    for name in moved:
        torch.testing.assert_close(after.pop(name), before.pop(name) + 0.5)
    assert_identical(after, before)


def test_a_merge_takes_the_tower_from_a_later_model_if_the_first_has_none(
    base_of, tiny_model, tmp_path
):
    burnish.merge(linear(tiny_model("qwen3_5_text"), base_of("qwen3_5")), tmp_path / "out")
    assert_identical(preserved_tensors(tmp_path / "out"), preserved_tensors(base_of("qwen3_5")))
    multimodal_checkpoints.reference(tmp_path / "out")


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_changes_to_the_language_model_reach_the_outer_config(base_of, tmp_path, name):
    model = burnish.AutoModelForCausalLM.from_pretrained(base_of(name))
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 3)
    model.save_pretrained(tmp_path / "grown")
    assert_complete(tmp_path / "grown", base_of(name))
    untying = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    trainer = layouts.make("SFT", base_of(name), tmp_path / "lora", untying, max_steps=1)
    trainer.train()
    burnish.export(tmp_path / "lora", tmp_path / "untied", check_tokens=0)
    theirs = multimodal_checkpoints.logits_of(
        multimodal_checkpoints.reference(tmp_path / "untied"), IDS[3]
    )
    assert_same_logits(trainer.model.native.logits([IDS[3]]), theirs)


def test_the_base_may_be_replaced_or_deleted_while_the_model_is_loaded(base_of, tmp_path):
    folder = shutil.copytree(base_of("qwen3_5"), tmp_path / "base")
    model = burnish.AutoModelForCausalLM.from_pretrained(folder)
    os.utime(folder / "model.safetensors", (1, 1))
    for _ in range(2):
        other = burnish.AutoModelForCausalLM.from_pretrained(base_of("qwen3_5"))
        other.save_pretrained(folder, dtype="bfloat16", overwrite=True)
    shutil.rmtree(folder)
    model.save_pretrained(tmp_path / "out")
    assert_complete(tmp_path / "out", base_of("qwen3_5"))


def test_a_base_that_was_rewritten_in_place_is_not_copied_from(base_of, tmp_path):
    """This also shows that the tensors are read as they are saved, and not held in memory."""
    folder = shutil.copytree(base_of("qwen3_5"), tmp_path / "base")
    model = oracle.load(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write((base_of("qwen3_5_moe") / "model.safetensors").read_bytes())
    with pytest.raises(RunError, match="has changed"):
        model.save(str(tmp_path / "out"))
    assert not list(tmp_path.glob("out/*.safetensors"))


@pytest.mark.parametrize(
    ("name", "prefix", "fields"),
    [
        ("deepseek_v3", "model.layers.2.", {"num_nextn_predict_layers": 1}),
        ("deepseek_v32", "model.layers.3.", {"num_mtp_layers": 2}),
        ("deepseek_v4", "mtp.0.", {"num_nextn_predict_layers": 1}),
        ("ernie4_5_moe", "model.mtp_block.0.", {"num_nextn_predict_layers": 1}),
        ("qwen3_next", "mtp.", {}),
    ],
)
def test_each_familys_mtp_layers_are_kept(tiny_model, tmp_path, name, prefix, fields):
    extra = {f"{prefix}a.weight": torch.randn(3, 5).half(), f"{prefix}ids": torch.arange(4)}
    weights = load_tensors(tiny_model(name)) | extra
    counts = ("num_nextn_predict_layers", "num_mtp_layers")
    base = rewritten(tiny_model(name), tmp_path / "base", weights, counts)
    oracle.edit_json(base / "config.json", **fields)
    oracle.load(base).save(str(tmp_path / "saved"), "bfloat16")
    burnish.export(tmp_path / "saved", tmp_path / "out", check_tokens=0)
    after = load_tensors(tmp_path / "out")
    assert_identical({key: after[key] for key in extra}, extra)
    assert {key: own for key, own in config_of(tmp_path / "out").items() if key in counts} == fields


def test_quantized_mtp_layers_are_dequantized_with_the_rest(with_mtp, tmp_path):
    stored, values = in_fp8(load_tensors(with_mtp))
    base = rewritten(with_mtp, tmp_path / "fp8", stored, quantization_config=FP8)
    oracle.load(base).save(str(tmp_path / "saved"))
    assert_identical(load_tensors(tmp_path / "saved"), values)


def test_mtp_layers_follow_a_longer_stack_and_a_larger_vocabulary(with_mtp, tmp_path):
    slices = [{"sources": [{"model": str(with_mtp), "layer_range": r}]} for r in ([0, 2], [1, 2])]
    burnish.merge({"merge_method": "passthrough", "slices": slices}, tmp_path / "longer")
    assert_identical(layer_of(tmp_path / "longer", 3), layer_of(with_mtp, 2))
    oracle.load(tmp_path / "longer", mtp=True)
    oracle.load(with_mtp).with_vocab_size(tiny.VOCAB_SIZE + 2, 0).save(str(tmp_path / "grown"))
    before, after = layer_of(with_mtp, 2), layer_of(tmp_path / "grown", 2)
    for key in ("embed_tokens.weight", "shared_head.head.weight"):
        assert len(after[key]) == tiny.VOCAB_SIZE + 2
        after[key] = after[key][: tiny.VOCAB_SIZE]
    assert_identical(after, before)


def test_trained_mtp_layers_have_the_trained_embedding_and_head(ranks, with_mtp, tmp_path):
    size, layout = layouts.layout("d2 z3")
    options = {"mtp_loss_scaling_factor": 0.1, "max_steps": 1, "save_steps": 1, **layout}
    ranks(size)(layouts.train, "SFT", str(with_mtp), tmp_path, **options)
    for after in map(load_tensors, (tmp_path, tmp_path / "checkpoint-1")):
        assert after.keys() == load_tensors(with_mtp).keys()
        assert after["model.layers.2.shared_head.head.weight"].equal(after["lm_head.weight"])
        assert after["model.layers.2.embed_tokens.weight"].equal(after["model.embed_tokens.weight"])


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_checkpoint_of_the_language_model_alone_resumes(tmp_path, kind):
    run = json.loads((FIXTURE / "run.json").read_text())

    def train(folder, **more):
        model = oracle.load(FIXTURE / "base", lora=run["lora"] if kind == "lora" else None)
        oracle.train(model, oracle.dataset(run["rows"]), folder, **run["options"], **more)
        return model.state_dict()

    resumed = train(tmp_path / "resumed", resume_from_checkpoint=str(FIXTURE / kind))
    oracle.assert_close(resumed, train(tmp_path / "whole"))
    if kind == "full":
        assert_identical(
            preserved_tensors(tmp_path / "resumed"), preserved_tensors(FIXTURE / "base")
        )
    else:
        assert engine.Model(str(FIXTURE / "base"), adapter=FIXTURE / kind).has_adapter
