"""A transformers or PEFT object trains on the native engine, and then holds the trained weights."""

import copy
import gc
import io
import json
import signal

import adapters
import oracle
import peft
import pytest
import tiny
import torch
import transformers
import vision_models
import zoo
from safetensors.torch import load_file

import burnish
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.native_object import NativeObject, native_blocker
from burnish.models.object_weights import ObjectWeights

ROWS = oracle.random_rows((9, 17, 5, 12))
DATA = [{"input_ids": ids, "labels": labels} for ids, labels in ROWS]
IDS = torch.tensor([ROWS[1][0]])
OPTIONS = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "bf16": False}
LORA = {**adapters.LORA, **adapters.SOME}


def load(folder, dtype=torch.float32, adapter=None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    return peft.get_peft_model(model, adapters.config_of(adapter)) if adapter else model


def trainer_of(model, folder, callbacks=None, peft_config=None, **options):
    args = burnish.SFTConfig(folder, **OPTIONS | {"model_impl": "native"} | options)
    return burnish.SFTTrainer(
        model,
        args,
        train_dataset=DATA,
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
        peft_config=peft_config,
    )


def handle_of(model, dtype="float32"):
    return NativeObject(model, ModelSource.of_module(model), dtype, "cpu")


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits.float()


def build(name):
    if name not in vision_models.MODELS:
        return tiny.build(name)
    config = transformers.AutoConfig.for_model(**vision_models.config_of(name))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    tiny.randomize(model, config.text_config)
    return model.eval()


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *zoo.ZOO, *vision_models.MODELS])
def test_every_family_runs_as_an_object_and_gets_its_weights_back(name):
    model = build(name)
    if name == "ernie4_5_vl_moe":
        assert "rearranges" in native_blocker(model)
        return
    before, expected = weights(model), logits(model)
    handle = handle_of(model)
    with handle.in_engine():
        adapters.assert_same_logits(handle(IDS).logits, expected)
        handle.native.set_dtype("bfloat16")
    oracle.assert_same_bits(weights(model), before)


@pytest.mark.parametrize(
    ("name", "bf16"),
    [("llama-tied", False), ("gpt2", True), ("mixtral", True), ("deepseek_v3", False)],
)
def test_an_object_trains_to_the_same_bits_as_its_folder(tiny_model, tmp_path, name, bf16):
    model = load(tiny_model(name))
    parameters = list(model.parameters())
    trainer = trainer_of(model, tmp_path / "object", bf16=bf16)
    trainer.train()
    trainer_of(tiny_model(name), tmp_path / "name", bf16=bf16).train()
    assert trainer.model is model
    del trainer
    gc.collect()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert {type(parameter) for parameter in parameters} == {torch.nn.Parameter}
    expected = weights(load(tmp_path / "name"))
    model.save_pretrained(tmp_path / "own")
    for trained in (model, copy.deepcopy(model), load(tmp_path / "object"), load(tmp_path / "own")):
        oracle.assert_same_bits(weights(trained), expected)


def test_a_vision_language_object_trains_as_its_folder_does(vision_model, tmp_path):
    folder, rows = vision_model("qwen3_vl_moe"), vision_models.rows_for("qwen3_vl_moe")[:3]
    model = vision_models.reference(folder).requires_grad_()
    for given, output in ((model, "object"), (folder, "name")):
        args = burnish.SFTConfig(tmp_path / output, **OPTIONS, model_impl="native")
        burnish.SFTTrainer(given, args, train_dataset=rows).train()
    oracle.assert_same_bits(weights(model), weights(vision_models.reference(tmp_path / "name")))


@pytest.mark.parametrize("name", ["llama-tied", "gpt2", "qwen3_moe"])
def test_the_object_has_no_memory_of_its_own(name):
    model = tiny.build(name)
    handle = handle_of(model)
    views = [weight.view() for weight in handle.native.weights().values()]
    assert {p.data_ptr() for p in model.parameters()} <= {view.data_ptr() for view in views}
    file = io.BytesIO()
    torch.save(model.get_input_embeddings().weight, file)
    assert file.tell() < 1.1 * model.get_input_embeddings().weight.nbytes


@pytest.mark.parametrize("pad", [None, 5])
def test_the_padding_row_gets_a_gradient_as_in_the_object_whatever_the_config_says_now(pad):
    rows = [([5, 6, 5, 7], [-100, 6, 5, 7])]
    model = tiny.build("llama", pad_token_id=pad)
    model.config.pad_token_id = 6
    expected = oracle.reference_step(model, rows)[2]
    handle = handle_of(model)
    with handle.in_engine():
        found = oracle.gradients(handle.native, oracle.dataset(rows))[1]
    oracle.assert_close(found, expected)
    assert json.loads(handle.native.config_json).get("pad_token_id") == pad


KINDS = ["rslora", "dora-gpt2", "lokr", "vera", "prefix", "embeddings", "saved-tied", "tokens"]


@pytest.mark.parametrize("kind", [*KINDS, "saved-blocks", "biases", "experts"])
def test_a_peft_object_has_pefts_gradients_and_gets_its_adapter_back(tiny_model, tmp_path, kind):
    name, settings = adapters.KINDS[kind]
    model = adapters.perturb(load(tiny_model(name), adapter=settings))
    theirs, before = copy.deepcopy(model), weights(model)
    handle = handle_of(model)
    with handle.in_engine():
        adapters.assert_matches(handle.native, theirs)
        oracle.train(handle.native, oracle.dataset(ROWS), tmp_path, max_steps=1, learning_rate=0.05)
    for key, parameter in model.named_parameters():
        assert parameter.equal(before[key]) != parameter.requires_grad, key
    saved = burnish.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapters.assert_same_logits(saved(IDS).logits, logits(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_frozen_base_keeps_its_dtype_and_bits_and_then_merges(tiny_model, tmp_path, dtype):
    model = load(tiny_model(), dtype)
    before = weights(model)
    trainer = trainer_of(model, tmp_path, peft_config=adapters.config_of(LORA), bf16=True)
    trainer.train()
    trained = trainer.model
    oracle.assert_same_bits(weights(copy.deepcopy(trained).unload()), before)
    reloaded = peft.PeftModel.from_pretrained(load(tiny_model(), dtype), tmp_path)
    oracle.assert_same_bits(weights(trained), weights(reloaded))
    merged = trained.merge_and_unload()
    assert merged.dtype == dtype
    assert logits(merged).equal(logits(reloaded.merge_and_unload()))
    generate = transformers.pipeline("text-generation", merged, tokenizer=tiny.tokenizer())
    assert generate("ab", max_new_tokens=2)[0]["generated_text"].startswith("ab")
    with pytest.raises(InputError, match="changed after the trainer was created"):
        trainer.train()


def test_a_bf16_object_is_its_rounded_master_weights_which_are_saved_whole(tiny_model, tmp_path):
    model = load(tiny_model(), torch.bfloat16)
    trainer = trainer_of(model, tmp_path / "a", bf16=True, learning_rate=1e-5)
    trainer.train()
    trainer.save_model(tmp_path / "b")
    saved = weights(load(tmp_path / "b"))
    oracle.assert_same_bits(saved, weights(load(tmp_path / "a")))
    assert model.dtype == torch.bfloat16
    for key, tensor in weights(model).items():
        assert not tensor.float().equal(saved[key])
        torch.testing.assert_close(tensor.float(), saved[key], rtol=2**-8, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_between_calls_reach_the_engine(tiny_model, tmp_path, dtype):
    model = load(tiny_model(), dtype)
    trainer = trainer_of(model, tmp_path / "a", bf16=True)
    trainer.train()
    model.lm_head.weight.data[3:9] = 0  # Stale low bits under a zero would make a NaN.
    model.model.norm.weight.data.neg_()
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.flip(0))
    expected = weights(model)
    trainer.save_model(tmp_path / "b")
    saved = load_file(tmp_path / "b" / "model.safetensors")
    for key in ("lm_head.weight", "model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        assert saved[key].equal(expected[key].float())
    oracle.assert_same_bits(weights(model), expected)


@pytest.mark.parametrize("adapter", [None, LORA])
def test_a_callback_sees_each_steps_exact_weights(tiny_model, tmp_path, adapter):
    model = load(tiny_model(), adapter=adapter)
    taken_before, seen = [p for p in model.parameters() if p.requires_grad][-1], []

    class Look(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            value = taken_before.detach().clone()
            with torch.inference_mode():
                assert model.generate(input_ids=IDS, max_new_tokens=1).shape[1] == IDS.shape[1] + 1
            seen.append((value, weights(model)))

    trainer_of(model, tmp_path, [Look()], bf16=True, save_steps=1).train()
    assert not seen[0][0].equal(seen[1][0]) and seen[1][0].equal(taken_before)
    for step, (_, state) in enumerate(seen, 1):
        folder = tmp_path / f"checkpoint-{step}"
        saved = adapters.load_in_peft(tiny_model(), folder) if adapter else load(folder)
        oracle.assert_same_bits(state, weights(saved))


def test_a_callback_may_edit_weights_but_not_the_structure(tiny_model, tmp_path):
    class Edit(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.model.norm.weight.data.fill_(7 * state.global_step)

    class Hook(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.register_forward_hook(lambda *_: None)

    class Replace(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.model.norm.weight = torch.nn.Parameter(torch.ones(60))

    with pytest.raises(InputError, match="was replaced during the run"):
        trainer_of(load(tiny_model()), tmp_path / "c", [Replace()], max_steps=1).train()
    trainer_of(load(tiny_model()), tmp_path / "a", [Edit()], bf16=True).train()
    assert load(tmp_path / "a").model.norm.weight.eq(14).all()
    with pytest.raises(InputError, match=r"changed during the run.*forward hook on lm_head"):
        trainer_of(load(tiny_model()), tmp_path / "b", [Hook()]).train()


def test_a_callback_may_prune_a_bf16_object_in_place(tiny_model, tmp_path):
    class Prune(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data[:, ::2] = 0

    trainer_of(load(tiny_model(), torch.bfloat16), tmp_path, [Prune()], bf16=True).train()
    saved = load(tmp_path).lm_head.weight
    assert saved[:, ::2].eq(0).all() and saved.isfinite().all()


def test_a_second_trainer_continues_and_its_adapter_names_the_first_result(tiny_model, tmp_path):
    model = load(tiny_model())
    first = trainer_of(model, tmp_path / "full")
    first.train()
    second = trainer_of(model, tmp_path / "lora", peft_config=adapters.config_of(LORA))
    second.train()
    saved = burnish.AutoModelForCausalLM.from_pretrained(tmp_path / "lora")
    assert saved.source.folder == tmp_path / "full"
    adapters.assert_same_logits(saved(IDS).logits, logits(second.model))


@pytest.mark.parametrize("name", ["llama", "llama-tied"])
def test_an_adapter_is_saved_with_embeddings_that_the_folder_lacks(tiny_model, tmp_path, name):
    model = load(tiny_model(name))
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 3, mean_resizing=False)
    model.get_input_embeddings().weight.data[IDS[0, 2]] += 1
    trainer = trainer_of(model, tmp_path, peft_config=adapters.config_of(LORA))
    trainer.train()
    expected, base = logits(trainer.model), load(tiny_model(name))
    base.resize_token_embeddings(tiny.VOCAB_SIZE + 3, mean_resizing=False)
    adapters.assert_same_logits(logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)
    saved = burnish.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapters.assert_same_logits(saved(IDS).logits, expected)


def test_an_adapter_is_not_loaded_onto_a_folder_with_other_weights(tiny_model, tmp_path, capsys):
    model = load(tiny_model())
    model.model.layers[1].mlp.up_proj.weight.data[30, 30] += 1
    trainer_of(model, tmp_path, peft_config=adapters.config_of(LORA)).train()
    assert "base model is only in memory" in capsys.readouterr().err
    with pytest.raises(InputError, match="trained on other weights"):
        burnish.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_an_object_with_no_folder_is_saved_with_its_current_settings(tmp_path):
    model = tiny.build("qwen3")
    trainer = trainer_of(model, tmp_path)
    model.config.pad_token_id, model.generation_config.max_new_tokens = tiny.PAD, 11
    trainer.train()
    saved = load(tmp_path)
    oracle.assert_same_bits(weights(saved), weights(model))
    assert (saved.config.pad_token_id, saved.generation_config.max_new_tokens) == (tiny.PAD, 11)


def test_resizing_through_the_handle_resizes_the_object():
    model = tiny.build("llama-tied")
    expected = logits(model)
    handle = handle_of(model, "bfloat16")
    handle.resize_token_embeddings(tiny.VOCAB_SIZE + 5)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.equal(handle.state_dict()["model.embed_tokens.weight"])
    adapters.assert_same_logits(logits(model)[..., : tiny.VOCAB_SIZE], expected)


def test_ctrl_c_while_the_weights_move_leaves_the_object_whole(monkeypatch, request):
    # A shell's background job ignores SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model, write = tiny.build("llama"), ObjectWeights.write
    before = weights(model)

    def interrupted(*args):
        write(*args)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ObjectWeights, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        handle_of(model)
    oracle.assert_same_bits(weights(model), before)


def test_dpo_with_two_objects_matches_dpo_by_name(tiny_model, tmp_path):
    rows = [{"prompt": f"q{i}", "chosen": " yes", "rejected": " no"} for i in range(4)]
    other = tiny_model("qwen2")
    policy, reference = load(tiny_model()), load(other).requires_grad_(False)
    for output, models in (("object", (policy, reference)), ("name", (tiny_model(), other))):
        args = burnish.DPOConfig(tmp_path / output, **OPTIONS | {"bf16": True}, model_impl="native")
        burnish.DPOTrainer(*models, args=args, train_dataset=rows).train()
    oracle.assert_same_bits(weights(policy), weights(load(tmp_path / "name")))
    oracle.assert_same_bits(weights(reference), weights(load(other)))
