"""What the configs of the methods on prompts and completions share: DPO, KTO, GRPO and GKD.

The engine validates the range of each `method_option`.
"""

from typing import Any, ClassVar, Literal

from burnish.config.data import TemplateOptions
from burnish.config.declaration import config_class, method_option, override
from burnish.config.training import TrainingConfig
from burnish.errors import InputError

# The rows that a method reads, under TRL's names for dataset types.
DatasetType = Literal["preference", "unpaired_preference", "prompt_only", "prompt_completion"]
COMPLETIONS_PER_PROMPT: dict[DatasetType, int] = {
    "preference": 2,
    "unpaired_preference": 1,
    "prompt_only": 0,
    "prompt_completion": 1,
}


@config_class(group="Training run")
class MethodConfig(TemplateOptions, TrainingConfig):
    """A method that trains on prompts and their completions."""

    DATASET_TYPE: ClassVar[DatasetType]

    disable_dropout: bool = method_option(True, "Disable all dropout, including the adapter's")

    @property
    def has_reference(self) -> bool:
        return False

    def finalize(self) -> None:
        super().finalize()
        if self.mix_unit != "rows":
            raise InputError(
                f"mix_unit is {self.mix_unit}, but {self.NAME} mixes sources by rows. Remove it, "
                "and give the weights as fractions of rows."
            )

    def ignored_options(self) -> dict[str, str]:
        reason = "this method holds its data in memory"
        return super().ignored_options() | self.unused_if(True, reason, "dataset_cache")

    def completion_limit(self) -> tuple[str, int]:
        """The option that bounds a sampled completion, and its value: 0 if nothing is sampled."""
        return "max_new_tokens", 0

    def for_method(self) -> dict[str, Any]:
        """The input of the method's objective in the engine."""
        return self.values_for("method")

    def for_plan(self, batch_ranks: int) -> dict[str, Any]:
        """`for_method`, plus stand-ins for what the trainer would add to it."""
        return self.for_method()

    def frozen_options(self) -> dict[str, Any]:
        return super().frozen_options() | self.for_method()


@config_class(group="Reference model")
class ReferenceModelConfig(MethodConfig):
    """A method that keeps the policy close to a reference model."""

    learning_rate: float = override(1e-6)
    beta: float = method_option(0.1, "Strength of the KL penalty toward the reference model")
    sync_ref_model: bool = method_option(
        False, "Periodically move the reference model toward the policy (TR-DPO)"
    )
    ref_model_mixup_alpha: float = method_option(0.6, "Weight of the policy in each sync")
    ref_model_sync_steps: int = method_option(512, "Steps between syncs")

    @property
    def has_reference(self) -> bool:
        return True

    def finalize(self) -> None:
        super().finalize()
        self.require_switch("sync_ref_model", "ref_model_mixup", "ref_model_sync")

    def ignored_options(self) -> dict[str, str]:
        sync = ("ref_model_mixup", "ref_model_sync")
        no_reference = not self.has_reference
        return (
            super().ignored_options()
            | self.unused_if(not self.sync_ref_model, "sync_ref_model is off", *sync)
            | self.unused_if(no_reference, "there is no reference model", "sync_ref", "use_bias")
        )
