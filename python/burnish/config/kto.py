"""The options of Kahneman-Tversky optimization (KTO)."""

from typing import ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption
from burnish.config.declaration import config_class, method_option, option, override
from burnish.config.methods import DatasetType, ReferenceModelConfig
from burnish.config.script import PreferenceScriptOptions
from burnish.config.training import SamplingStrategy


@config_class(group="KTO")
class KTOConfig(ReferenceModelConfig):
    """Kahneman-Tversky optimization, with TRL's option names, meanings and defaults."""

    NAME: ClassVar[str] = "kto"
    DATASET_TYPE: ClassVar[DatasetType] = "unpaired_preference"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE

    train_sampling_strategy: SamplingStrategy = override(
        "sequential", "Order of the data, after one shuffle by seed"
    )
    max_length: int | None = option(None, "Maximum tokens per example; by default unlimited")
    loss_type: Literal["kto", "apo_zero_unpaired"] = method_option(
        "kto", "Loss function; apo_zero_unpaired has no KL term"
    )
    desirable_weight: float = method_option(1.0, "Loss weight of examples labeled true")
    undesirable_weight: float = method_option(1.0, "Loss weight of examples labeled false")


@config_class()
class KTOCommand(KTOConfig, PreferenceScriptOptions):
    """Kahneman-Tversky optimization, on completions labeled good or bad."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE | unsupported.SCRIPT
    COMMON: ClassVar[str] = (
        f"{PreferenceScriptOptions.COMMON} beta desirable_weight undesirable_weight max_length"
    )
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path Qwen/Qwen3-0.6B --dataset_name labeled.jsonl --output_dir out "
        "--use_peft",
    )
