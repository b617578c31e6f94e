"""The base class of the methods that train on prompts with completions: DPO, KTO, GRPO and GKD."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from burnish._native import engine
from burnish.config.methods import MethodConfig
from burnish.console import note
from burnish.data import Rows
from burnish.data.context_length import ContextLength
from burnish.data.prompt_dataset import PromptData, encode_rows, read_eval, read_training
from burnish.data.tokenize.prompts import EncodedPrompts
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.auto import AutoModelForCausalLM
from burnish.output import inputs
from burnish.tokenizer.vocab_checks import check_same_vocab
from burnish.trainers.arguments import find_source
from burnish.trainers.base import Trainer


class PromptTrainer(Trainer):
    """A subclass calls `_read_data`, then `_load_model`, and then `_build_method`."""

    args: MethodConfig
    _reward_columns: frozenset[str] = frozenset()

    def _postprocess(self, data: EncodedPrompts, training: bool) -> None:
        """A hook to validate or reorder the tokenized examples."""

    def _encode(self, rows: Rows, training: bool = False) -> EncodedPrompts:
        data = encode_rows(
            rows, self.args, self._tokenizer, self._vision_processor, self._reward_columns
        )
        self._postprocess(data, training)
        return data

    def _read_eval_data(self, eval_dataset: Any) -> PromptData:
        rows, labels, skipped = read_eval(eval_dataset, self.args, self._encode)
        return PromptData(self._encode(rows), self.args, labels, skipped)

    def _read_data(self, train_dataset: Any, eval_dataset: Any, **method_options: Any) -> None:
        engine.check_method(self.args.NAME, json.dumps(self.args.for_method() | method_options))
        rows, split, skipped = read_training(
            train_dataset, self.args, self._encode, self._batch_ranks
        )
        self._train = PromptData(self._encode(rows, True), self.args, None, skipped)
        self._eval = split and PromptData(self._encode(split[0]), self.args, split[1])
        if eval_dataset is not None:
            self._eval = self._read_eval_data(eval_dataset)

    def _find_frozen_model(
        self, frozen: Any, argument: str, policy: Any, revision: Any = None
    ) -> ModelSource:
        """Finds a reference or teacher model, which was passed as `argument`."""
        if frozen is policy and isinstance(policy, AutoModelForCausalLM):
            raise InputError(f"{argument} is the model that is being trained. Load a second copy.")
        source = find_source(frozen, argument, revision)
        self._output.other_inputs += inputs.model_files(source)
        check_same_vocab(self._tokenizer.loaded, self._source.config, source, argument)
        return replace(source, allow_other_base=True) if self._source.allow_other_base else source

    def _model_loader(self, model: Any, source: ModelSource) -> Callable[[], engine.Model]:
        """Must not capture `self`: Python cannot collect a reference cycle through the engine."""
        dtype, device, mesh = self._dtype, self.model.native.device, self._mesh
        qat = self._qat if source is self._source else (0, 0, False)

        def load() -> engine.Model:
            if not isinstance(model, AutoModelForCausalLM):
                loaded = AutoModelForCausalLM(source, dtype, device, mesh=mesh).native
                loaded.set_fake_quant(*qat)
                return loaded
            if model.native.dtype != dtype:
                note(f"the loaded model {source.name} now computes in {dtype}, as the run does.")
            model.native.set_dtype(dtype)
            return model.native.on_mesh(mesh)

        return load

    def _build_method(self, options: dict[str, Any], frozen: Any = None, **kwargs: Any) -> None:
        """Examples must also fit the context length of `frozen`, the reference or teacher."""
        self._context = ContextLength.of_models(self.model.native, frozen)
        self._train.fit(self._context)
        if self._eval:
            self._eval.fit(self._context, self._train)
        self._method = engine.Method(
            self.args.NAME,
            self.model.native,
            self._train.dataset,
            self._eval.for_engine() if self._eval else None,
            json.dumps(self.args.for_method() | options),
            **{"load_reference": self._model_loader(None, self._source), **kwargs},
        )

    def _make_loop(self, options: str, files: Mapping[str, bytes]) -> engine.Trainer:
        return engine.Trainer(self._method, options, files)

    def _evaluate(self, eval_dataset: Any) -> dict[str, float]:
        if eval_dataset is None:
            return self._run_eval(None)
        data = self._read_eval_data(eval_dataset)
        data.fit(self._context, self._train)
        return self._run_eval(data)

    def _run_eval(self, data: PromptData | None) -> dict[str, float]:
        """None stands for the trainer's own evaluation data."""
        return self._method.evaluate(
            data.for_engine() if data else None, self.args.micro_batch_tokens
        )
