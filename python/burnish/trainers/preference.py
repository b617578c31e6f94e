"""The base class of methods on fixed completions, such as DPO and KTO."""

from typing import Any

from burnish.config.methods import MethodConfig
from burnish.console import warn
from burnish.trainers.arguments import reject_unsupported
from burnish.trainers.prompt_trainer import PromptTrainer


class PreferenceTrainer(PromptTrainer):
    LOG_FILES = ("reference.cache",)
    args: MethodConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: MethodConfig | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: Any = None,
        quantization_config: Any = None,
        **kwargs: Any,
    ) -> None:
        reject_unsupported(kwargs, "ref_model")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self._guard.arguments["ref_model"] = ref_model
        if ref_model is not None and not self.args.has_reference:
            warn("no effect from ref_model: this loss_type uses no reference model.")
            ref_model = None
        source = None
        if ref_model is not None:
            source = self._find_frozen_model(ref_model, "ref_model", model)
        self._read_data(train_dataset, eval_dataset)
        self._load_model(model, peft_config, self._train.stop_token_ids)
        if source:
            load = self._model_loader(ref_model, source)
            loaded = [load()]  # Popped on first use, so that the engine can free it.
            self._build_method(
                {},
                loaded[0],
                load_reference=lambda: loaded.pop() if loaded else load(),
                own_reference=True,
            )
        else:
            self._build_method({})
