"""The patch for a causal language model: its loss, and the head fused with it."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from burnish.kernels import layers
from burnish.kernels.modules import ops
from burnish.kernels.patching import (
    Forward,
    Plan,
    install,
    is_hooked,
    is_plain_tensor,
    uses_forward_of,
)


def token_loss(
    op: Forward,
    inputs: tuple[Any, ...],
    labels: Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    """transformers' conventions for labels and the denominator, around one of our two losses."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(inputs[0].device).reshape(inputs[0].shape[:-1])
    if num_items_in_batch is None:
        return op(*inputs, targets, ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(targets.device)
    return op(*inputs, targets, ignore_index, reduction="sum") / num_items_in_batch


def causal_lm_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Any:
    if not is_plain_tensor(logits):
        return ForCausalLMLoss(logits, labels, vocab_size, **options)
    return token_loss(ops.cross_entropy, (logits,), labels, **options)


def prepare_fused_head(head: Any, plan: Plan) -> bool:
    """Whether the head is a bare linear layer. Patches it too, since resizing replaces it."""
    linears = [head]
    if type(head).__name__ == "ModulesToSaveWrapper":
        linears = [head.original_module, *head.modules_to_save.values()]
    modules = (head, *linears)
    sharded = any(module._forward_hooks for module in modules)  # FSDP's or ZeRO's hooks
    return not any(is_hooked(module) for module in modules) and all(
        install(module, nn.Linear, layers.linear, plan)
        and uses_forward_of(module, type(module))
        and (sharded or is_plain_tensor(module.weight))
        for module in linears
    )


def causal_lm(stock: Forward, plan: Plan) -> Forward:
    family, modeling = plan.family, inspect.unwrap(stock).__globals__

    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        as_dict, kept = kwargs.get("return_dict"), kwargs.get("logits_to_keep", 0)
        if not (
            (self.training if skip_logits is None else skip_logits)
            and kwargs.get("labels") is not None
            and len(args) <= 1
            and (self.config.return_dict if as_dict is None else as_dict)
            and (isinstance(kept, int) and kept == 0)
            and self.loss_function in (ForCausalLMLoss, causal_lm_loss)
            and prepare_fused_head(self.lm_head, plan)
        ):
            return stock(self, *args, **kwargs)

        cap = getattr(self.config, family.logit_cap) if family.logit_cap else None
        divisor = getattr(self.config, family.logit_divisor) if family.logit_divisor else 1.0
        factor = getattr(self.config, family.logit_factor) if family.logit_factor else 1.0
        op = partial(ops.linear_cross_entropy, softcap=cap or 0.0, logit_scale=factor / divisor)
        inputs = {k: v for k, v in kwargs.items() if k not in ("labels", "logits_to_keep")}
        fields = dict(getattr(self, family.body)(*args, **inputs | {"return_dict": True}))
        # Through the head's own call, so that FSDP's and ZeRO's all-gather hooks run.
        loss = self.lm_head(
            fields.pop("last_hidden_state"),
            fused_loss=lambda *product: token_loss(op, product, **kwargs),
        )
        if "router_logits" in fields and "load_balancing_loss_func" in modeling:
            fields["aux_loss"] = modeling["load_balancing_loss_func"](
                fields["router_logits"],
                self.num_experts,
                self.num_experts_per_tok,
                kwargs.get("attention_mask"),
            )
            loss = loss + self.router_aux_loss_coef * fields["aux_loss"].to(loss.device)
        return modeling[family.output](loss=loss, **fields)

    return forward
