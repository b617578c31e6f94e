"""Takes a trainer's options from a DeepSpeed config."""

import json
from pathlib import Path

from burnish._native import engine
from burnish.data.jsonfile import read_text
from burnish.errors import InputError
from burnish.options.training import TrainingConfig


def apply_deepspeed(args: TrainingConfig) -> list[str]:
    """Sets the options that `args.deepspeed` gives, and returns notes on what has no effect."""
    if args.deepspeed is None:
        return []
    if isinstance(args.deepspeed, str):
        place, text = args.deepspeed, read_text(Path(args.deepspeed).expanduser())
    else:
        place, text = "the deepspeed option", json.dumps(args.deepspeed, default=str)
    try:  # accelerate writes Infinity, which is no JSON. As text, it passes where it has no effect.
        text = json.dumps(json.loads(text, parse_constant=str))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {error}. Mend it.") from None
    given = json.dumps(vars(args) | {"deepspeed": None, "ranks": args.rank_count}, default=str)
    options, notices = engine.read_deepspeed(text, place, given)
    for name, value in json.loads(options).items():
        try:
            setattr(args, name, value)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    return notices
