"""The patch for an attention module: its own forward, with fused RoPE and CPU attention."""

import inspect
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from burnish.kernels.layers import has_cpu_kernel
from burnish.kernels.modules import ops
from burnish.kernels.patching import Forward, Plan, is_original, is_plain_tensor

# Arguments of transformers' attention functions that the fused op does not implement.
UNSUPPORTED_ARGUMENTS = ("dropout", "softcap", "s_aux", "position_bias")


def rotation_is_stock(scope: dict[str, Any]) -> bool:
    """Whether the modeling module with these globals still has its own rotation."""
    module_name, theirs = scope["__name__"], scope.get("apply_rotary_pos_emb")
    # The `kernels` package turns the function into a module.
    wrapped = isinstance(theirs, nn.Module) and type(theirs).__module__ == module_name
    return (wrapped or is_original(theirs, module_name)) and is_original(
        scope["rotate_half"], module_name
    )


def has_equal_halves(cos: Tensor, sin: Tensor) -> bool:
    """The layers share these tensors, so the result is cached on `cos`, for one host sync."""

    def compare() -> Tensor:
        return torch.eq(*torch.stack((cos, sin)).chunk(2, -1)).all()

    if torch.compiler.is_compiling():  # a branch on the values would split the graph
        torch._assert_async(compare(), "cos or sin has unequal halves. Patch with rope=False.")
        return True
    state = (id(sin), *(x.is_inference() or x._version for x in (cos, sin)))
    if vars(cos).get("_burnish_halves", [None])[0] != state:
        vars(cos)["_burnish_halves"] = (state, cos.is_meta or bool(compare()), sin)
    return bool(vars(cos)["_burnish_halves"][1])


def rotate(stock: Forward, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """q, k: [batch, heads, tokens, dim]. cos, sin: [batch, tokens, up to dim]."""
    learned = cos.requires_grad or sin.requires_grad
    if learned or not is_plain_tensor(q, k, cos, sin) or not has_equal_halves(cos, sin):
        return stock(q, k, cos, sin)
    rotary_dim = cos.shape[-1]
    angles = torch.cat((cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]), -1).float()

    def rotate_one(x: Tensor) -> Any:
        if rotary_dim < x.shape[-1]:
            return torch.cat((rotate_one(x[..., :rotary_dim]), x[..., rotary_dim:]), -1)
        return ops.rope(x.transpose(1, 2), angles).transpose(1, 2)

    return rotate_one(q), rotate_one(k)


def intervals_of(mask: Tensor | None, causal: bool, queries: int, keys: int) -> Any:
    """Each key's interval of attending queries, or None if the mask is not of that form."""
    if mask is None:
        first = torch.arange(keys).clamp(max=queries) * causal
        return torch.stack((first, torch.full_like(first, queries))).int()[:, None]
    if mask.dtype != torch.bool or mask.shape[1:] != (1, queries, keys):
        return None
    if torch.compiler.is_compiling():  # a branch on the mask's values would split the graph
        return None
    intervals = ops.mask_intervals(mask[:, 0])
    return intervals if intervals.numel() else None


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """Replaces transformers' SDPA function, and falls back to it for unsupported inputs."""
    extras = [options.get(name) for name in UNSUPPORTED_ARGUMENTS]
    usual = v.shape[3] == q.shape[3] and not any(isinstance(x, Tensor) or x for x in extras)
    # When decoding, converting the KV cache's layout would cost more than the attention.
    if usual and q.shape[2] > 1 and has_cpu_kernel(q) and is_plain_tensor(k, v):
        causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        intervals = intervals_of(mask, causal, q.shape[2], k.shape[2])
        if intervals is not None:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return ops.attention(q, k, v, intervals, options["scaling"]), None
    return sdpa_attention_forward(module, q, k, v, mask, **options)


class AttentionFunctions(AttentionInterface):  # type: ignore[misc]
    """transformers' live table of attention functions, with `attend` for its stock SDPA."""

    def __getitem__(self, name: str) -> Any:
        theirs = ALL_ATTENTION_FUNCTIONS[name]
        return attend if theirs is sdpa_attention_forward else theirs


def with_globals(function: Any, names: dict[str, Any]) -> Forward:
    """A copy of `function`, decorators and all, with some of its globals overridden."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copy = CellType(with_globals(inner, names))
        cells = tuple(copy if cell.cell_contents is inner else cell for cell in cells)
    else:
        # Given a module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    result = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def attention(stock: Any, plan: Plan) -> Forward:
    names: dict[str, Any] = {}
    scope = inspect.unwrap(stock).__globals__
    if "rope" in plan.parts and plan.family.uses_rotate_half and rotation_is_stock(scope):
        names["apply_rotary_pos_emb"] = partial(rotate, scope["apply_rotary_pos_emb"])
    if "attention" in plan.parts and scope["ALL_ATTENTION_FUNCTIONS"] is ALL_ATTENTION_FUNCTIONS:
        names["ALL_ATTENTION_FUNCTIONS"] = AttentionFunctions()
    return with_globals(stock, names)
