"""Checkpoints load in the formats that they are published in."""

import json
import shutil

import oracle
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import burnish
from burnish.errors import InputError

BLOCK = (16, 8)
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}


def rewritten(source, folder, weights, remove=(), **fields):
    shutil.copytree(source, folder)
    save_file({k: v.contiguous() for k, v in weights.items()}, folder / "model.safetensors")
    oracle.edit_json(folder / "config.json", remove, **fields)
    return folder


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def fused(folder):
    return {k: v.detach() for k, v in oracle.reference(folder).state_dict().items()}


@pytest.mark.parametrize("name", ["mixtral", "ernie4_5_moe", "qwen3_5_moe_text"])
def test_fused_experts_load_as_those_stored_one_by_one(tiny_model, tmp_path, name):
    source = tiny_model(name)
    folder = rewritten(source, tmp_path / "model", fused(source))
    assert any(key.endswith("experts.gate_up_proj") for key in weights_in(folder))
    oracle.assert_same_bits(oracle.load(folder).state_dict(), oracle.load(source).state_dict())


def in_fp8(weights):
    """The quantized tensors, and their dequantized values."""
    stored, values, generator = dict(weights), dict(weights), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if "_proj" not in name or weight.ndim == 1:
            continue
        *stack, rows, columns = weight.shape
        shape = (*stack, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
        scales = (torch.rand(shape, generator=generator) + 0.5) / 100
        each = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
        stored[name] = (weight / each[..., :rows, :columns]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        values[name] = stored[name].float() * each[..., :rows, :columns]
    return stored, values


@pytest.mark.parametrize("form", [weights_in, fused])
def test_block_scaled_fp8_is_dequantized_and_saved_as_floats(tiny_model, tmp_path, form):
    source = tiny_model("deepseek_v3")
    stored, values = in_fp8(form(source))
    model = oracle.load(rewritten(source, tmp_path / "fp8", stored, quantization_config=FP8))
    unquantized = oracle.load(rewritten(source, tmp_path / "plain", values))
    oracle.assert_same_bits(model.state_dict(), unquantized.state_dict())
    model.save(str(tmp_path / "saved"), "bfloat16")
    assert not hasattr(oracle.reference(tmp_path / "saved").config, "quantization_config")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(weights_in(tmp_path / "saved")[bias], values[bias])


@pytest.mark.parametrize(
    ("settings", "removed", "named"),
    [
        (FP8 | {"weight_block_size": [8, 8]}, "", "weight_block_size"),
        (FP8 | {"weight_block_size": [0, 8]}, "", "weight_block_size"),
        (FP8 | {"weight_block_size": None}, "", "weight_block_size"),
        (FP8, "model.layers.0.mlp.up_proj.weight_scale_inv", "up_proj.weight is stored as F8"),
        (None, "", "F8_E4M3"),
    ],
)
def test_fp8_without_its_scales_is_rejected(tiny_model, tmp_path, settings, removed, named):
    stored, _ = in_fp8(weights_in(tiny_model("deepseek_v3")))
    stored.pop(removed, None)
    folder = tmp_path / "model"
    with pytest.raises(InputError, match=named):
        oracle.load(
            rewritten(tiny_model("deepseek_v3"), folder, stored, quantization_config=settings)
        )


def test_mxfp4_is_dequantized_as_in_transformers(tiny_model, tmp_path):
    source = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96)
    stored, values = weights_in(source), weights_in(source)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(118, 124, shape, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales).float()
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    model = oracle.load(rewritten(source, tmp_path / "model", stored, **settings))
    oracle.assert_same_bits(model.state_dict(), values)

    stored[f"{name}_scales"] = scales[:, 1:]
    with pytest.raises(InputError, match=f"{name} is not in MXFP4"):
        oracle.load(rewritten(source, tmp_path / "damaged", stored, **settings))


@pytest.mark.parametrize(
    ("name", "outer", "old", "new", "extra"),
    [
        ("qwen3_5_text", "qwen3_5", "model.", "model.language_model.", "model.visual."),
        ("qwen3_5_moe_text", "qwen3_5_moe", "model.", "model.language_model.", "mtp."),
        ("llama4_text", "llama4", "", "language_model.", "vision_model."),
        ("deepseek_v3", None, "", "", "model.layers.2."),
        ("glm4_moe", None, "", "", "model.layers.2."),
    ],
)
def test_unloaded_tensors_are_preserved(tiny_model, tmp_path, name, outer, old, new, extra):
    source, inner = tiny_model(name), oracle.load(tiny_model(name))
    weights = {key.replace(old, new, 1): value for key, value in inner.state_dict().items()}
    folder = rewritten(source, tmp_path / "model", weights | {f"{extra}x.weight": torch.ones(3)})
    if outer:
        text = json.loads(inner.config_json)
        del text["architectures"]
        config = {"model_type": outer, "architectures": ["AForConditionalGeneration"]}
        config["tie_word_embeddings"] = text.pop("tie_word_embeddings")
        (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    model = oracle.load(folder)
    oracle.assert_same_bits(model.state_dict(), inner.state_dict())
    model.save(str(tmp_path / "saved"))
    oracle.assert_same_bits(weights_in(tmp_path / "saved"), weights_in(folder))


def test_v4_loads_from_deepseeks_names_with_fp4_experts(tiny_model, tmp_path):
    source = tiny_model(
        "deepseek_v4", hidden_size=64, moe_intermediate_size=32, intermediate_size=32
    )
    values, stored = weights_in(source), {"mtp.0.e_proj.weight": torch.ones(3)}
    generator = torch.Generator().manual_seed(0)
    for name, weight in dict(values).items():
        key = name.removeprefix("model.").replace("embed_tokens", "embed")
        key = key.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
        stored[key] = weight.int() if name.endswith("tid2eid") else weight
        if not name.endswith(("w1.weight", "w2.weight", "w3.weight")):
            continue
        rows, columns = weight.shape
        is_fp4 = "shared" not in name
        packed = torch.randint(-128, 128, (rows, columns // 2), generator=generator).to(torch.int8)
        stored[key] = packed if is_fp4 else weight.to(torch.float8_e4m3fn)
        shape = (rows, columns // 32) if is_fp4 else (rows // BLOCK[0], columns // BLOCK[1])
        scales = torch.randint(120, 126, shape, generator=generator, dtype=torch.uint8)
        scales = stored[key.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
        values[name] = Fp8Dequantize(None)._dequantize_one(stored[key], scales, torch.float32)
    model = oracle.load(rewritten(source, tmp_path / "own", stored, quantization_config=FP8))
    unquantized = oracle.load(rewritten(source, tmp_path / "plain", values))
    oracle.assert_same_bits(model.state_dict(), unquantized.state_dict())
    model.save(str(tmp_path / "saved"), "bfloat16")
    saved = weights_in(tmp_path / "saved")
    assert saved["model.layers.0.mlp.gate.tid2eid"].dtype == torch.int64
    assert saved["model.layers.0.attn_hc.fn"].dtype == torch.float32


@pytest.mark.parametrize(
    "damage", [lambda t: t + 1, lambda t: t - 1, torch.Tensor.float, lambda t: t[1:]]
)
def test_a_corrupt_routing_table_is_rejected(tiny_model, tmp_path, damage):
    weights, name = weights_in(tiny_model("deepseek_v4")), "model.layers.0.ffn.gate.tid2eid"
    weights[name] = damage(weights[name])
    with pytest.raises(InputError, match="tid2eid"):
        oracle.load(rewritten(tiny_model("deepseek_v4"), tmp_path / "model", weights))


def test_kimi_k2_loads_as_deepseek_v3(tiny_model, tmp_path):
    source = tiny_model("deepseek_v3")
    remote = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "theirs.Config"}}
    model = oracle.load(rewritten(source, tmp_path / "model", weights_in(source), **remote))
    model.save(str(tmp_path / "saved"))
    assert oracle.reference(tmp_path / "saved").config.model_type == "deepseek_v3"


def test_overrides_reach_a_nested_config(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5_text"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    given = {"from_scratch": True, "config_overrides": {"intermediate_size": 8}, "max_length": 16}
    args = burnish.PretrainConfig(tmp_path / "out", **given)
    trainer = burnish.PretrainTrainer(str(folder), args, train_dataset=[{"text": "red sky " * 9}])
    assert trainer.model.state_dict()["model.layers.0.mlp.up_proj.weight"].shape == (8, 60)
