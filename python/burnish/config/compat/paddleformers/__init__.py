"""Translates a PaddleFormers config into a command and its options, for `burnish train`."""

import re
from collections.abc import Sequence
from typing import Any

from burnish.config.base import LocatedValues
from burnish.config.compat.paddleformers import data, keys, training
from burnish.config.compat.paddleformers.translation import Translation
from burnish.config.yaml_reader import InvalidYaml, parse_yaml, read_config
from burnish.console import note, warn
from burnish.errors import InputError

_NEUTRAL_VALUES = ("none", "false", "0", "0.0", "", "[]", "null")


def _read(file: str, overrides: Sequence[str]) -> LocatedValues:
    if not all(re.match(r"[\w-]+=", override) for override in overrides):
        raise InputError("each argument after the file must be key=value, with no spaces.")
    given = read_config(file)
    for override in overrides:
        key, _, text = override.removeprefix("--").partition("=")
        try:
            value, _ = parse_yaml(text, key)
        except InvalidYaml:
            value = text
        # Scalars stay strings, since a path or a name may look like a number or a date.
        is_parsed = value is None or isinstance(value, bool | list | dict)
        given[key.replace("-", "_")] = (value if is_parsed else text, "")
    return given


def _resolve_aliases(config: Translation) -> None:
    for alias, name in keys.ALIASES.items():
        if alias in config.remaining:
            value = config.take(alias, Any)
            value = 1 if value == -1 and name.endswith("_size") else value
            if name in config.remaining and config.remaining[name][0] != value:
                raise config.error(f"{alias} is an alias of {name}, but they disagree. Keep one.")
            config.remaining[name] = (value, config.location)
    for key, aliases in keys.VALUE_ALIASES.items():
        value, location = config.remaining.get(key, (None, ""))
        if isinstance(value, str):
            config.remaining[key] = (aliases.get(value, value), location)
        elif isinstance(value, list):
            config.remaining[key] = ([aliases.get(str(item), item) for item in value], location)


def _drop_unsupported(config: Translation) -> None:
    for reason, names in keys.IGNORED.items():
        config.ignore(reason, *names.split())
    errors = [
        f"{config.location}{key} is not supported yet. {fix}."
        for key, fix in keys.REJECTED.items()
        if str(config.take(key, Any)).lower() not in _NEUTRAL_VALUES
    ]
    if errors:
        raise InputError("\n".join(errors))


def read_paddleformers(file: str, overrides: Sequence[str]) -> tuple[str, LocatedValues]:
    """The command and its options. Keys that are Burnish's own options are passed through."""
    config = Translation(_read(file, overrides), file)
    _resolve_aliases(config)
    data.translate_datasets(config)
    data.check_template(config)
    training.translate_precision(config)  # It may set weight_quantize_algo, for the adapter.
    data.translate_lengths(config)
    training.translate_adapter(config)
    training.translate_freezing(config)
    training.translate_loop(config)
    training.translate_memory(config)
    training.translate_mtp(config)
    if config.command == "dpo":
        training.translate_dpo_loss(config)
    _drop_unsupported(config)
    note(*config.notices)
    warn(*config.warnings)
    return config.command, config.options | config.remaining
