"""The workloads of gpu_steps.py: published models' shapes, with random weights and tokens."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from harness.model_shapes import SHAPES

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
LEARNING_RATE = 1e-5
GROUP = 8  # completions of a prompt, in GRPO

SMALL, LARGE = SHAPES["qwen2.5-0.5b"], SHAPES["qwen2.5-7b"]
# Qwen3-30B-A3B has 48 such layers.
MOE = {
    "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 4,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True, "tie_word_embeddings": False,
}  # fmt: skip
# Qwen3.5-9B has 32 such layers, three with Gated DeltaNet to one with attention, and its own head.
HYBRID = {
    "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 4096,
    "num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
    "intermediate_size": 12_288, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
TINY = {
    "vocab_size": 208, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip

# A peer is a library and its settings. The first of each list is the one expected to be fastest.
DENSE_PEERS = (
    "transformers+liger-large", "transformers+liger-large+compile", "transformers+liger",
    "transformers+compile", "transformers", "transformers+apply_kernels",
)  # fmt: skip
OTHER_PEERS = ("transformers+liger-large", "transformers")
SETTINGS = {
    "sft": ("transformers", {"liger", "liger-large", "compile", "apply_kernels"}),
    "decode": ("transformers", {"static"}),
    "dpo": ("trl", {"liger"}),
    "grpo": ("trl", {"liger", "static"}),
}


@dataclass(frozen=True)
class Workload:
    """A step is an optimizer step, or for `decode` one call of generate."""

    kind: Literal["sft", "decode", "dpo", "grpo"]
    config: dict[str, Any]
    examples: int  # in a step: sequences, DPO's pairs or GRPO's prompts
    length: int  # of a sequence, or of a prompt
    completion: int = 0
    peers: tuple[str, ...] = ()
    target: float | None = None  # Burnish's speed over the best peer's
    lora: bool = False
    nf4: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # Burnish's own

    @property
    def tokens(self) -> int:
        """What a step counts for, whoever runs it. Prompts count only in DPO, and once."""
        each = {
            "sft": self.length,
            "decode": self.completion,
            "dpo": self.length + 2 * self.completion,
            "grpo": GROUP * self.completion,
        }
        return self.examples * each[self.kind]

    def ids(self, steps: int = 1) -> torch.Tensor:
        """[examples of so many steps, tokens]. In DPO, two completions follow each prompt."""
        length = self.length + 2 * self.completion * (self.kind == "dpo")
        shape, seeded = (steps * self.examples, length), torch.Generator().manual_seed(0)
        return torch.randint(1, self.config["vocab_size"], shape, generator=seeded)

    def takes(self, peer: str) -> bool:
        library, *settings = peer.split("+")
        known_library, known = SETTINGS[self.kind]
        return library == known_library and known.issuperset(settings)

    def short(self) -> "Workload":
        """With few layers, and so with no speed to compare."""
        layers = 4 if self.config["model_type"] == HYBRID["model_type"] else 2
        return replace(self, config=self.config | {"num_hidden_layers": layers}, target=None)

    def tiny(self) -> "Workload":
        config = {key: TINY.get(key, value) for key, value in self.short().config.items()}
        sizes = {"examples": 2, "length": 16, "completion": min(self.completion, 4)}
        return replace(self, config=config, **sizes)


LEAN, FP8 = {"memory_mode": "lean"}, {"fp8": "hybrid"}
WORKLOADS = {
    "0.5b": Workload("sft", SMALL, 32, 1024, peers=DENSE_PEERS, target=1.3),
    "0.5b-fp8": Workload("sft", SMALL, 32, 1024, options=FP8),
    # As many layers as fit on 80 GB with fp32 gradients and moments.
    "7b-11-layers": Workload("sft", LARGE | {"num_hidden_layers": 11}, 16, 1024, peers=DENSE_PEERS),
    "7b": Workload("sft", LARGE, 64, 1024, peers=OTHER_PEERS, options=LEAN),
    "7b-fp8": Workload("sft", LARGE, 64, 1024, options=LEAN | FP8),
    "7b-lora": Workload("sft", LARGE, 16, 1024, peers=DENSE_PEERS, target=1.25, lora=True),
    "7b-qlora": Workload(
        "sft", LARGE, 16, 1024, peers=OTHER_PEERS, target=1.25, lora=True, nf4=True
    ),
    "moe": Workload("sft", MOE, 16, 1024, peers=OTHER_PEERS, target=2),
    "hybrid": Workload("sft", HYBRID, 16, 1024, peers=OTHER_PEERS, target=2),
    **{
        f"decode-{name}-{count}": Workload(
            "decode", config, count, 32, 128, ("transformers+static", "transformers"), 2
        )
        for name, config in (("0.5b", SMALL), ("7b", LARGE))
        for count in (8, 512)
    },
    "dpo": Workload("dpo", SMALL, 16, 256, 256, ("trl", "trl+liger"), 2),
    "grpo": Workload("grpo", SMALL, 8, 64, 128, ("trl", "trl+static", "trl+liger"), 3),
}
# One for each of the engine's main paths.
FIRST = ("0.5b", "7b-lora", "moe", "hybrid", "grpo")


def rewards_of(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """They differ within a group, so that every step has a gradient."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
