"""Supervised fine-tuning."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from burnish._native import engine
from burnish.config.sft import SFTConfig
from burnish.console import note
from burnish.data.context_length import ContextLength
from burnish.data.sft_dataset import SftDataBuilder, finalize_eval_sets
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.models.auto import AutoModelForCausalLM
from burnish.trainers.arguments import reject_unsupported
from burnish.trainers.base import Trainer


class SFTTrainer(Trainer):
    """Takes the arguments of TRL's SFTTrainer. A dataset may also be a list, a file or a name."""

    CONFIG = SFTConfig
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
        callbacks: Any = None,
        quantization_config: Any = None,
        **kwargs: Any,
    ) -> None:
        reject_unsupported(kwargs, "formatting_func")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self.formatting_func = self._guard.arguments["formatting_func"] = formatting_func
        self._data_builder = SftDataBuilder(
            self._tokenizer, self.args, self._cache, formatting_func, self._vision_processor
        )
        with job.main_process_first() if self._cache and not formatting_func else nullcontext():
            self._train, eval_sets = self._data_builder.training(train_dataset, self._batch_ranks)
            if eval_dataset is not None:
                eval_sets = self._data_builder.eval_sets(eval_dataset)
        self._train.require_stop_token()
        self._max_token_id = max(
            data.dataset.statistics["most_id"] for data in (self._train, *eval_sets.values())
        )
        self._load_model(model, peft_config, self._train.stop_token_ids)
        self._context = ContextLength.of_models(self.model.native)
        self._train.fit(self._context)
        self._train.report("train")
        self._train_data = self._train.dataset
        self._eval_data = finalize_eval_sets(eval_sets, self._context, self._train)

    def _required_vocab_size(self, size: int) -> int:
        """Grows `size` to cover the tokenizer's added tokens, if they are requested or used."""
        tokenizer = self._tokenizer
        requested = self.args.new_tokens or self.args.new_special_tokens
        used = tokenizer.first_added_id <= size <= self._max_token_id < tokenizer.size
        return max(size, tokenizer.size) if requested or used else size

    def _add_new_tokens(self, model: AutoModelForCausalLM, uses_adapter: bool) -> list[int]:
        size, tokens = model.native.vocab_size, self.args.new_tokens or []
        tokens = [*tokens, *(self.args.new_special_tokens or [])]
        ids = (
            self._tokenizer.loaded.convert_tokens_to_ids(tokens) if tokens and uses_adapter else []
        )
        required = self._required_vocab_size(size)
        if model.native.has_adapter and (
            required > size or not all(map(model.native.is_token_trainable, ids))
        ):
            raise InputError(
                "the tokenizer has new tokens, which the model's adapter has no rows for. Merge "
                "the adapter with `burnish export` and train a new one, or remove the tokens."
            )
        if required > size and self.args.freeze_language_model:
            raise InputError("new tokens need trainable embeddings. Remove freeze_language_model.")
        if required > size:
            model.resize_token_embeddings(required, seed=self.args.seed, exact=not uses_adapter)
            note(f"the embeddings were resized from {size:,} to {required:,} tokens.")
        return ids

    def _make_loop(self, options: str, files: Mapping[str, bytes]) -> engine.Trainer:
        return engine.Trainer(self.model.native, self._train_data, self._eval_data, options, files)

    def _evaluate(self, eval_dataset: Any) -> dict[str, float]:
        data, model = self._eval_data, self.model.native
        if eval_dataset is not None:
            data = finalize_eval_sets(
                self._data_builder.eval_sets(eval_dataset), self._context, self._train
            )
        return engine.evaluate(model, data, self.args.micro_batch_tokens)
