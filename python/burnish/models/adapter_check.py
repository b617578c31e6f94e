"""Checks a peft_config that is given for a model which has an adapter already."""

import json
from typing import Any

from burnish._native import engine
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.models.peft_config import adapter_json

# They change the result, whether or not they change a tensor's shape.
_SETTINGS = (
    *("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("lora_dropout", "vera_dropout", "trainable_token_indices"),
)
# They pick the adapter's tensors, and two spellings may pick the same ones.
_LAYOUT = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "rank_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "decompose_both", "decompose_factor", "num_virtual_tokens"),
)
_FIXES = (
    "To train that adapter further, leave out peft_config or the LoRA options. To train a new one "
    "on top, first fold it in with `burnish export`."
)


def _differs(first: Any, second: Any) -> bool:
    """PEFT keeps names in sets, so the order of a list means nothing."""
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
    """`frozen` is for the tower, the projector and the language model."""
    if source.adapter is None:
        raise InputError(
            "the model object has an adapter from an earlier trainer, so peft_config would be "
            "ignored. Load the model again for a new adapter, or leave out peft_config to train "
            "that one further."
        )
    own = read_json(source.adapter / "adapter_config.json")
    defaulted = getattr(peft_config, "defaulted", ())
    asked = {
        name: value
        for name, value in json.loads(adapter_json(peft_config, source)).items()
        if value not in (None, [], {}) and name not in defaulted and not name.startswith("init_")
        if _differs(value, own.get(name))
    }
    if name := next((name for name in _SETTINGS if name in asked), None):
        raise InputError(
            f"{name} is {asked[name]}, but the model is the adapter {source.adapter}, which "
            f"has {own.get(name)}. {_FIXES}"
        )
    # PEFT switches a variant on with true, a list or an object.
    if not any(n in _LAYOUT or v is True or isinstance(v, list | dict) for n, v in asked.items()):
        return
    # A saved config may have more than a new one can: records, and rows past the base's vocabulary.
    layout = {name: own[name] for name in ("peft_type", "r", *_LAYOUT) if name in own}
    try:
        before, after = (_shapes(source, fields, frozen) for fields in (layout, layout | asked))
    except InputError as error:
        raise InputError(
            f"the model is the adapter {source.adapter}, and the settings given cannot be matched "
            f"with its own. {_FIXES}\n{error}"
        ) from error
    if odd := dict(before.items() ^ after.items()):
        raise InputError(
            f"the model is the adapter {source.adapter}, and the settings given describe other "
            f"modules or ranks: they differ in {min(odd)}. {_FIXES}"
        )
