"""A bitsandbytes NF4 object runs natively with the same values, in the same memory."""

import copy

import adapters
import oracle
import peft
import pytest
import torch
import transformers

import burnish
from burnish.hub import ModelSource
from burnish.models.native_object import NativeObject, native_blocker

SIZES = {
    "qwen2": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4},
    "gpt2": {"n_embd": 64, "n_inner": 128, "n_head": 4},
}
DATA = [{"input_ids": ids, "labels": labels} for ids, labels in oracle.random_rows((9, 17))]


def load(folder, dtype=torch.float32, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, device_map="cpu"
    )


def with_lora(model):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(model, adapters.config_of(adapters.LORA | adapters.ALL))


@pytest.mark.parametrize(("name", "double_quant"), [("qwen2", True), ("gpt2", False)])
def test_gradients_are_pefts_and_the_base_comes_back(tiny_model, name, double_quant):
    model = load(tiny_model(name, **SIZES[name]), bnb_4bit_use_double_quant=double_quant)
    model = adapters.perturb(with_lora(model)).train()  # In eval mode, bitsandbytes uses bf16.
    theirs = copy.deepcopy(model)
    handle = NativeObject(model, ModelSource.of_module(model), "float32", "cpu")
    with handle.in_engine():
        adapters.assert_matches(handle.native, theirs)
    oracle.assert_same_bits(model.state_dict(), theirs.state_dict())
    quantized = [weight for weight in handle.native.weights().values() if weight.is_quantized]
    addresses = {p.data_ptr() for p in model.parameters() if p.dtype == torch.uint8}
    assert addresses == {weight.quantized_views()[0].data_ptr() for weight in quantized}


def test_qlora_trains_with_a_generating_callback_and_loads_by_name(tiny_model, tmp_path):
    folder, ids = tiny_model("qwen2", **SIZES["qwen2"]), torch.tensor([DATA[1]["input_ids"]])
    model = with_lora(load(folder, torch.bfloat16, bnb_4bit_use_double_quant=True))

    class Generate(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.eval().generate(input_ids=ids, max_new_tokens=1)

    args = burnish.SFTConfig(tmp_path, max_steps=2, learning_rate=0.05, model_impl="native")
    before = model.train()(input_ids=ids).logits
    burnish.SFTTrainer(model, args, train_dataset=DATA, callbacks=[Generate()]).train()
    expected = model.train()(input_ids=ids).logits
    saved = burnish.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert '"double_quant":true' in saved.native.quantization
    # The folder is quantized from fp32, and the object was from bf16.
    assert oracle.distance(saved(ids).logits, expected) < oracle.distance(before, expected) / 4


def test_other_quantization_runs_on_transformers(tiny_model):
    folder = tiny_model("qwen2", **SIZES["qwen2"])
    assert "not all NF4" in native_blocker(load(folder, bnb_4bit_quant_type="fp4"))
    assert "whole blocks" in native_blocker(load(tiny_model()))
    assert "other than" in native_blocker(load(folder, load_in_4bit=False, load_in_8bit=True))
    skipping = load(folder, llm_int8_skip_modules=["lm_head", "up_proj"])
    assert "up_proj.weight is not quantized" in native_blocker(skipping, frozen=True)


@pytest.mark.parametrize(("impl", "double_quant"), [("native", False), ("transformers", True)])
def test_a_model_that_generated_first_trains_and_merges(tiny_model, tmp_path, impl, double_quant):
    """On a CPU with AVX512-BF16, bitsandbytes repacks the weights in eval mode."""
    folder, ids = tiny_model("qwen2", **SIZES["qwen2"]), torch.tensor([DATA[1]["input_ids"]])
    model = with_lora(load(folder, bnb_4bit_use_double_quant=double_quant))
    with torch.no_grad():
        expected = model.train()(input_ids=ids, labels=ids)
        model.eval()(input_ids=ids)
        unrelated = model(input_ids=ids.flip(1)).logits
    args = burnish.SFTConfig(tmp_path, max_steps=1, learning_rate=1e-6, model_impl=impl, bf16=False)
    log = (
        trainer := burnish.SFTTrainer(model, args, train_dataset=[{"input_ids": ids[0]}])
    ).train()
    assert log.training_loss == pytest.approx(expected.loss.item(), rel=1e-2)
    with torch.no_grad():
        model.eval()(input_ids=ids)
        merged = trainer.model.merge_and_unload()(input_ids=ids).logits
    assert (
        oracle.distance(merged, expected.logits) < oracle.distance(unrelated, expected.logits) / 10
    )


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_an_adapter_on_a_merged_4bit_model_does_not_load_onto_the_old_base(
    tiny_model, tmp_path, impl
):
    def trainer(model, name):
        args = burnish.SFTConfig(tmp_path / name, max_steps=1, learning_rate=0.1, model_impl=impl)
        return burnish.SFTTrainer(model, args, train_dataset=DATA)

    (first := trainer(with_lora(load(tiny_model("qwen2", **SIZES["qwen2"]))), "first")).train()
    trainer(with_lora(first.model.merge_and_unload()), "second").train()
    trainer(str(tmp_path / "first"), "loads")
    with pytest.raises(burnish.errors.InputError, match="base"):
        trainer(str(tmp_path / "second"), "rejected")
