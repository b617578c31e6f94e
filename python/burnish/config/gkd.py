"""The options of generalized knowledge distillation (GKD)."""

from typing import Any, ClassVar

from burnish.config import unsupported
from burnish.config.base import CompatOption
from burnish.config.declaration import config_class, method_option, option, override
from burnish.config.methods import DatasetType, MethodConfig
from burnish.config.script import ScriptOptions


@config_class(group="GKD")
class GKDConfig(MethodConfig):
    """Generalized knowledge distillation, with TRL's option names, meanings and defaults."""

    NAME: ClassVar[str] = "gkd"
    DATASET_TYPE: ClassVar[DatasetType] = "prompt_completion"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GKD

    teacher_model_name_or_path: str | None = option(
        None, "Teacher model, which must share the student's vocabulary"
    )
    teacher_model_init_kwargs: dict[str, Any] | None = option(
        None, "Teacher's from_pretrained arguments, such as revision"
    )
    max_length: int | None = option(None, "Tokens kept from an example's end; by default all")
    router_aux_loss_coef: float | None = override(
        None, "Weight of the load-balancing loss; by default 0"
    )
    beta: float = method_option(0.5, "Generalized JSD: 0 is forward KL, 1 is reverse KL")
    lmbda: float = method_option(0.5, "Fraction of steps that train on the student's own samples")
    seq_kd: bool = method_option(
        False, "Sequence-level KD: off-policy steps use the teacher's samples"
    )
    temperature: float = method_option(0.9, "Temperature of sampling only")
    max_new_tokens: int = method_option(128, "Maximum tokens per sampled completion")
    ds3_gather_for_generation: bool = method_option(
        True, "Under ZeRO-3, all-gather the whole model for generation"
    )

    def ignored_options(self) -> dict[str, str]:
        is_offline = not (self.lmbda or self.seq_kd)
        return (
            super().ignored_options()
            | self.unused_if(self.lmbda == 1, "lmbda is 1", "seq_kd")
            | self.unused_if(is_offline, "nothing is sampled", "temperature", "max_new_tokens")
        )

    def for_engine(self) -> dict[str, Any]:
        return super().for_engine() | {"router_aux_loss_coef": self.router_aux_loss_coef or 0.0}

    def completion_limit(self) -> tuple[str, int]:
        return "max_new_tokens", self.max_new_tokens if self.lmbda or self.seq_kd else 0

    def for_method(self) -> dict[str, Any]:
        return super().for_method() | {"seed": self.seed}


@config_class()
class GKDCommand(GKDConfig, ScriptOptions):
    """Distill a teacher model into a student, on-policy or offline."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GKD | unsupported.SCRIPT
    REQUIRED: ClassVar[tuple[str, ...]] = (*ScriptOptions.REQUIRED, "teacher_model_name_or_path")
    COMMON: ClassVar[str] = f"teacher_model_name_or_path {ScriptOptions.COMMON} lmbda beta"
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path Qwen/Qwen3-0.6B --teacher_model_name_or_path Qwen/Qwen3-4B "
        "--dataset_name train.jsonl --output_dir out",
    )
