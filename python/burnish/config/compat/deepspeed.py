"""Takes a trainer's options from a DeepSpeed config."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.config.base import is_comment
from burnish.config.training import TrainingConfig
from burnish.config.yaml_reader import MAX_CONFIG_SIZE
from burnish.data.readers.json_reader import read_text
from burnish.errors import InputError
from burnish.redaction import safe_key_name, strip_quoted_input


def _parse(text: str, place: str) -> Any:
    """transformers reads JSON with its Infinity, and DeepSpeed reads Hjson with its comments."""
    import hjson

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs if not is_comment(key))
        if repeated := [f"`{safe_key_name(key)}`" for key, count in counts.items() if count > 1]:
            raise InputError(f"{place} gives {', '.join(repeated)} twice. Keep one.")
        return dict(pairs)

    try:
        with suppress(json.JSONDecodeError):
            return json.loads(text, object_pairs_hook=unique)
        return hjson.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except hjson.HjsonDecodeError as error:
        cause = f"{strip_quoted_input(error.msg)} at line {error.lineno}, column {error.colno}"
    except (ValueError, IndexError, OverflowError, RecursionError):
        cause = "it ends early, nests too deeply, or holds a number that is too long"
    raise InputError(f"{place} is not valid JSON or Hjson: {cause}. Check its quotes and brackets.")


def _for_engine(value: Any) -> Any:
    """Without comments. Infinity is no JSON: as text, it passes where it has no effect."""
    if isinstance(value, Mapping):
        return {
            safe_key_name(k): _for_engine(item) for k, item in value.items() if not is_comment(k)
        }
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def apply_deepspeed(args: TrainingConfig) -> list[str]:
    """Sets the options that `args.deepspeed` gives, and returns notes on what has no effect."""
    if (config := args.deepspeed) is None:
        return []
    place = "the deepspeed option"
    if isinstance(config, str):
        if "{" not in config:
            place, path = config, Path(config).expanduser()
            if path.is_file() and path.stat().st_size > MAX_CONFIG_SIZE:
                raise InputError(
                    f"{place} has more than {MAX_CONFIG_SIZE:,} bytes. Name the config."
                )
            config = read_text(path)
        config = _parse(config, place)
    try:
        text = json.dumps(_for_engine(config))
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{place} must hold plain values, and nest less deeply.") from None
    given = json.dumps(vars(args) | {"deepspeed": None, "ranks": args.world_size}, default=str)
    options, notices = engine.read_deepspeed(text, place, given)
    for name, value in json.loads(options).items():
        try:
            setattr(args, name, value)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    return notices
