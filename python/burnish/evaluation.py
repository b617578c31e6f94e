"""`burnish eval`: a model's loss and perplexity on held-out data."""

import math
import sys

from burnish._native import engine
from burnish.console import note
from burnish.context_length import ContextLength
from burnish.data.named import held_out_source, training_source
from burnish.data_settings import lazy_tokenizer, open_cache
from burnish.devices import describe_machine, pick_device
from burnish.errors import InputError, RunError
from burnish.examples import Preparer, for_engine
from burnish.model import AutoModelForCausalLM
from burnish.options import commands
from burnish.processor import viewer_of
from burnish.sources import Source


def run(args: commands.EvalCommand) -> dict[str, float]:
    if not (args.dataset_name or args.eval_dataset_name or args.datasets or args.eval_datasets):
        raise InputError("`burnish eval` needs --dataset_name.")
    args.require_one_held_out()
    note(*args.notices())
    device = pick_device(args.device, args.use_cpu, args.device_plugin)
    source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
    cache = open_cache(args)
    preparer = Preparer(
        lazy_tokenizer(source, args, cache), args, cache, viewer=viewer_of(source, args)
    )
    if args.test_split_size is None:
        held_out = preparer.held_out(held_out_source(args, beside_training=False))
    else:
        held_out = preparer.training(training_source(args))[1]
    model = AutoModelForCausalLM(source.quantized(args.base_format()), args.dtype, device).native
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
