"""A corrupt or unsupported model folder is rejected, with an error that names the cause."""

import json
import random
import shutil
import struct

import oracle
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from burnish._native import engine
from burnish.errors import InputError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "model", max_shard_size="100KB")
    return tmp_path / "model"


def assert_rejected(folder, named):
    for read in (engine.check_model_folder, engine.Model):
        with pytest.raises(InputError, match=named):
            read(str(folder))


def with_header(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


def with_entry(content, **changes):
    """The file, with changes to the header's entry for the last norm."""
    (size,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + size])
    header[NORM] |= changes
    return with_header(json.dumps(header).encode(), content[8 + size :])


DAMAGE = {
    "empty": lambda content: b"",
    "truncated-in-length": lambda content: content[:5],
    "truncated-in-header": lambda content: content[:100],
    "truncated-in-data": lambda content: content[:-1],
    "lfs-pointer": lambda content: b"version 1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n",
    "huge-header": lambda content: b"\xff" * 8 + content[8:],
    "header-not-json": lambda content: with_header(b"{oops"),
    "header-not-text": lambda content: with_header(b'{"\xff\xfe": 1}'),
    "header-a-list": lambda content: with_header(b"[1]"),
    "offsets-outside": lambda content: with_entry(content, data_offsets=[2**40, 2**40 + 240]),
    "offsets-negative": lambda content: with_entry(content, data_offsets=[-240, 0]),
    "offsets-backwards": lambda content: with_entry(content, data_offsets=[240, 0]),
    "offsets-too-few": lambda content: with_entry(content, data_offsets=[0]),
    "shape-against-size": lambda content: with_entry(content, shape=[61]),
    "shape-negative": lambda content: with_entry(content, shape=[-1, -60]),
    "shape-overflows": lambda content: with_entry(content, shape=[2**62 + 60]),
    "shape-as-text": lambda content: with_entry(content, shape="60"),
    "unknown-dtype": lambda content: with_entry(content, dtype="F33"),
    "integer-dtype": lambda content: with_entry(content, dtype="I32"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_weight_file(folder, damage):
    (folder / WEIGHTS).write_bytes(DAMAGE[damage]((folder / WEIGHTS).read_bytes()))
    assert_rejected(folder, f"{WEIGHTS}|{NORM}")


def test_random_damage_to_a_header_gives_only_input_errors(folder):
    content, rng, rejected = (folder / WEIGHTS).read_bytes(), random.Random(0), 0
    (size,) = struct.unpack_from("<Q", content)
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.randrange(8 + size)] = rng.choice(b'0919-",:[]{}e.\x00\xff')
        (folder / WEIGHTS).write_bytes(damaged)
        try:
            engine.Model(str(folder))
        except InputError:
            rejected += 1
    assert rejected > 150


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_a_missing_file(folder, file):
    (folder / file).unlink()
    assert_rejected(folder, file)


def test_pickled_weights_are_not_read(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    assert_rejected(folder, "safetensors")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (NORM, None),
        ("lm_head.weight", None),
        (NORM, torch.ones(61)),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(60, 77)),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(60)),
        ("model.layers.2.input_layernorm.weight", torch.ones(60)),
    ],
    ids=["missing", "missing-head", "wrong-size", "transposed", "unused-bias", "unused-layer"],
)
def test_tensors_that_do_not_fit_the_config(tiny_model, folder, name, tensor):
    weights = {**load_file(tiny_model() / WEIGHTS), name: tensor}
    save_file({key: value for key, value in weights.items() if value is not None}, folder / WEIGHTS)
    assert_rejected(folder, name)


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "truncated"])
def test_a_bad_shard(sharded, cut):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    content = shard.read_bytes()
    shard.unlink()
    if cut:
        shard.write_bytes(content[:-4])
    assert_rejected(sharded, shard.name)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_may_not_name_a_file_outside_the_folder(sharded, absolute):
    weight_map = json.loads((sharded / INDEX).read_text())["weight_map"]
    shard = weight_map[NORM]
    moved = (sharded / shard).rename(sharded.parent / shard)
    outside = str(moved) if absolute else f"../{shard}"
    weight_map = {name: outside if file == shard else file for name, file in weight_map.items()}
    oracle.edit_json(sharded / INDEX, weight_map=weight_map)
    assert_rejected(sharded, INDEX)


@pytest.mark.parametrize("text", ["", '{"a": 1,', "[]", "{}", '{"weight_map": {"a": 1}}'])
@pytest.mark.parametrize("file", [INDEX, "config.json"])
def test_malformed_json(sharded, file, text):
    (sharded / file).write_text(text)
    assert_rejected(sharded, file)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "(?s)mamba.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": -1}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "twist": 1}}, "twist"),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "_factor",
        ),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"head_dim": 9}, "head_dim"),
        ({"attention_dropout": 1.5}, "attention_dropout"),
        ({"vocab_size": 2**40}, "vocab_size|embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_or_unsupported_config(folder, changes, named):
    oracle.edit_json(folder / "config.json", **changes)
    assert_rejected(folder, named)


def test_cross_attention_is_rejected(tiny_model):
    assert_rejected(tiny_model("gpt2", add_cross_attention=True), "add_cross_attention")
