"""Tokenises text in batches, and handles special tokens that users' text spells out."""

import json
import re
from typing import Any

from burnish.data import long_text
from burnish.errors import InputError

# Breaks up a spelt-out token. Special tokens are matched before the normaliser removes this.
_BREAK = "\ufdd2\ufdd3\ufdd2"


class Tokens:
    def __init__(self, tokenizer: Any, escaping: bool, needs_offsets: bool) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        names = {*tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        longest_first = sorted((name for name in names if name.strip()), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend is None and (escaping or needs_offsets):
            option = "special_tokens_in_text='escape'" if escaping else "assistant_only_loss"
            raise InputError(f"{option} needs a fast tokenizer. Use a model with a tokenizer.json.")
        tokenizer("")  # clears any padding and truncation left in the back end
        if escaping and self.backend is not None:
            config = json.loads(self.backend.to_str())
            remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
            steps = [step for step in (remove, config["normalizer"]) if step]
            config["normalizer"] = {"type": "Sequence", "normalizers": steps}
            for token in config["added_tokens"]:
                token["normalized"] &= token["content"] not in names
            self.backend = type(self.backend).from_str(json.dumps(config))

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value whose spelt-out special tokens tokenise as ordinary text."""
        if isinstance(value, str):
            return self.special.sub(lambda m: m[0][0] + _BREAK + m[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def ids(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if self.backend is None:
            return [self.tokenizer.encode(t, add_special_tokens=add_special_tokens) for t in texts]
        return long_text.ids_of(self.backend, texts, add_special_tokens)

    def with_offsets(self, texts: list[str]) -> list[Any]:
        """Encodings that have `ids`, and `offsets` in characters."""
        if self.backend is None:
            raise InputError("flags on turns need a fast tokenizer. Use one with a tokenizer.json.")
        return long_text.encodings_of(self.backend, texts)
