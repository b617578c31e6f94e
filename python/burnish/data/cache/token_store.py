"""Tokenises a source once, into a file that the engine maps."""

import hashlib
import json
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from burnish._native import engine
from burnish.console import Note, info
from burnish.data.cache.folder import Cache, cache_key, file_stamp
from burnish.data.cache.lazy_tokenizer import LazyTokenizer
from burnish.data.readers.arrow_reader import dataset_digest
from burnish.data.readers.reader import Reader
from burnish.data.tokenize.encoder import Encoded, EncodeOptions, Encoder
from burnish.data.vision.processor import VisionProcessor, build_image_store
from burnish.errors import InputError

QUIET_SECONDS = 10
# An iterable that was not asked to stream gives this many rows at least, to shuffle among.
MIN_ITERABLE_ROWS = 100_000


class StreamBudget(NamedTuple):
    """How much of a stream a run can use."""

    rows: int
    max_length: int  # 0 cuts nothing
    packing_length: int  # 0 without packing
    splits: bool  # long examples

    def met_by(self, piece: Encoded) -> float:
        """In rows."""
        starts, lengths = piece.offsets[:-1], np.diff(piece.offsets)
        if self.max_length and not self.splits:
            lengths = np.minimum(lengths, self.max_length)
        before = np.concatenate([[0], (piece.labels != -100).cumsum()])
        kept = before[starts + lengths] > before[starts + 1]
        if not self.packing_length:
            return float(kept.sum())
        filled = lengths if self.splits else np.minimum(lengths, self.packing_length)
        return float(filled[kept].sum() / self.packing_length)


@dataclass
class TokenizedSource:
    corpus: engine.Corpus
    key: str | None  # None if it is not known what the tokens depend on
    notices: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    skipped: int = 0
    was_cached: bool = False
    is_chat: bool = False

    @classmethod
    def open(cls, path: Path, key: str | None, was_cached: bool) -> "TokenizedSource":
        corpus = engine.Corpus.open(str(path))
        about = json.loads(corpus.metadata_json)
        notes = about.get("notes", ())
        notices = [Note(n) if i in notes else n for i, n in enumerate(about["notices"])]
        is_chat = about.get("is_chat", False)
        return cls(corpus, key, notices, about["stops"], about["skipped"], was_cached, is_chat)

    def seen_by(self, viewer: VisionProcessor | None) -> "TokenizedSource":
        if viewer and len(gallery := self.corpus.image_store):
            viewer.attach(gallery)
            heads = hashlib.sha256()
            for number in range(len(gallery)):
                heads.update(gallery.origin_header(number))
            self.key = self.key and cache_key(self.key, heads.digest())
        return self


def load_or_tokenize(
    reader: Reader,
    tokenizer: LazyTokenizer,
    how: EncodeOptions,
    cache: Cache | None,
    need: StreamBudget | None,
) -> list[TokenizedSource]:
    """One for the source, or one for each of its Megatron files."""
    if reader.paths and all(path.suffix == ".idx" for path in reader.paths):
        return [_megatron(path.with_suffix(""), cache) for path in reader.paths]
    need = need if reader.is_stream else None
    stamps = _stamps(reader.paths)
    content = _content(reader, cache) if cache and stamps is not None else None
    identity = content and not how.formatting_func and tokenizer.identity
    with ExitStack() as stack:
        key = None
        if cache and identity:
            asked = reader.split._replace(source=None)
            key = cache_key(content, identity, reader.name, asked, reader.how, how, need)
            path = cache.path(".tokens", key)
            with suppress(InputError, LookupError):
                found = TokenizedSource.open(path, key, True)
                found.notices[:0] = reader.notices
                # A row that was skipped may have got its image since.
                viewer = how.viewer
                if not viewer or (
                    not found.skipped and viewer.is_current(found.corpus.image_store)
                ):
                    return [found.seen_by(how.viewer)]
            cache.prune()
        else:
            path = Path(stack.enter_context(TemporaryDirectory(prefix="burnish-")), "rows.tokens")
        found_notices = list(reader.notices)
        _write(path, reader, tokenizer, how, need, stamps)
        made = TokenizedSource.open(path, key, False)
        made.notices[:0] = found_notices
        return [made.seen_by(how.viewer)]


def _stamps(paths: list[Path]) -> list[tuple[int, ...]] | None:
    with suppress(OSError):
        if all(path.is_file() for path in paths):
            return list(map(file_stamp, paths))
    return None


def _content(reader: Reader, cache: Cache) -> str | None:
    if not reader.paths:
        return dataset_digest(reader.object)
    try:
        return cache_key([(str(path), cache.digest(path)) for path in reader.paths])
    except OSError:
        return None  # Reading it will say why.


def _megatron(prefix: Path, cache: Cache | None) -> TokenizedSource:
    corpus = engine.Corpus.open_megatron(str(prefix))
    files = [Path(f"{prefix}{ending}") for ending in (".idx", ".bin")]
    return TokenizedSource(corpus, cache_key(prefix, *map(cache.digest, files)) if cache else None)


def _write(
    path: Path,
    reader: Reader,
    tokenizer: LazyTokenizer,
    how: EncodeOptions,
    need: StreamBudget | None,
    stamps: list[tuple[int, ...]] | None,
) -> None:
    encoder, writer = Encoder(tokenizer.loaded, how), None
    known, met = len(reader.notices), 0.0
    least = 0 if reader.split.streaming else MIN_ITERABLE_ROWS
    with closing(_with_progress(encoder, reader)) as pieces:
        for piece in pieces:
            if len(piece.locations):
                narrow = encoder.shape != "input_ids" and tokenizer.size <= 2**16
                writer = writer or engine.TokenWriter(str(path), narrow)
                gallery = build_image_store(piece.pictures)
                writer.append(piece.tokens, piece.labels, piece.offsets, piece.locations, gallery)
            if (
                need
                and (met := met + need.met_by(piece)) >= need.rows
                and encoder.total.rows >= least
            ):
                reader.note_early_end(encoder.total.rows)
                break
    if stamps is not None and _stamps(reader.paths) != stamps:
        raise InputError(f"{reader.name} changed while it was read. Run again once it is whole.")
    notices = [*reader.notices[known:], *encoder.notices()]
    about = {
        "notices": list(map(_as_text, notices)),
        "notes": [i for i, notice in enumerate(notices) if isinstance(notice, Note)],
        "is_chat": encoder.is_chat,
        "stops": encoder.stop_token_ids,
        "skipped": encoder.total.skipped,
    }
    assert writer
    starts = [(_as_text(prefix), before) for prefix, before in reader.starts]
    writer.commit(_as_text(reader.location_prefix), starts, json.dumps(about))


def _as_text(words: str) -> str:
    """A file's name need not be UTF-8."""
    return words.encode(errors="backslashreplace").decode()


def _with_progress(encoder: Encoder, reader: Reader) -> Generator[Encoded, None, None]:
    tokens, due = 0, time.monotonic() + QUIET_SECONDS
    with closing(encoder.run(reader.chunks())) as pieces:
        for piece in pieces:
            tokens += len(piece.tokens)
            if time.monotonic() > due:
                rows = encoder.total.rows
                info(f"tokenising {reader.name}: {rows:,} rows, {tokens:,} tokens so far")
                due = time.monotonic() + QUIET_SECONDS * (1 if sys.stderr.isatty() else 6)
            yield piece
