"""Writes a model for serving, reads it back, and reports how far it drifts."""

import json
import random
from pathlib import Path
from typing import Any, Protocol

from burnish._native import engine
from burnish.console import note, printable, say, size
from burnish.data.named import held_out_source, training_source
from burnish.data_settings import lazy_tokenizer, open_cache
from burnish.devices import pick_device
from burnish.errors import InputError
from burnish.examples import Preparer
from burnish.generation import generation_file, stop_tokens
from burnish.options.weights import ExportCommand
from burnish.processor import copied_processor
from burnish.progress import share_done
from burnish.sources import Source
from burnish.tokenizer import VOCABULARIES, configure, load_tokenizer, tokenizer_files
from burnish.weights import drift
from burnish.weights.files import (
    model_card,
    open_stored,
    result_folder,
    yaml_block,
)

Rows = list[list[int]]


class Writer(Protocol):
    """Refuses what it cannot write when it is made."""

    settings: dict[str, Any]

    def write(self, destination: engine.Destination) -> tuple[Path, engine.StoredModel]:
        """The folder that it wrote in, and the model as read back from there."""


class SafetensorsWriter:
    def __init__(
        self, model: engine.StoredModel, args: ExportCommand, files: dict[str, bytes]
    ) -> None:
        self.files = files
        self.shard_bytes = engine.bytes_in("max_shard_size", args.max_shard_size)
        dtype = model.dtype if args.dtype == "auto" else args.dtype
        code = "int4" if args.quantization == "gptq" else args.quantization
        options = {"dtype": dtype, "code": code, "group_size": args.group_size}
        self.plan = engine.Export(model, json.dumps(options))
        self.settings: dict[str, Any] = {"quantization": args.quantization, "dtype": dtype}
        if self.plan.group_size:
            self.settings["group_size"] = self.plan.group_size

    def write(self, destination: engine.Destination) -> tuple[Path, engine.StoredModel]:
        with share_done("writing") as progress:
            folder = self.plan.write(destination, self.files, self.shard_bytes, progress)
        return folder, engine.StoredModel(folder)


def served_tokenizer(source: Source, args: ExportCommand) -> tuple[Any, dict[str, bytes]]:
    """The tokenizer, if there is one, and its files."""
    changed = args.chat_template_path or args.eos_token
    if source.holder(*VOCABULARIES) is None and not changed and args.format == "hf":
        note(f"{source.name} has no tokenizer, so the export has none.")
        return None, {}
    tokenizer = load_tokenizer(source)
    configure(tokenizer, args.chat_template_path, args.eos_token)
    return tokenizer, tokenizer_files(tokenizer) | copied_processor(source)


def sample_rows(source: Source, args: ExportCommand, tokenizer: Any) -> tuple[Rows, Rows]:
    """The rows to calibrate on, and others to compare the models on."""
    limits = engine.limits_of(json.dumps(source.config))
    wanted = args.num_calibration_samples * (args.quantization == "gptq")
    calibration: Rows = []
    held: Rows = []

    def first(examples: Any, count: int) -> Rows:
        return [row["input_ids"] for row in examples.dataset.first_documents(count)]

    names_held_out = args.eval_dataset_name or args.eval_datasets
    if args.dataset_name or args.datasets or names_held_out:
        cache = open_cache(args)
        preparer = Preparer(lazy_tokenizer(source, args, cache), args, cache)
        held_out = preparer.held_out(held_out_source(args, False)) if names_held_out else {}
        if args.dataset_name or args.datasets:
            train, split = preparer.training(training_source(args))
            held_out = held_out or split
            # A file may be sorted, so its first rows alone may be unlike the rest.
            count = train.dataset.document_count
            picks = min(16 * args.num_calibration_samples, count)
            drawn = random.Random(args.seed).sample(range(count), picks)
            rows = list(map(train.dataset.tokens_of, drawn))
            calibration, held = rows[:wanted], rows[wanted:]
        if held_out:
            held = [row for data in held_out.values() for row in first(data, args.check_tokens)]
    if not held and tokenizer is not None:
        held = tokenizer(list(drift.TEXTS))["input_ids"]
        held = [[i for i in row if i < limits["vocab_size"]] for row in held]
    held = held or [random.Random(0).choices(range(limits["vocab_size"]), k=64)]
    longest = limits["max_positions"]
    held = drift.first_tokens([row[:longest] for row in held], args.check_tokens)
    return [row[:longest] for row in calibration], held


def note_other_rounding(model: engine.StoredModel, settings: dict[str, Any]) -> None:
    bits, group, activations = model.rounding
    code = "w8a8" if activations else f"int{bits}"
    if bits and (code, group) != (settings["quantization"], settings.get("group_size", 0)):
        note(
            f"the model was trained for quantization {code}{f', group_size {group}' * bool(group)}"
            ". Only that export computes what was trained."
        )


def export(model: str | Path, output_dir: str | Path, **options: Any) -> dict[str, Any]:
    """`burnish export`, for a hub name, a model folder or an adapter folder."""
    args = ExportCommand(model_name_or_path=model, output_dir=output_dir, **options)
    args.settle()
    return run(args)


def run(args: ExportCommand) -> dict[str, Any]:
    note(*args.notices())
    device = pick_device(args.device, plugin=args.device_plugin)
    source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
    model = open_stored(source, args)
    note(*model.notices)
    with result_folder(args, model.files, args.format == "gguf") as destination:
        tokenizer, files = served_tokenizer(source, args)
        generation = source.generation_config
        stops = stop_tokens(
            generation.get("eos_token_id"), getattr(tokenizer, "eos_token_id", None)
        )
        if beyond := [i for i in stops if i >= model.vocab_size]:
            note(
                f"the model has no row for the stop token {beyond[0]}, so it can never write it. "
                "If it should, name another with eos_token."
            )
        writer: Writer
        if args.format == "gguf":
            from burnish.weights.gguf_file import GgufWriter

            kind = args.quantization or (model.dtype if args.dtype == "auto" else args.dtype)
            writer = GgufWriter(
                model, printable(Path(str(args.output_dir)).resolve().name), kind, tokenizer, stops
            )
        else:
            files |= generation_file(generation | ({"eos_token_id": stops} if stops else {}))
            writer = SafetensorsWriter(model, args, files)
        note_other_rounding(model, writer.settings)
        calibration, held = sample_rows(source, args, tokenizer)
        if isinstance(writer, SafetensorsWriter) and args.quantization == "gptq":
            if (dtype := drift.compute_type(model, device)) is None:
                raise InputError(f"gptq runs the model, which does not fit on {device}. Use int4.")
            tokens = writer.settings["calibration_tokens"] = sum(map(len, calibration))
            say(f"calibrating on {len(calibration):,} rows, {tokens:,} tokens")
            with share_done("calibrating") as progress:
                writer.plan.calibrate(calibration, dtype, device, progress)
        folder, written = writer.write(destination)
        figures = drift.measure(model, written, held, device)
        result = {"format": args.format, **writer.settings, "stop_token_ids": stops}
        (folder / "README.md").write_bytes(card(source, result, figures))
        total = sum(path.stat().st_size for path in folder.rglob("*"))
    drift.report(figures)
    say(f"saved: {args.output_dir}, {size(total)}")
    return {"output_dir": args.output_dir, **result, "bytes": total, "drift": figures}


def card(source: Source, settings: dict[str, Any], figures: dict[str, float]) -> bytes:
    is_folder = Path(source.name).is_absolute()
    origin = {"base_model": Path(source.name).name if is_folder else source.name}
    return model_card(
        "An exported model",
        [source],
        ["gguf"] * (settings["format"] == "gguf"),
        f"Burnish wrote it{', with an adapter folded in,' * bool(source.adapter)} as follows.",
        yaml_block(origin | settings),
        "Read back from its files, it differs from the trained model by this much.",
        yaml_block({name: float(f"{value:.4g}") for name, value in figures.items()}),
    )
