"""The options of merging and exporting."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from dataclasses import dataclass
from typing import ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption, Options, ignored, option
from burnish.config.commands import DataSource, ModelSource
from burnish.config.training import DType, ExampleOptions
from burnish.errors import InputError

QUANTIZATIONS = {
    "hf": ("int8", "int4", "gptq", "fp8", "w8a8"),
    "gguf": ("f16", "bf16", "f32", "q8_0", "q4_0"),
}


@dataclass(init=False)
class OutputOptions(Options):
    output_dir: str | None = option(None, "the folder to write")
    overwrite_output_dir: bool = option(False, "replace an earlier result in that folder")
    max_shard_size: str = option("5GB", "larger sets of tensors are split over several files")
    allow_other_base: bool = option(False, "fold an adapter into weights it was not trained on")
    original_base: bool = option(False, "fold a QLoRA adapter into the base's own floats")


@dataclass(init=False)
class MergeCommand(OutputOptions):
    """Merge models as a YAML file of mergekit describes."""

    ALIASES: ClassVar[dict[str, str]] = {"random_seed": "seed"}
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = (
        ignored(
            "a merge streams a few rows at a time on the CPU",
            "device lora_merge_cache lora_merge_dtype",
            cuda=False,
            low_cpu_memory=False,
            read_to_gpu=False,
            multi_gpu=False,
            lazy_unpickle=False,
            clone_tensors=False,
            async_write=False,
        )
        | ignored("max_shard_size sets the size of files", "out_shard_size")
        | ignored(unsupported.NO_REMOTE_CODE, trust_remote_code=False)
        | ignored("models of different shapes or families are never merged", allow_crimes=False)
        | ignored(
            "safetensors, the tokenizer and a model card are always written",
            copy_tokenizer=True,
            safe_serialization=True,
            write_model_card=True,
        )
    )

    recipe: str | None = option(None, "the YAML file")
    seed: int = option(0, "of the methods that drop changes at random")


@dataclass(init=False)
class ExportCommand(ExampleOptions, DataSource, OutputOptions, ModelSource):
    """Write a model for serving: with its adapter folded in, quantised, or as GGUF."""

    ALIASES: ClassVar[dict[str, str]] = {"torch_dtype": "dtype", "max_seq_length": "max_length"}
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = ignored(
        unsupported.NO_REMOTE_CODE, trust_remote_code=False
    )

    format: Literal["hf", "gguf"] | None = option(None, "by default the one of quantization, or hf")
    quantization: str | None = option(
        None, "none, int8, int4, gptq, fp8 or w8a8; for gguf f16, bf16, f32, q8_0 or q4_0"
    )
    dtype: DType = option("auto", "type of what is not quantised; auto keeps the trained change")
    group_size: int | None = option(None, "columns that share a scale; for int4 up to 128")
    dataset_train_split: str = option("train", "the split to calibrate on")
    num_calibration_samples: int = option(128, "rows that gptq calibrates on")
    max_length: int | None = option(1024, "tokens sampled from each of those; null takes all")
    check_tokens: int = option(1024, "tokens to compare the models on; 0 compares only weights")
    seed: int = option(42, "picks the rows to calibrate on")
    data_seed: int | None = option(None, "seeds a mixture and a split instead of seed")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")

    keeps_floats: ClassVar[bool] = False  # after `quantization none`, even under qat

    def finalize(self) -> None:
        name = self.quantization and self.quantization.lower()
        vars(self)["keeps_floats"] = self.keeps_floats or name == "none"
        self.quantization = name = None if name == "none" else name
        own = next((kind for kind, names in QUANTIZATIONS.items() if name in names), None)
        self.format = chosen = self.format or ("gguf" if own == "gguf" else "hf")
        if name and own != chosen:
            raise InputError(
                f"quantization {name!r} is not one of the format {chosen}. Choose from: "
                f"{', '.join(QUANTIZATIONS[chosen])}{f', or set format to {own}' * bool(own)}."
            )
        for option_name, least in (("num_calibration_samples", 1), ("check_tokens", 0)):
            if getattr(self, option_name) < least:
                raise InputError(f"{option_name} must be {least} or more.")
        if name == "gptq" and not (self.dataset_name or self.datasets):
            raise InputError(
                "gptq calibrates on data. Name some like the training data with dataset_name, or "
                "use int4."
            )

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        is_hf = self.format == "hf"
        idle |= self.unless(is_hf, "the format is gguf", "max_shard_size", "group_size")
        idle |= self.unless(is_hf or not self.quantization, "quantization sets the type", "dtype")
        idle |= self.unless(self.quantization, "nothing is quantised", "group_size")
        pictures = ("processor_kwargs", "max_image_pixels", "allow_image_urls", "video_fps")
        idle |= self.unless(False, "an export is calibrated and checked on text", *pictures)
        calibrates = self.quantization == "gptq"
        return idle | self.unless(calibrates, "only gptq calibrates", "num_calibration_samples")
