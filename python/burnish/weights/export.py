"""Exports a model for serving, reads it back, and reports its drift."""

import json
import math
import random
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from burnish._native import engine
from burnish.config.weights import ExportCommand
from burnish.console import emit_notices, format_bytes, info, note, printable, warn
from burnish.data.settings import lazy_tokenizer, open_cache
from burnish.data.sft_dataset import SftDataBuilder
from burnish.data.sources import eval_source, training_source
from burnish.devices import pick_device
from burnish.errors import InputError, RunError
from burnish.hub import ModelSource
from burnish.logging.progress import progress_bar
from burnish.models import drift, precision
from burnish.models.drift import Sequences
from burnish.models.generation import generation_config_file, stop_tokens
from burnish.models.processor import copy_processor_files
from burnish.output.run_options import eval_options_for_export
from burnish.tokenizer.auto import load_tokenizer, tokenizer_files
from burnish.tokenizer.customize import configure_tokenizer
from burnish.tokenizer.files import VOCAB_FILES
from burnish.weights.folders import open_stored, result_folder
from burnish.weights.model_card import model_card, yaml_block


class Writer(Protocol):
    """The constructor rejects a model that the format cannot represent."""

    settings: dict[str, Any]

    def write(self, output: engine.OutputFolder) -> tuple[Path, engine.StoredModel]:
        """Returns the staging folder, and the model as read back from it."""


class SafetensorsWriter:
    def __init__(
        self, model: engine.StoredModel, args: ExportCommand, files: dict[str, bytes], dtype: str
    ) -> None:
        self.files = files
        self.shard_bytes = engine.parse_size("max_shard_size", args.max_shard_size)
        quantization = "int4" if args.quantization == "gptq" else args.quantization
        options = {"dtype": dtype, "code": quantization, "group_size": args.group_size}
        self.plan = engine.Export(model, json.dumps(options))
        self.settings: dict[str, Any] = {"quantization": args.quantization, "dtype": dtype}
        if self.plan.group_size:
            self.settings["group_size"] = self.plan.group_size

    def write(self, output: engine.OutputFolder) -> tuple[Path, engine.StoredModel]:
        with progress_bar("writing") as progress:
            folder = self.plan.write(output, self.files, self.shard_bytes, progress)
        return folder, engine.StoredModel(folder)


def export_tokenizer(source: ModelSource, args: ExportCommand) -> tuple[Any, dict[str, bytes]]:
    """The tokenizer, if there is one, and its files."""
    changed = args.chat_template_path or args.eos_token
    if source.folder_with(*VOCAB_FILES) is None and not changed and args.format == "hf":
        note(f"{source.name} has no tokenizer, so the export has none.")
        return None, {}
    tokenizer = load_tokenizer(source)
    configure_tokenizer(tokenizer, args.chat_template_path, args.eos_token)
    return tokenizer, tokenizer_files(tokenizer) | copy_processor_files(source)


def sample_sequences(
    source: ModelSource, args: ExportCommand, tokenizer: Any
) -> tuple[Sequences, Sequences]:
    """Returns sequences for GPTQ calibration, and others for the drift check."""
    model_info = engine.model_info(json.dumps(source.config))
    num_calibration = args.num_calibration_samples * (args.quantization == "gptq")
    calibration: Sequences = []
    eval_sequences: Sequences = []

    def first(examples: Any, count: int) -> Sequences:
        return [sequence["input_ids"] for sequence in examples.dataset.first_documents(count)]

    has_eval_data = args.eval_dataset_name or args.eval_datasets
    if args.dataset_name or args.datasets or has_eval_data:
        cache = open_cache(args)
        builder = SftDataBuilder(lazy_tokenizer(source, args, cache), args, cache)
        eval_sets = builder.eval_sets(eval_source(args, False)) if has_eval_data else {}
        if args.dataset_name or args.datasets:
            train, split = builder.training(training_source(args))
            eval_sets = eval_sets or split
            # Sample at random, because a file may be sorted.
            count = train.dataset.document_count
            num_samples = min(16 * args.num_calibration_samples, count)
            indices = random.Random(args.seed).sample(range(count), num_samples)
            sequences = list(map(train.dataset.tokens_of, indices))
            calibration, eval_sequences = sequences[:num_calibration], sequences[num_calibration:]
        if eval_sets:
            eval_sequences = [
                sequence
                for data in eval_sets.values()
                for sequence in first(data, args.check_tokens)
            ]
    eval_sequences = eval_sequences or drift.default_sequences(
        source, tokenizer and tokenizer(list(drift.PROBE_TEXTS))["input_ids"]
    )
    longest = model_info["max_positions"]
    eval_sequences = drift.first_tokens(
        [sequence[:longest] for sequence in eval_sequences], args.check_tokens
    )
    return [sequence[:longest] for sequence in calibration], eval_sequences


def trained_quantization(model: engine.StoredModel) -> tuple[str, int] | None:
    """The `quantization` and `group_size` that QAT prepared the model for."""
    bits, group, activations = model.fake_quant
    return ("w8a8" if activations else f"int{bits}", group) if bits else None


def apply_qat_defaults(model: engine.StoredModel, args: ExportCommand) -> None:
    """Defaults the export's quantization to the one that the model was trained with."""
    if (trained := trained_quantization(model)) is None:
        return
    quantization, group = trained
    if args.format == "hf" and args.quantization is None and not args.keeps_floats:
        args.quantization = quantization
    if args.quantization == quantization:
        args.group_size = args.group_size or group or None
    if (args.quantization, args.group_size or 0) != trained:
        warn(
            f"the model was trained for quantization {quantization}"
            f"{f', group_size {group}' * bool(group)}. Only that export computes what was trained."
        )


def make_check(
    source: ModelSource,
    model: engine.StoredModel,
    args: ExportCommand,
    sequences: Sequences,
    device: str,
) -> drift.DriftCheck:
    is_qat = trained_quantization(model) is not None
    if is_qat and args.quantization:  # After QAT, quantizing is not a loss.
        base = None
    else:
        base = (
            model.without_adapter()
            if source.adapter
            else precision.recorded_base(source.folder, model)
        )
    return drift.DriftCheck(model, base, sequences, device, not (is_qat or args.original_base))


def serving_advice(settings: dict[str, Any], check: drift.DriftCheck) -> str:
    if settings["format"] == "gguf":
        return "with llama.cpp, as in `llama-server --model FILE.gguf`."
    if settings["quantization"]:
        return "as config.json says, with a server that reads compressed-tensors."
    estimate = partial(engine.estimate_rounding, check.base, check.trained) if check.base else None
    return precision.serving_advice(settings["dtype"], estimate)


def export(model: str | Path, output_dir: str | Path, **options: Any) -> dict[str, Any]:
    """`burnish export`, for a hub name, a model folder or an adapter folder."""
    args = ExportCommand(model_name_or_path=model, output_dir=output_dir, **options)
    args.finalize()
    return run(args)


def run(args: ExportCommand) -> dict[str, Any]:
    emit_notices(*args.notices())
    device = pick_device(args.device, plugin=args.device_plugin)
    source = ModelSource.find(str(args.model_name_or_path), args.model_revision, weights=True)
    model = open_stored(source, args)
    note(*model.notices)
    apply_qat_defaults(model, args)
    with result_folder(args, model.files, args.format == "gguf") as output:
        tokenizer, files = export_tokenizer(source, args)
        generation = source.generation_config
        stops = stop_tokens(
            generation.get("eos_token_id"), getattr(tokenizer, "eos_token_id", None)
        )
        if out_of_range := [i for i in stops if i >= model.vocab_size]:
            warn(
                f"the model has no embedding for the stop token {out_of_range[0]}, so it cannot "
                "generate it. If it should, name another with eos_token."
            )
        if args.format != "gguf":
            files |= generation_config_file(generation | ({"eos_token_id": stops} if stops else {}))
            files |= eval_options_for_export(source)

        def writer_for(dtype: str) -> Writer:
            if args.format != "gguf":
                return SafetensorsWriter(model, args, files, dtype)
            from burnish.weights.gguf_writer import GgufWriter

            ggml_type = args.quantization or dtype
            return GgufWriter(
                model,
                printable(Path(str(args.output_dir)).resolve().name),
                ggml_type,
                tokenizer,
                stops,
            )

        def write_and_measure(
            writer: Writer,
        ) -> tuple[Path, dict[str, float], precision.RoundingLoss | None]:
            folder, written = writer.write(output)
            return folder, *check.measure(written)

        writer = writer_for(model.dtype if args.dtype == "auto" else args.dtype)
        calibration, eval_sequences = sample_sequences(source, args, tokenizer)
        if isinstance(writer, SafetensorsWriter) and args.quantization == "gptq":
            if (dtype := drift.compute_dtype(model, device)) is None:
                raise InputError(f"gptq runs the model, which does not fit on {device}. Use int4.")
            tokens = writer.settings["calibration_tokens"] = sum(map(len, calibration))
            info(f"calibrating on {len(calibration):,} sequences, {tokens:,} tokens")
            with progress_bar("calibrating") as progress:
                writer.plan.calibrate(calibration, dtype, device, progress)
        check = make_check(source, model, args, eval_sequences, device)
        may_upcast = args.dtype == "auto" and not args.quantization and model.dtype != "float32"
        loss = None
        if may_upcast and check.base:
            loss = precision.sampled_loss(check.base, model, model.dtype)
            loss = loss or precision.last_stage_loss(source, model)
        if loss is None:
            folder, metrics, loss = write_and_measure(writer)
        if may_upcast and loss and not loss.is_negligible:
            precision.note_fp32_fallback(
                model.dtype, loss, f"`--dtype {model.dtype}` rounds them anyway."
            )
            writer = writer_for("float32")
            folder, metrics, loss = write_and_measure(writer)
        if non_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(
                f"the export fails its check: {non_finite[0]} is not finite. Nothing is saved."
            )
        result = {"format": args.format, **writer.settings, "stop_token_ids": stops}
        advice = serving_advice(result, check)
        (folder / "README.md").write_bytes(export_card(source, result, metrics, advice))
        total = sum(path.stat().st_size for path in folder.rglob("*"))
    drift.report(metrics)
    if loss and metrics["weight_error"] > 0:
        fix = "Leave out quantization and dtype to keep it."
        precision.report_loss(result["quantization"] or result["dtype"], loss, fix)
    info(f"saved: {args.output_dir}, {format_bytes(total)}")
    info(f"serve: {advice}")
    return {"output_dir": args.output_dir, **result, "bytes": total, "drift": metrics}


def export_card(
    source: ModelSource, settings: dict[str, Any], metrics: dict[str, float], advice: str
) -> bytes:
    is_folder = Path(source.name).is_absolute()
    origin = {"base_model": Path(source.name).name if is_folder else source.name}
    return model_card(
        "Exported model",
        [source],
        ["gguf"] * (settings["format"] == "gguf"),
        f"Exported with Burnish{', with an adapter merged in' * bool(source.adapter)}:",
        yaml_block(origin | settings),
        "Drift from the trained model, measured on the saved files:",
        yaml_block({name: float(f"{value:.4g}") for name, value in metrics.items()}),
        f"Serve it {advice}",
    )
