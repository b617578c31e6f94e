"""The workloads of gpu_steps.py: published models' shapes, with random weights and tokens."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from harness.common import Row, encode, labelled

from gpu.shapes import COMPRESSED, HYBRID, LARGE, MLA, MOE, SMALL, SOFTCAP, SPARSE, TINY

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
LEARNING_RATE = 1e-5
GROUP = 8  # completions of a prompt, in GRPO

# A peer is a library and its settings. The first of each list is the one expected to be fastest.
DENSE_PEERS = (
    "transformers+liger-large", "transformers+liger-large+compile", "transformers+liger",
    "transformers+compile", "transformers", "transformers+apply_kernels",
)  # fmt: skip
OTHER_PEERS = ("transformers+liger-large", "transformers")
TRL_PEERS = ("trl+liger", "trl", "trl+liger+padding-free")
SETTINGS = {
    "sft": ("transformers", {"liger", "liger-large", "compile", "apply_kernels"}),
    "chat": ("trl", {"liger", "padding-free"}),
    "decode": ("transformers", {"static"}),
    "dpo": ("trl", {"liger"}),
    "grpo": ("trl", {"liger", "static"}),
}


@dataclass(frozen=True)
class Workload:
    """A step is an optimizer step, or for `decode` one call of generate.

    `sft` repeats one batch of random tokens. `chat` is SFT on a dataset's own examples, unpacked.
    """

    kind: Literal["sft", "chat", "decode", "dpo", "grpo"]
    config: dict[str, Any]
    examples: int  # in a step: sequences, DPO's pairs or GRPO's prompts
    length: int = 0  # of a sequence, or of a prompt
    completion: int = 0
    peers: tuple[str, ...] = ()
    target: float | None = None  # Burnish's speed over the best peer's
    lora: bool = False
    nf4: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # Burnish's own
    warm_steps: int = 2
    steps: int = 3  # that are timed
    rows: tuple[Row, ...] = ()  # `input_ids` and `labels` of each example of `chat`, in order

    @property
    def is_sft(self) -> bool:
        return self.kind in ("sft", "chat")

    @property
    def most_steps(self) -> int:
        """That a run may begin: one more is profiled, and the host runs one ahead of a GPU."""
        return self.warm_steps + self.steps + 3

    def tokens(self, step: int = 0) -> int:
        """What a step counts for, whoever runs it. Padding never counts, and DPO's prompts once."""
        if self.kind == "chat":
            batch = self.rows[step * self.examples :][: self.examples]
            return sum(len(row["input_ids"]) for row in batch)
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

    def with_rows(self, rows: list[Row], tokenizer: Any) -> "Workload":
        if len(rows) < (count := self.most_steps * self.examples):
            raise SystemExit(f"These steps need {count} examples, but --data has {len(rows)}.")
        examples = []
        for row in rows[:count]:
            ids, prompt = encode(tokenizer, row)
            ids = [token % self.config["vocab_size"] for token in ids]  # for a rehearsal's model
            examples.append(labelled(ids, prompt))
        return replace(self, rows=tuple(examples))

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
        return replace(
            self, config=config, examples=2, length=16, completion=min(self.completion, 4)
        )


LEAN, FP8 = {"memory_mode": "lean"}, {"fp8": "hybrid"}
BALANCED = {"router_aux_loss_coef": 0.001}
# Steps differ in shape, and the first of each shape may compile kernels, so more are needed.
GSM8K = Workload("chat", SMALL, 32, peers=TRL_PEERS, target=2, warm_steps=10, steps=20)
DECODERS = ("transformers+static", "transformers")
MAIN = {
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
    "gsm8k": GSM8K,
    "gsm8k-lora": replace(GSM8K, lora=True),
    "moe": Workload("sft", MOE, 16, 1024, peers=OTHER_PEERS, target=2),
    "hybrid": Workload("sft", HYBRID, 16, 1024, peers=OTHER_PEERS, target=2),
    **{
        f"decode-{name}-{count}": Workload("decode", config, count, 32, 128, DECODERS, 2)
        for name, config in (("0.5b", SMALL), ("7b", LARGE))
        for count in (8, 512)
    },
    "dpo": Workload("dpo", SMALL, 16, 256, 256, ("trl", "trl+liger"), 2),
    "grpo": Workload("grpo", SMALL, 8, 64, 128, ("trl", "trl+static", "trl+liger"), 3),
}


def variant(name: str, options: dict[str, Any] | None = None, **changes: Any) -> Workload:
    """Burnish's own options have no peer, so compare that one with `name` itself."""
    work = MAIN[name]
    if options:
        work = replace(work, options=work.options | options, peers=())
    return replace(work, target=None, **changes)


# Each runs kernels that the main workloads do not.
MORE = {
    "0.5b-long": variant("0.5b", examples=2, length=16_384),
    "0.5b-dropout": variant("0.5b", config=SMALL | {"attention_dropout": 0.1}),
    "0.5b-wide-heads": variant("0.5b", config=SMALL | {"head_dim": 512}),
    "softcap": Workload("sft", SOFTCAP, 4, 4096),  # transformers' SDPA drops the cap
    "mla": Workload("sft", MLA, 4, 4096, peers=("transformers",)),
    "sparse": Workload("sft", SPARSE, 2, 8192, peers=("transformers",)),
    "compressed": Workload("sft", COMPRESSED, 2, 8192),
    "7b-fp8-blockwise": variant("7b-fp8", {"fp8_recipe": "blockwise"}),
    "7b-offload-optimizer": variant("7b", {"offload_optimizer": "cpu"}),
    "7b-lora-offload": variant("7b-lora", {"offload_param": "cpu", "activation_offloading": True}),
    "0.5b-saving": variant("0.5b", {"save_strategy": "steps", "save_steps": 3}),
    "moe-lora": variant("moe", lora=True, peers=()),
    "moe-qlora": variant("moe", lora=True, nf4=True, peers=()),
    "moe-fp8": variant("moe", FP8),
    "moe-balanced": variant("moe", BALANCED, examples=32),
    "moe-lagged": variant("moe", BALANCED | {"router_aux_loss_lag": True}, examples=32),
    "hybrid-long": variant("hybrid", examples=1, length=16_384),
    "decode-top-p": variant("decode-0.5b-512", {"top_p": 0.9}),
    "decode-long": variant("decode-7b-8", length=8192),
    "decode-7b-lora": variant("decode-7b-8", lora=True, peers=()),
    "decode-7b-nf4": variant("decode-7b-8", nf4=True, peers=()),
    **{
        f"decode-{name}": Workload("decode", config, 64, 32, 128, ("transformers",))
        for name, config in (("moe", MOE), ("hybrid", HYBRID), ("mla", MLA))
    },
}
WORKLOADS = MAIN | MORE
# One for each of the engine's main paths.
FIRST = ("0.5b", "7b-lora", "moe", "hybrid", "grpo")


def rewards_of(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """They differ within a group, so that every step has a gradient."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
