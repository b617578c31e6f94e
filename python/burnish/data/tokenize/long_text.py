"""Tokenises text of any length in bounded memory.

While it works, the tokenizers library holds over 100 bytes for each character. So texts go to it in
batches of a bounded size, and a long one in overlapping windows.

Two windows are joined at the end of a word. Normalisers and pre-tokenisers read from left to right,
and look no further than the end of the run of letters, digits or spaces that they are in. So only
a window's edges can be tokenised otherwise than in the whole text. A join is made only where both
windows give the very same tokens for hundreds of characters, which shows that neither edge reaches
it. That also holds where BPE takes the whole text as one word, since a sequence of tokens is BPE's
result if each pair of neighbours in it is. Other models are joined only between the pre-tokeniser's
words. Where no join can be made, the first window is made longer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish.data.errors import RowError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# All in characters.
BATCH = 2_000_000  # A longer text goes in windows.
WINDOW = 250_000
OVERLAP = 1024  # on each side of a join
MAX_UNBROKEN = 4_000_000

_WORD_END = re.compile(r"(?<=\w)\W")


class Encoding(NamedTuple):
    ids: list[int]
    offsets: NDArray[np.int64]  # [tokens, 2]: each one's start and end, in characters


def check_breaks(text: str) -> None:
    """Refuses text with a stretch that would have to be tokenised whole, and is too long for it."""
    last = 0
    while len(text) - last > MAX_UNBROKEN:
        # One word end in each window is enough, so usual text is hardly read.
        found = _WORD_END.search(text, last + WINDOW, last + WINDOW + MAX_UNBROKEN)
        if found is None and len(text) - last >= WINDOW + MAX_UNBROKEN:
            raise RowError(
                f"the row has over {MAX_UNBROKEN:,} characters in which no word ends, which is too "
                "many to tokenise. Break them into lines or rows, or remove the row."
            )
        last = found.start() if found else len(text)


def encode_ids(backend: Any, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
    """The ids that `backend`, a `tokenizers.Tokenizer`, gives each whole text."""
    ids = []
    for batch in _batches(texts):
        if len(batch[0]) > BATCH:
            ids.append(_joined([own for own, _ in _pieces(backend, batch[0], add_special_tokens)]))
        else:
            encodings = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
            ids += [encoding.ids for encoding in encodings]
    return ids


def encode_with_offsets(backend: Any, texts: Sequence[str]) -> list[Encoding]:
    """The same with offsets, and with no special token added."""
    import numpy as np

    found = []
    for batch in _batches(texts):
        if len(batch[0]) > BATCH:
            ids, offsets = zip(*_pieces(backend, batch[0], False), strict=True)
            found.append(Encoding(_joined(ids), np.concatenate(offsets)))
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


def _joined(pieces: Sequence[NDArray[np.int32]]) -> list[int]:
    """Equal ids share one object, which takes a token from 40 bytes to 8."""
    shared: dict[int, int] = {}
    ids: list[int] = []
    for piece in pieces:
        own = piece.tolist()
        ids += map(shared.setdefault, own, own)
    return ids


class _Window:
    """The text from `start` to a little past `join`, the first word end from `least` on."""

    def __init__(self, backend: Any, text: str, special: bool, start: int, least: int) -> None:
        import numpy as np

        found = _WORD_END.search(text, least, len(text) - OVERLAP)
        self.start, self.join = start, found.start() if found else None
        end = len(text) if self.join is None else self.join + OVERLAP
        self.encoding = encoding = backend.encode(text[start:end], add_special_tokens=special)
        self.ids, self.offsets = np.array(encoding.ids, np.int32), _offsets(encoding) + start

    def around(self, place: int) -> slice:
        """The tokens that start in the middle of the overlap at `place`."""
        starts = self.offsets[:, 0]
        (near,) = (abs(starts - place) < OVERLAP // 2).nonzero()
        return slice(near[0], near[-1] + 1) if len(near) else slice(0, 0)

    def count_words(self, part: slice) -> int:
        return len(set(map(self.encoding.token_to_word, range(part.start, part.stop))))

    def tokens(self, part: slice) -> tuple[list[int], list[list[int]]]:
        return self.ids[part].tolist(), self.offsets[part].tolist()


def _pieces(
    backend: Any, text: str, special: bool
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    """Ids and offsets in order. Special tokens that are added stay only at the two ends."""
    left, first = _Window(backend, text, special, 0, WINDOW), 0
    least_words = 1 if type(backend.model).__name__ == "BPE" else 2
    while (join := left.join) is not None:
        right = _Window(backend, text, special, join - OVERLAP, join + WINDOW)
        ours, theirs = left.around(join), right.around(join)
        if left.count_words(ours) >= least_words and left.tokens(ours) == right.tokens(theirs):
            yield left.ids[first : ours.start], left.offsets[first : ours.start]
            left, first = right, theirs.start
        else:  # Doubling keeps the total work linear.
            left = _Window(backend, text, special, left.start, 2 * join - left.start)
    yield left.ids[first:], left.offsets[first:]
