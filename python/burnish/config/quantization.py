"""How a base is quantised as it is read, under TRL's names and those of BitsAndBytesConfig."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from burnish.config.base import Options, option, unknown_option_error
from burnish.errors import InputError
from burnish.redaction import describe_type

# Weights are always expanded to the run's own type, and activations are never quantised.
_WITHOUT_EFFECT = (
    *("quant_method", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_threshold"),
    "llm_int8_enable_fp32_cpu_offload",
)


@dataclass(init=False)
class QuantizationOptions(Options):
    load_in_4bit: bool | None = option(
        None, "hold the base in 4 bits; by default as it was trained"
    )
    load_in_8bit: bool | None = option(None, "hold the base in int8")
    bnb_4bit_quant_type: Literal["nf4", "fp4", "int4"] = option("nf4", "the 4-bit code")
    use_bnb_nested_quant: bool = option(False, "hold the scales in 8 bits")
    quant_block_size: int | None = option(None, "weights to a scale; 64 for 4 bits, a row for 8")
    allow_other_base: bool = option(False, "load an adapter on weights it was not trained on")

    def quantization_format(self) -> str | None:
        """For the engine. It is empty for floats, and None if nothing is asked."""
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("load_in_4bit and load_in_8bit are both true. Keep one.")
        if not (self.load_in_4bit or self.load_in_8bit):
            return None if self.load_in_4bit is self.load_in_8bit is None else ""
        if (block := self.quant_block_size) is not None and (block < 0 or block % 32):
            raise InputError("quant_block_size must be a multiple of 32, or 0 for whole rows.")
        code = self.bnb_4bit_quant_type if self.load_in_4bit else "int8"
        return json.dumps({"code": code, "block": block, "double_quant": self.use_bnb_nested_quant})

    def idle(self) -> dict[str, str]:
        idle = super().idle() | self.unless(self.load_in_4bit, "load_in_4bit is off", "bnb_4bit_")
        quantises = self.load_in_4bit or self.load_in_8bit
        return idle | self.unless(quantises, "nothing is quantised", "use_bnb_", "quant_block")


def format_from_bnb_config(config: Any) -> str | None:
    """From transformers' BitsAndBytesConfig, or a dict of its keywords."""
    if config is None:
        return None
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if (
        not isinstance(given, Mapping)
        or given.get("quant_method", "bitsandbytes") != "bitsandbytes"
    ):
        what = "of another method" if isinstance(given, Mapping) else describe_type(config)
        raise InputError(
            f"quantization_config must be a BitsAndBytesConfig or a dict of one, but is {what}."
        )
    fields = {k: v for k, v in given.items() if k not in _WITHOUT_EFFECT and str(k)[:1] != "_"}
    if fields.pop("llm_int8_has_fp16_weight", False):
        raise InputError(
            "quantization_config: llm_int8_has_fp16_weight is refused: a quantised base is frozen. "
            "Leave it out and train an adapter, or train all weights with qat int8."
        )
    if fields.pop("llm_int8_skip_modules", None) not in (None, [], ["lm_head"]):
        raise InputError(
            "quantization_config: llm_int8_skip_modules is refused: only the head and the routers "
            "stay in floats. Leave it out, or load the base unquantised."
        )
    nested = fields.pop("bnb_4bit_use_double_quant", False)
    known = ["load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type"]
    if stray := [name for name in fields if name not in known]:
        raise unknown_option_error(stray, [*known, "bnb_4bit_use_double_quant"])
    defaults = {"bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": nested}  # transformers' own
    return QuantizationOptions(**defaults | fields).quantization_format()


def merge_formats(*formats: str | None) -> str | None:
    """What several places ask for, which must agree."""
    if len(asked := set(filter(None, formats))) > 1:
        raise InputError("the base's quantisation is given twice, in different ways. Keep one.")
    return asked.pop() if asked else "" if "" in formats else None
