"""Supervised fine-tuning."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from burnish._native import engine
from burnish.config.training import SFTConfig
from burnish.console import note
from burnish.data.context_length import ContextLength
from burnish.data.sft_dataset import SftDataBuilder, finalize_eval_sets
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.models.auto import AutoModelForCausalLM
from burnish.output.resume import checkpoint_setting, checkpoints
from burnish.trainers.arguments import refuse_unsupported
from burnish.trainers.base import Trainer


class SFTTrainer(Trainer):
    """Takes the arguments of TRL's SFTTrainer. A data set may also be a list, a file or a name."""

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
        **others: Any,
    ) -> None:
        refuse_unsupported(others, "formatting_func")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self.formatting_func = self._snapshot.arguments["formatting_func"] = formatting_func
        self._preparer = SftDataBuilder(
            self._tokenizer, self.args, self._cache, formatting_func, self._viewer
        )
        with job.main_process_first() if self._cache and not formatting_func else nullcontext():
            self._train, held_out = self._preparer.training(train_dataset, self._batch_ranks)
            held_out = held_out if eval_dataset is None else self._preparer.eval_sets(eval_dataset)
        self._train.require_stop_token()
        self._most_id = max(
            e.dataset.statistics["most_id"] for e in (self._train, *held_out.values())
        )
        self._load(model, peft_config, self._train.stop_token_ids)
        self._context = ContextLength.of_models(self.model.native)
        self._train.fit(self._context)
        self._train.report("train")
        self._train_data = self._train.dataset
        self._eval_data = finalize_eval_sets(held_out, self._context, self._train)

    def _vocabulary_for(self, size: int) -> int:
        """A model of `size` tokens gains those added to its tokenizer, if they are used."""
        tokenizer = self._tokenizer
        asked = self.args.new_tokens or self.args.new_special_tokens
        used = tokenizer.first_added_id <= size <= self._most_id < tokenizer.size
        return max(size, tokenizer.size) if asked or used else size

    def _adjust(self, model: AutoModelForCausalLM, adapted: bool) -> list[int]:
        size, words = model.native.vocab_size, self.args.new_tokens or []
        words = [*words, *(self.args.new_special_tokens or [])]
        ids = self._tokenizer.loaded.convert_tokens_to_ids(words) if words and adapted else []
        wanted = self._vocabulary_for(size)
        if model.native.has_adapter and (
            wanted > size or not all(map(model.native.is_token_trainable, ids))
        ):
            raise InputError(
                "the tokenizer has new tokens, which the model's adapter has no rows for. Fold "
                "it in with `burnish export` and train a new one, or leave the tokens out."
            )
        if wanted > size and self.args.freeze_language_model:
            raise InputError("new tokens need rows that train. Leave out freeze_language_model.")
        if wanted > size:
            model.resize_token_embeddings(wanted, seed=self.args.seed, exact=not adapted)
            note(f"the embeddings grew from {size:,} to {wanted:,} tokens.")
        return ids

    def _start(self, options: str, files: Mapping[str, bytes]) -> engine.Trainer:
        data = self._train_data
        if self._train.packing_length and (resume := json.loads(options)["resume_from_checkpoint"]):
            found = checkpoints(self.args, resume)
            saved = {
                checkpoint_setting(path, "fixed", "the data's fingerprint") for path in found
            } - {None}
            if saved and data.fingerprint not in saved:
                # A run that began on rows of plain best fit goes on with them.
                plain = self._train.build(tighten=False)
                data = plain if plain.fingerprint in saved else data
        return engine.Trainer(self.model.native, data, self._eval_data, options, files)

    def _evaluate(self, eval_dataset: Any) -> dict[str, float]:
        data, model = self._eval_data, self.model.native
        if eval_dataset is not None:
            data = finalize_eval_sets(
                self._preparer.eval_sets(eval_dataset), self._context, self._train
            )
        return engine.evaluate(model, data, self.args.micro_batch_tokens)
