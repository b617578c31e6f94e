"""Opens the input models and the output folder of a merge or an export."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish._native import engine
from burnish.config.weights import OutputOptions
from burnish.console import warn
from burnish.errors import InputError
from burnish.hub import ModelSource, read_json
from burnish.models.processor import copy_processor_files
from burnish.output.inputs import check_not_overwritten, data_option_files, option_files
from burnish.tokenizer.files import (
    CHAT_TEMPLATE_FILE,
    VOCAB_FILES,
    chat_templates,
    read_tokenizer_files,
    with_templates,
)


def open_stored(
    source: ModelSource, args: OutputOptions, as_task_vector: bool = False
) -> engine.StoredModel:
    """With `as_task_vector`, a QLoRA adapter is merged into its unquantized base model.

    Otherwise the quantization error would swamp the adapter's delta from that base.
    """
    as_quantized = not (args.original_base or as_task_vector)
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
    """The tokenizer's and processor's files. An adapter may override just the chat template."""
    folder = source.folder_with(*VOCAB_FILES)
    files = read_tokenizer_files(folder) if folder else {}
    if (
        files
        and source.adapter
        and source.folder_with(CHAT_TEMPLATE_FILE) == source.adapter != folder
    ):
        adapter_template = {CHAT_TEMPLATE_FILE: (source.adapter / CHAT_TEMPLATE_FILE).read_bytes()}
        files = with_templates(
            files, chat_templates(files, False) | chat_templates(adapter_template, False)
        )
    return files | (copy_processor_files(source) if files else {})


@contextmanager
def result_folder(
    args: OutputOptions, inputs: Iterable[Path], is_gguf: bool = False
) -> Iterator[engine.OutputFolder]:
    """Files appear in the folder only if the block succeeds."""
    if not args.output_dir:
        raise InputError("output_dir is empty. Name the folder to write.")
    folder = Path(args.output_dir).expanduser()
    output = engine.OutputFolder(folder, list(inputs), args.overwrite_output_dir)
    if other := next(folder.glob("model*.safetensors" if is_gguf else "model.gguf"), None):
        output.discard()
        raise InputError(
            f"{folder} has {other.name}, a result in another format. Choose another output folder."
        )
    try:
        yield output
        if replaced := output.replaced():
            check_not_overwritten(option_files(args) + data_option_files(args), replaced)
        output.commit()
    finally:
        output.discard()
