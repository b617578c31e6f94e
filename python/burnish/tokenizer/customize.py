"""Applies a run's options to a tokenizer: chat template, EOS, added tokens and padding."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.console import note
from burnish.errors import InputError
from burnish.tokenizer.auto import AutoTokenizer, check_added_tokens, origin_of, read_template


def configure_tokenizer(
    tokenizer: Any, chat_template_path: str | None, eos_token: str | None = None
) -> None:
    if chat_template_path and (path := Path(chat_template_path).expanduser()).suffix in (
        ".jinja",
        ".j2",
    ):
        tokenizer.chat_template = read_template(path, "chat_template_path")
    elif chat_template_path:
        template_tokenizer = AutoTokenizer.from_pretrained(chat_template_path)
        if not template_tokenizer.chat_template:
            raise InputError(f"chat_template_path: {chat_template_path} has no chat template.")
        template, known = template_tokenizer.get_chat_template(), tokenizer.get_vocab()
        markers = [
            t
            for t in template_tokenizer.get_added_vocab()
            if t in template or t == template_tokenizer.eos_token
        ]
        if missing := [token for token in markers if token not in known]:
            raise InputError(
                f"the template of {chat_template_path} needs tokens that this model lacks: "
                f"{', '.join(missing)}. Give a .jinja file that uses the model's own tokens, or "
                "add them with new_special_tokens."
            )
        tokenizer.chat_template, eos_token = template, eos_token or template_tokenizer.eos_token
    if eos_token is not None:
        if eos_token not in tokenizer.get_vocab():
            raise InputError(
                f"eos_token {eos_token!r} is not a token of this model. Choose one that is."
            )
        tokenizer.eos_token = eos_token


def add_tokens(tokenizer: Any, words: Sequence[str], special_words: Sequence[str]) -> None:
    if "" in (*words, *special_words):
        raise InputError("a new token is empty. Remove it.")
    # Adding an existing token again would split it out of every longer word that contains it.
    known = [word for word in words if _is_one_token(tokenizer, word)]
    if known := [word for word in known if word not in tokenizer.get_added_vocab()]:
        note(f"{len(known)} of new_tokens, such as {known[0]!r}, are tokens already.")
    if words := [word for word in words if word not in known]:
        tokenizer.add_tokens(words)
    if special_words:
        tokenizer.add_tokens(list(special_words), special_tokens=True)
    check_added_tokens(tokenizer)


def _is_one_token(tokenizer: Any, word: str) -> bool:
    ids = tokenizer.encode(word, add_special_tokens=False)
    return bool(ids == [tokenizer.convert_tokens_to_ids(word)] and tokenizer.decode(ids) == word)


def set_default_pad_token(tokenizer: Any) -> None:
    """Defaults the pad token to EOS, as TRL does, without changing the saved files."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
        if (origin := origin_of(tokenizer)) and "pad_token" not in origin.state.special:
            origin.state.special["pad_token"] = tokenizer.pad_token
