"""Tiny random vision-language models, each with its family's own processor and real template."""

import copy
import json
from functools import cache
from pathlib import Path

import numpy as np
import tiny
import torch
from PIL import Image

VOCAB_SIZE = 290
TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": tiny.EOS,
    "pad_token_id": tiny.PAD,
}
BLOCKS = {"depth": 3, "hidden_size": 24, "intermediate_size": 19, "num_heads": 3, "patch_size": 4}
ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "intermediate_size": 19,
    "num_attention_heads": 3,
    "patch_size": 4,
    "image_size": 24,
}
PATCHED = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2000}}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN3_VISION = BLOCKS | {
    "out_hidden_size": 48,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 2],
}
BRACKETS = {
    f"{kind}{end}_token": f"<|{kind.upper()}{end.upper() or '_PLACEHOLDER'}|>"
    for kind in ("image", "video")
    for end in ("", "_start", "_end")
}
BRACKETED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "{% set k = '<|' + part.type|upper %}{{ k + '_START|>' + k + '_PLACEHOLDER|>' + k + '_END|>' }}"
    "{% endif %}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TILE_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "end_of_utterance_token": "<end_of_utterance>",
    "global_image_token": "<global-img>",
}
TILES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}


def rope(*sections):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 50.0,
            "mrope_section": list(sections),
        }
    }


def tiled(processor, video, template):
    return {
        "text": {"model_type": "llama"},
        "vision": ENCODER,
        "config": {"scale_factor": 3},
        "tokens": TILE_TOKENS,
        "processor": (f"{processor}Processor", {"image_seq_len": 4}),
        "images": (f"{processor}ImageProcessor", TILES),
        "videos": video,
        "template": template,
    }


def qwen3(**text):
    return {
        "text": {"head_dim": 16, **rope(4, 2, 2), **text},
        "vision": QWEN3_VISION,
        "config": {"tie_word_embeddings": not text},
        "tokens": QWEN_TOKENS,
        "processor": ("Qwen3VLProcessor", {}),
        "images": ("Qwen2VLImageProcessor", PATCHED),
        "videos": ("Qwen3VLVideoProcessor", PATCHED),
        "template": "qwen3_vl",
    }


MODELS = {
    "qwen2_5_vl": {
        "text": rope(1, 2, 3),
        "vision": BLOCKS | {"out_hidden_size": 48, "window_size": 16, "fullatt_block_indexes": [1]},
        "tokens": QWEN_TOKENS,
        "processor": ("Qwen2_5_VLProcessor", {}),
        "images": ("Qwen2VLImageProcessor", PATCHED),
        "videos": ("Qwen2VLVideoProcessor", PATCHED),
        "template": "qwen2_5_vl",
    },
    "qwen3_vl": qwen3(),
    "qwen3_vl_moe": qwen3(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=11, mlp_only_layers=[1]
    ),
    "paddleocr_vl": {
        "text": {"head_dim": 16, "use_bias": True, **rope(2, 3, 3)},
        "vision": ENCODER,
        "tokens": BRACKETS,
        "processor": ("PaddleOCRVLProcessor", {}),
        "images": ("PaddleOCRVLImageProcessor", PATCHED),
    },
    "ernie4_5_vl_moe": {
        "text": {
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_intermediate_size": [13, 7],
            **rope(2, 2, 2),
        },
        "vision": BLOCKS,
        "tokens": BRACKETS,
        "processor": ("Ernie4_5_VLMoeProcessor", {}),
        "images": ("Ernie4_5_VLMoeImageProcessor", PATCHED),
        "videos": ("Ernie4_5_VLMoeVideoProcessor", PATCHED | {"draw_on_frames": False}),
    },
    "gemma3": {
        # The window is narrower than an image.
        "text": {"head_dim": 10, "sliding_window": 7, "sliding_window_pattern": 2},
        "vision": ENCODER | {"vision_use_head": False},
        "config": {"mm_tokens_per_image": 9},
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "turn_token": "<end_of_turn>",
        },
        "processor": ("Gemma3Processor", {"image_seq_length": 9}),
        "images": ("Gemma3ImageProcessor", {"size": {"height": 24, "width": 24}}),
        "template": "gemma3",
    },
    "idefics3": tiled("Idefics3", None, "idefics3"),
    "smolvlm": tiled("SmolVLM", ("SmolVLMVideoProcessor", TILES), "smolvlm_v2"),
}


def processor_of(name):
    import transformers
    import trl

    model, base = MODELS[name], tiny.tokenizer()
    base.backend_tokenizer.add_special_tokens(list(model["tokens"].values()))
    tokenizer = type(base)(
        tokenizer_object=base.backend_tokenizer,
        pad_token=base.pad_token,
        eos_token=base.eos_token,
        extra_special_tokens=dict(model["tokens"]),
    )
    parts = {
        key: getattr(transformers, model[part][0])(**copy.deepcopy(model[part][1]))
        for key, part in (("image_processor", "images"), ("video_processor", "videos"))
        if model.get(part)
    }
    template = Path(trl.__file__).parent / f"chat_templates/{model.get('template')}.jinja"
    kind, settings = model["processor"]
    return getattr(transformers, kind)(
        tokenizer=tokenizer,
        chat_template=template.read_text() if "template" in model else BRACKETED,
        **parts | settings,
    )


def config_of(name, tokenizer=None):
    model, tokenizer = MODELS[name], tokenizer or processor_of(name).tokenizer
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(t) for key, t in model["tokens"].items()}
    parts = {"text_config": TEXT | model["text"], "vision_config": model["vision"]}
    return copy.deepcopy({"model_type": name, **parts, **ids, **model.get("config", {})})


def save(name, folder):
    import transformers

    processor = processor_of(name)
    config = transformers.AutoConfig.for_model(**config_of(name, processor.tokenizer))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny.randomize(model, config.text_config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def reference(folder):
    """transformers' model, which must have used every tensor in the folder and lacked none."""
    from transformers import AutoModelForImageTextToText

    model, problems = AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(problems.values()), problems
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.endswith("correction_bias")
    return model.eval()


@cache
def loaded_processor(folder):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder)


def noise_image(width, height, seed=0):
    values = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3))
    return Image.fromarray(values.astype(np.uint8))


def turn(role, *parts):
    """Each part is a text, an image, or a list of frames."""
    kinds = {str: "text", list: "video", Image.Image: "image"}
    return {"role": role, "content": [{"type": kinds[type(p)], kinds[type(p)]: p} for p in parts]}


def row(*parts, completion="a grey blur"):
    return {"prompt": [turn("user", *parts)], "completion": [turn("assistant", completion)]}


def rows_for(name):
    """Two images of different sizes, text alone, one image, and a video if the family has them."""
    frames = [noise_image(24, 16, seed) for seed in range(4)]
    beside = [noise_image(9, 9)] * (name != "smolvlm")  # Its processor cannot take both at once.
    return [
        row(noise_image(40, 24), "and", noise_image(17, 43), "differ how?"),
        row("Just words.", completion="indeed"),
        row("Look:", noise_image(30, 30), completion="noise"),
        *([row(frames, "What moves?", *beside)] if MODELS[name].get("videos") else []),
    ]


def inputs_of(folder, messages, **options):
    """What the processor alone makes of a chat."""
    processor = loaded_processor(folder)
    parts = [part for message in messages for part in message["content"]]
    given = {f"{k}s": [[p[k] for p in parts if p["type"] == k]] for k in ("image", "video")}
    given = {key: value for key, value in given.items() if value[0]}
    if "videos" in given:
        timing = {
            "fps": 2.0,
            "total_num_frames": 4,
            "duration": 2.0,
            "frames_indices": [0, 1, 2, 3],
        }
        given |= {"do_sample_frames": False, "video_metadata": [timing]}
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **given)


def completion_log_probs(model, folder, prompt, completion):
    inputs = inputs_of(folder, prompt + completion)
    start = inputs_of(folder, prompt, add_generation_prompt=True)["input_ids"].shape[1]
    logits = model(**inputs).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, start:, None])[:, 0]


def gradients_of(model, loss):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip((name.replace(".default.", ".") for name in trained), found, strict=True))


def reference_step(model, folder, rows):
    """The loss and gradients, with the rows run one at a time."""
    scores = [completion_log_probs(model, folder, r["prompt"], r["completion"]) for r in rows]
    loss = -torch.cat(scores).mean()
    return loss.item(), gradients_of(model, loss)


def engine_step(trainer, **options):
    from burnish._native import engine

    options = json.dumps({"router_aux_loss_coef": 0, **options})
    return engine.gradients(trainer.model.native, trainer._train_data, options)


def as_modules(grads):
    """With experts as transformers' modules hold them."""
    found = {}
    for name, grad in grads.items():
        layer, _, rest = name.partition(".mlp.")
        if rest in ("experts.gate_up_proj", "experts.down_proj"):
            found[name] = grad.mT
        elif rest.startswith("gate.") and f"{layer}.mlp.gate.weight_1" in grads:
            found[f"{layer}.mlp.{'vision' if rest[-1] == '1' else 'text'}_moe.gate.weight"] = grad.T
            kind, first = ("vision", 4) if rest[-1] == "1" else ("text", 0)
            for stack, matrices in (("gate_up", ("gate", "up")), ("down", ("down",))):
                each = [
                    torch.cat(
                        [
                            grads[f"{layer}.mlp.experts.{first + i}.{m}_proj.weight"]
                            for m in matrices
                        ]
                    )
                    for i in range(4)
                ]
                found[f"{layer}.mlp.{kind}_moe.experts.{stack}_proj"] = torch.stack(each)
        elif not (rest.startswith("experts.") and rest[8].isdigit()):
            found[name] = grad
    return found


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    """Where a gradient is zero but for rounding, as a key's bias has it, so must the other be."""
    assert ours.keys() == theirs.keys()
    largest = max(grad.norm() for grad in theirs.values())
    errors = {
        name: ((ours[name] - grad).norm() / (grad.norm() + 1e-3 * largest)).item()
        for name, grad in theirs.items()
    }
    assert not {name: error for name, error in errors.items() if not error <= tolerance}
