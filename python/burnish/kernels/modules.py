"""Modules over `torch.ops.burnish`, which loading the engine registers."""

from typing import Any

import torch
from torch import Tensor, nn

import burnish._native  # noqa: F401
from burnish.errors import InputError

ops = torch.ops.burnish


class _Norm(nn.Module):
    def __init__(
        self, size: int, eps: float, subtract_mean: bool, offset: float, bias: bool
    ) -> None:
        super().__init__()
        self.eps, self.subtract_mean, self.offset = eps, subtract_mean, offset
        self.weight = nn.Parameter(torch.full((size,), 1.0 - offset))
        self.bias = nn.Parameter(torch.zeros(size)) if bias else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """The norm of `x`. With a `residual`, the pair of `residual + x` and that sum's norm."""
        rest = (self.weight, self.bias, self.eps, self.subtract_mean, self.offset)
        return ops.norm(x, *rest) if residual is None else ops.add_norm(residual, x, *rest)


class RMSNorm(_Norm):
    """Scales by `weight + offset`, which starts at one."""

    def __init__(self, size: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        super().__init__(size, eps, subtract_mean=False, offset=offset, bias=False)


class LayerNorm(_Norm):
    def __init__(self, size: int, eps: float = 1e-5, bias: bool = True) -> None:
        super().__init__(size, eps, subtract_mean=True, offset=0.0, bias=bias)


class RoPE(nn.Module):
    """Rotates `x[..., tokens, heads, dim]` by `positions[..., tokens]`, as rotate_half does."""

    def __init__(self, theta: float = 10_000.0) -> None:
        super().__init__()
        self.theta = theta

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        # Frequencies in a buffer would be rounded by `.to(torch.bfloat16)`.
        dim = x.shape[-1]
        angles = positions[..., None] / self.theta ** (
            torch.arange(0, dim, 2, device=x.device) / dim
        )
        return ops.rope(x, torch.cat((angles.cos(), angles.sin()), -1))


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, value: Tensor) -> Any:
        return ops.activation(gate, value, "silu")


class GeGLU(nn.Module):
    def __init__(self, approximate: str = "tanh") -> None:
        super().__init__()
        if approximate not in ("tanh", "none"):
            raise InputError(f"GeGLU: approximate is {approximate!r}. Use 'tanh' or 'none'.")
        self.function = "gelu_tanh" if approximate == "tanh" else "gelu"

    def forward(self, gate: Tensor, value: Tensor) -> Any:
        return ops.activation(gate, value, self.function)


class _Loss(nn.Module):
    def __init__(
        self,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.options = (ignore_index, label_smoothing, z_loss, softcap or 0.0)
        self.reduction = reduction


class CrossEntropy(_Loss):
    """The fp32 loss of `logits[..., vocabulary]` at `targets[...]`. Classes come last."""

    def forward(self, logits: Tensor, targets: Tensor) -> Any:
        return ops.cross_entropy(logits, targets, *self.options, self.reduction)


class FusedLinearCrossEntropy(_Loss):
    """`CrossEntropy` of `linear(hidden, weight, bias)`, without materializing the logits."""

    def forward(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
    ) -> Any:
        return ops.linear_cross_entropy(
            hidden, weight, bias, targets, *self.options, reduction=self.reduction
        )
