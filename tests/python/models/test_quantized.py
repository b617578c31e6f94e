"""Quantized base models match bitsandbytes' values, and train as PEFT does on those values."""

import json
import shutil
from pathlib import Path

import adapters
import layouts
import oracle
import peft
import pytest
import tiny
import torch
from adapters import ALL, DORA, IDS, LORA, ROWS
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import burnish
from burnish._native import engine
from burnish.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = Path(__file__).parents[2] / "fixtures"
EVEN = {"hidden_size": 192, "intermediate_size": 320}
FORMATS = {
    "int8": {"code": "int8"},
    "int4": {"code": "int4", "block": 32},
    "fp4": {"code": "fp4"},
    "nf4": {"code": "nf4"},
    "nf4-double": {"code": "nf4", "block": 32, "double_quant": True},
}


def load_quantized(base, quant_format, dtype="float32", **loading):
    return engine.Model(str(base), dtype, quantization=json.dumps(quant_format), **loading)


def dequantized(base, quant_format, folder):
    """Writes the base model's values after quantization, as an unquantized model."""
    adapters.new_adapter(base, LORA | ALL, quantization=json.dumps(quant_format)).save(
        str(folder / "empty")
    )
    burnish.export(folder / "empty", folder / "values", check_tokens=0)
    return folder / "values"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("code", ["nf4", "fp4"])
def test_4bit_values_match_bitsandbytes(tiny_model, tmp_path, code, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    base = tiny_model("llama", **EVEN)
    ours = dequantized(base, {"code": code, "double_quant": nested}, tmp_path)
    ours = load_file(ours / "model.safetensors")
    for name, weight in load_file(base / "model.safetensors").items():
        expected = weight
        if "proj" in name:
            expected = dequantize_4bit(*quantize_4bit(weight, None, None, 64, nested, code))
        assert oracle.distance(ours[name], expected) < 1e-6, name


@pytest.mark.parametrize(("code", "block", "top"), [("int8", 0, 127), ("int4", 32, 7)])
def test_integer_formats_round_to_nearest_in_each_block(tiny_model, tmp_path, code, block, top):
    ours = dequantized(tiny_model(), {"code": code, "block": block}, tmp_path)
    name = "model.layers.1.mlp.down_proj.weight"
    blocks = load_file(tiny_model() / "model.safetensors")[name].split(block or 77, 1)
    steps = [part.abs().amax(1, True) / top for part in blocks]
    expected = torch.cat([(b / s).round() * s for b, s in zip(blocks, steps, strict=True)], 1)
    assert torch.equal(load_file(ours / "model.safetensors")[name], expected)


def test_qlora_gives_the_gradients_of_peft_on_bitsandbytes(tiny_model, tmp_path):
    base = tiny_model("llama", **EVEN)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, dtype="float32")
    theirs = adapters.perturb(peft.get_peft_model(theirs, adapters.config_of(LORA | ALL)))
    theirs.save_pretrained(tmp_path)
    ours = burnish.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    adapters.assert_matches(ours.native, theirs.train())


@pytest.mark.parametrize("kernels", dict.fromkeys([*engine.available_kernels(), "plain"]))
@pytest.mark.parametrize("quant_format", FORMATS)
def test_each_kernel_trains_as_peft_does_on_the_values(tiny_model, tmp_path, quant_format, kernels):
    base = tiny_model("llama-biases")
    values = dequantized(base, FORMATS[quant_format], tmp_path)
    theirs = adapters.from_peft(values, tmp_path / "adapter", LORA | ALL)
    data = oracle.dataset(ROWS)
    with oracle.kernels(kernels):
        model = load_quantized(base, FORMATS[quant_format], adapter=tmp_path / "adapter")
        adapters.assert_matches(model, theirs)
        (completion,) = oracle.generate(model, [IDS[0]], max_new_tokens=5)
        assert (
            model.logits([IDS[0] + completion])[len(IDS[0]) - 1 : -1].argmax(1).tolist()
            == completion
        )
        in_bf16 = [
            oracle.gradients(side, data)[1]
            for side in (
                load_quantized(
                    base, FORMATS[quant_format], "bfloat16", adapter=tmp_path / "adapter"
                ),
                engine.Model(str(values), "bfloat16", adapter=tmp_path / "adapter"),
            )
        ]
    # As for LoRA: 192 roundings, whose errors add in quadrature.
    oracle.assert_close(*in_bf16, 2**-8 * 192**0.5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, LORA | ALL) for name in ("gpt2", *tiny.ZOO)),
        ("qwen2", DORA),
        ("llama", adapters.LOKR),
    ],
    ids=lambda value: value if isinstance(value, str) else value["peft_type"],
)
def test_every_family_trains_on_a_quantized_base(tiny_model, tmp_path, name, settings):
    quant_format, data = FORMATS["nf4-double"], oracle.dataset(ROWS)
    values = dequantized(tiny_model(name), quant_format, tmp_path)
    adapters.trained(values, tmp_path / "adapter", settings)
    dense = engine.Model(str(values), adapter=tmp_path / "adapter")
    model = load_quantized(
        tiny_model(name), quant_format, adapter=tmp_path / "adapter", check_base=False
    )
    oracle.assert_close(oracle.gradients(model, data)[1], oracle.gradients(dense, data)[1], 1e-3)
    assert oracle.distance(*(oracle.load(f).logits(IDS) for f in (values, tiny_model(name)))) > 0.01


def test_an_adapter_remembers_its_bases_quantization(tiny_model, tmp_path):
    options = {"load_in_4bit": True, "use_bnb_nested_quant": True, "learning_rate": 0.05}
    trainer = layouts.make("SFT", tiny_model(), tmp_path / "adapter", {}, **options)
    trainer.train()
    trained = trainer.model.native.logits(IDS)
    load = burnish.AutoModelForCausalLM.from_pretrained
    adapters.assert_same_logits(load(tmp_path / "adapter").native.logits(IDS), trained)
    on_floats = load(tmp_path / "adapter", load_in_4bit=False).native.logits(IDS)
    assert oracle.distance(on_floats, trained) > 0.01
    for original, expected in ((False, trained), (True, on_floats)):
        burnish.export(tmp_path / "adapter", tmp_path / str(original), original_base=original)
        adapters.assert_same_logits(oracle.load(tmp_path / str(original)).logits(IDS), expected)


def test_a_run_resumes_only_on_the_base_that_it_had(tiny_model, tmp_path):
    def run(name, **options):
        return layouts.make("SFT", tiny_model(), tmp_path / name, {}, save_steps=2, **options)

    whole = run("whole", load_in_8bit=True)
    whole.train()
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    again = run("again", load_in_8bit=True)
    again.train(resume_from_checkpoint=checkpoint)
    oracle.assert_same_bits(again.model.state_dict(), whole.model.state_dict())
    with pytest.raises(InputError, match=r"int8.* is now .*nf4"):
        run("other", load_in_4bit=True).train(resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize(("method", "mesh"), [("SFT", "d2 z3"), ("SFT", "p2"), ("DPO", "c2")])
def test_several_ranks_train_as_one_does(ranks, alone, tiny_model, tmp_path, method, mesh):
    size, layout = layouts.layout(mesh)
    given = {"lora": {}, "load_in_4bit": True}
    ours = ranks(size)(layouts.train, method, str(tiny_model()), tmp_path, **given | layout)[0]
    layouts.assert_same(ours, alone(method, str(tiny_model()), **given))


def with_fake_quant(model, bits, group, activations):
    """Fake-quantizes each layer with compressed-tensors, using a straight-through estimator."""
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    def rounded(x, **settings):
        args = QuantizationArgs(dynamic=True, **settings)
        scale, zero = compute_dynamic_scales_and_zp(x.detach(), args, None)
        return x + (fake_quantize(x.detach(), scale, zero, args) - x.detach())

    def forward(module, x):
        weight = module.weight
        if isinstance(module, peft.tuners.lora.Linear):
            weight = weight + module.get_delta_weight("default")
        weight = rounded(weight, num_bits=bits, strategy="group", group_size=group or x.shape[-1])
        return torch.nn.functional.linear(
            rounded(x, strategy="token") if activations else x, weight, module.bias
        )

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.forward = forward.__get__(module)
    return model


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("rounding", [(8, 0, False), (4, 32, False), (8, 0, True)], ids=str)
def test_qat_fake_quantizes_as_compressed_tensors_does(tiny_model, tmp_path, rounding, lora):
    base = tiny_model("qwen2", **EVEN)
    theirs = adapters.from_peft(base, tmp_path, LORA) if lora else oracle.reference(base)
    model = engine.Model(str(base), adapter=tmp_path) if lora else oracle.load(base)
    data = oracle.dataset(ROWS)
    unquantized = oracle.gradients(model, data)[1]
    model.set_fake_quant(*rounding)
    ours, expected = (
        oracle.gradients(model, data)[1],
        adapters.step(with_fake_quant(theirs, *rounding))[2],
    )
    if not rounding[2]:
        oracle.assert_close(ours, expected)
        return
    # An input midway between two levels may go either way, and later roundings then differ too.
    ours, unquantized, expected = (
        torch.cat([g[k].flatten() for k in expected]) for g in (ours, unquantized, expected)
    )
    assert oracle.distance(ours, expected) < oracle.distance(unquantized, expected) / 2


@pytest.mark.parametrize("lora", [None, {"lora_dropout": 0}], ids=["full", "lora"])
@pytest.mark.parametrize("code", ["int4", "int8"])
def test_the_export_after_qat_computes_what_was_trained(tiny_model, tmp_path, capsys, code, lora):
    trainer = layouts.make("SFT", tiny_model("llama", **EVEN), tmp_path / "run", lora, qat=code)
    trainer.train()
    result = burnish.export(tmp_path / "run", tmp_path / "out")
    assert result["quantization"] == code
    drift = result["drift"]
    assert drift["max_logit_difference"] < 1e-4 and "change_lost" not in drift
    assert "trained for" not in capsys.readouterr().err
    burnish.export(tmp_path / "run", tmp_path / "floats", quantization="none", check_tokens=0)
    assert f"trained for quantization {code}" in capsys.readouterr().err
    served = oracle.load(tmp_path / "out").logits(IDS)
    adapters.assert_same_logits(served, trainer.model.native.logits(IDS))


@pytest.mark.parametrize(
    ("name", "lora", "options", "named"),
    [
        ("llama", None, {"load_in_4bit": True}, "adapter"),
        ("llama", {}, {"load_in_4bit": True, "load_in_8bit": True}, "Keep one"),
        ("llama", {}, {"load_in_4bit": True, "quant_block_size": 48}, "multiple of 32"),
        ("llama", {"modules_to_save": ["mlp"]}, {"load_in_4bit": True}, "quantized"),
        ("llama", {}, {"qat": "int8"}, "without dropout"),
        ("llama", {"lora_dropout": 0}, {"qat": "int8", "load_in_8bit": True}, "quantized"),
        ("qwen3_moe", None, {"qat": "int8"}, "Leave out qat"),
    ],
)
def test_unsupported_quantized_training_is_rejected(
    tiny_model, tmp_path, name, lora, options, named
):
    with pytest.raises(InputError, match=named):
        layouts.make("SFT", tiny_model(name), tmp_path, lora, **options).train()


def test_an_adapter_in_version_1_still_knows_its_base(tmp_path):
    adapter, base = FIXTURES / "adapter-v1", FIXTURES / "checkpoint-v1/base"
    values = dequantized(base, FORMATS["nf4-double"], tmp_path)
    ids = list(range(16))
    expected = oracle.reference_forward(adapters.load_in_peft(values, adapter), ids)

    def export(onto):
        folder = shutil.copytree(adapter, tmp_path / onto.name / "adapter")
        config = json.loads((folder / "adapter_config.json").read_text())
        config["base_model_name_or_path"] = str(onto)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        burnish.export(folder, folder.with_name("out"), check_tokens=0)
        return oracle.load(folder.with_name("out"))

    adapters.assert_same_logits(export(base).logits([ids]), expected)
    with pytest.raises(InputError, match="allow_other_base"):
        export(values)


def test_qat_metadata_in_version_1_is_still_read():
    model = engine.StoredModel(FIXTURES / "checkpoint-v1/base", FIXTURES / "rounding-v1")
    assert model.fake_quant == (8, 0, True)
