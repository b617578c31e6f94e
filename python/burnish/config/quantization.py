"""The options of QLoRA, under TRL's and BitsAndBytesConfig's names, and of QAT."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from burnish.config.base import Options, unknown_option_error
from burnish.config.declaration import config_class, option
from burnish.errors import InputError
from burnish.redaction import describe_type

# Weights are always dequantized to the run's compute dtype, and activations are never quantized.
_IGNORED_BNB_FIELDS = (
    *("quant_method", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_threshold"),
    "llm_int8_enable_fp32_cpu_offload",
)


@config_class(group="Quantization")
class QuantizationOptions(Options):
    """Quantizing the base model as it is loaded."""

    load_in_4bit: bool | None = option(
        None,
        "Quantize the base model to 4 bits (QLoRA); an adapter keeps its own setting by default",
    )
    load_in_8bit: bool | None = option(None, "Quantize the base model to int8")
    bnb_4bit_quant_type: Literal["nf4", "fp4", "int4"] = option("nf4", "4-bit format")
    use_bnb_nested_quant: bool = option(False, "Double quantization: store the scales in 8 bits")
    quant_block_size: int | None = option(
        None, "Weights per scale; by default 64 for 4 bits, a row for int8"
    )
    allow_other_base: bool = option(False, "Load an adapter on a base it was not trained on")

    def quantization_format(self) -> str | None:
        """JSON for the engine. Empty if quantization is turned off, and None if it is not set."""
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("load_in_4bit and load_in_8bit are both true. Keep one.")
        if not (self.load_in_4bit or self.load_in_8bit):
            return None if self.load_in_4bit is self.load_in_8bit is None else ""
        if (block := self.quant_block_size) is not None and (block < 0 or block % 32):
            raise InputError(
                f"quant_block_size must be a multiple of 32, or 0 for whole rows, but is {block}."
            )
        name = self.bnb_4bit_quant_type if self.load_in_4bit else "int8"
        return json.dumps({"code": name, "block": block, "double_quant": self.use_bnb_nested_quant})

    def ignored_options(self) -> dict[str, str]:
        is_off = not (self.load_in_4bit or self.load_in_8bit)
        return (
            super().ignored_options()
            | self.unused_if(not self.load_in_4bit, "load_in_4bit is off", "bnb_4bit_")
            | self.unused_if(is_off, "nothing is quantized", "use_bnb_", "quant_block")
        )


@config_class(group="Quantization")
class QatOptions(QuantizationOptions):
    """Quantization-aware training (QAT)."""

    qat: Literal["none", "int8", "int4"] = option(
        "none", "Quantization-aware training: fake-quantize weights as the export will"
    )
    qat_group_size: int | None = option(None, "Weights per QAT scale; by default as in export")
    qat_activations: bool = option(False, "Also fake-quantize activations to int8")

    def finalize(self) -> None:
        super().finalize()
        self.require_switch("qat", "qat_")

    @property
    def qat_settings(self) -> tuple[int, int, bool]:
        """Bits, group size, and whether activations are quantized."""
        if self.qat_group_size is not None and self.qat_group_size < 1:
            raise InputError(f"qat_group_size must be 1 or more, but is {self.qat_group_size}.")
        if self.qat == "none":
            return 0, 0, False
        return int(self.qat[3:]), self.qat_group_size or 0, self.qat_activations

    def ignored_options(self) -> dict[str, str]:
        return super().ignored_options() | self.unused_if(self.qat == "none", "qat is none", "qat_")


def format_from_bnb_config(config: Any) -> str | None:
    """`quantization_format` of transformers' BitsAndBytesConfig, or of a dict of its arguments."""
    if config is None:
        return None
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if (
        not isinstance(given, Mapping)
        or given.get("quant_method", "bitsandbytes") != "bitsandbytes"
    ):
        actual = "of another method" if isinstance(given, Mapping) else describe_type(config)
        raise InputError(
            f"quantization_config must be a BitsAndBytesConfig or a dict of one, but is {actual}."
        )
    fields = {k: v for k, v in given.items() if k not in _IGNORED_BNB_FIELDS and str(k)[:1] != "_"}
    if fields.pop("llm_int8_has_fp16_weight", False):
        raise InputError(
            "quantization_config: llm_int8_has_fp16_weight is not supported: a quantized base "
            "model is frozen. Remove it and train an adapter, or train all weights with qat int8."
        )
    if fields.pop("llm_int8_skip_modules", None) not in (None, [], ["lm_head"]):
        raise InputError(
            "quantization_config: llm_int8_skip_modules is not supported: only lm_head and the "
            "routers stay unquantized. Remove it, or load the base model without quantization."
        )
    nested = fields.pop("bnb_4bit_use_double_quant", False)
    known = ["load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type"]
    if unknown := [name for name in fields if name not in known]:
        raise unknown_option_error(unknown, [*known, "bnb_4bit_use_double_quant"])
    defaults = {"bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": nested}  # transformers' own
    return QuantizationOptions(**defaults | fields).quantization_format()


def merge_formats(*formats: str | None) -> str | None:
    """The format that several sources of options request, which must agree."""
    if len(requested := set(filter(None, formats))) > 1:
        raise InputError("quantization is given twice, with different settings. Keep one.")
    return requested.pop() if requested else "" if "" in formats else None
