"""Tiny random transformers models, and a byte-level tokenizer that needs no download.

Sizes are odd on purpose: none is a multiple of a SIMD register, and the vocabulary has spare rows.
"""

import copy

from zoo import ZOO

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PAD, TURN_START, EOS = 256, 257, 258
VOCAB_SIZE = 267
POSITIONS = 256
CONTEXT = 8192  # max_position_embeddings of the models with RoPE

TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": EOS}
DECODER = {
    **TOKENS,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
}
LLAMA = {"model_type": "llama", **DECODER}
QWEN2 = {"model_type": "qwen2", **DECODER}

# Length-dependent RoPE scalings switch here, between the tests' short and long sequences.
SHORT_CONTEXT = 32


def llama_with_rope(rope_type, positions=POSITIONS, **scaling):
    rope = {"rope_type": rope_type, "rope_theta": 500.0, **scaling}
    return {**LLAMA, "max_position_embeddings": positions, "rope_parameters": rope}


MODELS = {
    "llama": LLAMA,
    "llama-tied": {**LLAMA, "tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama-biases": {**LLAMA, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2},
    "llama-head-dim": {**LLAMA, "head_dim": 34, "num_key_value_heads": 1},
    "llama-gelu": {**LLAMA, "hidden_act": "gelu"},
    "llama-gelu-tanh": {**LLAMA, "hidden_act": "gelu_pytorch_tanh"},
    "llama-linear": llama_with_rope("linear", factor=4.0),
    "llama-dynamic": llama_with_rope("dynamic", SHORT_CONTEXT, factor=4.0),
    "llama-yarn": llama_with_rope("yarn", factor=4.0, original_max_position_embeddings=64),
    "llama-longrope": llama_with_rope(
        "longrope",
        factor=8.0,
        original_max_position_embeddings=SHORT_CONTEXT,
        short_factor=[1.0, 1.1, 1.2, 1.3, 1.4],
        long_factor=[1.5, 2.0, 3.0, 5.0, 8.0],
    ),
    "llama-llama3": llama_with_rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "qwen2": QWEN2,
    "qwen2-window": {
        **QWEN2,
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", **DECODER, "head_dim": 18, "tie_word_embeddings": True},
    "gpt2": {
        "model_type": "gpt2",
        **TOKENS,
        "n_embd": 45,
        "n_inner": 77,
        "n_layer": 2,
        "n_head": 5,
        "n_positions": POSITIONS,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
}
FAMILIES = ["llama", "qwen2", "qwen3", "gpt2"]


def config_fields(name):
    """The config of a model in MODELS or in the zoo."""
    if name in MODELS:
        return MODELS[name]
    return {**DECODER, "model_type": name.split("-")[0], "pad_token_id": None, **ZOO[name]}


def tokenizer():
    """One token for each byte, then padding and ChatML's two markers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )


def randomize(model, config):
    import torch

    generator = torch.Generator().manual_seed(0)
    biases = [(key, b) for key, b in model.named_buffers() if key.endswith("correction_bias")]
    for key, parameter in [*model.named_parameters(), *biases]:
        noise = torch.randn(parameter.shape, generator=generator)
        if key.endswith("A_log"):  # So that some heads decay slowly.
            parameter.data = 1.5 * noise - 2
        elif parameter.ndim > 1 and not key.endswith(("norm.weight", "conv1d.weight")):
            parameter.data = noise / config.hidden_size**0.5
        else:
            parameter.data = 0.2 * noise + (0.0 if key.endswith("bias") else 1.0)
    for key, table in model.named_buffers():
        if key.endswith("tid2eid"):
            scores = torch.rand(len(table), config.n_routed_experts, generator=generator)
            table.copy_(scores.topk(table.shape[1]).indices)


def build(name, **changes):
    """The tiny model `name`, with `changes` made to its config.

    transformers starts norms at one, biases at zero and attention nearly uniform, which would hide
    a dropped bias or a wrong position. Here every tensor is random and large enough to matter.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**copy.deepcopy({**config_fields(name), **changes}))
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    randomize(model, config)
    return model.eval()


def save(name, folder, **changes):
    """Writes the model and the tokenizer into `folder`, and returns it."""
    build(name, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
