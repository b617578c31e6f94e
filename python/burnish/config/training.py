"""The options of the Python API's trainers."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption, Options, option
from burnish.config.data import DataOptions
from burnish.config.parallel import ParallelOptions
from burnish.config.quantization import QuantizationOptions
from burnish.errors import InputError

CHECKPOINT_PREFIX = "checkpoint-"

Interval = Literal["no", "steps", "epoch"]
SaveInterval = Literal["no", "steps", "epoch", "best"]
Optimizer = Literal[
    "adamw_torch_fused", "adamw_torch", "paged_adamw_32bit",
    "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit",
    "muon",
]  # fmt: skip
PackingStrategy = Literal["bfd", "bfd_split", "wrapped", "fill", "bfd-requeue"]
DType = Literal["float32", "bfloat16", "float16", "auto"]


@dataclass(init=False)
class LoopOptions(Options):
    """The options that the engine's training loop takes under the same names."""

    output_dir: str | None = option(None, "folder for results; trainer_output if not given")
    overwrite_output_dir: bool = option(False, "replace a model or checkpoints there")
    resume_from_checkpoint: bool | str | None = option(
        None, "a folder; true is the newest, and auto that or none"
    )
    ignore_data_skip: bool = option(False, "resume although the data has changed")
    per_device_train_batch_size: int = option(8, "rows in a batch")
    gradient_accumulation_steps: int = option(1, "batches in an update")
    num_train_epochs: float = option(3.0, "passes over the data")
    max_steps: int = option(-1, "updates in all; overrides num_train_epochs")
    learning_rate: float = option(2e-5, "the schedule's peak")
    lr_scheduler_type: str = option("linear", "a schedule of transformers, such as cosine")
    lr_scheduler_kwargs: dict[str, Any] | None = option(None, "the schedule's own settings")
    warmup_steps: float = option(0, "updates of warm-up; below 1, a share of all")
    optim: Optimizer = option("adamw_torch_fused", "AdamW, in fp32 or 8 bits, or Muon")
    optim_args: str | None = option(None, "Muon's settings, as name=value,name=value")
    weight_decay: float = option(0.0, "decoupled decay; spares biases and norms")
    adam_beta1: float = option(0.9, "decay of AdamW's first moment")
    adam_beta2: float = option(0.999, "decay of AdamW's second moment")
    adam_epsilon: float = option(1e-8, "added to AdamW's denominator")
    max_grad_norm: float = option(1.0, "clip gradients to this norm; 0 is off")
    loraplus_lr_ratio: float = option(1.0, "LoRA+: B learns so many times as fast as A")
    loraplus_lr_embedding: float = option(1e-6, "under LoRA+, the rate of the embedding's adapter")
    router_aux_loss_coef: float | None = option(
        None, "weight of the loss that evens the experts' load; by default the model's"
    )
    router_bias_update_rate: float | None = option(
        None, "step of the routers' balancing bias; 0.001 from scratch, else 0"
    )
    seed: int = option(42, "seeds row order, dropout and new adapters")
    data_seed: int | None = option(None, "seeds row order instead of seed")
    train_sampling_strategy: Literal["random", "sequential", "group_by_length"] = option(
        "random", "order of rows"
    )
    dataloader_drop_last: bool = option(False, "leave out each epoch's short last batch")
    logging_strategy: Interval = option("steps", "when to log")
    logging_steps: float = option(10, "updates between logs; below 1, a share of all")
    logging_first_step: bool = option(False, "also log the first update")
    eval_strategy: Interval = option("no", "when to evaluate; epoch if held-out data is named")
    eval_steps: float | None = option(None, "updates between evaluations, or logging_steps")
    eval_delay: float = option(0, "updates or epochs before the first evaluation")
    eval_on_start: bool = option(False, "evaluate before the first update")
    save_strategy: SaveInterval = option("steps", "when to save a checkpoint")
    save_steps: float = option(500, "updates between checkpoints; below 1, a share of all")
    save_minutes: float = option(0, "also save once this long has passed; 0 is off")
    save_total_limit: int | None = option(None, "checkpoints to keep")
    save_only_model: bool = option(False, "smaller checkpoints that cannot be resumed")
    async_save: bool = option(True, "write checkpoints while training goes on")
    checkpoint_quantization: Literal["none", "int8", "int4"] = option(
        "none", "smaller checkpoints that resume nearly"
    )
    max_shard_size: str = option("5GB", "larger sets of tensors are split over several files")
    load_best_model_at_end: bool = option(False, "the final model is the best evaluated one")
    metric_for_best_model: str | None = option(None, "what makes it the best; loss if not given")
    greater_is_better: bool | None = option(None, "by default, unless that metric is a loss")
    early_stopping_patience: int = option(0, "stop after so many evaluations with no new best")
    early_stopping_threshold: float = option(0.0, "a smaller gain does not count for that")
    grad_accum_dtype: Literal["fp32", "bf16"] = option("fp32", "type that gradients are summed in")
    fp8: Literal["none", "e4m3", "hybrid"] = option(
        "none", "FP8 linear layers; hybrid has e5m2 gradients"
    )
    fp8_recipe: Literal["tensorwise", "blockwise"] = option("tensorwise", "what shares a scale")
    loss_scale: float = option(0, "fp16's loss scale; 0 finds it as the run goes")
    initial_scale_power: int = option(16, "the scale starts at 2 to this power")
    loss_scale_window: int = option(1000, "updates with no overflow that double the scale")
    min_loss_scale: float = option(1.0, "an overflow at this scale ends the run")
    memory_mode: Literal["auto", "fast", "lean"] = option(
        "auto", "recompute as needed, never, or always and in narrow types"
    )
    max_memory: str | None = option(None, "plan for no more than this, such as 8GB")
    offload_optimizer: Literal["none", "cpu", "disk"] = option("none", "where moments are kept")
    offload_folder: str | None = option(None, "the folder for disk; output_dir if not given")
    gradient_checkpointing: bool | None = option(
        None, "recompute all or nothing, whatever the mode"
    )
    micro_batch_tokens: int = option(0, "tokens computed at once; 0 suits the machine")
    cache_vision_outputs: bool = option(True, "keep a frozen tower's outputs on disk for the run")


@dataclass(init=False)
class TrainingConfig(QuantizationOptions, ParallelOptions, DataOptions, LoopOptions):
    """What every training method shares."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.TRAINING
    ALIASES: ClassVar[dict[str, str]] = {
        "activation_checkpointing": "gradient_checkpointing",
        "evaluation_strategy": "eval_strategy",
        "torch_dtype": "dtype",
        "warmup_ratio": "warmup_steps",
    }

    tokenizer_name_or_path: str | None = option(None, "the tokenizer, if not the model's own")
    pad_token: str | None = option(None, "the saved tokenizer's padding token")
    bf16: bool | None = option(True, "compute in bf16 on fp32 master weights; false is all fp32")
    fp16: bool = option(False, "compute in fp16 instead, with a loss scale")
    dtype: DType | None = option("float32", "type to save in, if it keeps the trained change")
    qat: Literal["none", "int8", "int4"] = option(
        "none", "train with weights rounded as for export"
    )
    qat_group_size: int | None = option(None, "columns to a scale; by default the export's")
    qat_activations: bool = option(False, "round the inputs of those matrices to int8 too")
    freeze_vision_tower: bool = option(False, "train nothing in the vision tower")
    freeze_projector: bool = option(False, "nor in what joins it to the language model")
    freeze_language_model: bool = option(False, "nor in the language model")
    deepspeed: dict[str, Any] | str | None = option(None, "a DeepSpeed config, or its file")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")
    use_cpu: bool = option(False, "the same as device cpu")
    model_init_kwargs: dict[str, Any] | None = option(
        None, "keywords of from_pretrained, as in TRL"
    )
    profile: bool = option(False, "write a trace of a few updates, which Perfetto opens")
    disable_tqdm: bool | None = option(None, "print plain lines instead of a progress bar")
    report_to: list[str] | None = option("none", "tensorboard, wandb, mlflow, or all")
    logging_dir: str | None = option(None, "TensorBoard's folder; runs in output_dir if not given")
    run_name: str | None = option(None, "the run's name in wandb and mlflow")
    project: str = option("huggingface", "wandb's project, unless WANDB_PROJECT is set")

    def __init__(self, output_dir: str | Path | None = None, **given: Any) -> None:
        super().__init__(output_dir=output_dir or "trainer_output", **given)
        self.finalize()

    def finalize(self) -> None:
        super().finalize()
        if self.fp16 and "bf16" not in vars(self):
            self.bf16 = False
        if self.holds_out and "eval_strategy" not in vars(self):
            self.eval_strategy = "epoch" if self.eval_steps is None else "steps"
        self.require_switch("qat", "qat_")

    @property
    def holds_out(self) -> bool:
        """Whether the options name evaluation data."""
        return bool(self.changed("test_split_size", "eval_dataset"))

    @property
    def tracks_best_model(self) -> bool:
        asks = self.changed("load_best", "metric_for_best", "early_stopping_p")
        return bool(asks) or self.save_strategy == "best"

    def require_switch(self, switch: str, *prefixes: str) -> None:
        """Refuses a feature's settings if its switch is not given at all, as it was forgotten."""
        given = [name for name, value in vars(self).items() if value and name.startswith(prefixes)]
        if given and switch not in vars(self):
            raise InputError(
                f"{', '.join(given)} would have no effect without {switch}. Set {switch}, or turn "
                "it off explicitly to train without it."
            )

    @property
    def compute_dtype(self) -> str:
        if self.fp16 and vars(self).get("bf16"):
            raise InputError("bf16 and fp16 are both true. Keep one.")
        return "float16" if self.fp16 else "float32" if self.bf16 is False else "bfloat16"

    @property
    def qat_settings(self) -> tuple[int, int, bool]:
        """Of quantisation-aware training: bits, group size, and whether activations are rounded."""
        if self.qat_group_size is not None and self.qat_group_size < 1:
            raise InputError("qat_group_size must be 1 or more.")
        if self.qat == "none":
            return 0, 0, False
        return int(self.qat[3:]), self.qat_group_size or 0, self.qat_activations

    @property
    def trackers(self) -> list[str]:
        """The names in report_to."""
        given = [self.report_to] if isinstance(self.report_to, str) else self.report_to or []
        names = [name.strip().lower() for names in given for name in names.split(",")]
        return [name for name in dict.fromkeys(names) if name not in ("none", "null", "", "[]")]

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        for name, users in (
            ("logging_dir", {"tensorboard"}),
            ("run_name", {"wandb", "mlflow"}),
            ("project", {"wandb"}),
        ):
            used = set(self.trackers) & {"all", *users}
            idle |= self.unless(used, f"report_to has no {' or '.join(sorted(users))}", name)
        patient = self.early_stopping_patience
        idle |= self.unless(patient, "early_stopping_patience is 0", "early_stopping_threshold")
        if self.train_sampling_strategy == "group_by_length":
            idle["train_sampling_strategy"] = self.COMPAT_OPTIONS["group_by_length"].reason
        idle |= self.unless(self.eval_strategy != "no", "eval_strategy is no", "eval_delay")
        for name in ("eval", "save", "logging"):
            when = getattr(self, f"{name}_strategy")
            idle |= self.unless(when == "steps", f"{name}_strategy is {when}", f"{name}_steps")
        if self.eval_strategy == "steps" and self.eval_steps is None:
            idle.pop("logging_steps", None)  # It stands in for eval_steps.
        why = "the constant schedule has no warm-up, unlike constant_with_warmup"
        idle |= self.unless(self.lr_scheduler_type != "constant", why, "warmup_steps")
        scale = ("loss_scale", "initial_scale_power", "min_loss_scale")
        idle |= self.unless(not self.loss_scale, "loss_scale is fixed", "loss_scale_", scale[1])
        idle |= self.unless(self.fp16, "fp16 is off", *scale)
        idle |= self.unless(self.fp8 != "none", "fp8 is none", "fp8_recipe")
        idle |= self.unless(self.qat != "none", "qat is none", "qat_")
        why = "loraplus_lr_ratio is 1"
        idle |= self.unless(self.loraplus_lr_ratio != 1, why, "loraplus_lr_embedding")
        on_disk = self.offload_optimizer == "disk"
        idle |= self.unless(on_disk, "offload_optimizer is not disk", "offload_folder")
        idle |= self.unless(
            self.tracks_best_model, "no best checkpoint is asked for", "greater_is_better"
        )
        shuffles = self.train_sampling_strategy != "sequential"
        return idle | self.unless(shuffles, "rows are taken in order", "data_seed")

    def notices(self) -> list[str]:
        notices, given = super().notices(), vars(self)
        if self.optim.startswith("paged_"):
            notices.append("optim pages nothing here. offload_optimizer moves its state.")
        kept = {
            "grad_accum_dtype": self.grad_accum_dtype != "bf16",
            "optim": "8bit" not in self.optim,
        }
        wide = [f"{name} {given[name]}" for name in kept if kept[name] and name in given]
        if self.memory_mode == "lean" and wide:
            notices.append(f"memory_mode lean saves less with the given {' and '.join(wide)}.")
        return notices

    @property
    def per_rank_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    def rows_needed(self, batch_ranks: int) -> int:
        """By max_steps updates, with any that are held out. It is negative without max_steps."""
        rows = self.max_steps * self.per_rank_batch_size * batch_ranks
        held = self.test_split_size or 0
        return rows if rows < 0 else math.ceil(rows / (1 - held) if held < 1 else rows + held)

    @property
    def folder(self) -> str:
        return str(Path(self.output_dir or "trainer_output").expanduser())

    def for_engine(self) -> dict[str, Any]:
        options = {entry.name: getattr(self, entry.name) for entry in fields(LoopOptions)}
        if self.train_sampling_strategy == "group_by_length":
            options["train_sampling_strategy"] = "random"
        if self.optim != "muon":
            options["optim"] = "adamw_8bit" if self.optim.endswith("8bit") else "adamw_torch"
        for name in {"optim", "grad_accum_dtype"} - vars(self).keys():
            options[name] = None  # memory_mode then chooses.
        if self.offload_folder:
            options["offload_folder"] = str(Path(self.offload_folder).expanduser())
        pixels = self.processor_kwargs and json.dumps(
            self.processor_kwargs, sort_keys=True, default=str
        )
        return options | {"output_dir": self.folder, "processor_kwargs": pixels or None}

    def frozen_options(self) -> dict[str, Any]:
        """The options that a trainer reads once, when it is made."""
        live = {*self.for_engine(), "disable_tqdm", "log_completions", "num_completions_to_print"}
        live.remove("processor_kwargs")
        live |= {"report_to", "logging_dir", "run_name", "project", "profile"}
        return {name: value for name, value in self.to_dict().items() if name not in live}


@dataclass(init=False)
class ExampleOptions(DataOptions):
    """How rows become supervised examples."""

    max_length: int | None = option(None, "tokens kept of each example; by default all")
    truncation_mode: Literal["keep_start", "keep_end", "drop"] = option(
        "keep_start", "what becomes of a longer row"
    )
    dataset_text_field: str = option("text", "the column of plain text")
    completion_only_loss: bool | None = option(None, "skip prompts; on if rows have completions")
    assistant_only_loss: bool = option(False, "train on the assistant's turns only")
    split_turns: bool = option(False, "make each reply the end of an example of its own")
    chat_template_path: str | None = option(None, "a Jinja file, or a tokenizer to take it from")
    eos_token: str | None = option(None, "the token that ends a text or a turn")
    special_tokens_in_text: Literal["auto", "warn", "error", "escape", "allow"] = option(
        "auto", "what to do where a row spells a control token"
    )
    packing: bool = option(False, "fill each sequence with several examples")
    packing_length: int = option(1024, "tokens in a packed sequence, unless max_length is given")
    packing_strategy: PackingStrategy = option("bfd", "best fit, or end to end; see the data page")

    def finalize(self) -> None:
        super().finalize()
        best_fit = self.packing_strategy == "bfd"
        if self.packing and best_fit and self.max_length and self.truncation_mode == "keep_end":
            raise InputError(
                "truncation_mode is keep_end, but packing keeps the start of a long example. Set "
                "it to drop, or leave out max_length to keep all of it."
            )

    def idle(self) -> dict[str, str]:
        splits = self.packing and self.packing_strategy != "bfd"
        idle = super().idle() | self.unless(not splits, "long rows are split", "truncation_mode")
        idle |= self.unless(self.max_length, "there is no max_length", "truncation_mode")
        idle |= self.unless(not self.max_length, "max_length takes its place", "packing_length")
        packs = self.packing or getattr(self, "eval_packing", None)
        return idle | self.unless(packs, "packing is off", "packing_strategy", "packing_length")


@dataclass(init=False)
class SFTConfig(ExampleOptions, TrainingConfig):
    """Supervised fine-tuning, with TRL's names, meanings and defaults."""

    ALIASES: ClassVar[dict[str, str]] = TrainingConfig.ALIASES | {"max_seq_length": "max_length"}

    eval_packing: bool | None = option(None, "pack evaluation data; follows packing")
    shuffle_dataset: bool = option(False, "shuffle examples once, before packing")
    new_tokens: list[str] | None = option(None, "words to add to the tokenizer and the model")
    new_special_tokens: list[str] | None = option(None, "the same for control tokens")
    loss_type: Literal["nll", "dft", "chunked_nll"] = option("nll", "dft weights by probability")
    label_smoothing_factor: float = option(0.0, "share of the target spread over all tokens")
    mtp_loss_scaling_factor: float = option(0.0, "weight of multi-token prediction, such as 0.1")

    def for_engine(self) -> dict[str, Any]:
        return super().for_engine() | {
            "loss_type": self.loss_type.removeprefix("chunked_"),
            "label_smoothing_factor": self.label_smoothing_factor,
            "mtp_loss_scaling_factor": self.mtp_loss_scaling_factor,
        }


@dataclass(init=False)
class PretrainConfig(SFTConfig):
    """Pre-training: SFT on every token, in rows that are filled to the last one."""

    ALIASES: ClassVar[dict[str, str]] = SFTConfig.ALIASES | {
        "block_size": "max_length",
        "tokenizer_name": "tokenizer_name_or_path",
    }

    from_scratch: bool | None = option(None, "draw new weights; by default, if there are none")
    config_overrides: dict[str, Any] | None = option(None, "changes to a new model's config")
    learning_rate: float = option(5e-5, "the schedule's peak")
    completion_only_loss: bool | None = option(False, "skip prompts")
    packing: bool = option(True, "fill each sequence with several documents")
    packing_strategy: PackingStrategy = option("fill", "wrapped lets documents see each other")
    mix_unit: Literal["rows", "tokens"] = option(
        "tokens", "what the sources' weights are shares of"
    )
