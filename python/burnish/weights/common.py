"""What a merge and an export share: their inputs, the files beside the weights, and the result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from burnish._native import engine
from burnish.config.weights import OutputOptions
from burnish.console import printable, warn
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.models.processor import copy_processor_files
from burnish.output.inputs import check_not_overwritten, data_option_files, option_files
from burnish.tokenizer.auto import CHAT_TEMPLATE_FILE, VOCAB_FILES
from burnish.tokenizer.files import chat_templates, read_tokenizer_files, with_templates


def open_stored(
    source: ModelSource, args: OutputOptions, as_change: bool = False
) -> engine.StoredModel:
    """Beside a base in floats, a QLoRA adapter's change would drown in its own base's rounding."""
    as_quantized = not (args.original_base or as_change)
    trained = source.adapter or source.folder
    if read_json(trained / "burnish_state.json").get("quantization", "none") != "none":
        warn(
            f"{trained} was saved with checkpoint_quantization, which rounds its weights to "
            "bfloat16 and can lose a small change. Use the run's final model."
        )
    return engine.StoredModel(
        source.folder, source.adapter, not args.allow_other_base, as_quantized
    )


def copy_tokenizer_files(source: ModelSource) -> dict[str, bytes]:
    """The tokenizer's files as they are. An adapter may bring a chat template alone."""
    folder = source.folder_with(*VOCAB_FILES)
    files = read_tokenizer_files(folder) if folder else {}
    if (
        files
        and source.adapter
        and source.folder_with(CHAT_TEMPLATE_FILE) == source.adapter != folder
    ):
        brought = {CHAT_TEMPLATE_FILE: (source.adapter / CHAT_TEMPLATE_FILE).read_bytes()}
        files = with_templates(files, chat_templates(files, False) | chat_templates(brought, False))
    return files | (copy_processor_files(source) if files else {})


def yaml_block(value: Any) -> str:
    """Markdown that shows `value`, whatever text is in it."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def model_card(title: str, sources: Iterable[ModelSource], tags: list[str], *parts: str) -> bytes:
    """The hub takes only its own names for base models."""
    bases = list(dict.fromkeys(s.name for s in sources if not Path(s.name).is_absolute()))
    head = {"base_model": bases} if bases else {}
    front = yaml.safe_dump({**head, "pipeline_tag": "text-generation", "tags": ["burnish", *tags]})
    return printable("\n\n".join([f"---\n{front}---", f"# {title}", *parts]) + "\n").encode()


@contextmanager
def result_folder(
    args: OutputOptions, inputs: Iterable[Path], is_gguf: bool = False
) -> Iterator[engine.OutputFolder]:
    """What is written there appears only if the block ends well."""
    if not args.output_dir:
        raise InputError("output_dir is empty. Name the folder to write.")
    folder = Path(args.output_dir).expanduser()
    destination = engine.OutputFolder(folder, list(inputs), args.overwrite_output_dir)
    if other := next(folder.glob("model*.safetensors" if is_gguf else "model.gguf"), None):
        destination.discard()
        raise InputError(
            f"{folder} has {other.name}, a result in another format. Choose another output folder."
        )
    try:
        yield destination
        if replaced := destination.replaced():
            check_not_overwritten(option_files(args) + data_option_files(args), replaced)
        destination.commit()
    finally:
        destination.discard()
