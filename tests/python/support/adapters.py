"""A config for each adapter type, and PEFT's side of the comparisons."""

import json
import re

import oracle
import peft
import pytest
import torch

from burnish._native import engine

ROWS = oracle.random_rows()
IDS = [ids for ids, _ in ROWS]
SOME = {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}
ALL = {"target_modules": "all-linear"}
LORA = {"peft_type": "LORA", "r": 3, "lora_alpha": 5}
DORA = {**LORA, "use_dora": True}
PISSA = {**LORA, "init_lora_weights": "pissa"}
LOKR = {"peft_type": "LOKR", "r": 2, "alpha": 3, **SOME}
VERA = {"peft_type": "VERA", "r": 7, "projection_prng_key": 5}
PREFIX = {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}
EMBEDDINGS = {**LORA, "target_modules": ["q_proj", "embed_tokens", "lm_head"]}
MODULES_TO_SAVE = {**LORA, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}
TOKENS = {**LORA, "trainable_token_indices": [IDS[1][3], 7, IDS[1][-1]]}
TIE = {"ensure_weight_tying": True}
PATTERNS = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*q_proj": 9}}

# A model in tiny.py, and a config.
KINDS = {
    "rslora": ("llama", {**LORA, **PATTERNS, "use_rslora": True}),
    "layers": ("llama", {**LORA, **SOME, "layers_to_transform": [1], "layers_pattern": "layers"}),
    "dora": ("llama-biases", {**DORA, **SOME}),
    "dora-gpt2": ("gpt2", {**DORA, **ALL, "bias": "all"}),
    "pissa": ("qwen2", {**PISSA, **SOME, **PATTERNS}),
    "pissa-gpt2": ("gpt2", {**PISSA, "use_rslora": True}),
    "lokr": ("qwen2", LOKR),
    "lokr-both": ("llama", {**LOKR, "decompose_both": True, "rank_pattern": {"q_proj": 9}}),
    "lokr-factor": ("qwen3", {**LOKR, "decompose_factor": 4, "modules_to_save": ["q_norm"]}),
    "vera": ("qwen2", {**VERA, **SOME, "bias": "vera_only"}),
    "vera-unsaved": ("gpt2", {**VERA, "target_modules": ["c_attn"], "save_projection": False}),
    "prefix": ("qwen3", PREFIX),
    "prefix-gpt2": ("gpt2", PREFIX),
    "prefix-window": ("gemma2", PREFIX),
    "biases": ("qwen2", {**LORA, "bias": "lora_only", "lora_bias": True}),
    "embeddings": ("llama", EMBEDDINGS),
    "embeddings-untied": ("gemma", EMBEDDINGS),
    "embeddings-tied": ("qwen3", {**LORA, "target_modules": ["q_proj", "embed_tokens"], **TIE}),
    "saved": ("llama", MODULES_TO_SAVE),
    "saved-head": ("qwen3", {**LORA, "modules_to_save": ["lm_head"]}),
    "saved-tied": ("gemma", {**LORA, "modules_to_save": ["embed_tokens"], **TIE}),
    "saved-blocks": ("llama-biases", {**LORA, "modules_to_save": ["mlp", "o_proj"]}),
    "tokens": ("gemma", TOKENS),
    "tokens-each": (
        "llama",
        {**LORA, "trainable_token_indices": {"embed_tokens": IDS[0][:2], "lm_head": IDS[0][3:]}},
    ),
    "experts": ("qwen3_moe", {**LORA, **ALL, "trainable_token_indices": IDS[0][:2]}),
}
MERGEABLE = [kind for kind in KINDS if not kind.startswith("prefix")]


def config_of(settings):
    return peft.get_peft_config({"task_type": "CAUSAL_LM", **json.loads(json.dumps(settings))})


def perturb(model, std=0.1):
    """Adds noise, because zeros and other initial values hide mistakes."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += std * torch.randn_like(parameter)
    return model.eval()


def from_peft(base, folder, settings):
    torch.manual_seed(0)
    model = perturb(peft.get_peft_model(oracle.reference(base), config_of(settings)))
    model.save_pretrained(folder)
    return model


def load_in_peft(base, folder):
    model = oracle.reference(base) if not isinstance(base, torch.nn.Module) else base
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = False
    loaded = peft.get_peft_model(model, config)
    stored = peft.load_peft_weights(str(folder))
    unexpected = peft.set_peft_model_state_dict(loaded, stored).unexpected_keys
    assert set(unexpected) <= {"prompt_embeddings"}  # PEFT loads a prefix separately.
    return loaded.eval()


def new_adapter(base, settings, dtype="float32", seed=0, **loading):
    model = engine.Model(str(base), dtype, **loading)
    model.add_adapter(json.dumps({**settings, "base_model_name_or_path": str(base)}), seed)
    return model


def trained(base, folder, settings, **loading):
    model = new_adapter(base, settings, **loading)
    oracle.train(model, oracle.dataset(ROWS), folder, max_steps=2, learning_rate=0.05)
    return model


def checkpoint_name(name):
    """The name of a PEFT parameter in a saved adapter."""
    if name.startswith("prompt_encoder"):
        return "prompt_embeddings"
    return re.sub(r"\.modules_to_save|\.default$|(?<=magnitude_vector)\.weight", "", name)


def shares_factors(model):
    """Whether the LM head's LoRA weights alias the embedding's, as PEFT's tied ones do."""
    pointers = [p.data_ptr() for p in model.parameters() if p.requires_grad]
    return len(set(pointers)) < len(pointers)


def step(model):
    logits, loss, gradients = oracle.reference_step(model, ROWS)
    gradients = {checkpoint_name(name): value for name, value in gradients.items()}
    if shares_factors(model):
        for own, other in ("AB", "BA"):
            head = gradients.pop(f"base_model.model.lm_head.lora_{own}.weight")
            gradients[f"base_model.model.model.embed_tokens.lora_embedding_{other}"] += head.T
    return logits, loss, gradients


def assert_same_logits(ours, theirs):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def assert_matches(model, theirs):
    logits, loss, gradients = step(theirs)
    assert_same_logits(model.logits(IDS), logits)
    no_balancing = {"router_aux_loss_coef": 0} if "moe" in model.config_json else {}
    our_loss, ours = oracle.gradients(model, oracle.dataset(ROWS), **no_balancing)
    assert our_loss == pytest.approx(loss, rel=1e-5)
    oracle.assert_close(ours, gradients)
    assert model.num_parameters(trainable_only=True) == sum(map(torch.numel, gradients.values()))
