"""The options of `burnish merge` and `export`."""

from pathlib import Path
from typing import ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CommandOptions, CompatOption
from burnish.config.data import ExampleOptions
from burnish.config.declaration import alias, config_class, option, override
from burnish.config.device import DeviceOptions
from burnish.config.script import DatasetOptions, ModelOptions
from burnish.config.values import DType
from burnish.errors import InputError

QUANTIZATIONS = {
    "hf": ("int8", "int4", "gptq", "fp8", "w8a8"),
    "gguf": ("f16", "bf16", "f32", "q8_0", "q4_0"),
}


@config_class(group="Output")
class OutputOptions(CommandOptions):
    """Where and how a merged or exported model is written."""

    output_dir: str | Path | None = option(None, "Folder to write")
    overwrite_output_dir: bool = option(False, "Replace an earlier result in output_dir")
    max_shard_size: str = option("5GB", "Maximum size of a safetensors shard")
    allow_other_base: bool = option(False, "Merge an adapter into a base it was not trained on")
    original_base: bool = option(False, "Merge a QLoRA adapter into the unquantized base weights")


@config_class(group="Merge")
class MergeCommand(OutputOptions):
    """Merge models, as a mergekit YAML config describes."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.MERGE
    POSITIONAL: ClassVar[dict[str, str]] = {"recipe": "CONFIG.yaml", "output_dir": "OUT"}
    EXAMPLES: ClassVar[tuple[str, ...]] = ("merge.yaml out/merged",)

    recipe: str | None = option(None, "The mergekit YAML config")
    seed: int = option(0, "Seed for methods that prune at random, such as DARE")
    random_seed: int | None = alias("seed")


@config_class(group="Export")
class ExportCommand(DeviceOptions, ExampleOptions, DatasetOptions, OutputOptions, ModelOptions):
    """Export a model for serving: merge its adapter, quantize it, or write GGUF."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.REMOTE_CODE
    REQUIRED: ClassVar[tuple[str, ...]] = ("model_name_or_path", "output_dir")
    COMMON: ClassVar[str] = "model_name_or_path output_dir format quantization dtype dataset_name"
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path out --output_dir merged",
        "--model_name_or_path out --output_dir gguf --quantization q8_0",
        "--model_name_or_path out --output_dir gptq --quantization gptq --dataset_name train.jsonl",
    )

    format: Literal["hf", "gguf"] | None = option(
        None, "Output format; by default inferred from quantization, or hf"
    )
    quantization: str | None = option(
        None,
        "Quantization scheme; GGUF takes f16, bf16, f32, q8_0 or q4_0",
        choices=("none", *QUANTIZATIONS["hf"], *QUANTIZATIONS["gguf"]),
    )
    dtype: DType = option(
        "auto",
        "Dtype of unquantized tensors; auto is the source's unless that loses the fine-tune",
    )
    torch_dtype: DType | None = alias("dtype")
    group_size: int | None = option(
        None, "Weights per quantization scale; for int4 by default up to 128"
    )
    dataset_name: str | None = override(
        None, "Data for GPTQ calibration and for checking the export"
    )
    dataset_train_split: str = option("train", "Split to calibrate on")
    num_calibration_samples: int = option(128, "Examples for GPTQ calibration")
    max_length: int | None = override(1024, "Tokens per calibration example; null keeps all")
    check_tokens: int = option(
        1024, "Tokens on which to compare the export with its source; 0 compares only weights"
    )
    seed: int = option(42, "Seed for choosing calibration examples")
    data_seed: int | None = option(None, "Seed for mixing and splitting; by default seed")

    keeps_floats: ClassVar[bool] = False  # Set by `quantization none`, which also overrides QAT.

    def finalize(self) -> None:
        name = self.quantization and self.quantization.lower()
        vars(self)["keeps_floats"] = self.keeps_floats or name == "none"
        self.quantization = name = None if name == "none" else name
        implied = next((key for key, names in QUANTIZATIONS.items() if name in names), None)
        self.format = chosen = self.format or ("gguf" if implied == "gguf" else "hf")
        if name and implied != chosen:
            alternative = f", or set format to {implied}" if implied else ""
            raise InputError(
                f"quantization {name!r} is not available in the format {chosen}. Choose from: "
                f"{', '.join(QUANTIZATIONS[chosen])}{alternative}."
            )
        for key, minimum in (("num_calibration_samples", 1), ("check_tokens", 0)):
            if getattr(self, key) < minimum:
                raise InputError(f"{key} must be {minimum} or more, but is {getattr(self, key)}.")
        if name == "gptq" and not (self.dataset_name or self.datasets):
            raise InputError(
                "gptq needs calibration data. Set dataset_name to data like the training data, or "
                "use int4."
            )

    def ignored_options(self) -> dict[str, str]:
        is_gguf, is_gptq = self.format != "hf", self.quantization == "gptq"
        images = ("processor_kwargs", "max_image_pixels", "allow_image_urls", "video_fps")
        return (
            super().ignored_options()
            | self.unused_if(is_gguf, "the format is gguf", "max_shard_size", "group_size")
            | self.unused_if(is_gguf and self.quantization, "quantization sets the dtype", "dtype")
            | self.unused_if(not self.quantization, "nothing is quantized", "group_size")
            | self.unused_if(True, "an export is calibrated and checked on text", *images)
            | self.unused_if(not is_gptq, "only gptq calibrates", "num_calibration_samples")
        )
