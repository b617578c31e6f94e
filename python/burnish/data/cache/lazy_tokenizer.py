"""A run's tokenizer, which is loaded only if there is text to tokenize.

Importing transformers takes seconds, so the tokenizer metadata that a run needs is cached too.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.data.cache.folder import Cache, cache_key
from burnish.data.tokenize.chat_template import STRFTIME_NOW
from burnish.hub import ModelSource
from burnish.tokenizer.auto import (
    load_tokenizer,
    restore_tokenizer,
    tokenizer_class,
    tokenizer_files,
)
from burnish.tokenizer.customize import add_tokens, configure_tokenizer, set_default_pad_token
from burnish.tokenizer.files import TOKENIZER_CONFIG_FILE, with_class

DATE_FILE = "template_date.txt"
_METADATA_FILE = "burnish-facts.json"
_IGNORED_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".ot"),
    *(".jsonl", ".md"),
)


class LazyTokenizer:
    def __init__(
        self,
        given: Any,
        cache: Cache | None = None,
        *,
        template: str | None = None,
        eos_token: str | None = None,
        new_tokens: Sequence[str] = (),
        new_special_tokens: Sequence[str] = (),
    ) -> None:
        """`given` is a tokenizer, or a ModelSource that has one."""
        self._given, self._cache = given, cache
        self._settings = template, eos_token, list(new_tokens), list(new_special_tokens)
        self.now = datetime.now()  # as templates see it
        if not isinstance(given, ModelSource):
            self._given = self.loaded  # A caller's object is configured immediately.

    @cached_property
    def loaded(self) -> Any:
        given = self._given
        tokenizer = (
            load_tokenizer(given) if isinstance(given, ModelSource) else restore_tokenizer(given)
        )
        template, eos_token, tokens, specials = self._settings
        add_tokens(tokenizer, tokens, specials)
        configure_tokenizer(tokenizer, template, eos_token)
        set_default_pad_token(tokenizer)
        return tokenizer

    @property
    def size(self) -> int:
        return int(self._metadata["size"])

    @property
    def first_added_id(self) -> int:
        """All ids from this one on are added tokens."""
        return int(self._metadata["first_added_id"])

    def id_of(self, role: str) -> int | None:
        """`role` is bos, eos or pad."""
        found: int | None = self._metadata[role]
        return found

    def names(self, ids: Sequence[int]) -> str:
        return ", ".join(self._metadata["added"].get(str(i), f"id {i}") for i in ids)

    @property
    def identity(self) -> str | None:
        """A cache key that covers everything that affects tokens, or None if that is unknown."""
        formats = self._metadata["clock"]
        if None in formats or not (identity := self._tokenizer_identity()):
            return None
        return cache_key(identity, [self.now.strftime(pattern) for pattern in formats])

    def files(self, model_type: str | None = None) -> dict[str, bytes]:
        """The tokenizer files to save with a model of this type, or with an adapter."""
        files = self._cached_files if "loaded" not in vars(self) else None
        files = dict(files or tokenizer_files(self.loaded))
        files.pop(_METADATA_FILE, None)
        name, implied_by = self._metadata["class"]
        if not model_type or model_type != implied_by or TOKENIZER_CONFIG_FILE not in files:
            files = with_class(files, name)
        return files | (
            {DATE_FILE: self.now.isoformat().encode()} if self._metadata["clock"] else {}
        )

    def restore_template_date(self, checkpoints: Sequence[Path]) -> None:
        """A template may print the date, so a resumed run must use its original one."""
        for folder in checkpoints:
            with suppress(OSError, ValueError):
                self.now = datetime.fromisoformat((folder / DATE_FILE).read_text())
                return

    def expose(self, replacement: Any = None) -> Any:
        """Hands the tokenizer to a caller who may mutate it, so its live state becomes the key."""
        self._given = self.loaded = (
            self.loaded if replacement is None else restore_tokenizer(replacement)
        )
        for name in ("_metadata", "_path", "_cached_files"):
            vars(self).pop(name, None)
        return self._given

    def _tokenizer_identity(self) -> str | None:
        return (
            self._identity_of_files
            if isinstance(self._given, ModelSource)
            else self._identity_of_object()
        )

    @cached_property
    def _identity_of_files(self) -> str | None:
        template, cache = self._settings[0], self._cache
        if not cache or (template and not Path(template).expanduser().is_file()):
            return self._identity_of_object() if cache else None
        folders = filter(None, (self._given.folder, self._given.adapter))
        paths = [
            p
            for f in folders
            for pattern in ("*", "*chat_templates/*")
            for p in sorted(f.glob(pattern))
        ]
        paths += [Path(template).expanduser()] if template else []
        try:
            relevant = [
                p
                for p in paths
                if p.is_file() and p.suffix not in _IGNORED_SUFFIXES and p.stat().st_size < 1 << 27
            ]
            return cache_key(
                [(p.parent.name, p.name, cache.digest(p)) for p in relevant], self._settings
            )
        except OSError:
            return None

    def _identity_of_object(self) -> str | None:
        """Hashes the live object. Returns None for custom code, which no version number covers."""
        tokenizer = self.loaded
        backend = getattr(tokenizer, "backend_tokenizer", None)
        is_known = type(tokenizer).__module__.startswith("transformers.") and backend is not None
        if not is_known or any(map(callable, vars(tokenizer).values())):
            return None
        assert backend is not None
        tokenizer("")  # clears any padding and truncation left in the backend
        try:
            model = backend.to_str()
        except Exception:  # It has a part that is written in Python.
            return None
        flags = (backend.encode_special_tokens, getattr(tokenizer, "sanitize_control_tokens", None))
        tokens = tokenizer.special_tokens_map, tokenizer.all_special_tokens, tokenizer.chat_template
        return cache_key(type(tokenizer), model, flags, tokens)

    @cached_property
    def _path(self) -> Path | None:
        identity = isinstance(self._given, ModelSource) and self._identity_of_files
        return self._cache.path(".tokenizer", identity) if self._cache and identity else None

    @cached_property
    def _cached_files(self) -> dict[str, bytes] | None:
        # Treat any corruption as a miss.
        with suppress(Exception), zipfile.ZipFile(self._path or "") as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            return files if _METADATA_FILE in files else None
        return None

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        if self._cached_files:
            return dict(json.loads(self._cached_files[_METADATA_FILE]))
        tokenizer = self.loaded
        added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        first = size = max(len(tokenizer), max(added, default=0) + 1)
        while first - 1 in added:
            first -= 1
        templates = tokenizer.chat_template
        text = " ".join(templates.values()) if isinstance(templates, dict) else templates or ""
        metadata = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
        metadata |= {"size": size, "first_added_id": first, "added": added}
        metadata["class"] = tokenizer_class(tokenizer)
        metadata["clock"] = [found[2] for found in STRFTIME_NOW.finditer(text)]
        stored = json.dumps(metadata).encode()
        if self._cache and self._path:
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w") as archive:
                for name, file in (tokenizer_files(tokenizer) | {_METADATA_FILE: stored}).items():
                    archive.writestr(name, file)
            self._cache.write(self._path, content.getvalue())
        return dict(json.loads(stored))
