"""The dtype of a saved transformers model, and the base model that its adapter records."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from safetensors import safe_open
from torch import nn

from burnish._native import engine
from burnish.console import warn
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.kernels.patching import is_plain_tensor
from burnish.models.saving import BASE_IN_MEMORY, SaveTarget
from burnish.models.transformers_impl.adapters import active_config
from burnish.models.transformers_impl.quirks import core_of

_FLOATS = ("F32", "BF16", "F16")
# For each trained base model: the folder with its full weights, or the PEFT model that adapted it.
_last_results: WeakKeyDictionary[nn.Module, Path | ref[nn.Module]] = WeakKeyDictionary()


class ModuleSaver:
    """The part of ModelSaver that trainers call. fp32 is the one dtype known to lose nothing."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._dtype = module, "float32"

    def before_training(self, native: engine.TorchModel, dtype: str | None) -> None:
        is_given = dtype not in (None, "auto") and not native.has_adapter
        self._dtype = str(dtype) if is_given else "float32"

    def dtype(self, native: engine.TorchModel) -> str:
        return self._dtype

    def finish(self, native: engine.TorchModel, target: SaveTarget, dtype: str) -> None:
        result = ref(self._module) if native.has_adapter else target.folder
        _last_results[core_of(self._module)] = result


def record_base(module: Any) -> bool:
    """A saved adapter must load, and onto the weights that it was trained on.

    Returns False if its `name_or_path` may hold other weights, and so must not be its saved base.
    """
    core = core_of(module)
    if (adapter := active_config(module)) is None:
        if any(type(child).__module__.startswith("peft.") for child in core.modules()):
            raise InputError(
                "the model has adapter layers but is not a PeftModel, so its checkpoints would not "
                "load. Pass what get_peft_model or PeftModel.from_pretrained returns, or load the "
                "base model again and pass a peft_config."
            )
        return True
    last = _last_results.get(core)
    if isinstance(last, Path):
        core.name_or_path = core.config.name_or_path = str(last)
        for config in module.peft_config.values():
            config.base_model_name_or_path, config.revision = str(last), None
    # These initializations change the base, and PEFT repeats them when it loads the adapter.
    init = getattr(adapter, "init_lora_weights", None)
    changes_base = isinstance(init, str) and init not in ("gaussian", "eva", "orthogonal")
    matches = [] if changes_base else list(_matches(ModelSource.of_module(core).folder, core))
    if not all(matches):
        warn(BASE_IN_MEMORY)
        return False
    is_checked = matches and not getattr(core, "is_quantized", False)
    if not is_checked and isinstance(last, ref) and last() is not module:
        warn(
            "an earlier adapter may have been merged into this model, so the new one records no "
            "base. To use it later, save its base too, or save the result of merge_and_unload()."
        )
        return False
    return True


def _name_from_layer(name: str) -> str | None:
    """transformers renames tensors on load, but seldom past the layer's index."""
    found = re.search(r"\b\d+\..*", name.replace(".base_layer.", "."))
    return found and found[0]


def _matches(folder: Path, core: nn.Module) -> Iterator[bool]:
    """For each layer matrix found in `folder`: is its first row the same, up to rounding?"""
    stored = defaultdict(list)
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            for key in keys:
                tensor = file.get_slice(key)
                if len(shape := tensor.get_shape()) == 2 and tensor.get_dtype() in _FLOATS:
                    stored[_name_from_layer(key), tuple(shape)].append(tensor[:1].float())
    for name, weight in core.named_parameters():
        key = _name_from_layer(name)
        if key and is_plain_tensor(weight) and (rows := stored.get((key, tuple(weight.shape)))):
            ours = weight.data[:1].float().cpu()
            yield any(torch.allclose(ours, row, rtol=2**-7, atol=1e-7) for row in rows)
