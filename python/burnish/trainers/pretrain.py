"""Pre-training, from a config or from weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.config.base import unknown_option_error
from burnish.config.training import PretrainConfig
from burnish.console import info, note
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.models.auto import AutoModelForCausalLM
from burnish.trainers.arguments import find_source
from burnish.trainers.sft import SFTTrainer

_WEIGHTS = ("*.safetensors*", "*model*.bin*", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.pdparams")


def _with_a_size(text: str) -> str:
    """A config that can be checked before the tokenizer, and so vocab_size, is known."""
    config = json.loads(text)
    return json.dumps(config | {"vocab_size": 1}) if config.get("vocab_size") is None else text


def find_pretrain_source(
    model: Any, args: PretrainConfig, revision: str | None, weights: bool = True
) -> ModelSource:
    """The model's files, with the config to draw weights for if it starts from scratch."""
    config = None
    if isinstance(model, Mapping) or hasattr(model, "to_diff_dict"):
        source = ModelSource.of_config(model, args.seed)
        config = source.config
    elif not isinstance(model, str | Path):
        if args.from_scratch or args.config_overrides:
            raise InputError(
                "the model has weights already. To start from scratch, give its config."
            )
        return find_source(model, "model")
    elif (path := Path(model).expanduser()).is_file() and path.suffix == ".json":
        config, source = read_json(path), ModelSource(str(path), None, path.parent.absolute(), None)
    else:
        source = ModelSource.find(model, revision)
        is_bare = path.is_dir() and not any(any(path.glob(pattern)) for pattern in _WEIGHTS)
        if args.from_scratch or (args.from_scratch is None and is_bare):
            config = source.config
    if config is None:
        if args.config_overrides:
            raise InputError(
                "config_overrides is for a new model. Set from_scratch, or leave it out."
            )
        return ModelSource.find(model, revision, weights)
    if args.from_scratch is False:
        raise InputError(f"from_scratch is false, but {source.name} has no weights. Name a model.")
    if not config:
        raise InputError(f"{source.folder} has no config.json. Write one, or copy a model's.")
    config |= args.config_overrides or {}
    text = json.dumps(config, default=str)
    fields = engine.model_info(_with_a_size(text))["fields"]  # A bad config is refused here.
    known = {*fields, *source.config, "initializer_range"}
    if stray := sorted((args.config_overrides or {}).keys() - known):
        raise unknown_option_error(stray, known)
    return replace(source, adapter=None, scratch_config=text, seed=args.seed)


class PretrainTrainer(SFTTrainer):
    """As SFTTrainer. `model` may also be a config: a file, a dict, or one of transformers'."""

    CONFIG = PretrainConfig
    args: PretrainConfig

    def _find(self, model: Any, revision: str | None) -> ModelSource:
        source = find_pretrain_source(model, self.args, revision)
        self._is_sized = source.config.get("vocab_size") is not None
        if source.scratch_config and not isinstance(model, AutoModelForCausalLM):
            return replace(source, scratch_config=_with_a_size(source.scratch_config))
        return source

    def _load(self, model: Any, peft_config: Any, stop_ids: Any) -> None:
        if self._source.scratch_config and not isinstance(model, AutoModelForCausalLM):
            if peft_config is not None:
                raise InputError("LoRA would leave new weights frozen at random. Train in full.")
            self._source = replace(
                self._source, scratch_config=json.dumps(self._fitted(self._source.config))
            )
            limits = engine.model_info(str(self._source.scratch_config))
            longest = self._train.dataset.summary["longest"]
            if (most := limits["most_unpicked"]) and longest > most:
                raise InputError(
                    f"a document has {longest:,} tokens, but indexers do not train, so past "
                    f"{most:,} a new model would pick its keys at random. Set max_length to "
                    f"{most}, or raise index_topk with config_overrides."
                )
            if limits["has_router_bias"] and self.args.router_bias_update_rate is None:
                self.args.router_bias_update_rate = 0.001
            info(f"weights: drawn afresh, with the seed {self.args.seed}")
        super()._load(model, peft_config, stop_ids)

    def _fitted(self, config: dict[str, Any]) -> dict[str, Any]:
        """A new model's config, with the tokenizer's size and special tokens."""
        size, tokenizer = engine.model_info(json.dumps(config))["vocab_size"], self._tokenizer
        if not self._is_sized:
            config["vocab_size"] = tokenizer.size
        elif self._most_id < tokenizer.size > size and (
            self._most_id >= size or self._vocabulary_for(size) > size
        ):
            note(f"vocab_size was raised from {size:,} to the tokenizer's {tokenizer.size:,}.")
            config["vocab_size"] = tokenizer.size
        if self._brings_tokenizer or self.args.tokenizer_name_or_path:
            ids = {role: tokenizer.id_of(role) for role in ("bos", "eos", "pad")}
            # A padding row is never trained, so it must not be one that the text uses.
            ids["pad"] = None if ids["pad"] in (ids["bos"], ids["eos"]) else ids["pad"]
            config |= {f"{role}_token_id": found for role, found in ids.items()}
        return config
