"""Tokenizes text in batches, and can escape special tokens so that they stay ordinary text."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, TypeVar

from burnish.data.errors import RowError
from burnish.data.tokenize import long_text
from burnish.errors import InputError

T = TypeVar("T")

# Inserted into a special token so that it does not match. A normalizer then removes it, which works
# because special tokens are matched before normalization.
_ESCAPE = "\ufdd2\ufdd3\ufdd2"
_QUOTED_ESCAPE = ascii(_ESCAPE)[1:-1]
_TAG = re.compile(r"<.+>|\[.+\]")


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((name for name in names if name.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def restore_escapes(text: str) -> str:
    """Undoes the quoting of escapes by a template that prints values with `tojson` or `repr`."""
    return text.replace(_QUOTED_ESCAPE, _ESCAPE)


class BatchTokenizer:
    def __init__(self, tokenizer: Any, escaping: bool, needs_offsets: bool) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        names = {*tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        self.special_names, self.special = names, any_of(names)
        # Not every tokenizer flags its turn markers as special: DeepSeek's do not.
        template = str(tokenizer.chat_template or "")
        tags = (t.content for t in added if _TAG.fullmatch(t.content))
        self._control = names | {tag for tag in tags if tag in template}
        self.control = any_of(self._control)
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend is None and (escaping or needs_offsets):
            option = "special_tokens_in_text='escape'" if escaping else "assistant_only_loss"
            raise InputError(f"{option} needs a fast tokenizer. Use a model with a tokenizer.json.")
        empty = tokenizer("")  # clears any padding and truncation left in the backend
        adds_bos = empty["input_ids"][:1] == [tokenizer.bos_token_id]
        self._double_bos = [tokenizer.bos_token_id] * 2 if adds_bos else None

    @cached_property
    def _escaping_backend(self) -> Any:
        """A copy of the backend that strips escapes. It is built only if a row needs it."""
        assert self.backend
        config = json.loads(self.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [step for step in (remove, config["normalizer"]) if step]
        config["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in config["added_tokens"]:
            token["normalized"] &= token["content"] not in self._control
        return type(self.backend).from_str(json.dumps(config))

    def escape(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """A copy of a JSON value in which matches of `tokens` tokenize as ordinary text."""
        if self.backend is None:
            raise RowError(
                "the text contains a special token, and only a fast tokenizer can keep it as "
                "text. Use a model with a tokenizer.json, or set special_tokens_in_text to 'allow'."
            )
        if isinstance(value, str):
            return tokens.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(k, tokens): self.escape(v, tokens) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tokens) for item in value]
        return value

    def _dispatch(self, texts: list[str], encode: Callable[[Any, list[str]], list[T]]) -> list[T]:
        """Sends escaped texts to the escaping backend, and the others to the original."""
        if not (escaped := [text for text in texts if _ESCAPE in text]):
            return encode(self.backend, texts)
        plain_results = iter(encode(self.backend, [text for text in texts if _ESCAPE not in text]))
        escaped_results = iter(encode(self._escaping_backend, escaped))
        return [next(escaped_results if _ESCAPE in text else plain_results) for text in texts]

    def ids(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if self.backend is None:
            found = [self.tokenizer.encode(t, add_special_tokens=add_special_tokens) for t in texts]
        else:
            found = self._dispatch(
                texts, partial(long_text.encode_ids, add_special_tokens=add_special_tokens)
            )
        # Text that was rendered by a chat template already starts with BOS.
        return [
            ids[1:] if add_special_tokens and ids[:2] == self._double_bos else ids for ids in found
        ]

    def with_offsets(self, texts: list[str]) -> list[long_text.Encoding]:
        """Encodings that have `ids`, and `offsets` in characters."""
        if self.backend is None:
            raise InputError("per-message loss flags need a fast tokenizer (a tokenizer.json).")
        return self._dispatch(texts, long_text.encode_with_offsets)
