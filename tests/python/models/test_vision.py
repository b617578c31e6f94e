"""Vision-language models against transformers and PEFT."""

import json
import shutil

import oracle
import pytest
import torch
import vision_models
from safetensors.torch import load_file, save_file
from vision_models import assert_same_gradients, engine_step, noise_image, row, rows_for, turn

import burnish
from burnish.data.vision.processor import VisionProcessor
from burnish.errors import InputError

EACH_FAMILY = pytest.mark.parametrize("name", vision_models.MODELS)
PARTS = {
    "freeze_vision_tower": ("visual.blocks", "visual.patch_embed", "visual.pos_embed"),
    "freeze_projector": ("merger",),
    "freeze_language_model": ("language_model", "lm_head"),
}


def trainer_for(folder, out, rows, peft_config=None, method="SFT", **options):
    defaults = {"bf16": False, "learning_rate": 1e-2, "max_steps": 2, "logging_steps": 1}
    args = getattr(burnish, f"{method}Config")(out, **defaults | options)
    kind = getattr(burnish, f"{method}Trainer")
    return kind(str(folder), args=args, train_dataset=rows, peft_config=peft_config)


def assert_same_logits(ours, theirs, folder, rows):
    for given in rows:
        inputs = vision_models.inputs_of(folder, given["prompt"] + given["completion"])
        assert oracle.distance(ours(**inputs).logits, theirs(**inputs).logits.detach()) < 1e-5


@EACH_FAMILY
def test_logits_and_gradients_match_transformers_packed_or_not(vision_model, tmp_path, name):
    folder, rows = vision_model(name), rows_for(name)
    theirs, trainer = vision_models.reference(folder), trainer_for(folder, tmp_path, rows)
    assert_same_logits(trainer.model, theirs, folder, rows)
    loss, grads = vision_models.reference_step(theirs, folder, rows)
    packed = trainer_for(folder, tmp_path, rows, packing=True, max_length=2048)
    assert packed._train_data.summary["rows"] == 1
    for each, options in (
        (trainer, {"micro_batch_tokens": 1}),
        (packed, {"micro_batch_tokens": 9999}),
        (packed, {"gradient_checkpointing": True}),
    ):
        our_loss, our_grads = engine_step(each, **options)
        assert our_loss == pytest.approx(loss, rel=1e-5)
        assert_same_gradients(vision_models.as_modules(our_grads), grads)


@EACH_FAMILY
def test_a_trained_model_loads_in_transformers_and_generates_the_same(vision_model, tmp_path, name):
    folder, rows = vision_model(name), rows_for(name)
    trainer = trainer_for(folder, tmp_path, rows)
    trainer.train()
    theirs = vision_models.reference(tmp_path)
    assert_same_logits(trainer.model, theirs, tmp_path, rows[:1])
    # Prompts with the same tokens but different pixels must not share a prefill.
    chats = [[turn("user", noise_image(40, 24, seed), "Say")] for seed in (1, 2)]
    chats += [given["prompt"] for given in rows[:3]]
    batch = vision_models.loaded_processor(tmp_path).apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left"},
    )
    greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": []}
    ours = burnish.AutoModelForImageTextToText.from_pretrained(tmp_path).generate(**batch, **greedy)
    for generated, chat in zip(ours[:, -6:], chats, strict=True):
        inputs = vision_models.inputs_of(tmp_path, chat, add_generation_prompt=True)
        wanted = theirs.generate(**inputs, **greedy | {"eos_token_id": vision_models.VOCAB_SIZE})
        assert generated.tolist() == wanted[0, -6:].tolist()


@EACH_FAMILY
def test_lora_matches_peft_and_merges(vision_model, tmp_path, name):
    from peft import PeftModel

    folder, rows = vision_model(name), rows_for(name)
    config = burnish.LoraConfig(r=3, target_modules="all-linear", lora_dropout=0.0)
    trainer = trainer_for(folder, tmp_path / "out", rows, config)
    trainer.train()
    theirs = PeftModel.from_pretrained(
        vision_models.reference(folder), tmp_path / "out", is_trainable=True
    )
    linear = {
        n for n, m in vision_models.reference(folder).named_modules() if type(m) is torch.nn.Linear
    }
    assert set(theirs.base_model.targeted_module_names) == linear - {"lm_head"}
    assert_same_gradients(
        engine_step(trainer)[1], vision_models.reference_step(theirs, folder, rows)[1]
    )
    burnish.export(tmp_path / "out", tmp_path / "folded")
    assert_same_logits(
        trainer.model, vision_models.reference(tmp_path / "folded"), tmp_path / "folded", rows[:1]
    )


@pytest.mark.parametrize("option", PARTS)
def test_a_frozen_part_stays_as_it_is_and_the_rest_gets_its_gradient(
    vision_model, tmp_path, option
):
    folder, rows = vision_model("qwen3_vl"), rows_for("qwen3_vl")
    trainer = trainer_for(folder, tmp_path, rows, weight_decay=0.1, **{option: True})
    grads = vision_models.reference_step(vision_models.reference(folder), folder, rows)[1]
    frozen = {name for name in grads if any(word in name for word in PARTS[option])}
    assert_same_gradients(engine_step(trainer)[1], {n: grads[n] for n in grads.keys() - frozen})
    trainer.train()
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path))
    assert {name for name in before if torch.equal(before[name], after[name])} == frozen

    config = burnish.LoraConfig(r=2, target_modules="all-linear")
    adapted = engine_step(trainer_for(folder, tmp_path / "lora", rows, config, **{option: True}))[1]
    for part, words in PARTS.items():
        assert any(word in name for name in adapted for word in words) == (part != option)


def test_a_projector_in_modules_to_save_trains_beside_an_adapter(vision_model, tmp_path):
    from peft import PeftModel

    folder, rows = vision_model("idefics3"), rows_for("idefics3")
    config = burnish.LoraConfig(r=2, modules_to_save=["connector"], lora_dropout=0.0)
    trainer = trainer_for(folder, tmp_path, rows, config, freeze_vision_tower=True)
    trainer.train()
    assert engine_step(trainer)[1][
        "base_model.model.model.connector.modality_projection.proj.weight"
    ].any()
    theirs = PeftModel.from_pretrained(vision_models.reference(folder), tmp_path)
    assert_same_logits(burnish.AutoModelForCausalLM.from_pretrained(tmp_path), theirs, folder, rows)


@pytest.mark.parametrize("freeze_projector", [False, True])
def test_a_frozen_tower_encodes_each_image_once(
    vision_model, tmp_path, monkeypatch, freeze_projector
):
    read, origins = VisionProcessor._load_pixels, []
    monkeypatch.setattr(
        VisionProcessor, "_load_pixels", lambda s, origin: origins.append(origin) or read(s, origin)
    )
    rows, losses = [row(noise_image(20 + 8 * i, 24), "?") for i in range(6)], []
    for caches in (True, False):
        origins.clear()
        trainer = trainer_for(
            vision_model("qwen3_vl"),
            tmp_path / str(caches),
            rows,
            max_steps=9,
            per_device_train_batch_size=2,
            train_sampling_strategy="sequential",
            freeze_vision_tower=True,
            freeze_projector=freeze_projector,
            cache_vision_outputs=caches,
        )
        trainer.train()
        assert len(origins) == (6 if caches else 18)
        assert not list((tmp_path / str(caches)).glob(".*"))
        losses.append([line["loss"] for line in trainer.state.log_history[:-1]])
    assert losses[0] == losses[1]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_dpo_matches_a_reference_loss(vision_model, tmp_path, name):
    """Two rows differ only in their pixels, which the reference cache must tell apart."""
    folder = vision_model(name)
    prompts = [[turn("user", noise_image(40, 24, seed), "Which?")] for seed in (0, 1)]
    completions = {"chosen": [turn("assistant", "this one")], "rejected": [turn("assistant", "no")]}
    rows = [{"prompt": prompt, **completions} for prompt in [*prompts, [turn("user", "Words")]]]
    trainer = trainer_for(folder, tmp_path, rows, method="DPO", learning_rate=1e-3)
    trainer.train()
    policy, start = vision_models.reference(tmp_path), vision_models.reference(folder)

    def margin(model, prompt):
        good, bad = (
            vision_models.completion_log_probs(model, folder, prompt, a).sum()
            for a in completions.values()
        )
        return good - bad

    gains = [margin(policy, r["prompt"]) - margin(start, r["prompt"]).detach() for r in rows]
    loss = -torch.nn.functional.logsigmoid(0.1 * torch.stack(gains)).mean()
    assert_same_gradients(
        trainer._method.gradients("{}")[1], vision_models.gradients_of(policy, loss)
    )


def test_a_run_resumes_to_the_same_bits_but_not_with_other_parts_frozen(vision_model, tmp_path):
    folder, rows = vision_model("ernie4_5_vl_moe"), rows_for("ernie4_5_vl_moe")
    options = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2, "bf16": True}
    whole = trainer_for(folder, tmp_path / "whole", rows, **options)
    whole.train()
    resumed = trainer_for(folder, tmp_path / "again", rows, **options)
    resumed.train(tmp_path / "whole/checkpoint-1")
    oracle.assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())
    other = trainer_for(folder, tmp_path / "other", rows, freeze_projector=True, **options)
    with pytest.raises(InputError, match="the set of frozen modules"):
        other.train(tmp_path / "whole/checkpoint-1")


def test_dropout_in_the_tower_does_not_depend_on_micro_batches(vision_model, tmp_path):
    config = burnish.LoraConfig(r=3, target_modules="all-linear", lora_dropout=0.3)
    rows = rows_for("ernie4_5_vl_moe") * 2
    trainer = trainer_for(
        vision_model("ernie4_5_vl_moe"), tmp_path, rows, config, freeze_language_model=True
    )
    trainer.train()
    apart, together = (engine_step(trainer, micro_batch_tokens=size)[1] for size in (1, 9999))
    assert_same_gradients(apart, together)
    with pytest.raises(AssertionError):
        assert_same_gradients(engine_step(trainer, seed=1)[1], together)


def test_the_experts_balancing_loss_matches_transformers(vision_model, tmp_path):
    folder, (given, *_) = vision_model("ernie4_5_vl_moe"), rows_for("ernie4_5_vl_moe")
    theirs = vision_models.reference(folder)
    inputs = vision_models.inputs_of(folder, given["prompt"] + given["completion"])
    balance = theirs(**inputs, output_router_logits=True).aux_loss
    loss = 3 * balance - vision_models.completion_log_probs(theirs, folder, *given.values()).mean()
    grads = engine_step(trainer_for(folder, tmp_path, [given]), router_aux_loss_coef=3)[1]
    assert_same_gradients(vision_models.as_modules(grads), vision_models.gradients_of(theirs, loss))


def test_the_older_layout_of_a_config_and_weights_that_are_not_used(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("paddleocr_vl"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "mrope"}}
    (folder / "config.json").write_text(json.dumps(text | config))
    weights = load_file(folder / "model.safetensors")
    assert {name.split(".")[0] for name in weights} == {"visual", "mlp_AR", "model"}
    weights["visual.vision_model.head.probe"] = torch.ones(3)
    save_file(weights, folder / "model.safetensors")
    ours = burnish.AutoModelForCausalLM.from_pretrained(folder)
    original = vision_model("paddleocr_vl")
    assert_same_logits(ours, vision_models.reference(original), original, rows_for("paddleocr_vl"))
    ours.save_pretrained(tmp_path / "saved")
    oracle.assert_same_bits(load_file(tmp_path / "saved/model.safetensors"), weights)


def test_a_quantized_export_leaves_the_tower_unquantized(vision_model, tmp_path):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForImageTextToText

    folder = vision_model("qwen2_5_vl")
    burnish.export(folder, tmp_path / "out", quantization="fp8")
    theirs = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", dtype=torch.float32)
    inputs = vision_models.inputs_of(tmp_path / "out", rows_for("qwen2_5_vl")[0]["prompt"])
    wanted = vision_models.reference(folder)
    oracle.assert_same_bits(theirs.model.visual.state_dict(), wanted.model.visual.state_dict())
    assert oracle.distance(theirs(**inputs).logits, wanted(**inputs).logits) < 0.2


def test_pixels_that_do_not_fit_the_prompt_are_rejected(vision_model):
    folder = vision_model("qwen3_vl")
    model = burnish.AutoModelForCausalLM.from_pretrained(folder)
    small, large = (
        vision_models.inputs_of(folder, [turn("user", noise_image(s, 24))]) for s in (24, 40)
    )
    for inputs, words in (
        ({"input_ids": small["input_ids"]}, "image tokens that match no image"),
        ({**large, "input_ids": [[1, 2]], "attention_mask": None}, "more images than"),
        (
            {**large, **{key: small[key] for key in ("input_ids", "attention_mask")}},
            "vision tower gives it",
        ),
        ({**small, "pixel_values": small["pixel_values"][:, :48]}, "patches of 96 values"),
    ):
        with pytest.raises(InputError, match=words):
            model(**inputs)
