"""`print(model)` shows the modules that transformers and PEFT have, with the same sizes."""

import ast
import re

import adapters
import oracle
import peft
import pytest
import tiny
import torch
import vision_models
from adapters import LORA
from transformers.pytorch_utils import Conv1D

import burnish

load = burnish.AutoModelForCausalLM.from_pretrained
LINE = re.compile(r"( +)\(([\w-]+)\): (?:\d+ x )?(\w+)\((.*?)\)?$")


def modules_in(text):
    """Maps each module's full name to its type and arguments, with folded layers expanded."""
    modules, parents = {}, [[""]]
    for found in filter(None, map(LINE.match, text.splitlines())):
        indent, key, type_name, args = found.groups()
        first, _, last = key.partition("-")
        keys = range(int(first), int(last) + 1) if last else [key]
        del parents[len(indent) // 2 :]
        parents.append([f"{parent}.{key}" for parent in parents[-1] for key in keys])
        modules |= {name[1:]: (type_name, args) for name in parents[-1]}
    return modules


def linear_args(module):
    out_features, in_features = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
    return f"in_features={in_features}, out_features={out_features}, bias={module.bias is not None}"


def assert_same_modules(ours, theirs):
    modules = modules_in(repr(ours))
    with_weights = {
        name: module
        for name, module in theirs.named_modules()
        if name and next(module.parameters(), None) is not None
    }
    assert {name for name, (kind, _) in modules.items() if kind != "Parameter"} == set(with_weights)
    for name, (kind, args) in modules.items():
        module = with_weights.get(name)
        if kind == "Parameter":
            shape = ast.literal_eval(args.removeprefix("shape="))
            assert theirs.state_dict()[name].shape == shape
        elif kind == "Linear" or type(module) in (torch.nn.Linear, Conv1D):
            assert (kind, args.removesuffix(", tied=True")) == ("Linear", linear_args(module))
        elif kind == "Embedding" or isinstance(module, torch.nn.Embedding):
            assert args == "num_embeddings={}, embedding_dim={}".format(*module.weight.shape)
        elif kind.endswith("Norm"):
            assert kind in type(module).__name__
            assert args == f"normalized_shape={tuple(module.weight.shape)}"
    assert repr(ours).startswith(f"{type(theirs).__name__}(\n")


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *tiny.ZOO])
def test_module_names_and_sizes_match_transformers(tiny_model, name):
    assert_same_modules(load(tiny_model(name)), oracle.reference(tiny_model(name)))


@pytest.mark.parametrize("name", vision_models.MODELS)
def test_vision_module_names_and_sizes_match_transformers(tmp_path, name):
    folder = vision_models.save(name, tmp_path)
    assert_same_modules(load(folder), vision_models.reference(folder))


def test_only_identical_neighboring_layers_are_folded(tiny_model):
    assert "(0-1): 2 x Layer(" in repr(load(tiny_model()))
    text = repr(load(tiny_model("qwen3_moe", num_hidden_layers=5, mlp_only_layers=[2])))
    assert re.findall(r"\(([\d-]+)\): ", text) == ["0-1", "2", "3-4"]


def test_lora_is_shown_under_pefts_names(tiny_model, tmp_path):
    settings = {**LORA, "layers_to_transform": [1], "target_modules": ["q_proj", "down_proj"]}
    theirs = adapters.from_peft(tiny_model(), tmp_path, settings | {"modules_to_save": ["lm_head"]})
    text = repr(load(tmp_path))
    modules = modules_in(text)
    expected = {
        f"{name}.{factor}": ("Linear", linear_args(getattr(module, factor)["default"]))
        for name, module in theirs.base_model.model.named_modules()
        if isinstance(module, peft.tuners.lora.Linear)
        for factor in ("lora_A", "lora_B")
    }
    assert {name: shown for name, shown in modules.items() if "lora" in name} == expected
    assert modules["lm_head"][1].endswith("train_weight=True")
    assert f"trainable_parameters={theirs.get_nb_trainable_parameters()[0]:_}\n" in text


@pytest.mark.parametrize("kind", adapters.KINDS)
def test_every_adapter_type_shows_and_keeps_the_base_modules(tiny_model, kind):
    name, settings = adapters.KINDS[kind]
    model = load(tiny_model(name))
    base = modules_in(repr(model))
    model.native = adapters.new_adapter(tiny_model(name), settings)
    adapted = modules_in(repr(model))
    assert adapted.keys() > base.keys()
    assert all(adapted[name][0] == type_name for name, (type_name, _) in base.items())


def test_quantization_is_shown_where_it_applies(tiny_model):
    folder = tiny_model("qwen3_moe")
    modules = modules_in(repr(load(folder, load_in_4bit=True)))
    quantized = {name for name, (_, args) in modules.items() if args.endswith("quantization=nf4")}
    assert quantized == {name for name in modules if name.endswith(("_proj", ".experts"))}
    assert modules.keys() == modules_in(repr(load(folder))).keys()
