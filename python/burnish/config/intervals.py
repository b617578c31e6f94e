"""The options of periodic work: logging, evaluation and checkpoints."""

from typing import Literal

from burnish.config.base import Options
from burnish.config.declaration import alias, config_class, option, train_option

IntervalStrategy = Literal["no", "steps", "epoch"]


@config_class(group="Logging")
class LoggingOptions(Options):
    """Console output, experiment trackers and profiling."""

    logging_strategy: IntervalStrategy = train_option("steps", "When to log")
    logging_steps: float = train_option(10, "Steps between logs; below 1, a fraction of the run")
    logging_first_step: bool = train_option(False, "Also log the first step")
    report_to: list[str] | str | None = option(
        "none",
        "Experiment trackers",
        choices=("none", "tensorboard", "wandb", "mlflow", "all"),
        mutable=True,
    )
    logging_dir: str | None = option(
        None, "TensorBoard folder; by default output_dir/runs", mutable=True
    )
    run_name: str | None = option(None, "Run name in wandb and mlflow", mutable=True)
    project: str = option("huggingface", "wandb project, unless WANDB_PROJECT is set", mutable=True)
    disable_tqdm: bool | None = option(None, "Print lines instead of a progress bar", mutable=True)
    profile: bool = option(False, "Write a Perfetto trace of a few steps", mutable=True)

    @property
    def trackers(self) -> list[str]:
        """The names in report_to."""
        given = [self.report_to] if isinstance(self.report_to, str) else self.report_to or []
        names = [name.strip().lower() for names in given for name in names.split(",")]
        return [name for name in dict.fromkeys(names) if name not in ("none", "null", "", "[]")]

    def ignored_options(self) -> dict[str, str]:
        reasons = super().ignored_options()
        for name, trackers in (
            ("logging_dir", ["tensorboard"]),
            ("run_name", ["mlflow", "wandb"]),
            ("project", ["wandb"]),
        ):
            is_unused = {"all", *trackers}.isdisjoint(self.trackers)
            reasons |= self.unused_if(is_unused, f"report_to has no {' or '.join(trackers)}", name)
        return reasons


@config_class(group="Validation")
class ValidationOptions(Options):
    """Evaluation during training, the best model and early stopping."""

    eval_strategy: IntervalStrategy = train_option(
        "no", "When to evaluate; naming evaluation data turns it on"
    )
    evaluation_strategy: IntervalStrategy | None = alias("eval_strategy")
    eval_steps: float | None = train_option(
        None, "Steps between evaluations; by default logging_steps"
    )
    eval_delay: float = train_option(0, "Steps or epochs before the first evaluation")
    eval_on_start: bool = train_option(False, "Evaluate before the first step")
    load_best_model_at_end: bool = train_option(False, "Use the best checkpoint as the final model")
    metric_for_best_model: str | None = train_option(
        None, "Metric that ranks checkpoints; by default loss", metavar="METRIC"
    )
    greater_is_better: bool | None = train_option(
        None, "Maximize metric_for_best_model; on unless it is a loss"
    )
    early_stopping_patience: int = train_option(
        0, "Stop after this many evaluations without improvement; 0 disables"
    )
    early_stopping_threshold: float = train_option(0.0, "Minimum gain that counts as improvement")

    def ignored_options(self) -> dict[str, str]:
        never_stops = not self.early_stopping_patience
        return (
            super().ignored_options()
            | self.unused_if(never_stops, "early_stopping_patience is 0", "early_stopping_thresh")
            | self.unused_if(self.eval_strategy == "no", "eval_strategy is no", "eval_delay")
        )


@config_class(group="Checkpoints")
class CheckpointOptions(Options):
    """Saving and resuming."""

    resume_from_checkpoint: bool | str | None = train_option(
        None,
        "Checkpoint folder, true for the latest, or auto to also start fresh if there is none",
        metavar="DIR",
    )
    ignore_data_skip: bool = train_option(False, "Resume even if the data has changed")
    save_strategy: Literal["no", "steps", "epoch", "best"] = train_option(
        "steps", "When to save a checkpoint"
    )
    save_steps: float = train_option(500, "Steps between saves; below 1, a fraction of the run")
    save_minutes: float = train_option(0, "Also save after this many minutes; 0 disables")
    save_total_limit: int | None = train_option(None, "Checkpoints to keep; by default all")
    save_only_model: bool = train_option(False, "Omit optimizer state, which prevents resuming")
    async_save: bool = train_option(True, "Write checkpoints in the background")
    checkpoint_quantization: Literal["none", "int8", "int4"] = train_option(
        "none", "Quantize checkpoints, which makes resuming approximate"
    )
    max_shard_size: str = train_option("5GB", "Maximum size of a safetensors shard")
