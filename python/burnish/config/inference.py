"""The options of loading a model and of generating from it."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.config import unsupported
from burnish.config.base import CompatOption, Options, option
from burnish.config.quantization import QuantizationOptions, format_from_bnb_config, merge_formats
from burnish.config.training import DType

ComputeType = DType


@dataclass(init=False)
class LoadOptions(QuantizationOptions):
    """The keywords of `from_pretrained`, which `model_init_kwargs` also takes."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.LOADING
    ALIASES: ClassVar[dict[str, str]] = {"torch_dtype": "dtype", "device_map": "device"}

    dtype: DType | None = option(None, "type to compute in; by default the source's")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")
    revision: str | None = option(None, "a branch, tag or commit on the hub")
    mtp: bool = option(False, "read the layers of multi-token prediction too")
    quantization_config: Any = option(None, "transformers' BitsAndBytesConfig, or a dict")

    def quantization_format(self) -> str | None:
        return merge_formats(
            super().quantization_format(), format_from_bnb_config(self.quantization_config)
        )


@dataclass(init=False)
class SamplingOptions(Options):
    """What is not given comes from the model's generation_config.json."""

    max_new_tokens: int | None = option(None, "most tokens to generate")
    do_sample: bool | None = option(None, "sample, or else take the likeliest token")
    temperature: float | None = option(None, "0 is greedy")
    top_k: int | None = option(None, "sample among this many tokens; 0 is off")
    top_p: float | None = option(None, "sample among tokens that hold this share")
    min_p: float | None = option(None, "skip tokens below this share of the best")
    repetition_penalty: float | None = option(None, "above 1 discourages tokens already seen")
    stop_strings: list[str] | None = option(None, "texts that end a completion, and stay in it")


@dataclass(init=False)
class GenerateOptions(SamplingOptions):
    """The keywords of `generate`."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GENERATION

    max_length: int | None = option(None, "most tokens, the prompt included")
    num_return_sequences: int | None = option(None, "samples for each prompt")
    eos_token_id: Any = option(None, "the id or ids that end a row")
    pad_token_id: int | None = option(None, "fills rows that end early")
