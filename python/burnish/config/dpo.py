"""The options of direct preference optimization (DPO)."""

from typing import ClassVar

from burnish.config import unsupported
from burnish.config.base import CompatOption
from burnish.config.declaration import config_class, method_option, option
from burnish.config.methods import DatasetType, ReferenceModelConfig
from burnish.config.script import PreferenceScriptOptions

LOSSES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair"),
    *("sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft"),
    *("simpo", "orpo", "dpop"),
)
_SMOOTHED_LOSSES = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo", "simpo"}


@config_class(group="DPO")
class DPOConfig(ReferenceModelConfig):
    """Direct preference optimization, with TRL's option names, meanings and defaults."""

    NAME: ClassVar[str] = "dpo"
    DATASET_TYPE: ClassVar[DatasetType] = "preference"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE

    max_length: int | None = option(
        None, "Maximum tokens of a prompt plus one completion; by default unlimited"
    )
    loss_type: list[str] | str = method_option(
        "sigmoid", "One loss, or several to sum", choices=LOSSES
    )
    loss_weights: list[float] | None = method_option(None, "Weight of each loss; by default 1")
    label_smoothing: float = method_option(0.0, "Assumed fraction of mislabeled pairs")
    f_divergence_type: str = method_option(
        "reverse_kl",
        "Divergence from the reference model",
        choices=("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
    )
    f_alpha_divergence_coef: float = method_option(0.5, "Alpha of alpha_divergence")
    ld_alpha: float | None = method_option(
        None, "LD-DPO: weight of tokens beyond the shorter completion's length"
    )
    use_weighting: bool = method_option(False, "WPO: weight pairs by their policy probability")
    discopop_tau: float = method_option(0.05, "DiscoPOP temperature")
    simpo_gamma: float = method_option(0.5, "SimPO target margin")
    dpop_lambda: float = method_option(50.0, "DPOP penalty for a less likely chosen completion")

    def __post_init__(self) -> None:
        self.loss_type = self.loss_type  # Converts the default to a list.
        super().__post_init__()

    @property
    def has_reference(self) -> bool:
        losses = set(self.loss_type) - {"sft"}
        return not losses or not losses <= {"simpo", "orpo"}

    def ignored_options(self) -> dict[str, str]:
        reasons, reason = super().ignored_options(), "this loss_type does not use it"
        for loss in ("discopop", "simpo", "dpop"):
            reasons |= self.unused_if(loss not in self.loss_type, reason, loss)
        no_alpha = self.f_divergence_type != "alpha_divergence"
        reasons |= self.unused_if(no_alpha, "f_divergence_type is not alpha_divergence", "f_alpha")
        no_smoothing = _SMOOTHED_LOSSES.isdisjoint(self.loss_type)
        return reasons | self.unused_if(no_smoothing, reason, "label_smoothing")


@config_class()
class DPOCommand(DPOConfig, PreferenceScriptOptions):
    """Direct preference optimization, on chosen and rejected completions."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE | unsupported.SCRIPT
    COMMON: ClassVar[str] = f"{PreferenceScriptOptions.COMMON} beta loss_type max_length"
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path Qwen/Qwen3-0.6B --dataset_name pairs.jsonl --output_dir out "
        "--use_peft --beta 0.1",
    )
