"""Every family computes what transformers computes, and reads and writes its files."""

import functools
import json
import shutil

import oracle
import pytest
import tiny
import torch
import vision_models
from safetensors.torch import load_file, save_file

from burnish._native import engine
from burnish.errors import InputError

ROWS = oracle.random_rows()
IDS = [ids for ids, _ in ROWS]
KERNELS = list(dict.fromkeys([*engine.available_kernels(), "plain"]))
ROPES = ["llama-linear", "llama-dynamic", "llama-yarn", "llama-longrope", "llama-llama3"]
BF16_ROUNDING = 2**-8


def yarn(**fields):
    return {"rope_parameters": {**tiny.MODELS["llama-yarn"]["rope_parameters"], **fields}}


@functools.cache
def expected(folder):
    return oracle.reference_step(oracle.reference(folder), ROWS)


def assert_matches(folder, like=None):
    logits, loss, gradients = expected(like or folder)
    model = oracle.load(folder)
    assert (model.logits(IDS) - logits).abs().max() <= 1e-4 * logits.abs().max()
    our_loss, ours = oracle.gradients(model, oracle.dataset(ROWS))
    assert our_loss == pytest.approx(loss, rel=1e-5)
    oracle.assert_close(ours, gradients)


def test_every_family_has_a_tiny_model():
    tested = {name.split("-")[0] for name in (*tiny.FAMILIES, *tiny.ZOO, *vision_models.MODELS)}
    assert {family["model_type"] for family in engine.families()} == tested


@pytest.mark.parametrize("name", tiny.MODELS)
def test_logits_and_gradients_match_transformers(tiny_model, name):
    assert_matches(tiny_model(name))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", [*tiny.FAMILIES, "qwen2-window", "llama-gelu", "llama-gelu-tanh"])
def test_every_instruction_set_matches_transformers(tiny_model, name, kernels):
    with oracle.kernels(kernels):
        assert_matches(tiny_model(name))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"pad_token_id": IDS[1][3]}),
        ("llama-tied", {"pad_token_id": IDS[1][3]}),
        ("llama-yarn", yarn(attention_factor=0.8, beta_fast=4, beta_slow=0.5)),
        ("llama-yarn", yarn(mscale=0.9, mscale_all_dim=0.5, truncate=False)),
        ("qwen2", yarn()),
        ("qwen2", {"sliding_window": 7, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2-window", {"layer_types": ["sliding_attention"] + ["full_attention"] * 2}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0}),
        ("gpt2", {"n_inner": None, "tie_word_embeddings": False, "layer_norm_epsilon": 1e-2}),
        ("gpt2", {"activation_function": "gelu"}),
    ],
    ids=str,
)
def test_config_fields_are_honored(tiny_model, name, changes):
    assert_matches(tiny_model(name, **changes))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
        ("llama", "hidden_act", "relu"),
    ],
)
def test_rare_config_fields_are_honored_or_rejected(tiny_model, name, field, value):
    folder = tiny_model(name, **{field: value})
    try:
        oracle.load(folder)
    except InputError as error:
        assert field in str(error)
    else:
        assert_matches(folder)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_bf16_gradients_are_fp32_gradients_rounded(tiny_model, name, kernels):
    _, loss, gradients = expected(tiny_model(name))
    with oracle.kernels(kernels):
        model = oracle.load(tiny_model(name), "bfloat16")
        our_loss, ours = oracle.gradients(model, oracle.dataset(ROWS))
    # A layer rounds about 16 operands in the forward pass and as many in the backward pass. Their
    # errors add in quadrature, and the embedding and the LM head count as a third layer.
    oracle.assert_close(ours, gradients, BF16_ROUNDING * (3 * 32) ** 0.5)
    assert our_loss == pytest.approx(loss, rel=BF16_ROUNDING)
    assert all(gradient.dtype == torch.float32 for gradient in ours.values())


def test_bf16_keeps_far_positions_apart(tiny_model):
    """RoPE angles computed in bf16 would be off by full rotations at these positions."""
    folder = tiny_model("qwen2-window", max_window_layers=0, num_hidden_layers=1)
    ids = oracle.random_rows([16_002])[0][0]
    logits = oracle.load(folder, "bfloat16").logits([ids])
    model = oracle.reference(folder)
    for position in (256, 257, 16_001):
        # With one windowed layer, only the last seven tokens and their distances matter.
        near_the_start = oracle.reference_forward(model, ids[position - 6 : position + 1])[-1]
        assert oracle.distance(logits[position], near_the_start) < BF16_ROUNDING * 32**0.5


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
@pytest.mark.parametrize("name", ROPES)
def test_the_older_rope_layout_is_read(tiny_model, tmp_path, name, type_key):
    folder = shutil.copytree(tiny_model(name), tmp_path / "model")
    scaling = dict(tiny.MODELS[name]["rope_parameters"])
    theta, scaling[type_key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    oracle.edit_json(
        folder / "config.json", ["rope_parameters"], rope_theta=theta, rope_scaling=scaling
    )
    assert_matches(folder, like=tiny_model(name))


@pytest.mark.parametrize("removed", [["rope_parameters"], ["rope_theta", "rope_scaling"]], ids=str)
@pytest.mark.parametrize("name", ["llama", *ROPES])
def test_either_written_rope_layout_is_enough(tiny_model, tmp_path, name, removed):
    rope = {"rope_type": "default", **tiny.MODELS[name].get("rope_parameters", {})}
    source = tiny_model(name, rope_parameters={**rope, "rope_theta": 500_000.0})
    oracle.load(source).save(str(tmp_path))
    oracle.edit_json(tmp_path / "config.json", removed)
    logits = oracle.reference_forward(oracle.reference(tmp_path), IDS[4])
    assert torch.equal(logits, oracle.reference_forward(oracle.reference(source), IDS[4]))


@pytest.mark.parametrize("shard", ["30KB", "1GB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_weights_load_exactly(tmp_path, name, dtype, shard):
    source = tiny.build(name).to(dtype)
    source.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "30KB")
    weights = {key: value.detach().float() for key, value in source.named_parameters()}
    for compute in ("float32", "bfloat16"):
        oracle.assert_same_bits(oracle.load(tmp_path, compute).state_dict(), weights)


def test_the_original_gpt2_layout_loads(tiny_model, tmp_path):
    """Its names have no prefix, and each layer's causal mask is stored as a tensor."""
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    stored = load_file(tiny_model("gpt2") / "model.safetensors")
    weights = {name.removeprefix("transformer."): value for name, value in stored.items()}
    weights |= {f"h.{i}.attn.bias": torch.ones(1, 1, 8, 8).tril() for i in range(2)}
    save_file(weights, folder / "model.safetensors")
    assert_matches(folder, like=tiny_model("gpt2"))


def test_changing_the_compute_dtype_is_lossless(tiny_model):
    model = oracle.load(tiny_model())
    before = model.state_dict()
    for dtype in ("bfloat16", "float32"):
        model.set_dtype(dtype)
        assert model.dtype == dtype
        oracle.assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", [*tiny.FAMILIES, "llama-biases", "qwen2-window"])
def test_transformers_loads_a_saved_model(tiny_model, tmp_path, name, dtype):
    model, source = oracle.load(tiny_model(name)), oracle.reference(tiny_model(name))
    assert model.num_parameters() == source.num_parameters()
    model.save(str(tmp_path), dtype, {"note.txt": b"kept"})
    saved = oracle.reference(tmp_path)
    source.load_state_dict({k: v.to(getattr(torch, dtype)) for k, v in source.state_dict().items()})
    oracle.assert_same_bits(saved.state_dict(), source.state_dict())
    assert torch.equal(*(oracle.reference_forward(each, IDS[1]) for each in (saved, source)))
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["dtype"] == dtype
    assert (tmp_path / "note.txt").read_bytes() == b"kept"
    # The rows beyond the tokenizer's last token are kept.
    assert len(saved.lm_head.weight) == config["vocab_size"] == tiny.VOCAB_SIZE > tiny.EOS + 1
