"""LoRA computes what PEFT's does, and each library reads the other's files."""

import json

import oracle
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from burnish.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ROWS = oracle.random_rows()
IDS = [ids for ids, _ in ROWS]
ALL = {"target_modules": "all-linear"}
CASES = [
    *((name, targets) for name in tiny.FAMILIES for targets in ({}, ALL)),
    ("llama-biases", {"target_modules": ["k_proj", "up_proj", "self_attn.o_proj"]}),
    ("llama", {"target_modules": r".*\.1\.(self_attn\.[qo]|mlp\.gate)_proj"}),
    ("llama", {"use_rslora": True, "r": 17}),
    ("llama", {"exclude_modules": ["v_proj"]}),
    ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
]


def peft_adapter(base, folder, **settings):
    """Saves an adapter whose B is not zero, since a zero B hides every mistake but its own."""
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5, **settings})
    torch.manual_seed(0)
    model = peft.get_peft_model(oracle.reference(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model.eval()


def with_adapter(base, folder, dtype="float32"):
    model = oracle.load(base, dtype)
    model.load_adapter(str(folder))
    return model


def assert_matches(model, theirs):
    logits, loss, gradients = oracle.reference_step(theirs, ROWS)
    assert (model.logits(IDS) - logits).abs().max() <= 1e-4 * logits.abs().max()
    our_loss, ours = oracle.gradients(model, oracle.dataset(ROWS))
    assert our_loss == pytest.approx(loss, rel=1e-5)
    oracle.assert_close(ours, gradients)
    assert model.num_parameters(trainable_only=True) == theirs.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_an_adapter_from_peft_gives_pefts_gradients(tiny_model, tmp_path, name, settings):
    theirs = peft_adapter(tiny_model(name), tmp_path, **settings)
    assert_matches(with_adapter(tiny_model(name), tmp_path), theirs)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_peft_loads_a_trained_adapter(tiny_model, tmp_path, name, settings):
    model = oracle.load(tiny_model(name), lora=settings)
    oracle.train(model, oracle.dataset(ROWS), tmp_path / "ours", max_steps=2, learning_rate=0.05)
    peft_adapter(tiny_model(name), tmp_path / "theirs", **settings)
    ours, theirs = (
        load_file(tmp_path / who / "adapter_model.safetensors") for who in ("ours", "theirs")
    )
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    assert not (tmp_path / "ours" / "model.safetensors").exists()
    # A fresh base also shows that training left the frozen weights alone.
    base = oracle.reference(tiny_model(name))
    assert_matches(
        model, peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True)
    )


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_bf16_adapter_gradients_are_fp32_gradients_rounded(tiny_model, tmp_path, name):
    gradients = oracle.reference_step(peft_adapter(tiny_model(name), tmp_path, **ALL), ROWS)[2]
    model = with_adapter(tiny_model(name), tmp_path, "bfloat16")
    # LoRA doubles the base model's 96 roundings, and errors add in quadrature.
    oracle.assert_close(
        oracle.gradients(model, oracle.dataset(ROWS))[1], gradients, 2**-8 * 192**0.5
    )


def test_a_new_adapter_is_initialized_as_in_peft(tiny_model):
    model = oracle.load(tiny_model(), lora={"r": 32, **ALL})
    assert oracle.distance(model.logits(IDS), oracle.load(tiny_model()).logits(IDS)) < 1e-6
    matrices = [value for name, value in model.state_dict().items() if "lora_A" in name]
    assert len({a[0, 0].item() for a in matrices}) == len(matrices) == 14
    for a in matrices:
        # Uniform within 1/sqrt(in_features). The std of 1,920 samples is itself off by about 1%.
        bound = a.shape[1] ** -0.5
        assert a.abs().max() <= bound
        assert a.std().item() == pytest.approx(bound / 3**0.5, rel=0.05)


def test_dropout_is_unbiased_and_only_for_training(tiny_model, tmp_path):
    """With B at zero, B's gradient is linear in the dropout mask, so masks average out."""
    data = oracle.dataset(ROWS)
    exact = oracle.gradients(oracle.load(tiny_model(), lora={}), data)[1]
    model = oracle.load(tiny_model(), lora={"lora_dropout": 0.5})
    samples = [oracle.gradients(model, data, seed=seed)[1] for seed in range(64)]
    for name in (name for name in exact if "lora_B" in name):
        one = oracle.distance(samples[0][name], exact[name])
        mean = oracle.distance(sum(sample[name] for sample in samples) / 64, exact[name])
        assert one > 0.1
        assert mean < 2 * one / 64**0.5

    theirs = peft_adapter(tiny_model(), tmp_path, lora_dropout=0.5)
    logits = with_adapter(tiny_model(), tmp_path).logits(IDS[:1])
    assert oracle.distance(logits, oracle.reference_forward(theirs, IDS[0])) < 1e-5


@pytest.mark.parametrize("mismatch", ["renamed", "missing", "extra", "reshaped"])
def test_an_unmatched_tensor_is_fatal(tiny_model, tmp_path, mismatch):
    peft_adapter(tiny_model(), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"
    if mismatch in ("renamed", "extra"):
        tensors[name.replace("self_attn", "attention")] = tensors[name].clone()
    if mismatch in ("renamed", "missing"):
        del tensors[name]
    if mismatch == "reshaped":
        tensors[name] = torch.empty(0)
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"layers\.1\.\w+\.v_proj\.lora_B"):
        with_adapter(tiny_model(), tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights"),
        ({"a_future_variant": True}, "a_future_variant"),
        ({"r": 0}, r"\br\b"),
        ({"lora_dropout": 1.5}, "lora_dropout"),
        ({"target_modules": ["query"]}, "query"),
        ({"target_modules": "q_proj("}, "target_modules"),
    ],
    ids=str,
)
def test_a_bad_config_is_rejected_and_changes_nothing(tiny_model, settings, named):
    model = oracle.load(tiny_model())
    with pytest.raises(InputError, match=named):
        model.add_adapter(json.dumps({"peft_type": "LORA", "r": 3, **settings}), 0)
    assert not model.has_adapter
    assert model.num_parameters(trainable_only=True) == model.num_parameters()


def test_an_untrained_eos_is_detected(tiny_model, tmp_path):
    source = tiny.build("llama")
    source.lm_head.weight.data[-5:] = source.lm_head.weight.data[tiny.EOS].clone()
    source.save_pretrained(tmp_path)
    asked = [65, tiny.TURN_START, tiny.EOS]
    assert oracle.load(tmp_path, lora={}).untrained_tokens(asked) == [tiny.EOS]
    assert oracle.load(tiny_model(), lora={}).untrained_tokens(asked) == []
