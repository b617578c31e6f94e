"""Tiny multimodal checkpoints, of which Burnish loads only the language model."""

import copy

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 60, "patch_size": 2, "num_position_embeddings": 4}
LLAMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64}
LLAMA_TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2, "vision_output_dim": 8}
LLAMA_TOWER |= {"projector_input_dim": 8, "projector_output_dim": 8}
TOWERS = {"qwen3_5": QWEN_TOWER, "qwen3_5_moe": QWEN_TOWER, "llama4": LLAMA_TOWER}
PROCESSOR = {"preprocessor_config.json": b'{"size": 8}', "processor_config.json": b"{}"}
PRESERVED = ("model.visual.", "mtp.", "vision_model.", "multi_modal_projector.")


def save(name, folder, seed=0):
    """Saved by transformers. Qwen's also get an MTP layer, in bf16."""
    text = copy.deepcopy(tiny.config_fields(f"{name}_text"))
    del text["model_type"]
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    config = AutoConfig.for_model(name, text_config=text, vision_config=dict(TOWERS[name]), **tied)
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    tiny.randomize(model, config.text_config)
    model.save_pretrained(folder)
    if name != "llama4":
        noise = torch.randn(5, 7, generator=torch.Generator().manual_seed(seed))
        edit_weights(folder, {"mtp.fc.weight": noise.bfloat16()})
    tiny.tokenizer().save_pretrained(folder)
    for file, text in PROCESSOR.items():
        (folder / file).write_bytes(text)
    return folder


def load_tensors(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: value.clone() for file in files for name, value in load_file(file).items()}


def preserved_tensors(folder):
    return {
        name: value for name, value in load_tensors(folder).items() if name.startswith(PRESERVED)
    }


def edit_weights(folder, changes):
    save_file(load_tensors(folder) | changes, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def reference(folder):
    """Loads with the checkpoint's own class, and asserts no missing or unexpected tensors."""
    model, problems = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model.eval()


def language_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").eval()


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0]
