"""The options with which a model's run read its data, so that it is scored in the same way."""

import json
from pathlib import Path
from typing import Any

from burnish.config.training import CHECKPOINT_PREFIX, SFTConfig
from burnish.console import warn
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.logging import run_record

EXPORT_FILE, FORMAT_VERSION = "burnish_eval.json", 1
SPLIT_SEED_OPTIONS = ("seed", "data_seed")  # pick the rows that test_split_size holds out

_MASKS = ("assistant_only_loss", "completion_only_loss", "split_turns")
# These follow the run only where it was given them, as a default may have changed since.
_READING = (
    *("dataset_columns", "ignore_columns", "dataset_text_field", "text_sample_by"),
    *("allow_dropped_content", "special_tokens_in_text", "video_fps", *SPLIT_SEED_OPTIONS),
)
_LENGTHS = ("max_length", "truncation_mode", "packing", "packing_length", "packing_strategy")


def record_path(folder: Path) -> Path:
    """Where the record of the run that wrote a model or a checkpoint would be."""
    is_inside = (
        folder.name.startswith(CHECKPOINT_PREFIX) and not (folder / run_record.FILE).exists()
    )
    return (folder.parent if is_inside else folder) / run_record.FILE


def saved_data_options(source: ModelSource) -> dict[str, Any]:
    """Those that differ from the defaults of `burnish eval`."""
    folder = source.adapter or source.folder
    is_export = (folder / EXPORT_FILE).exists()
    path = folder / EXPORT_FILE if is_export else record_path(folder)
    stored = read_json(path)
    options, changed = stored.get("options", {}), stored.get("changed_options", [])
    if not isinstance(options, dict) or not isinstance(changed, list):
        raise InputError(f"{path} does not hold a run's options. Restore or remove it.")
    if is_export:
        return _selected(options, list(options), "sft")
    return _selected(options, changed, stored.get("method"))


def _selected(options: dict[str, Any], changed: list[str], method: Any) -> dict[str, Any]:
    if options.get("eval_packing") is not None:
        options["packing"], changed = options["eval_packing"], [*changed, "packing"]
    # In other methods, the lengths are those of blocks, pairs or completions.
    given = _READING + _LENGTHS * (method == "sft")
    return {
        name: options[name]
        for name in (*_MASKS, *(name for name in given if name in changed))
        if name in options and options[name] != getattr(SFTConfig, name)
    }


def eval_options_for_export(source: ModelSource) -> dict[str, bytes]:
    """An export is shared more widely than a run's record, so it takes only these options."""
    try:
        return _file_of(saved_data_options(source))
    except InputError as error:
        warn(f"`burnish eval` will read data for the export with its defaults: {error}")
        return {}


def eval_options_for_trainer(trainer: Any) -> dict[str, bytes]:
    """The same for a model that a trainer saves away from its run's record."""
    args = trainer.args
    return _file_of(_selected(args.to_dict(), args.changed(""), run_record.method_of(trainer)))


def _file_of(options: dict[str, Any]) -> dict[str, bytes]:
    if not options:
        return {}
    text = json.dumps({"format_version": FORMAT_VERSION, "options": options}, indent=2)
    return {EXPORT_FILE: f"{text}\n".encode()}
