"""The losses of DPO, KTO, GRPO and GKD, from hidden states, without materializing the logits.

`hidden` is [batch, tokens, hidden_size] and `targets` is [batch, tokens], already shifted, with
`ignore_index` at prompts and padding. Per-token log-probabilities have the shape of `targets`.
"""

import json
from typing import Any

import torch
from torch import Tensor, nn

from burnish._native import engine
from burnish.errors import InputError
from burnish.kernels.modules import ops


class _PolicyLoss(nn.Module):
    method: str

    def __init__(
        self, *, ignore_index: int = -100, temperature: float = 1.0, **options: Any
    ) -> None:
        """`options` are the loss's own, under TRL's names and with TRL's defaults."""
        super().__init__()
        if not temperature > 0:
            raise InputError(f"The loss's temperature is {temperature}. Make it positive.")
        rewards = {"reward_names": ["any"]} if self.method == "grpo" else {}
        engine.check_method(self.method, json.dumps(options | rewards))
        self.ignore_index, self.temperature = ignore_index, temperature
        self.options = json.dumps(options)

    def log_probs(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
    ) -> Any:
        """Each target's fp32 log-probability, or 0 if ignored. Use it for the reference model."""
        options = {"logit_scale": 1 / self.temperature, "reduction": "none"}
        return -ops.linear_cross_entropy(
            hidden, weight, bias, targets, self.ignore_index, **options
        )

    def _flatten_completions(
        self, targets: Tensor, *per_token: Tensor | None, order: Tensor | slice = slice(None)
    ) -> list[Tensor | None]:
        """Each tensor's completion tokens, concatenated, and then the completions' lengths."""
        shapes = [tuple(x.shape) for x in (targets, *per_token) if x is not None]
        if targets.ndim != 2 or len(set(shapes)) > 1:
            raise InputError(
                f"The loss's targets and log-probabilities must all be [batch, tokens], "
                f"but their shapes are {shapes}. Make them with the module's log_probs."
            )
        kept = targets[order] != self.ignore_index
        return [*(x if x is None else x[order][kept] for x in per_token), kept.sum(1)]


class FusedLinearDPOLoss(_PolicyLoss):
    """The first half of the batch is the chosen completions, and the second the rejected."""

    method = "dpo"

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        reference_log_probs: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Any:
        if len(targets) % 2:
            raise InputError(
                f"FusedLinearDPOLoss: {len(targets)} sequences do not make pairs. "
                "Pass the chosen sequences, then as many rejected ones."
            )
        pairs = torch.arange(len(targets), device=targets.device).view(2, -1).T.flatten()
        log_probs = self.log_probs(hidden, weight, targets, bias)
        completions = self._flatten_completions(
            targets, log_probs, reference_log_probs, order=pairs
        )
        return ops.dpo_loss(*completions, self.options)


class FusedLinearKTOLoss(_PolicyLoss):
    """`desirable` is bool [batch]. `kl` is the mean log-ratio of mismatched completions."""

    method = "kto"

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        reference_log_probs: Tensor,
        desirable: Tensor,
        kl: Tensor | float = 0.0,
        bias: Tensor | None = None,
    ) -> Any:
        log_probs = self.log_probs(hidden, weight, targets, bias)
        completions = self._flatten_completions(targets, log_probs, reference_log_probs)
        kl = torch.as_tensor(kl, dtype=torch.float32, device=hidden.device).detach().clamp(min=0)
        return ops.kto_loss(*completions, desirable, kl, self.options)


class FusedLinearGRPOLoss(_PolicyLoss):
    """`advantages` is [batch]. Without `old_log_probs`, every ratio is 1."""

    method = "grpo"

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        advantages: Tensor,
        old_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Any:
        log_probs = self.log_probs(hidden, weight, targets, bias)
        completions = self._flatten_completions(
            targets, log_probs, old_log_probs, reference_log_probs
        )
        return ops.grpo_loss(*completions, advantages, self.options)


class FusedLinearJSD(nn.Module):
    """The mean over targets of GKD's divergence: KL(teacher ‖ student) at beta 0, reversed at 1."""

    def __init__(self, *, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        targets: Tensor,
    ) -> Any:
        kept = targets != self.ignore_index
        student, teacher = hidden[kept], teacher_hidden[kept]
        total = ops.linear_jsd(student, weight, teacher, teacher_weight, self.beta)
        return total / max(len(student), 1)
