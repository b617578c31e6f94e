"""Adapters, quantized bases and the check of an export on a GPU, against the CPU's results."""

import json

import adapters
import oracle
import pytest
from adapters import ALL, IDS, KINDS, LORA, ROWS

import burnish
from burnish._native import engine

EVEN = {"hidden_size": 96, "intermediate_size": 160}


def assert_as_on_the_cpu(device, load):
    results = []
    for model in map(load, (device, "cpu")):
        gradients = oracle.gradients(model, oracle.dataset(ROWS))[1]
        completions = oracle.generate(model, IDS[:1], max_new_tokens=4)
        results.append(({name: value.cpu() for name, value in gradients.items()}, completions))
    (ours, our_completions), (wanted, completions) = results
    oracle.assert_close(ours, wanted)
    assert our_completions == completions


@pytest.mark.parametrize(
    "kind", ["dora", "pissa", "lokr-both", "vera", "prefix", "embeddings-tied", "saved", "tokens"]
)
def test_each_kind_of_adapter(device, tiny_model, tmp_path, kind):
    name, settings = KINDS[kind]
    base = tiny_model(name)
    adapters.trained(base, tmp_path, settings, device=device)
    assert_as_on_the_cpu(
        device, lambda where: engine.Model(str(base), device=where, adapter=tmp_path)
    )


@pytest.mark.parametrize(
    ("name", "quant_type"),
    [
        *(("llama", quant_type) for quant_type in ("int8", "int4", "fp4", "nf4")),
        ("qwen3_moe", "nf4"),
    ],
)
def test_a_quantized_base(device, tiny_model, tmp_path, name, quant_type):
    base = tiny_model(name)
    form = json.dumps({"code": quant_type, "block": 32, "double_quant": quant_type == "nf4"})
    adapters.trained(base, tmp_path, LORA | ALL, device=device, quantization=form)
    assert_as_on_the_cpu(
        device,
        lambda where: engine.Model(str(base), device=where, adapter=tmp_path, quantization=form),
    )


@pytest.mark.parametrize("rounding", [(8, 0, False), (4, 32, False)], ids=str)
def test_quantization_aware_training(device, tiny_model, rounding):
    def load(where):
        model = oracle.load(tiny_model("qwen2", **EVEN), device=where)
        model.set_fake_quant(*rounding)
        return model

    assert_as_on_the_cpu(device, load)


def test_an_export_measures_the_same_drift(device, tiny_model, tmp_path):
    adapters.trained(tiny_model("llama", **EVEN), tmp_path / "adapter", LORA | ALL)
    ours, wanted = (
        burnish.export(tmp_path / "adapter", tmp_path / name, quantization="int4", device=where)
        for name, where in (("ours", device), ("wanted", "cpu"))
    )
    assert ours["drift"] == pytest.approx(wanted["drift"], rel=1e-3)
