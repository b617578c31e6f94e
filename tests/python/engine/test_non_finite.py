"""Nothing saves NaN or infinity, and a rejected save leaves the earlier result as it was."""

import random
import re
import shutil

import layouts
import pytest
import torch
from safetensors.torch import load_file, save_file

import burnish
from burnish.errors import InputError

EVEN = {"hidden_size": 96, "intermediate_size": 160}
UP = "model.layers.1.mlp.up_proj.weight"
LARGEST = torch.finfo(torch.float32).max


def with_value(base, folder, name, index, value):
    shutil.copytree(base, folder)
    tensors = load_file(base / "model.safetensors")
    tensors[name].view(-1)[index] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_value_is_rejected_just_where_torch_makes_it_non_finite(tiny_model, tmp_path, dtype):
    """GPT-2's sizes are odd, so a tensor's last elements do not fill a machine word."""
    rng, base = random.Random(dtype), tiny_model("gpt2")
    sizes = {name: t.numel() for name, t in load_file(base / "model.safetensors").items()}
    values = [torch.nan, torch.inf, 65504, 65519, 65520, 3.38e38, LARGEST, 1e-45]
    for case, value in enumerate([*values, *(-value for value in values)]):
        name = rng.choice(sorted(sizes))
        index = rng.choice([0, -1, -1, rng.randrange(sizes[name])])
        folder = with_value(base, tmp_path / str(case), name, index, value)
        model, out = burnish.AutoModelForCausalLM.from_pretrained(folder), folder / "out"
        if torch.tensor(float(value)).to(getattr(torch, dtype)).isfinite():
            model.save_pretrained(out, dtype=dtype)
            assert all(t.isfinite().all() for t in load_file(out / "model.safetensors").values())
            continue
        cause = "too large" if abs(value) <= LARGEST else "not finite"
        with pytest.raises(InputError, match=f"{re.escape(name)} .*{cause}"):
            model.save_pretrained(out, dtype=dtype)
        assert not list(out.glob("*"))


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, torch.nan),
        ({"dtype": "float16"}, 1e5),
        ({"quantization": "fp8"}, torch.inf),
        ({"quantization": "int4"}, torch.nan),
        ({"quantization": "int4", "dtype": "float16"}, 1e6),  # in the scale
        ({"quantization": "f32"}, -torch.inf),
        ({"quantization": "f16"}, 1e5),
        ({"quantization": "bf16"}, LARGEST),
        ({"quantization": "q8_0"}, 1e8),
        ({"quantization": "q4_0"}, torch.nan),
    ],
    ids=str,
)
def test_a_failed_export_names_the_tensor(tiny_model, tmp_path, options, value):
    base, out = tiny_model("llama", **EVEN), tmp_path / "out"
    burnish.export(base, out, check_tokens=0, **options)
    earlier = contents(out)
    broken = with_value(base, tmp_path / "broken", UP, 77, value)
    with pytest.raises(InputError, match=UP):
        burnish.export(broken, out, overwrite_output_dir=True, **options)
    assert contents(out) == earlier


def test_a_run_that_overflows_float16_keeps_a_checkpoint_and_the_earlier_model(
    tiny_model, tmp_path
):
    same = {"max_steps": 1, "dtype": "float16", "save_strategy": "no"}
    layouts.make("SFT", tiny_model(), tmp_path, **same).train()
    earlier = (tmp_path / "model.safetensors").read_bytes()
    same["overwrite_output_dir"] = True
    trainer = layouts.make("SFT", tiny_model(), tmp_path, learning_rate=1e6, **same)
    with pytest.raises(InputError, match=r"weight has values too large for float16.*bfloat16"):
        trainer.train()
    assert (tmp_path / "model.safetensors").read_bytes() == earlier
    rescued = load_file(tmp_path / "checkpoint-1/model.safetensors")
    torch.testing.assert_close(rescued, trainer.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_no_checkpoint_holds_a_weight_that_is_not_finite(tiny_model, tmp_path, quantization):
    """No example has the last token, so its embedding reaches neither loss nor gradient."""
    name = "model.embed_tokens.weight"
    broken = with_value(tiny_model(), tmp_path / "broken", name, -1, torch.inf)
    options = {"max_steps": 1, "checkpoint_quantization": quantization}
    with pytest.raises((InputError, RuntimeError), match=f"{name}.* not finite"):
        layouts.make("SFT", broken, tmp_path / "out", **options).train()
    assert not list((tmp_path / "out").rglob("*.safetensors"))
