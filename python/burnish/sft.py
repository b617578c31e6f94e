"""Supervised fine-tuning."""

from collections.abc import Callable, Mapping
from typing import Any

from burnish._native import engine
from burnish.errors import InputError
from burnish.examples import Examples, Split
from burnish.options.training import SFTConfig
from burnish.tokenizer import configure
from burnish.trainer import Trainer, refuse_unsupported

ARGUMENTS = ("train_dataset", "eval_dataset", "processing_class", "peft_config", "formatting_func")


class SFTTrainer(Trainer):
    """Takes the arguments of TRL's SFTTrainer. A data set may also be a list, a file or a name."""

    args: SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[..., Any] | None = None,
        **others: Any,
    ) -> None:
        refuse_unsupported(others, ARGUMENTS)
        args = SFTConfig() if args is None else args
        if not isinstance(args, SFTConfig):
            raise InputError(f"args must be a burnish.SFTConfig, but is a {type(args)}.")
        if train_dataset is None:
            raise InputError("SFTTrainer needs a train_dataset.")
        if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("eval_strategy and eval_on_start need an eval_dataset.")
        super().__init__(model, args, processing_class)
        configure(self.processing_class, args.chat_template_path, args.eos_token)
        if self.processing_class.pad_token is None:  # Unused here, but saved as TRL saves it.
            self.processing_class.pad_token = self.processing_class.eos_token
        self.formatting_func = formatting_func
        train = self._examples(train_dataset, training=True)
        held_out = None if eval_dataset is None else self._examples(eval_dataset, training=False)
        self._load(model, peft_config, list(train.encoded.stop_token_ids))
        self._train_data = train.for_model(self.model.native, "train")
        self._eval_data = held_out.for_model(self.model.native, "eval") if held_out else None

    def _examples(self, source: Any, training: bool) -> Examples:
        args = self.args
        if not training and isinstance(source, Mapping) and len(source) > 1:
            names = ", ".join(map(str, source))
            raise InputError(f"eval_dataset holds several data sets: {names}. Give one of them.")
        if not isinstance(source, Split):
            name = "train_dataset" if training else "eval_dataset"
            source = Split(source, "train" if training else "test", name=name)
        return Examples(
            source,
            self.processing_class,
            args,
            packing=args.packing if training or args.eval_packing is None else args.eval_packing,
            formatting_func=self.formatting_func,
            shuffle_seed=args.seed if training and args.shuffle_dataset else None,
        )

    def evaluate(
        self, eval_dataset: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """`eval_loss` and the other metrics, on `eval_dataset` or else the trainer's own."""
        data, model = self._eval_data, self.model.native
        if eval_dataset is not None:
            data = self._examples(eval_dataset, training=False).for_model(model, "eval")
        if data is None:
            raise InputError("evaluate needs an eval_dataset, given to it or to the trainer.")
        figures = engine.evaluate(model, data, self.args.micro_batch_tokens)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return metrics
