"""PEFT's config classes, with its argument names and defaults. PEFT need not be installed."""

from types import SimpleNamespace
from typing import Any, ClassVar

from burnish.config.declaration import config_class, declarations, option


class _PeftConfig(SimpleNamespace):
    """Holds the fields that were given, including undeclared ones. The engine validates them."""

    _PRESET: ClassVar[dict[str, Any]] = {}  # written to adapter_config.json even if not given

    def _initialize(self, /, **fields: Any) -> None:
        vars(self).update(self._PRESET | fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


@config_class(group="PEFT")
class _LinearAdapterConfig(_PeftConfig):
    """An adapter on linear layers."""

    target_modules: list[str] | str | None = option(
        None, "Module names, a regex, or all-linear; by default the model family's"
    )
    modules_to_save: list[str] | None = option(None, "Modules to train in full")
    layers_to_transform: list[int] | int | None = option(None, "Layers to adapt; by default all")
    layers_pattern: list[str] | str | None = option(None, "Name of the list that holds the layers")
    task_type: str | None = option(None, "Only CAUSAL_LM is supported")


@config_class(group="PEFT")
class _LowRankConfig(_LinearAdapterConfig):
    """An adapter whose rank can vary by module."""

    r: int = option(8, "Rank")
    exclude_modules: list[str] | str | None = option(None, "Module names or a regex not to adapt")
    rank_pattern: dict[str, int] | None = option(None, "Ranks of particular modules")
    alpha_pattern: dict[str, float] | None = option(None, "Alphas of particular modules")


@config_class(group="PEFT")
class LoraConfig(_LowRankConfig):
    """LoRA and its variants. Takes the arguments of PEFT's LoraConfig."""

    lora_alpha: float = option(8, "The scale is lora_alpha / r")
    lora_dropout: float = option(0.0, "Dropout on the adapter's input")
    use_rslora: bool = option(False, "Use rsLoRA, which scales by lora_alpha / sqrt(r)")
    use_dora: bool = option(False, "Use DoRA")
    init_lora_weights: bool | str = option(
        True, "Initialization: True, gaussian, olora, pissa or pissa_niter_N"
    )
    bias: str = option("none", "Base biases to train: none, all or lora_only")
    lora_bias: bool = option(False, "Add a bias to lora_B")
    target_parameters: list[str] | None = option(None, "Parameters to adapt, such as MoE experts")
    trainable_token_indices: list[int] | dict[str, list[int]] | None = option(
        None, "Tokens whose embeddings train"
    )
    ensure_weight_tying: bool = option(False, "Share one adapter between tied embeddings")


LORA_DEFAULTS = LoraConfig._PRESET = {
    name: declarations(LoraConfig)[name].default
    for name in ("r", "lora_alpha", "lora_dropout", "target_modules")
}


@config_class(group="PEFT")
class LoKrConfig(_LowRankConfig):
    """LoKr, the Kronecker-product adapter. Takes the arguments of PEFT's LoKrConfig."""

    _PRESET: ClassVar[dict[str, Any]] = {"peft_type": "LOKR"}

    alpha: float = option(8, "The scale is alpha / r")
    decompose_both: bool = option(False, "Make both Kronecker factors low-rank")
    decompose_factor: int = option(-1, "Kronecker decomposition factor; -1 is the most balanced")
    init_weights: bool | str = option(True, "Initialization: True or lycoris")


@config_class(group="PEFT")
class VeraConfig(_LinearAdapterConfig):
    """VeRA, which trains scales of shared random matrices. Takes PEFT's VeraConfig arguments."""

    _PRESET: ClassVar[dict[str, Any]] = {"peft_type": "VERA"}

    r: int = option(256, "Rank")
    vera_dropout: float = option(0.0, "Dropout on the adapter's input")
    d_initial: float = option(0.1, "Initial value of vera_lambda_d")
    projection_prng_key: int = option(0, "Seed of the shared matrices")
    save_projection: bool = option(True, "Save the shared matrices with the adapter")
    bias: str = option("none", "Base biases to train: none, all or vera_only")


@config_class(group="PEFT")
class PrefixTuningConfig(_PeftConfig):
    """Prefix tuning. Takes the arguments of PEFT's PrefixTuningConfig."""

    _PRESET: ClassVar[dict[str, Any]] = {"peft_type": "PREFIX_TUNING"}

    num_virtual_tokens: int | None = option(None, "Length of the prefix; required")
    init_weights: str | None = option(None, "Initialization: zero, or by default random")
    task_type: str | None = option(None, "Only CAUSAL_LM is supported")
