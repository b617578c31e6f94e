"""An adapter's settings, on their way to the engine, which checks every field."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.redaction import describe_type

DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "target_modules": None}
# PEFT's variants that compute as the plain adapter does, and train in another way.
_TRAINING_VARIANTS = ("velora_config", "monteclora_config", "rank_dropout", "module_dropout")


class _PeftConfig(SimpleNamespace):
    _GIVEN: ClassVar[dict[str, Any]]

    def __init__(self, **fields: Any) -> None:
        super().__init__(**self._GIVEN | fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


class LoraConfig(_PeftConfig):
    """Takes the keywords of PEFT's LoraConfig, with its defaults, and needs no PEFT."""

    _GIVEN: ClassVar[dict[str, Any]] = DEFAULTS


class LoKrConfig(_PeftConfig):
    """Takes the keywords of PEFT's LoKrConfig."""

    _GIVEN: ClassVar[dict[str, Any]] = {"peft_type": "LOKR"}


class VeraConfig(_PeftConfig):
    """Takes the keywords of PEFT's VeraConfig."""

    _GIVEN: ClassVar[dict[str, Any]] = {"peft_type": "VERA"}


class PrefixTuningConfig(_PeftConfig):
    """Takes the keywords of PEFT's PrefixTuningConfig."""

    _GIVEN: ClassVar[dict[str, Any]] = {"peft_type": "PREFIX_TUNING"}


def check_trainable(source: ModelSource) -> None:
    if source.adapter is None:
        return
    place = source.adapter / "adapter_config.json"
    fields = read_json(place)
    fixes = [f"remove {name}" for name in _TRAINING_VARIANTS if fields.get(name)]
    if str(fields.get("init_lora_weights")).lower() == "mica":
        fixes.append("change init_lora_weights from mica to true")
    if fixes:
        raise InputError(
            f"{place} asks for a way of training that Burnish does not implement. To train it "
            f"further as a plain adapter, {' and '.join(fixes)}."
        )


def adapter_json(config: Any, base: ModelSource) -> str:
    """The text of adapter_config.json, from PEFT's config, Burnish's, or a dict."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise InputError(
            f"peft_config must be a LoraConfig or a dict, but is {describe_type(config)}."
        )
    if not base.scratch_config and not base.config:
        raise InputError(
            f"an adapter needs its base on disk, but {base.folder} no longer holds it. Save the "
            "model with save_pretrained first."
        )
    origin = {"base_model_name_or_path": base.name, "revision": base.revision}
    defaults = DEFAULTS if fields.get("peft_type", "LORA") == "LORA" else {}
    fields = {"peft_type": "LORA", **defaults, **fields, **origin}
    fields["task_type"] = fields.get("task_type") or "CAUSAL_LM"
    try:
        return json.dumps(fields, default=sorted, allow_nan=False)  # PEFT keeps names in sets.
    except (TypeError, ValueError) as error:
        raise InputError(f"peft_config must hold plain numbers, text and lists: {error}") from error
