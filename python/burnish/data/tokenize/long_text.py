"""Tokenizes text of any length in bounded memory.

The tokenizers library needs over 100 bytes per character while it works, so texts are sent in
bounded batches, and a long text in overlapping windows.

Two windows are joined at the end of a word. Normalizers and pre-tokenizers read left to right, and
look no further than the end of the current run of letters, digits or spaces, so only a window's
edges can tokenize differently from the whole text. A join is made only where both windows give
identical tokens for hundreds of characters, which shows that neither edge affects it. That also
holds if BPE treats the whole text as one word, since a token sequence is a BPE result if every
adjacent pair in it is. Other models are joined only between the pre-tokenizer's words. If no join
is possible, the first window is extended.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish.data.values import WORD_END

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# All in characters.
BATCH = 2_000_000  # A longer text is tokenized in windows.
WINDOW = 250_000
OVERLAP = 1024  # on each side of a join


class Encoding(NamedTuple):
    ids: list[int]
    offsets: NDArray[np.int64]  # [tokens, 2]: each one's start and end, in characters


def encode_ids(backend: Any, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
    """The ids that `backend`, a `tokenizers.Tokenizer`, gives each whole text."""
    ids = []
    for batch in _batches(texts):
        if len(batch[0]) > BATCH:
            windows = _encode_windows(backend, batch[0], add_special_tokens)
            ids.append(_concatenate([window_ids for window_ids, _ in windows]))
        else:
            encodings = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
            ids += [encoding.ids for encoding in encodings]
    return ids


def encode_with_offsets(backend: Any, texts: Sequence[str]) -> list[Encoding]:
    """Like `encode_ids`, but with offsets and without added special tokens."""
    import numpy as np

    found = []
    for batch in _batches(texts):
        if len(batch[0]) > BATCH:
            ids, offsets = zip(*_encode_windows(backend, batch[0], False), strict=True)
            found.append(Encoding(_concatenate(ids), np.concatenate(offsets)))
        else:
            encodings = backend.encode_batch(batch, add_special_tokens=False)
            found += [Encoding(encoding.ids, _offsets(encoding)) for encoding in encodings]
    return found


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        if batch and size + len(text) > BATCH:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def _offsets(encoding: Any) -> NDArray[np.int64]:
    import numpy as np

    return np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)


def _concatenate(arrays: Sequence[NDArray[np.int32]]) -> list[int]:
    """Interns the ids, which takes a list entry from 40 bytes to 8."""
    shared: dict[int, int] = {}
    ids: list[int] = []
    for array in arrays:
        values = array.tolist()
        ids += map(shared.setdefault, values, values)
    return ids


class _Window:
    """The text from `start` to a little past `join`, the first word end from `min_join` on."""

    def __init__(self, backend: Any, text: str, special: bool, start: int, min_join: int) -> None:
        import numpy as np

        found = WORD_END.search(text, min_join, len(text) - OVERLAP)
        self.start, self.join = start, found.start() if found else None
        end = len(text) if self.join is None else self.join + OVERLAP
        self.encoding = encoding = backend.encode(text[start:end], add_special_tokens=special)
        self.ids, self.offsets = np.array(encoding.ids, np.int32), _offsets(encoding) + start

    def around(self, position: int) -> slice:
        """The tokens that start in the middle of the overlap at `position`."""
        starts = self.offsets[:, 0]
        (near,) = (abs(starts - position) < OVERLAP // 2).nonzero()
        return slice(near[0], near[-1] + 1) if len(near) else slice(0, 0)

    def count_words(self, part: slice) -> int:
        return len(set(map(self.encoding.token_to_word, range(part.start, part.stop))))

    def tokens(self, part: slice) -> tuple[list[int], list[list[int]]]:
        return self.ids[part].tolist(), self.offsets[part].tolist()


def _encode_windows(
    backend: Any, text: str, special: bool
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    """Ids and offsets in order. Special tokens that are added stay only at the two ends."""
    left, first = _Window(backend, text, special, 0, WINDOW), 0
    min_words = 1 if type(backend.model).__name__ == "BPE" else 2
    while (join := left.join) is not None:
        right = _Window(backend, text, special, join - OVERLAP, join + WINDOW)
        left_overlap, right_overlap = left.around(join), right.around(join)
        agree = left.tokens(left_overlap) == right.tokens(right_overlap)
        if agree and left.count_words(left_overlap) >= min_words:
            yield left.ids[first : left_overlap.start], left.offsets[first : left_overlap.start]
            left, first = right, right_overlap.start
        else:  # Doubling keeps the total work linear.
            left = _Window(backend, text, special, left.start, 2 * join - left.start)
    yield left.ids[first:], left.offsets[first:]
