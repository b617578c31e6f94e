"""What a merge and an export share: their inputs, the files beside the weights, and the result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from burnish._native import engine
from burnish.console import printable, warn
from burnish.errors import InputError
from burnish.inputs import of_data_options, of_options, require_kept
from burnish.options.weights import ResultOptions
from burnish.processor import copied_processor
from burnish.saved_tokenizer import stored_files, templates_in, with_templates
from burnish.sources import Source, read_json
from burnish.tokenizer import TEMPLATE, VOCABULARIES


def open_stored(source: Source, args: ResultOptions, as_change: bool = False) -> engine.StoredModel:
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


def copied_tokenizer(source: Source) -> dict[str, bytes]:
    """The tokenizer's files as they are. An adapter may bring a chat template alone."""
    folder = source.holder(*VOCABULARIES)
    files = stored_files(folder) if folder else {}
    if files and source.adapter and source.holder(TEMPLATE) == source.adapter != folder:
        brought = {TEMPLATE: (source.adapter / TEMPLATE).read_bytes()}
        files = with_templates(files, templates_in(files, False) | templates_in(brought, False))
    return files | (copied_processor(source) if files else {})


def yaml_block(value: Any) -> str:
    """Markdown that shows `value`, whatever text is in it."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def model_card(title: str, sources: Iterable[Source], tags: list[str], *parts: str) -> bytes:
    """The hub takes only its own names for base models."""
    bases = list(dict.fromkeys(s.name for s in sources if not Path(s.name).is_absolute()))
    head = {"base_model": bases} if bases else {}
    front = yaml.safe_dump({**head, "pipeline_tag": "text-generation", "tags": ["burnish", *tags]})
    return printable("\n\n".join([f"---\n{front}---", f"# {title}", *parts]) + "\n").encode()


@contextmanager
def result_folder(
    args: ResultOptions, inputs: Iterable[Path], is_gguf: bool = False
) -> Iterator[engine.Destination]:
    """What is written there appears only if the block ends well."""
    if not args.output_dir:
        raise InputError("output_dir is empty. Name the folder to write.")
    folder = Path(args.output_dir).expanduser()
    destination = engine.Destination(folder, list(inputs), args.overwrite_output_dir)
    if other := next(folder.glob("model*.safetensors" if is_gguf else "model.gguf"), None):
        destination.discard()
        raise InputError(
            f"{folder} has {other.name}, a result in another format. Choose another output folder."
        )
    try:
        yield destination
        if replaced := destination.replaced():
            require_kept(of_options(args) + of_data_options(args), replaced)
        destination.commit()
    finally:
        destination.discard()
