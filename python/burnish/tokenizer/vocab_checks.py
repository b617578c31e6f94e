"""Checks that a second model, or a replacement tokenizer, has the model's vocabulary."""

from collections.abc import Mapping
from typing import Any

from burnish.console import note, warn
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.tokenizer.auto import load_tokenizer, origin_of
from burnish.tokenizer.files import TOKENIZER_FILE, VOCAB_FILES, read_tokenizer_files


def check_same_vocab(
    tokenizer: Any, config: Mapping[str, Any], other: ModelSource, argument: str
) -> None:
    """Rejects a second model whose token ids mean other text. `config` is the first model's."""
    if other.folder_with(*VOCAB_FILES) is None:
        for key in ("model_type", "vocab_size", "bos_token_id"):
            if (value := other.config.get(key)) != config.get(key):
                raise InputError(
                    f"{argument} {other.name} has no tokenizer, and may not share the model's: its "
                    f"{key} is {value}, and the model's is {config.get(key)}. Copy its tokenizer's "
                    "files into its folder."
                )
        warn(
            f"{argument} {other.name} has no tokenizer. Its family, vocabulary size and BOS are "
            "the model's. Copy its tokenizer's files into its folder to have every token checked."
        )
        return
    second = load_tokenizer(other)
    ours, theirs = tokenizer.get_vocab(), second.get_vocab()
    extra = theirs.keys() - ours.keys()
    mismatched = [token for token, index in ours.items() if theirs.get(token) != index]
    if mismatched := mismatched or list(extra - second.get_added_vocab().keys()):
        token = min(mismatched)
        raise InputError(
            f"{argument} {other.name} has another tokenizer: the id of {token!r} is "
            f"{theirs.get(token, 'missing')} there and {ours.get(token, 'missing')} in the "
            "model's. Choose one that shares the model's tokenizer."
        )
    if extra:
        note(f"{argument} has {len(extra)} tokens that the model lacks, such as {min(extra)!r}.")


def check_replacement_tokenizer(
    tokenizer: Any, model: ModelSource, argument: str, is_pretraining: bool
) -> None:
    """Checks a tokenizer that the user chose instead of the one that comes with the weights.

    Only pre-training can teach a model a different vocabulary.
    """
    if model.scratch_config or (folder := model.folder_with(*VOCAB_FILES)) is None:
        return
    try:
        origin = origin_of(tokenizer)
        if origin and origin.files.get(TOKENIZER_FILE, 0) == read_tokenizer_files(folder).get(
            TOKENIZER_FILE
        ):
            return
        current, given = load_tokenizer(model).get_vocab(), tokenizer.get_vocab()
    except InputError:  # A corrupt tokenizer is a common reason to name another.
        return
    if moved := [token for token, index in current.items() if given.get(token) != index]:
        message = (
            f"{argument} lacks or renumbers {len(moved):,} of the model's tokens, such as "
            f"{min(moved)!r}, so the weights must learn them anew. Leave it out to keep the "
            "model's own"
        )
        if not is_pretraining:
            raise InputError(f"{message}, or move the model to it with `burnish pretrain`.")
        warn(f"{message}.")
