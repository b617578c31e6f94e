"""Resolves the models of a mergekit recipe, and merges them with the engine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.config.weights import MergeCommand
from burnish.config.yaml_reader import read_config
from burnish.console import emit_notices, info, note, warn
from burnish.errors import InputError
from burnish.hub import ModelSource, fetch
from burnish.logging.progress import progress_bar
from burnish.models import precision
from burnish.weights import merge_tokenizer
from burnish.weights.folders import open_stored, result_folder
from burnish.weights.model_card import model_card, yaml_block


def split(reference: str, separator: str) -> tuple[str, str | None]:
    """Splits at `separator`, unless the whole reference is an existing folder."""
    if Path(reference).expanduser().is_dir():
        return reference, None
    name, _, rest = reference.partition(separator)
    return name, rest or None


def find_model(reference: str) -> ModelSource:
    """Parses mergekit's NAME, NAME@REVISION or NAME+ADAPTER."""
    name, adapter = split(reference, "+")
    source = ModelSource.find(*split(name, "@"), weights=True)
    if adapter is None:
        return source
    if source.adapter:
        raise InputError(f"{name} is an adapter itself. Name a full model before the +.")
    return ModelSource(
        source.name, source.revision, source.folder, fetch(*split(adapter, "@"), True)
    )


def canonicalize_paths(value: Any, first: dict[Any, str], key: str = "") -> Any:
    """Gives each folder one spelling, so that `./base` and `base/` count as the same model."""
    if isinstance(value, dict):
        return {name: canonicalize_paths(inner, first, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [canonicalize_paths(inner, first) for inner in value]
    names_tokenizer = key in ("tokenizer_source", "source") and value not in ("base", "union")
    if not isinstance(value, str) or not (key in ("model", "base_model") or names_tokenizer):
        return value
    parts = (Path(part).expanduser() for part in split(value, "+") if part)
    resolved = tuple(part.resolve() if part.is_dir() else part for part in parts)
    return first.setdefault(resolved, value)


def choose_dtype(
    plan: engine.Merge, recipe: Mapping[str, Any], has_adapter: bool
) -> precision.RoundingLoss | None:
    """Upcasts to fp32 if needed, unless the recipe sets a dtype. Returns the rounding loss."""
    if plan.dtype == "float32":
        return None
    loss = precision.RoundingLoss.of_weights(plan.estimate_rounding(plan.dtype))
    # An adapter that trains a few tokens changes rows that the sample may miss.
    is_lossless = loss.is_negligible if loss else not has_adapter
    if is_lossless or recipe.get("dtype") or recipe.get("out_dtype"):
        return loss
    precision.note_fp32_fallback(
        plan.dtype, loss, f"`dtype: {plan.dtype}` in the recipe rounds them."
    )
    plan.dtype = "float32"
    return None


def merge(recipe: str | Path | Mapping[str, Any], output_dir: str | Path, **options: Any) -> Any:
    """`burnish merge`, with the YAML file's name or its contents."""
    if isinstance(recipe, Mapping):
        return run(MergeCommand(output_dir=output_dir, **options), recipe)
    return run(MergeCommand(recipe=str(recipe), output_dir=output_dir, **options))


def run(args: MergeCommand, recipe: Mapping[str, Any] | None = None) -> dict[str, Any]:
    emit_notices(*args.notices())
    location, inputs = args.recipe or "The recipe", []
    if recipe is None:
        recipe = {key: value for key, (value, _) in read_config(location).items()}
        inputs.append(Path(location))
    try:
        recipe = json.loads(json.dumps(recipe, default=str, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{location} must hold plain numbers, text and lists: {error}") from error
    canonical = canonicalize_paths(recipe, {})
    sources: dict[str, ModelSource] = {}
    has_base = recipe.get("merge_method") not in ("linear", "passthrough")

    def open_model(name: str) -> engine.StoredModel:
        try:
            sources[name] = find_model(name)
            model = open_stored(sources[name], args, has_base)
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        inputs.extend(model.files)
        return model

    shard_bytes = engine.parse_size("max_shard_size", args.max_shard_size)
    rules = {key: value for key, value in canonical.items() if key not in merge_tokenizer.KEYS}
    plan = engine.Merge(json.dumps(rules), location, open_model, args.seed % 2**64)
    files = merge_tokenizer.merged_tokenizer(canonical, sources, plan.primary, location)
    note(*plan.notices)
    warn(*plan.warnings)
    loss = choose_dtype(plan, recipe, any(source.adapter for source in sources.values()))
    advice = precision.serving_advice(plan.dtype, plan.estimate_rounding)
    summary = f"Merged with Burnish, using the seed {args.seed} and this recipe:"
    files["README.md"] = model_card(
        "Merged model",
        sources.values(),
        ["merge"],
        summary,
        yaml_block(recipe),
        f"Serve it {advice}",
    )
    with result_folder(args, inputs) as output, progress_bar("merging") as progress:
        plan.write(output, files, shard_bytes, progress)
    if loss:
        precision.report_loss(plan.dtype, loss, "Leave out dtype and out_dtype to keep it.")
    info(f"saved: {args.output_dir}")
    info(f"serve: {advice}")
    result = {"output_dir": args.output_dir, "models": list(sources), "dtype": plan.dtype}
    return result | {"drift": {"change_lost": loss.lost} if loss else {}}
