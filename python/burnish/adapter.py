"""LoRA settings, on their way to the engine, which checks every field."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from burnish.errors import InputError
from burnish.sources import Source

DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "target_modules": None}


class LoraConfig(SimpleNamespace):
    """Takes the keywords of PEFT's LoraConfig, with its defaults, and needs no PEFT."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**DEFAULTS | fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def adapter_json(config: Any, base: Source) -> str:
    """The text of adapter_config.json, from PEFT's config, Burnish's, or a dict."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise InputError(f"peft_config must be a LoraConfig or a dict, but is {config!r:.80}.")
    origin = {"base_model_name_or_path": base.name, "revision": base.revision}
    fields = {"peft_type": "LORA", **DEFAULTS, **fields, **origin}
    fields["task_type"] = fields.get("task_type") or "CAUSAL_LM"
    try:
        return json.dumps(fields, default=sorted, allow_nan=False)  # PEFT keeps names in sets.
    except (TypeError, ValueError) as error:
        raise InputError(f"peft_config must hold plain numbers, text and lists: {error}") from error
