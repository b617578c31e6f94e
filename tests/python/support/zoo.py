"""A tiny config for each family beyond `tiny.FAMILIES`, with its distinctive features switched on.

Each is a change to `tiny.DECODER`. The model type is the name up to its first hyphen.
"""


def rope(rope_type="default", theta=500.0, **fields):
    return {"rope_type": rope_type, "rope_theta": theta, **fields}


WINDOW = {"sliding_window": 7}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}
BIAS = {"attention_bias": True}
GEMMA = {**TIED, "head_dim": 12}
CAPPED = {**GEMMA, **MIXED, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
PARTIAL_ROPE = {"head_dim": 20, "rope_parameters": rope(partial_rotary_factor=0.4)}
LONG_ROPE = rope(
    "longrope", partial_rotary_factor=0.6, short_factor=[1, 1.2, 1.4], long_factor=[2, 3.0, 5.0]
)
BY_LAYER = {"full_attention": YARN, "sliding_attention": rope(theta=90.0)}

ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 19}
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 19}
QWEN = {**ROUTED, "num_experts": 8, "shared_expert_intermediate_size": 23}
GROUPED = {**ROUTED, "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
GROUPED |= {"routed_scaling_factor": 1.7, "first_k_dense_replace": 1}
MLA = {**GROUPED, "num_key_value_heads": 6, "kv_lora_rank": 21, "q_lora_rank": 17}
MLA |= {"qk_rope_head_dim": 6, "qk_nope_head_dim": 9, "v_head_dim": 11}
GATED_DELTA_NET = {
    **PARTIAL_ROPE,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 3,
}
GATED_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GATED_DELTA_NET |= {"linear_key_head_dim": 19, "linear_value_head_dim": 37}
# With few heads, an indexer's scores would often tie at zero.
INDEXED = {"index_n_heads": 40, "index_head_dim": 14, "index_topk": 9}
COMPRESSED = {**ROUTED, **INDEXED, **WINDOW, "n_routed_experts": 8, "swiglu_limit": 1.2}
COMPRESSED |= {"num_key_value_heads": 1, "head_dim": 18, "qk_rope_head_dim": 6, "q_lora_rank": 17}
COMPRESSED |= {"intermediate_size": 19, "o_groups": 2, "o_lora_rank": 11, "hc_mult": 3}
COMPRESSED |= {"num_hidden_layers": 3, "num_hash_layers": 1, "compress_ratios": [0, 4, 128, 0]}
COMPRESSED |= {"compress_rate_csa": 3, "compress_rate_hca": 10, "compress_rope_theta": 900.0}

ZOO = {
    "cohere": {**TIED, **BIAS, "use_qk_norm": True, "logit_scale": 0.7},
    "deepseek_v3": {**MLA, "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.0}},
    "deepseek_v3-lite": {
        **MLA,
        **BIAS,
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v32": {**MLA, **INDEXED, "rope_parameters": YARN},
    "deepseek_v4": {**COMPRESSED, "rope_parameters": YARN, "hc_sinkhorn_iters": 4},
    "ernie4_5": {**TIED, "use_bias": True, "head_dim": 22},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 19},
    "gemma": GEMMA,
    "gemma2": {**CAPPED, "attn_logit_softcapping": 1.5},
    "gemma3_text": {**CAPPED, "rope_parameters": BY_LAYER},
    "glm4": PARTIAL_ROPE,
    "glm4_moe": {**GROUPED, **PARTIAL_ROPE, **BIAS, "use_qk_norm": True},
    "gpt_oss": {**LOCAL, **MIXED, "head_dim": 12, "swiglu_limit": 1.2},
    "granite": {
        "logits_scaling": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 4.0,
    },
    "llama4_text": {
        **LOCAL,
        "head_dim": 12,
        "rope_parameters": YARN,
        "intermediate_size_mlp": 77,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 16,
        "floor_scale": 8,
        "attn_scale": 0.4,
    },
    "minimax": {
        **LOCAL,
        "layer_types": ["linear_attention", "full_attention"],
        "block_size": 16,
        "linear_attn_alpha_factor": 1.3,
        "linear_attn_beta_factor": 0.8,
        "full_attn_alpha_factor": 0.7,
        "full_attn_beta_factor": 1.2,
        "mlp_alpha_factor": 0.9,
        "mlp_beta_factor": 1.4,
    },
    "mistral": {**WINDOW, "head_dim": 14},
    "mixtral": {**LOCAL, **WINDOW},
    "olmo2": {},
    "olmo3": {**MIXED, "rope_parameters": BY_LAYER},
    "phi3": {**WINDOW, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "qwen2_moe": {**QWEN, **WINDOW, "use_sliding_window": True},
    "qwen3_5_moe_text": {**GATED_DELTA_NET, **QWEN},
    "qwen3_5_text": {**GATED_DELTA_NET, **TIED},
    "qwen3_moe": {**ROUTED, "num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": {**GATED_DELTA_NET, **QWEN, **BIAS},
    "seed_oss": {
        "head_dim": 14,
        "attention_out_bias": True,
        "attention_dropout": 0.0,
        "residual_dropout": 0.0,
    },
    "smollm3": {**WINDOW, "no_rope_layers": [1, 0], "use_sliding_window": True},
}
# Those for which transformers has an auxiliary loss.
WITH_AUX_LOSS = [
    "deepseek_v4",
    "ernie4_5_moe",
    "gpt_oss",
    "minimax",
    "mixtral",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
]
