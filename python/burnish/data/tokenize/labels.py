"""Tokenises rendered rows, and finds which of their tokens are trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from burnish.data.tokenize.assistant_spans import Span
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer
from burnish.data.vision.processor import ProcessedImage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Pair = tuple[NDArray[np.int32], NDArray[np.int32]]
    Notify = Callable[[str], None]


class RenderedText(NamedTuple):
    """A rendered row. Loss starts after `prompt`, is in `spans` if given, and is not in `holes`."""

    text: str
    prompt: str | None = None
    spans: list[Span] | None = None
    holes: list[Span] | None = None
    seen: tuple[ProcessedImage, ...] = ()
    stops: tuple[tuple[int, int], ...] = ()  # a character, and the label of the token that has it


def tokenize_with_labels(
    texts: list[RenderedText], tokens: BatchTokenizer, is_chat: bool, notify: Notify
) -> Iterator[Pair]:
    """Tokenises all at once, and labels each when it is asked for."""
    import numpy as np

    whole, encodings = [text.text for text in texts], []
    if any(text.spans is not None or text.holes or text.stops for text in texts):
        encodings = tokens.with_offsets(whole)
        all_ids = [encoding.ids for encoding in encodings]
    else:
        all_ids = tokens.ids(whole, not is_chat)
    asked = [text.prompt for text in texts if text.prompt is not None]
    prompts = iter(tokens.ids(asked, not is_chat))
    for i, (text, ids) in enumerate(zip(texts, all_ids, strict=True)):
        array = np.array(ids, np.int32)
        labels = array.copy()
        for at, stop in text.stops:
            labels[encodings[i].offsets[:, 1].searchsorted(at, "right")] = stop
        if ids and (text.spans is not None or text.holes):
            starts, ends = encodings[i].offsets.T
            inside = _overlapping(starts, ends, text.holes or text.spans or [])
            labels[inside if text.holes else ~inside] = -100
        if text.prompt is not None:
            labels[: _boundary(next(prompts), ids, notify)] = -100
        yield array, labels


def _overlapping(
    starts: NDArray[np.int64], ends: NDArray[np.int64], spans: list[Span]
) -> NDArray[np.bool_]:
    """A token is in a span if more of them start before its end than end by its start."""
    import numpy as np

    firsts, lasts = np.sort(np.array(spans, np.int64).reshape(-1, 2), axis=0).T
    return np.asarray(firsts.searchsorted(ends, "left") > lasts.searchsorted(starts, "right"))


def _boundary(prompt: list[int], ids: list[int], notify: Notify) -> int:
    """The completion starts at the first token that the prompt alone does not have."""
    if ids[: len(prompt)] == prompt:
        return len(prompt)
    notify(
        "the prompt's tokens change when the completion follows, as a token straddles the "
        "boundary or the template renders the prompt anew. Loss starts at the first token that "
        "differs. If the prompt ends with a space, move that to the completion."
    )
    return next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(ids))
