"""Checks the arguments that every trainer takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.config.base import unknown_option_error
from burnish.config.training import TrainingConfig
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.auto import AutoModelForCausalLM

ARGUMENTS = (
    "train_dataset",
    "eval_dataset",
    "processing_class",
    "peft_config",
    "callbacks",
    "quantization_config",
)
# Arguments of TRL's trainers that would put Python inside the training loop.
UNSUPPORTED = (
    *("data_collator", "compute_loss_func", "compute_metrics", "optimizers"),
    *("optimizer_cls_and_kwargs", "preprocess_logits_for_metrics"),
    *("formatting_func", "tools", "rollout_func", "environment_factory"),
)


def refuse_unsupported(given: Mapping[str, Any], *own: str) -> None:
    if "tokenizer" in given:
        raise InputError("the argument tokenizer is called processing_class, as in TRL.")
    if stray := [name for name in given if name not in UNSUPPORTED]:
        raise unknown_option_error(stray, [*ARGUMENTS, *own, *UNSUPPORTED])
    for name, value in given.items():
        if value is not None and value not in ([], (None, None)):
            raise InputError(f"{name} is not supported by this trainer. Leave it out.")


def has_eval_data(args: TrainingConfig, eval_dataset: Any) -> bool:
    if eval_dataset is not None and args.test_split_size is not None:
        raise InputError("there is both an eval_dataset and a test_split_size. Keep one.")
    has_data = eval_dataset is not None or args.test_split_size is not None
    if not has_data and (args.eval_strategy != "no" or args.eval_on_start):
        raise InputError(
            "eval_strategy and eval_on_start need an eval_dataset, or test_split_size."
        )
    return has_data


def set_pad_token(tokenizer: Any, token: str) -> None:
    """An ordinary token would become special, and the saved tokenizer would split text at it."""
    if token not in tokenizer.get_added_vocab():
        raise InputError(
            "pad_token is not one of the tokenizer's added tokens. Name one that is, or leave it "
            "out: batches are never padded."
        )
    tokenizer.pad_token = token


def find_source(model: Any, argument: str, revision: str | None = None) -> ModelSource:
    if isinstance(model, AutoModelForCausalLM):
        return model.source
    if isinstance(model, str | Path):
        return ModelSource.find(model, revision, weights=True)
    raise InputError(
        f"{argument} must be a hub name, a folder, or a model from "
        f"burnish.AutoModelForCausalLM, but is of type {type(model).__name__}."
    )
