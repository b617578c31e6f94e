"""Published weights give the text, loss and gradients that transformers gives."""

import oracle
import pytest
import torch
import vision_models
from hub_models import CHAT_MODEL, fetch
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish import AutoProcessor, SFTConfig, SFTTrainer
from burnish._native import engine

MODELS = [CHAT_MODEL, "distilbert/distilgpt2"]
QUESTION = "What is the capital of France, and which river runs through it?"


def rms_norm_without_casts(norm, states):
    return torch.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)


@pytest.mark.parametrize("name", MODELS)
def test_published_weights_match_transformers(name, monkeypatch):
    folder = fetch(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": QUESTION}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(QUESTION + " The capital", return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    completion = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    assert len(completion) > 10

    ours, stops = oracle.load(folder), [tokenizer.eos_token_id]
    (found,) = oracle.generate(ours, [prompt], max_new_tokens=20, stop_token_ids=stops)
    assert tokenizer.decode(found) == tokenizer.decode(completion)

    # The prompt is scored too, because the loss on the model's own greedy completion is tiny.
    rows = [(prompt + completion,) * 2]
    data, loss = oracle.dataset(rows), oracle.reference_step(theirs, rows)[1]
    assert engine.evaluate(ours, data)["loss"] == pytest.approx(loss, rel=1e-4)

    ours.set_dtype("bfloat16")
    with torch.autocast("cpu"):
        autocast_error = abs(oracle.reference_step(theirs, rows)[1] - loss)
    assert abs(engine.evaluate(ours, data)["loss"] - loss) < autocast_error + 2**-7 * loss
    ours.set_dtype("float32")

    if theirs.config.model_type == "llama":  # distilgpt2 trains with dropout
        # Over 30 layers transformers' own fp32 gradients are off by up to 2e-4, so it runs in fp64.
        monkeypatch.setattr(type(theirs.model.norm), "forward", rms_norm_without_casts)
        gradients = oracle.reference_step(theirs.double(), rows)[2]
        oracle.assert_close(oracle.gradients(ours, data)[1], gradients)

    ours.add_adapter('{"peft_type": "LORA"}', 0)
    assert ours.untrained_tokens(stops) == []


def test_a_published_vision_language_model_matches_transformers(tmp_path):
    files = ("processor_config.json", "preprocessor_config.json", "chat_template.json")
    folder, tile = fetch("HuggingFaceTB/SmolVLM-256M-Instruct", *files), {"longest_edge": 128}
    settings = {"size": tile, "max_image_size": tile, "image_seq_len": 4}
    rows = [vision_models.row(vision_models.noise_image(90, 60), "What is this?")]
    args = SFTConfig(tmp_path, bf16=False, processor_kwargs=settings)
    trainer = SFTTrainer(str(folder), args, train_dataset=rows)
    AutoProcessor.from_pretrained(folder, **settings).save_pretrained(tmp_path)
    loss, gradients = vision_models.reference_step(vision_models.reference(folder), tmp_path, rows)
    ours = vision_models.engine_step(trainer)
    assert ours[0] == pytest.approx(loss, rel=1e-4)
    # transformers' own fp32 gradients are off by up to 2e-4 at this depth.
    vision_models.assert_same_gradients(ours[1], gradients, 5e-4)
