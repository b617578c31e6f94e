"""What DPO, KTO, GRPO and GKD share, and the two of them that learn from preferences."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from burnish._native import engine
from burnish.config.methods import DPOConfig, KTOConfig, MethodConfig, ReferenceModelConfig
from burnish.console import note, warn
from burnish.data import Rows
from burnish.data.context_length import ContextLength
from burnish.data.prompt_dataset import PromptData, encode_rows, read_eval, read_training
from burnish.data.settings import check_max_length
from burnish.data.tokenize import prompts
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.auto import AutoModelForCausalLM
from burnish.output import inputs
from burnish.tokenizer.auto import check_same_vocab
from burnish.trainers.arguments import find_source, refuse_unsupported
from burnish.trainers.base import Trainer


class MethodTrainer(Trainer):
    """A method calls `_read`, checks the rest of its input, calls `_load`, and then `_make`."""

    args: MethodConfig
    _reward_columns: frozenset[str] = frozenset()

    def _review(self, data: prompts.EncodedPrompts, training: bool) -> None:
        """May refuse the examples, or put them in another order."""

    @property
    def _max_length(self) -> int:
        return check_max_length(getattr(self.args, "max_length", None))

    def _encoded(self, rows: Rows, training: bool = False) -> prompts.EncodedPrompts:
        data = encode_rows(rows, self.args, self._tokenizer, self._viewer, self._reward_columns)
        self._review(data, training)
        return data

    def _held_out_examples(self, source: Any) -> PromptData:
        rows, labels, skipped = read_eval(source, self.args, self._encoded)
        return PromptData(self._encoded(rows), self.args, labels, skipped)

    def _read(self, train_dataset: Any, eval_dataset: Any, **more: Any) -> None:
        engine.check_method(self.args.NAME, json.dumps(self.args.for_method() | more))
        rows, held, skipped = read_training(
            train_dataset, self.args, self._encoded, self._batch_ranks
        )
        self._train = PromptData(self._encoded(rows, True), self.args, None, skipped)
        self._held_out = held and PromptData(self._encoded(held[0]), self.args, held[1])
        if eval_dataset is not None:
            self._held_out = self._held_out_examples(eval_dataset)

    def _loader(self, model: Any, source: ModelSource) -> Callable[[], engine.Model]:
        """Holds no reference to the trainer, as Python cannot free a cycle through the engine."""
        dtype, device, mesh = self._dtype, self.model.native.device, self._mesh
        rounding = self._rounding if source is self._source else (0, 0, False)

        def load() -> engine.Model:
            if not isinstance(model, AutoModelForCausalLM):
                fresh = AutoModelForCausalLM(source, dtype, device, mesh=mesh).native
                fresh.set_fake_quant(*rounding)
                return fresh
            if model.native.dtype != dtype:
                note(f"the object for {source.name} now computes in {dtype}, the type bf16 picks.")
            model.native.set_dtype(dtype)
            return model.native.on_mesh(mesh)

        return load

    def _second_model(
        self, second: Any, argument: str, model: Any, revision: Any = None
    ) -> ModelSource:
        if second is model and isinstance(model, AutoModelForCausalLM):
            raise InputError(f"{argument} is the model that is being trained. Load it again.")
        source = find_source(second, argument, revision)
        self._output.other_inputs += inputs.model_files(source)
        check_same_vocab(self._tokenizer.loaded, self._source.config, source, argument)
        return replace(source, allow_other_base=True) if self._source.allow_other_base else source

    def _make(self, options: dict[str, Any], second: Any = None, **parts: Any) -> None:
        """`second` is another model that has to read every row."""
        self._context = ContextLength.of_models(self.model.native, second)
        self._train.fit(self._context)
        if self._held_out:
            self._held_out.fit(self._context, self._train)
        self._method = engine.Method(
            self.args.NAME,
            self.model.native,
            self._train.dataset,
            self._held_out.for_engine() if self._held_out else None,
            json.dumps(self.args.for_method() | options),
            **{"load_reference": self._loader(None, self._source), **parts},
        )

    def _start(self, options: str, files: Mapping[str, bytes]) -> engine.Trainer:
        return engine.Trainer(self._method, options, files)

    def _evaluate(self, eval_dataset: Any) -> dict[str, float]:
        if eval_dataset is None:
            return self._measure(None)
        data = self._held_out_examples(eval_dataset)
        data.fit(self._context, self._train)
        return self._measure(data)

    def _measure(self, data: PromptData | None) -> dict[str, float]:
        return self._method.evaluate(
            data.for_engine() if data else None, self.args.micro_batch_tokens
        )


class PreferenceTrainer(MethodTrainer):
    args: ReferenceModelConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: ReferenceModelConfig | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: Any = None,
        quantization_config: Any = None,
        **others: Any,
    ) -> None:
        refuse_unsupported(others, "ref_model")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self._snapshot.arguments["ref_model"] = ref_model
        if ref_model is not None and not self.args.has_reference:
            warn("no effect from ref_model: this loss_type has no reference.")
            ref_model = None
        source = None if ref_model is None else self._second_model(ref_model, "ref_model", model)
        self._read(train_dataset, eval_dataset)
        self._load(model, peft_config, self._train.stop_token_ids)
        if source:
            load = self._loader(ref_model, source)
            first = [load()]  # Handed over, so that the engine can let it go.
            self._make(
                {},
                first[0],
                load_reference=lambda: first.pop() if first else load(),
                own_reference=True,
            )
        else:
            self._make({})


class DPOTrainer(PreferenceTrainer):
    """Takes the arguments of TRL's DPOTrainer. `ref_model` may also be a name or a folder."""

    CONFIG = DPOConfig


class KTOTrainer(PreferenceTrainer):
    """Takes the arguments of TRL's KTOTrainer. `ref_model` may also be a name or a folder."""

    CONFIG = KTOConfig

    def _review(self, data: prompts.EncodedPrompts, training: bool) -> None:
        if training:
            limit = self._max_length or np.inf
            kept = [example for example in data.examples if len(example.segments[0]) < limit]
            # Only these are shuffled, as in TRL. The engine drops the others, and names them.
            order = np.random.default_rng(abs(self.args.seed)).permutation(len(kept))
            others = [example for example in data.examples if len(example.segments[0]) >= limit]
            data.examples[:] = [kept[i] for i in order] + others
            good = sum(bool(example.label) for example in kept)
            data.notices.extend(self._imbalance(good, len(kept) - good))

    def _imbalance(self, good: int, bad: int) -> list[str]:
        """KTO's authors advise that desirable rows weigh 1 to 4/3 times as much as the others."""
        counts = f"the labels are unbalanced, with {good:,} desirable rows and {bad:,} undesirable"
        if not (good and bad):
            return [f"{counts}. Give rows of both kinds."]
        up, down = self.args.desirable_weight, self.args.undesirable_weight
        if good == bad or 0.99 * bad * down <= good * up <= 1.34 * bad * down:
            return []
        for_good, for_bad = bad * down / good, good * up / bad
        return [
            f"{counts}. Set desirable_weight between {for_good:.3g} and {for_good * 4 / 3:.3g}, or "
            f"else undesirable_weight between {for_bad * 3 / 4:.3g} and {for_bad:.3g}."
        ]
