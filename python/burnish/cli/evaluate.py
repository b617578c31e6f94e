"""`burnish eval`: a model's loss and perplexity on held-out data."""

import json
import math
import sys
from copy import copy
from typing import Any

from burnish._native import engine
from burnish.config import commands
from burnish.console import emit_notices, note
from burnish.data.context_length import ContextLength
from burnish.data.settings import lazy_tokenizer, open_cache
from burnish.data.sft_dataset import SftDataBuilder, finalize_eval_sets
from burnish.data.sources import eval_source, training_source
from burnish.devices import pick_device, print_device_summary
from burnish.errors import InputError, RunError
from burnish.hub import ModelSource
from burnish.models.auto import AutoModelForCausalLM
from burnish.models.processor import make_vision_processor
from burnish.output.run_options import SPLIT_SEED_OPTIONS, saved_data_options

# What the errors say where rows have another shape than the run's, so that an option cannot apply.
_MISFITS = {
    "assistant_only_loss": "assistant_only_loss needs messages",
    "dataset_columns": "dataset_columns",
    "dataset_text_field": "dataset_text_field",
}


def options_of_run(source: ModelSource, args: commands.EvalCommand) -> dict[str, Any]:
    """The data options that `args` leaves at a default which the model's run did not have."""
    given = set(vars(args))
    if args.test_split_size is None or given.intersection(SPLIT_SEED_OPTIONS):
        given.update(SPLIT_SEED_OPTIONS)
    return {name: value for name, value in saved_data_options(source).items() if name not in given}


def read_held_out(source: ModelSource, args: commands.EvalCommand) -> Any:
    cache = open_cache(args)
    tokenizer = lazy_tokenizer(source, args, cache)
    tokenizer.restore_template_date([source.adapter or source.folder])
    preparer = SftDataBuilder(tokenizer, args, cache, viewer=make_vision_processor(source, args))
    if args.test_split_size is None:
        return preparer.eval_sets(eval_source(args, beside_training=False))
    return preparer.training(training_source(args))[1]


def read_as_the_run_did(source: ModelSource, args: commands.EvalCommand) -> Any:
    inherited = options_of_run(source, args)
    while True:
        own = copy(args)
        try:
            for name, value in inherited.items():
                setattr(own, name, value)
            held_out = read_held_out(source, own)
            break
        except InputError as error:
            misfit = next((n for n in _MISFITS if n in inherited and _MISFITS[n] in str(error)), "")
            if not inherited:
                raise
            if not misfit:
                raise InputError(f"{error}\n{_describe(inherited)}") from error
            note(f"the model's run had {misfit}, which these rows have no use for.")
            del inherited[misfit]
    if inherited:
        note(_describe(inherited))
    return held_out


def _describe(inherited: dict[str, Any]) -> str:
    flags = " ".join(f"--{name} {json.dumps(value)}" for name, value in inherited.items())
    return f"the data is read as in the model's run, with {flags}. Give an option to overrule it."


def round_as_served(model: engine.Model, source: ModelSource) -> None:
    """The floats of a model from QAT are neither what was trained nor what is exported."""
    if model.quantization:
        return
    try:
        rounding = engine.StoredModel(source.folder, source.adapter, check_base=False).rounding
    except InputError:  # QAT takes only adapters that can be folded.
        return
    if any(rounding):
        model.set_fake_quant(*rounding)
    if rounding[0]:
        note(f"the weights are rounded to int{rounding[0]}, as in the model's run.")


def run(args: commands.EvalCommand) -> dict[str, float]:
    if not (args.dataset_name or args.eval_dataset_name or args.datasets or args.eval_datasets):
        raise InputError("`burnish eval` needs --dataset_name.")
    args.require_single_eval_source()
    emit_notices(*args.notices())
    device = pick_device(args.device, args.use_cpu, args.device_plugin)
    source = ModelSource.find(str(args.model_name_or_path), args.model_revision, weights=True)
    held_out = read_as_the_run_did(source, args)
    model = AutoModelForCausalLM(source.with_options(args), args.dtype, device).native
    round_as_served(model, source)
    print_device_summary(model)
    figures = engine.evaluate(
        model, finalize_eval_sets(held_out, ContextLength.of_models(model)), args.micro_batch_tokens
    )
    if not figures["loss"] < math.log(sys.float_info.max):
        raise RunError(f"the loss is {figures['loss']}, so the model's weights are damaged.")
    figures |= {name: int(figures[name]) for name in ("supervised_tokens", "num_tokens")}
    figures["perplexity"] = math.exp(figures["loss"])
    for name, value in figures.items():
        print(f"{name:<20} {round(value, 4)}")
    return figures
