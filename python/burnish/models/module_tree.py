"""`print(model)`: the module tree, in torch's format and under transformers' module names.

The engine fuses projections and has no module objects, so the tree is rebuilt from the names and
shapes of its tensors. A new kind of layer therefore needs no code here.
"""

import json
from dataclasses import dataclass, field
from itertools import groupby
from textwrap import indent
from typing import Any, NamedTuple

from burnish._native import engine

_PEFT_PREFIX = "base_model."
_CONTAINER_TYPES = {
    **dict.fromkeys(("self_attn", "attn"), "Attention"),
    **dict.fromkeys(("mlp", "feed_forward", "shared_expert", "shared_experts"), "MLP"),
    "linear_attn": "LinearAttention",
}


class _Tensor(NamedTuple):
    name: str
    shape: list[int]  # as in checkpoints
    transposed: bool  # [in, out], as in GPT-2's Conv1D
    quantized: bool


@dataclass
class _Module:
    type: str | None = None  # None for a container, which is named for its role
    args: dict[str, Any] = field(default_factory=dict)
    children: dict[str, "_Module"] = field(default_factory=dict)

    def at(self, path: str) -> "_Module":
        """The submodule at a dotted path, which is created if needed."""
        module = self
        for name in path.split("."):
            module = module.children.setdefault(name, _Module())
        return module

    def define(self, path: str, type: str, **args: Any) -> "_Module":
        module = self.at(path)
        module.type = type
        module.args |= args
        return module

    def container_type(self, name: str) -> str:
        if all(map(str.isdigit, self.children)):
            return "ModuleList"
        if any(child.type == "Experts" for child in self.children.values()):
            return "MoE"
        return "Layer" if name.isdigit() else _CONTAINER_TYPES.get(name, "Module")

    def render(self, name: str = "") -> str:
        type_name = self.type or self.container_type(name)
        args = ", ".join(f"{key}={value}" for key, value in self.args.items())
        if not self.children:
            return f"{type_name}({args})"
        children = [(key, child.render(key)) for key, child in self.children.items()]
        if type_name == "ModuleList":
            children = _fold_repeats(children)
        lines = [args] * bool(args) + [f"({key}): {text}" for key, text in children]
        body = indent("\n".join(lines), "  ")
        return f"{type_name}(\n{body}\n)"


def _fold_repeats(children: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Folds consecutive identical children into one, such as `(0-29): 30 x Layer(...)`."""
    ordered = sorted((int(key), text) for key, text in children)
    folded = []
    # Within a run of consecutive indices, index - position is constant.
    for (_, text), run in groupby(enumerate(ordered), lambda e: (e[1][0] - e[0], e[1][1])):
        first, *rest = (index for _, (index, _) in run)
        if rest:
            folded.append((f"{first}-{rest[-1]}", f"{len(rest) + 1} x {text}"))
        else:
            folded.append((str(first), text))
    return folded


class _TreeBuilder:
    def __init__(self, model: engine.Model) -> None:
        # tensors: the fields of _Tensor. embeddings, head: module names. tied: whether the head
        # shares the embedding. layer_norm: whether norms without a bias are LayerNorm too. moe:
        # sizes, and the experts' and router's names in checkpoints and in transformers.
        self.structure = model.structure()
        self.root = _Module()
        tensors = [_Tensor(*tensor) for tensor in self.structure["tensors"]]
        self._names = {tensor.name for tensor in tensors}
        self._quantization = json.loads(model.quantization)["code"] if model.quantization else None
        # The engine lists matrices in the order of the forward pass, but quantized ones come last.
        for tensor in sorted(tensors, key=lambda t: (not self._is_embedding(t), not t.quantized)):
            if tensor.name.startswith(_PEFT_PREFIX):
                self._add_adapter_tensor(tensor)
            elif not self._add_moe_tensor(tensor):
                self._add_tensor(tensor)
        if self.structure["tied"]:
            self.root.define(
                self.structure["head"],
                "Linear",
                in_features=self.structure["hidden_size"],
                out_features=model.vocab_size,
                bias=False,
                tied=True,
            )

    def _is_embedding(self, tensor: _Tensor) -> bool:
        return tensor.name.removesuffix(".weight") in self.structure["embeddings"]

    def _quantization_args(self, tensor: _Tensor) -> dict[str, Any]:
        return {"quantization": self._quantization} if tensor.quantized else {}

    def _add_tensor(self, tensor: _Tensor) -> None:
        path, _, leaf = tensor.name.rpartition(".")
        shape, has_bias = tensor.shape, f"{path}.bias" in self._names
        if leaf == "bias" and f"{path}.weight" in self._names:
            return
        if leaf != "weight":
            self.root.define(tensor.name, "Parameter", shape=tuple(shape))
        elif self._is_embedding(tensor):
            self.root.define(path, "Embedding", num_embeddings=shape[0], embedding_dim=shape[1])
        elif len(shape) == 1 or path.endswith("norm"):
            norm = "LayerNorm" if has_bias or self.structure["layer_norm"] else "RMSNorm"
            self.root.define(path, norm, normalized_shape=tuple(shape))
        elif len(shape) == 2:
            out_features, in_features = reversed(shape) if tensor.transposed else shape
            self.root.define(
                path,
                "Linear",
                in_features=in_features,
                out_features=out_features,
                bias=has_bias,
                **self._quantization_args(tensor),
            )
        else:
            self.root.define(
                path,
                f"Conv{len(shape) - 2}d",
                out_channels=shape[0],
                kernel_size=tuple(shape[2:]),
                bias=has_bias,
            )

    def _add_moe_tensor(self, tensor: _Tensor) -> bool:
        """Checkpoints name each expert, but transformers has one module for a layer's experts."""
        if users := [m for m in self.structure["moe"] if m["correction_bias"] == tensor.name]:
            self._add_correction_bias(tensor, users)
            return True
        is_moe = False
        for moe in self.structure["moe"]:
            if tensor.name.startswith(moe["name"] + "."):
                self.root.define(
                    moe["module"],
                    "Experts",
                    num_experts=moe["num_experts"],
                    hidden_size=self.structure["hidden_size"],
                    intermediate_size=moe["intermediate_size"],
                    **self._quantization_args(tensor),
                )
                is_moe = True
            elif tensor.name.removesuffix(".weight").removesuffix(".bias") == moe["router_name"]:
                self.root.define(
                    moe["router_module"],
                    "Router",
                    num_experts=moe["num_experts"],
                    top_k=moe["top_k"],
                )
                is_moe = True
        return is_moe

    def _add_correction_bias(self, tensor: _Tensor, users: list[dict[str, Any]]) -> None:
        """In transformers it is inside each router. A checkpoint may hold several as one tensor."""
        shape = (tensor.shape[0] // len(users), *tensor.shape[1:])
        for moe in users:
            block = moe["name"].rpartition(".")[0]
            name = tensor.name.removeprefix(moe["router_name"] + ".").removeprefix(block + ".")
            self.root.define(f"{moe['router_module']}.{name}", "Parameter", shape=shape)

    def _add_adapter_tensor(self, tensor: _Tensor) -> None:
        name = tensor.name.removeprefix(_PEFT_PREFIX).removeprefix("model.")
        original = name.replace(".base_layer.", ".")
        is_tied_head = name == f"{self.structure['head']}.weight"
        if original in self._names or is_tied_head:  # from modules_to_save, or a trained bias
            path, _, leaf = original.rpartition(".")
            self.root.at(path).args[f"train_{leaf}"] = True
        else:
            self._add_tensor(tensor._replace(name=name))


def module_tree(model: engine.Model) -> str:
    root = _TreeBuilder(model).root
    model_type = json.loads(model.config_json)["model_type"]
    root.type = next(f["architecture"] for f in engine.families() if f["model_type"] == model_type)
    root.args = {"dtype": model.dtype, "device": model.device}
    root.args["parameters"] = f"{model.num_parameters():_}"
    if model.has_adapter:
        root.args["trainable_parameters"] = f"{model.num_parameters(trainable_only=True):_}"
    return root.render()
