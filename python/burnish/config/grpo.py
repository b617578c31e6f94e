"""The options of group relative policy optimization (GRPO)."""

from typing import Any, ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption
from burnish.config.declaration import config_class, method_option, option, override
from burnish.config.inference import GenerateOptions
from burnish.config.methods import DatasetType, ReferenceModelConfig
from burnish.config.script import ScriptOptions
from burnish.errors import InputError


@config_class(group="GRPO")
class GRPOConfig(ReferenceModelConfig):
    """Group relative policy optimization, with TRL's option names, meanings and defaults."""

    NAME: ClassVar[str] = "grpo"
    DATASET_TYPE: ClassVar[DatasetType] = "prompt_only"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GRPO

    per_device_train_batch_size: int = override(8, "Completions per batch on each device")
    beta: float = override(0.0, "KL coefficient; 0 needs no reference model")
    disable_dropout: bool = override(False)
    shuffle_dataset: bool | None = option(True, "Shuffle the prompts")
    chat_template_kwargs: dict[str, Any] | None = option(None, "Variables for the chat template")
    num_generations: int | None = method_option(8, "Completions per prompt")
    num_generations_eval: int | None = method_option(
        None, "Completions per evaluation prompt; by default num_generations"
    )
    max_completion_length: int | None = method_option(512, "Maximum tokens per completion")
    steps_per_generation: int | None = method_option(
        None, "Batches per rollout; by default gradient_accumulation_steps"
    )
    generation_batch_size: int | None = method_option(
        None, "Completions per rollout, instead of steps_per_generation"
    )
    num_iterations: int = method_option(1, "Training iterations over each rollout")
    temperature: float = method_option(1.0, "Temperature of sampling and of log-probabilities")
    top_k: int | None = method_option(0, "Top-k sampling; 0 disables")
    top_p: float = method_option(1.0, "Nucleus sampling threshold")
    min_p: float | None = method_option(None, "Min-p sampling threshold")
    repetition_penalty: float = method_option(1.0, "Above 1 penalizes repeated tokens")
    generation_kwargs: dict[str, Any] | None = option(
        None, "Arguments of generate, such as stop_strings or eos_token_id"
    )
    reward_weights: list[float] | None = method_option(None, "Weight of each reward; by default 1")
    multi_objective_aggregation: str = method_option(
        "sum_then_normalize",
        "How several rewards combine",
        choices=("sum_then_normalize", "normalize_then_sum"),
    )
    scale_rewards: Literal["group", "batch", "none"] | bool = method_option(
        "group", "Divide advantages by the rewards' standard deviation in each group or batch"
    )
    loss_type: str = method_option(
        "dapo",
        "Policy loss",
        choices=("dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"),
    )
    epsilon: float = method_option(0.2, "Clipping range of the importance ratio")
    epsilon_high: float | None = method_option(
        None, "Upper clipping range; by default epsilon. For cispo a cap, by default 5"
    )
    delta: float | None = method_option(None, "Cap on the unclipped ratio")
    sapo_temperature_pos: float = method_option(1.0, "SAPO temperature for positive advantages")
    sapo_temperature_neg: float = method_option(1.05, "SAPO temperature for negative advantages")
    vespo_k_pos: float = method_option(2.0, "VESPO exponent for positive advantages")
    vespo_k_neg: float = method_option(3.0, "VESPO exponent for negative advantages")
    vespo_lambda_pos: float = method_option(3.0, "VESPO decay for positive advantages")
    vespo_lambda_neg: float = method_option(2.0, "VESPO decay for negative advantages")
    importance_sampling_level: str = method_option(
        "token", "One ratio per token, or per completion (GSPO)", choices=("token", "sequence")
    )
    use_bias_correction_kl: bool = method_option(True, "Weight the KL term by the importance ratio")
    ds3_gather_for_generation: bool = method_option(
        True, "Under ZeRO-3, all-gather the whole model for generation"
    )
    mask_truncated_completions: bool = method_option(
        False, "Exclude truncated completions from the loss"
    )
    off_policy_mask_threshold: float | None = method_option(
        None, "Mask negative-advantage completions whose KL exceeds this"
    )
    top_entropy_quantile: float = method_option(1.0, "Fraction of highest-entropy tokens to train")
    log_completions: bool = option(
        False, "Print the samples that go to completions.jsonl", mutable=True
    )
    num_completions_to_print: int | None = option(
        None, "Maximum samples printed per logged step", mutable=True
    )
    log_unique_prompts: bool = option(False, "Log one sample per prompt")

    @property
    def has_reference(self) -> bool:
        return self.beta != 0

    @property
    def generation(self) -> GenerateOptions:
        given = GenerateOptions(**self.generation_kwargs or {})
        if given.do_sample is False or given.changed("max_length", "num_return_sequences"):
            raise InputError(
                "generation_kwargs may not turn off do_sample, or set max_length or "
                "num_return_sequences. Use max_completion_length and num_generations."
            )
        return given

    def finalize(self) -> None:
        super().finalize()
        if self.max_completion_length is None and self.generation.max_new_tokens is None:
            raise InputError(
                "max_completion_length is null, but memory is planned for the longest completion. "
                "Give a number."
            )

    def ignored_options(self) -> dict[str, str]:
        reasons = super().ignored_options() | self.generation.ignored_options()
        reason = "this loss_type does not use it"
        for loss in ("sapo", "vespo"):
            reasons |= self.unused_if(self.loss_type != loss, reason, loss)
        is_unclipped = self.loss_type in ("sapo", "vespo", "cispo")
        reasons |= self.unused_if(is_unclipped, reason, "epsilon", "delta")
        if self.loss_type == "cispo":
            reasons.pop("epsilon_high", None)
        normalizes = self.multi_objective_aggregation == "normalize_then_sum"
        return (
            reasons
            | self.unused_if(self.loss_type == "vespo", reason, "importance_sampling_level")
            | self.unused_if(normalizes, "normalize_then_sum does its own scaling", "scale_rewards")
            | self.unused_if(not self.shuffle_dataset, "the data is not shuffled", "data_seed")
            | self.unused_if(not self.log_completions, "log_completions is off", "num_completions")
        )

    def for_engine(self) -> dict[str, Any]:
        order = {} if self.shuffle_dataset else {"train_sampling_strategy": "sequential"}
        return super().for_engine() | order

    def completion_limit(self) -> tuple[str, int]:
        return "max_completion_length", self.for_method()["max_completion_length"] or 512

    def for_method(self) -> dict[str, Any]:
        options = super().for_method()
        for name in ("seed", "per_device_train_batch_size", "gradient_accumulation_steps"):
            options[name] = getattr(self, name)
        if isinstance(self.scale_rewards, bool):
            options["scale_rewards"] = "group" if self.scale_rewards else "none"
        given = self.generation.to_dict()
        given["max_completion_length"] = given["max_new_tokens"]
        return options | {name: given[name] for name in options if given.get(name) is not None}


@config_class(group="GRPO")
class GRPOCommand(GRPOConfig, ScriptOptions):
    """Reinforcement learning with GRPO, from reward functions or models."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GRPO | unsupported.SCRIPT
    COMMON: ClassVar[str] = (
        f"{ScriptOptions.COMMON} reward_funcs num_generations max_completion_length beta"
    )
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--model_name_or_path Qwen/Qwen3-0.6B --dataset_name questions.jsonl --output_dir out "
        "--reward_funcs accuracy_reward --num_generations 8",
    )

    reward_funcs: list[str] | None = option(
        None, "Built-in reward names, dotted import paths or reward models", metavar="REWARDS"
    )
    reward_model_name_or_path: str | None = option(
        None, "Reward model, ordered before reward_funcs"
    )

    def for_plan(self, batch_ranks: int) -> dict[str, Any]:
        names = [*(self.reward_funcs or []), *["model"] * bool(self.reward_model_name_or_path)]
        return self.for_method() | {"batch_ranks": batch_ranks, "reward_names": names or ["reward"]}
