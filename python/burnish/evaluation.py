"""`burnish eval`: a model's loss and perplexity on held-out data."""

import json
import math
import sys
from copy import copy
from typing import Any

from burnish import record
from burnish._native import engine
from burnish.console import note, tell
from burnish.context_length import ContextLength
from burnish.data.named import held_out_source, training_source
from burnish.data_settings import lazy_tokenizer, open_cache
from burnish.devices import describe_machine, pick_device
from burnish.errors import InputError, RunError
from burnish.examples import Preparer, for_engine
from burnish.model import AutoModelForCausalLM
from burnish.options import commands
from burnish.options.training import CHECKPOINT_PREFIX
from burnish.processor import viewer_of
from burnish.sources import Source, read_json

_MASKS = ("assistant_only_loss", "completion_only_loss", "split_turns")
# These follow the run only where it was given them, as a default may have changed since.
_READING = (
    *("dataset_columns", "dataset_text_field", "text_sample_by", "special_tokens_in_text"),
    "video_fps",
)
_LENGTHS = ("max_length", "truncation_mode", "packing", "packing_strategy")
# What the errors say where rows have another shape than the run's, so that an option cannot apply.
_MISFITS = {
    "assistant_only_loss": "assistant_only_loss needs messages",
    "dataset_columns": "dataset_columns",
    "dataset_text_field": "dataset_text_field",
}


def options_of_run(source: Source, args: commands.EvalCommand) -> dict[str, Any]:
    """The data options that `args` leaves at a default which the model's run did not have."""
    folder = source.adapter or source.folder
    if folder.name.startswith(CHECKPOINT_PREFIX) and not (folder / record.FILE).exists():
        folder = folder.parent
    run = read_json(folder / record.FILE)
    options, changed = run.get("options", {}), run.get("changed_options", [])
    if not isinstance(options, dict) or not isinstance(changed, list):
        raise InputError(f"{folder / record.FILE} is not a run's record. Restore or remove it.")
    if options.get("eval_packing") is not None:
        options["packing"], changed = options["eval_packing"], [*changed, "packing"]
    # In other methods, the lengths are those of blocks, pairs or completions.
    given = _READING + _LENGTHS * (run.get("method") == "sft")
    return {
        name: options[name]
        for name in (*_MASKS, *(name for name in given if name in changed))
        if name in options and name not in vars(args) and options[name] != getattr(args, name)
    }


def read_held_out(source: Source, args: commands.EvalCommand) -> Any:
    cache = open_cache(args)
    preparer = Preparer(
        lazy_tokenizer(source, args, cache), args, cache, viewer=viewer_of(source, args)
    )
    if args.test_split_size is None:
        return preparer.held_out(held_out_source(args, beside_training=False))
    return preparer.training(training_source(args))[1]


def read_as_the_run_did(source: Source, args: commands.EvalCommand) -> Any:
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


def run(args: commands.EvalCommand) -> dict[str, float]:
    if not (args.dataset_name or args.eval_dataset_name or args.datasets or args.eval_datasets):
        raise InputError("`burnish eval` needs --dataset_name.")
    args.require_one_held_out()
    tell(*args.notices())
    device = pick_device(args.device, args.use_cpu, args.device_plugin)
    source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
    held_out = read_as_the_run_did(source, args)
    model = AutoModelForCausalLM(source.read_as(args), args.dtype, device).native
    describe_machine(model)
    figures = engine.evaluate(
        model, for_engine(held_out, ContextLength.of_models(model)), args.micro_batch_tokens
    )
    if not figures["loss"] < math.log(sys.float_info.max):
        raise RunError(f"the loss is {figures['loss']}, so the model's weights are damaged.")
    figures |= {name: int(figures[name]) for name in ("supervised_tokens", "num_tokens")}
    figures["perplexity"] = math.exp(figures["loss"])
    for name, value in figures.items():
        print(f"{name:<20} {round(value, 4)}")
    return figures
