"""The transformers families that `apply_kernels` knows, by `model_type`."""

from typing import NamedTuple


class Family(NamedTuple):
    """How a family departs from Llama."""

    prefix: str  # of its class names
    package: str | None = None  # under transformers.models, where that is not the model type
    causal_lm: str = "ForCausalLM"
    output: str = "CausalLMOutputWithPast"
    body: str = "model"
    norm_eps: str = "variance_epsilon"  # the norm's attribute
    norm_offset: float = 0.0
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # one may hold both; none: not fused
    mlp_activation: str = "act_fn"
    logit_cap: str | None = None  # the config's field
    logit_divisor: str | None = None  # likewise
    logit_factor: str | None = None  # likewise
    parts_prefix: str | None = None  # of its norm, MLP and attention, if not `prefix`
    uses_rotate_half: bool = True  # False for interleaved RoPE


GEMMA = Family("Gemma", norm_eps="eps", norm_offset=1.0)
GEMMA2 = GEMMA._replace(prefix="Gemma2", logit_cap="final_logit_softcapping")
MOE = "MoeCausalLMOutputWithPast"
QWEN3_NEXT = GEMMA._replace(prefix="Qwen3Next", output=MOE)

FAMILIES = {
    "cohere": Family("Cohere", logit_factor="logit_scale", uses_rotate_half=False),
    "deepseek_v3": Family("DeepseekV3", output=MOE, uses_rotate_half=False),
    "deepseek_v32": Family("DeepseekV32", output=MOE, uses_rotate_half=False),
    "deepseek_v4": Family("DeepseekV4", output=MOE, mlp_inputs=(), uses_rotate_half=False),
    "ernie4_5": Family("Ernie4_5", uses_rotate_half=False),
    "ernie4_5_moe": Family("Ernie4_5_Moe", output=MOE, uses_rotate_half=False),
    "exaone4": Family("Exaone4"),
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2._replace(prefix="Gemma3", package="gemma3"),
    "glm4": Family(
        "Glm4", mlp_inputs=("gate_up_proj",), mlp_activation="activation_fn", uses_rotate_half=False
    ),
    "glm4_moe": Family("Glm4Moe", output=MOE),
    "gpt2": Family(
        "GPT2",
        causal_lm="LMHeadModel",
        output="CausalLMOutputWithCrossAttentions",
        body="transformer",
        mlp_inputs=(),
        mlp_activation="act",
    ),
    "gpt_oss": Family("GptOss", output=MOE, uses_rotate_half=False),
    "granite": Family("Granite", logit_divisor="logits_scaling"),
    "llama": Family("Llama"),
    "llama4_text": Family(
        "Llama4", "llama4", output=MOE, mlp_activation="activation_fn", parts_prefix="Llama4Text"
    ),
    "minimax": Family("MiniMax", output=MOE),
    "ministral": Family("Ministral"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral", output=MOE),
    "olmo2": Family("Olmo2"),
    "olmo3": Family("Olmo3"),
    "phi3": Family("Phi3", mlp_inputs=("gate_up_proj",), mlp_activation="activation_fn"),
    "qwen2": Family("Qwen2"),
    "qwen2_moe": Family("Qwen2Moe", output=MOE),
    "qwen3": Family("Qwen3"),
    "qwen3_5_moe_text": QWEN3_NEXT._replace(prefix="Qwen3_5Moe", package="qwen3_5_moe"),
    "qwen3_5_text": GEMMA._replace(prefix="Qwen3_5", package="qwen3_5"),
    "qwen3_moe": Family("Qwen3Moe", output=MOE),
    "qwen3_next": QWEN3_NEXT,
    "seed_oss": Family("SeedOss", mlp_inputs=()),  # Its MLP ends in dropout.
    "smollm3": Family("SmolLM3"),
}
