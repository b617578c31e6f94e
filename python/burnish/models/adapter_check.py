"""Checks that a peft_config agrees with the adapter that the model already has."""

import json
from typing import Any

from burnish._native import engine
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.models.peft_config import adapter_json

# These must be equal, because they change the result even when no shape changes.
_HYPERPARAMETERS = (
    *("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("lora_dropout", "vera_dropout", "trainable_token_indices"),
)
# These select the adapter's tensors. Different values may select the same ones.
_TARGET_FIELDS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "rank_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "decompose_both", "decompose_factor", "num_virtual_tokens"),
)
_FIXES = (
    "To train that adapter further, leave out peft_config or the LoRA options. To train a new one "
    "on top, first merge it with `burnish export`."
)


def _differs(first: Any, second: Any) -> bool:
    """PEFT keeps names in sets, so lists are compared without regard to order."""
    if isinstance(first, list) and isinstance(second, list):
        return sorted(map(str, first)) != sorted(map(str, second))
    return (first or None) != (second or None)


def _shapes(
    source: ModelSource, config: dict[str, Any], frozen: tuple[bool, bool, bool]
) -> dict[str, tuple[int, ...]]:
    model = engine.Model.meta(json.dumps(source.config))
    model.freeze(*frozen)
    model.add_meta_adapter(json.dumps(config))
    return model.trainable_shapes()


def check_same_adapter(
    source: ModelSource, peft_config: Any, frozen: tuple[bool, bool, bool]
) -> None:
    """`frozen` is (vision tower, projector, language model)."""
    if source.adapter is None:
        raise InputError(
            "the model object has an adapter from an earlier trainer, so peft_config would be "
            "ignored. Load the model again for a new adapter, or leave out peft_config to train "
            "that one further."
        )
    saved = read_json(source.adapter / "adapter_config.json")
    defaulted = getattr(peft_config, "defaulted", ())
    requested = {
        name: value
        for name, value in json.loads(adapter_json(peft_config, source)).items()
        if value not in (None, [], {}) and name not in defaulted and not name.startswith("init_")
        if _differs(value, saved.get(name))
    }
    if name := next((name for name in _HYPERPARAMETERS if name in requested), None):
        raise InputError(
            f"{name} is {requested[name]}, but the model is the adapter {source.adapter}, which "
            f"has {saved.get(name)}. {_FIXES}"
        )
    # PEFT enables a variant with true, a list or an object.
    if not any(
        n in _TARGET_FIELDS or v is True or isinstance(v, list | dict) for n, v in requested.items()
    ):
        return
    # A new config may not have all that a saved one can: metadata, or ids beyond the base vocab.
    targets = {name: saved[name] for name in ("peft_type", "r", *_TARGET_FIELDS) if name in saved}
    try:
        before, after = (
            _shapes(source, fields, frozen) for fields in (targets, targets | requested)
        )
    except InputError as error:
        raise InputError(
            f"the model is the adapter {source.adapter}, and the settings given cannot be matched "
            f"with its own. {_FIXES}\n{error}"
        ) from error
    if different := dict(before.items() ^ after.items()):
        raise InputError(
            f"the model is the adapter {source.adapter}, and the settings given describe other "
            f"modules or ranks: they differ in {min(different)}. {_FIXES}"
        )
