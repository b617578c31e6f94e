"""Checks a peft_config that is given for a model which has an adapter already."""

import json
from typing import Any

from burnish._native import engine
from burnish.adapter import adapter_json
from burnish.errors import InputError
from burnish.sources import Source, read_json

# They change the result, whether or not they change a tensor's shape.
_SETTINGS = (
    *("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("lora_dropout", "vera_dropout", "trainable_token_indices"),
)
_FIXES = (
    "To train that adapter further, leave out peft_config or the LoRA options. To train a new one "
    "on top, first fold it in with `burnish export`."
)


def _shapes(source: Source, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    model = engine.Model.outline(json.dumps(source.config))
    model.outline_adapter(json.dumps(config))
    return model.trainable_shapes()


def require_same_adapter(source: Source, peft_config: Any) -> None:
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
    }
    for name in _SETTINGS:
        if name in asked and (asked[name] or None) != (own.get(name) or None):
            raise InputError(
                f"{name} is {asked[name]}, but the model is the adapter {source.adapter}, which "
                f"has {own.get(name)}. {_FIXES}"
            )
    if odd := dict(_shapes(source, own).items() ^ _shapes(source, own | asked).items()):
        raise InputError(
            f"the model is the adapter {source.adapter}, and the settings given describe other "
            f"modules or ranks: they differ in {min(odd)}. {_FIXES}"
        )
