"""The options of DPO, KTO, GRPO and GKD. The engine checks their ranges."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption, option
from burnish.config.inference import GenerateOptions
from burnish.config.training import TrainingConfig
from burnish.errors import InputError


@dataclass(init=False)
class MethodConfig(TrainingConfig):
    """What the methods that learn from a prompt's answers share."""

    NAME: ClassVar[str]
    # A subclass's other options go to the engine's method.
    FRONT: ClassVar[str] = "max_length"

    chat_template_path: str | None = option(None, "a Jinja file, or a tokenizer to take it from")
    eos_token: str | None = option(None, "the token that ends a text or a turn")
    special_tokens_in_text: Literal["auto", "warn", "error", "escape", "allow"] = option(
        "auto", "what to do where a row spells a control token"
    )

    def finalize(self) -> None:
        super().finalize()
        if self.mix_unit != "rows":
            raise InputError(
                f"mix_unit is {self.mix_unit}, but {self.NAME} mixes sources by rows. Leave it "
                "out, and give the weights as shares of rows."
            )

    def idle(self) -> dict[str, str]:
        why = "this method holds its rows in memory"
        return super().idle() | self.unless(False, why, "dataset_cache")

    def for_method(self) -> dict[str, Any]:
        kind = next(k for k in type(self).__mro__ if "NAME" in vars(k))  # Not a command's class.
        others = {*MethodConfig.option_types(), *self.FRONT.split()}
        return {f.name: getattr(self, f.name) for f in fields(kind) if f.name not in others}

    def frozen_options(self) -> dict[str, Any]:
        return super().frozen_options() | self.for_method()


@dataclass(init=False)
class ReferenceModelConfig(MethodConfig):
    learning_rate: float = option(1e-6, "the schedule's peak")
    beta: float = option(0.1, "how closely the model is held to the reference")
    disable_dropout: bool = option(True, "turn off dropout, the adapter's too")
    sync_ref_model: bool = option(False, "move the reference towards the model now and then")
    ref_model_mixup_alpha: float = option(0.6, "the model's share in each such move")
    ref_model_sync_steps: int = option(512, "updates between such moves")

    @property
    def has_reference(self) -> bool:
        return True

    def finalize(self) -> None:
        super().finalize()
        self.require_switch("sync_ref_model", "ref_model_mixup", "ref_model_sync")

    def idle(self) -> dict[str, str]:
        moves = ("ref_model_mixup", "ref_model_sync")
        return (
            super().idle()
            | self.unless(self.sync_ref_model, "sync_ref_model is off", *moves)
            | self.unless(self.has_reference, "there is no reference", "sync_ref", "use_bias")
        )


@dataclass(init=False)
class DPOConfig(ReferenceModelConfig):
    """Direct preference optimisation, with TRL's names, meanings and defaults."""

    NAME = "dpo"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE

    max_length: int | None = option(None, "tokens kept of a prompt and one answer; by default all")
    loss_type: list[str] = option("sigmoid", "one loss, or several to add up")
    loss_weights: list[float] | None = option(None, "one for each loss; 1 if not given")
    label_smoothing: float = option(0.0, "share of pairs taken to be the wrong way round")
    f_divergence_type: str = option("reverse_kl", "or forward_kl, js_divergence, alpha_divergence")
    f_alpha_divergence_coef: float = option(0.5, "the alpha of alpha_divergence")
    ld_alpha: float | None = option(None, "weight of tokens past the shorter answer's length")
    use_weighting: bool = option(False, "weight each pair by how likely the model finds it")
    discopop_tau: float = option(0.05, "temperature of discopop's blend")
    simpo_gamma: float = option(0.5, "the margin that simpo aims for")
    dpop_lambda: float = option(50.0, "dpop's penalty when the chosen answer gets less likely")

    def __init__(self, output_dir: Any = None, **given: Any) -> None:
        super().__init__(output_dir, **{"loss_type": ["sigmoid"], **given})

    @property
    def has_reference(self) -> bool:
        losses = set(self.loss_type) - {"sft"}
        return not losses or not losses <= {"simpo", "orpo"}

    def idle(self) -> dict[str, str]:
        idle, why = super().idle(), "this loss_type does not use it"
        smoothed = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo", "simpo"}
        for loss in ("discopop", "simpo", "dpop"):
            idle |= self.unless(loss in self.loss_type, why, loss)
        alpha = self.f_divergence_type == "alpha_divergence"
        idle |= self.unless(alpha, "f_divergence_type is not alpha_divergence", "f_alpha")
        return idle | self.unless(smoothed & set(self.loss_type), why, "label_smoothing")


@dataclass(init=False)
class KTOConfig(ReferenceModelConfig):
    """Kahneman-Tversky optimisation, with TRL's names, meanings and defaults."""

    NAME = "kto"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.PREFERENCE

    train_sampling_strategy: Literal["random", "sequential", "group_by_length"] = option(
        "sequential", "order of rows, which are first shuffled once by seed"
    )
    max_length: int | None = option(None, "tokens kept of each example; by default all")
    loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "the second has no KL term")
    desirable_weight: float = option(1.0, "weight of rows labelled true")
    undesirable_weight: float = option(1.0, "weight of rows labelled false")


@dataclass(init=False)
class GRPOConfig(ReferenceModelConfig):
    """Group relative policy optimisation, with TRL's names, meanings and defaults."""

    NAME = "grpo"
    FRONT = """shuffle_dataset generation_kwargs chat_template_kwargs log_completions
        num_completions_to_print log_unique_prompts"""
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GRPO

    per_device_train_batch_size: int = option(8, "completions in a batch")
    beta: float = option(0.0, "weight of the KL term; 0 needs no reference")
    disable_dropout: bool = option(False, "turn off dropout, the adapter's too")
    shuffle_dataset: bool | None = option(True, "take prompts in random order")
    chat_template_kwargs: dict[str, Any] | None = option(None, "variables for the chat template")
    num_generations: int | None = option(8, "completions of each prompt")
    num_generations_eval: int | None = option(None, "the same in evaluation, if it differs")
    max_completion_length: int | None = option(512, "most tokens in a completion")
    steps_per_generation: int | None = option(None, "batches sampled at once; by default an update")
    generation_batch_size: int | None = option(None, "the same, counted in completions")
    num_iterations: int = option(1, "times that each completion is trained on")
    temperature: float = option(1.0, "of sampling, and of the log-probabilities")
    top_k: int | None = option(0, "sample among this many tokens; 0 is off")
    top_p: float = option(1.0, "sample among tokens that hold this share")
    min_p: float | None = option(None, "skip tokens below this share of the best")
    repetition_penalty: float = option(1.0, "above 1 discourages tokens already seen")
    generation_kwargs: dict[str, Any] | None = option(None, "stop_strings, eos_token_id and so on")
    reward_weights: list[float] | None = option(None, "one for each reward; 1 if not given")
    multi_objective_aggregation: str = option("sum_then_normalize", "or normalize_then_sum")
    scale_rewards: Literal["group", "batch", "none"] | bool = option(
        "group", "whose deviation divides the advantages"
    )
    loss_type: str = option("dapo", "or grpo, bnpo, dr_grpo, luspo, cispo, sapo, vespo")
    epsilon: float = option(0.2, "the ratio is clipped this far from 1")
    epsilon_high: float | None = option(None, "the same above 1; for cispo a cap, by default 5")
    delta: float | None = option(None, "a cap on the unclipped ratio")
    sapo_temperature_pos: float = option(1.0, "sapo's gate for positive advantages")
    sapo_temperature_neg: float = option(1.05, "the same for negative ones")
    vespo_k_pos: float = option(2.0, "vespo's power for positive advantages")
    vespo_k_neg: float = option(3.0, "the same for negative ones")
    vespo_lambda_pos: float = option(3.0, "vespo's decay for positive advantages")
    vespo_lambda_neg: float = option(2.0, "the same for negative ones")
    importance_sampling_level: str = option("token", "or sequence: one ratio for a completion")
    use_bias_correction_kl: bool = option(True, "weight the KL term by the ratio")
    ds3_gather_for_generation: bool = option(True, "under ZeRO 3, gather the model to generate")
    mask_truncated_completions: bool = option(False, "skip completions that never stopped")
    off_policy_mask_threshold: float | None = option(None, "skip bad completions past this KL")
    top_entropy_quantile: float = option(1.0, "train this share of tokens, the least certain")
    log_completions: bool = option(False, "print the samples that go to completions.jsonl")
    num_completions_to_print: int | None = option(None, "most samples printed at a logged step")
    log_unique_prompts: bool = option(False, "keep one sample of each prompt")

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

    def idle(self) -> dict[str, str]:
        idle, why = super().idle() | self.generation.idle(), "this loss_type does not use it"
        for loss in ("sapo", "vespo"):
            idle |= self.unless(self.loss_type == loss, why, loss)
        clips = self.loss_type not in ("sapo", "vespo", "cispo")
        idle |= self.unless(clips, why, "epsilon", "delta")
        if self.loss_type == "cispo":
            idle.pop("epsilon_high", None)
        idle |= self.unless(self.loss_type != "vespo", why, "importance_sampling_level")
        scales = self.multi_objective_aggregation != "normalize_then_sum"
        idle |= self.unless(scales, "normalize_then_sum does its own scaling", "scale_rewards")
        idle |= self.unless(self.shuffle_dataset, "rows are taken in order", "data_seed")
        return idle | self.unless(self.log_completions, "log_completions is off", "num_completions")

    def for_engine(self) -> dict[str, Any]:
        order = {} if self.shuffle_dataset else {"train_sampling_strategy": "sequential"}
        return super().for_engine() | order

    def for_method(self) -> dict[str, Any]:
        options = super().for_method()
        for name in ("seed", "per_device_train_batch_size", "gradient_accumulation_steps"):
            options[name] = getattr(self, name)
        if isinstance(self.scale_rewards, bool):
            options["scale_rewards"] = "group" if self.scale_rewards else "none"
        given = self.generation.to_dict()
        given["max_completion_length"] = given["max_new_tokens"]
        return options | {name: given[name] for name in options if given.get(name) is not None}


@dataclass(init=False)
class GKDConfig(MethodConfig):
    """Generalised knowledge distillation, with TRL's names, meanings and defaults."""

    NAME = "gkd"
    FRONT = "max_length teacher_model_name_or_path teacher_model_init_kwargs"
    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GKD

    teacher_model_name_or_path: str | None = option(None, "a model with the same tokenizer")
    teacher_model_init_kwargs: dict[str, Any] | None = option(None, "the teacher's revision")
    max_length: int | None = option(None, "tokens kept of an example's end; by default all")
    router_aux_loss_coef: float | None = option(None, "weight of the balancing loss; by default 0")
    beta: float = option(0.5, "0 is KL from the teacher, 1 from the student, 0.5 their JSD")
    lmbda: float = option(0.5, "share of updates on the student's own completions")
    seq_kd: bool = option(False, "other updates take the teacher's completions, not the data's")
    temperature: float = option(0.9, "of sampling only")
    max_new_tokens: int = option(128, "most tokens in a sampled completion")
    ds3_gather_for_generation: bool = option(True, "under ZeRO 3, gather the model to generate")
    disable_dropout: bool = option(True, "turn off dropout, the adapter's too")

    def idle(self) -> dict[str, str]:
        samples = self.lmbda or self.seq_kd
        return (
            super().idle()
            | self.unless(self.lmbda != 1, "lmbda is 1", "seq_kd")
            | self.unless(samples, "nothing is sampled", "temperature", "max_new_tokens")
        )

    def for_engine(self) -> dict[str, Any]:
        return super().for_engine() | {"router_aux_loss_coef": self.router_aux_loss_coef or 0.0}

    def for_method(self) -> dict[str, Any]:
        return super().for_method() | {"seed": self.seed}
