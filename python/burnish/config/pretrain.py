"""The options of pretraining."""

from typing import Any, ClassVar, Literal

from burnish.config.base import CompatOption
from burnish.config.data import PackingStrategy
from burnish.config.declaration import alias, config_class, option, override
from burnish.config.script import ScriptOptions
from burnish.config.sft import SFTCommand, SFTConfig


@config_class(group="Pretraining")
class PretrainConfig(SFTConfig):
    """Pretraining: SFT with the loss on every token, and fully packed sequences."""

    NAME: ClassVar[str] = "pretrain"

    from_scratch: bool | None = option(
        None, "Initialize weights randomly; the default if the model has none"
    )
    config_overrides: dict[str, Any] | None = option(
        None, "Changes to the config of a model trained from scratch"
    )
    learning_rate: float = override(5e-5)
    completion_only_loss: bool | None = override(False, "Mask prompts from the loss")
    max_length: int | None = override(None, "Tokens per packed sequence; by default packing_length")
    packing: bool = override(True)
    packing_strategy: PackingStrategy = override(
        "fill", "fill concatenates documents, and wrapped also attends across them"
    )
    mix_unit: Literal["rows", "tokens"] = override("tokens")
    block_size: int | None = alias("max_length")
    tokenizer_name: str | None = alias("tokenizer_name_or_path")


@config_class()
class PretrainCommand(PretrainConfig, ScriptOptions):
    """Pretrain on plain text, from scratch or from existing weights."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = SFTCommand.COMPAT_OPTIONS
    COMMON: ClassVar[str] = """model_name_or_path dataset_name output_dir from_scratch max_length
        learning_rate lr_scheduler_type warmup_steps max_steps per_device_train_batch_size
        gradient_accumulation_steps test_split_size resume_from_checkpoint num_processes"""
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path Qwen/Qwen3-0.6B --from_scratch --dataset_name corpus/ "
        "--max_length 2048 --max_steps 1000 --output_dir out",
    )
