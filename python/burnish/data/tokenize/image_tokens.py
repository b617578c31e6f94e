"""Takes the pictures of the row at hand from its columns to their place among its tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from burnish.console import Note
from burnish.data.errors import Notify, RowError
from burnish.data.formats.media import COLUMNS, PLACEHOLDERS, MediaItem, MediaPlacer, unread_keys
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.data.vision.processor import ImageSpan, ProcessedImage, VisionProcessor


class ImageTokenizer:
    def __init__(self, viewer: VisionProcessor, renderer: ChatRenderer, notify: Notify) -> None:
        self.viewer, self.renderer, self.notify = viewer, renderer, notify
        self.seen: list[ProcessedImage] = []

    @cached_property
    def _written(self) -> dict[str, str]:
        """Each marker, with the special tokens around it, if the chat template prints it."""
        found, around = {}, f"(?:{self.renderer.special.pattern})*"
        for kind, marker in self.viewer.markers.items():
            if own := re.search(around + re.escape(marker) + around, self.renderer.written(kind)):
                found[kind] = own[0]
        return found

    def _marker(self, kind: str) -> str:
        return self._written.get(kind, self.viewer.markers[kind])

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        """Finds each kind's marker in any form, in a group of its name."""
        groups = []
        for kind, marker in self.viewer.markers.items():
            forms = map(re.escape, (self._marker(kind), marker, PLACEHOLDERS[kind]))
            groups.append(f"(?P<{kind}>{'|'.join(forms)})")
        return re.compile("|".join(groups))

    def take(
        self, row: Mapping[str, Any], columns: list[str], folder: Path | None, lone_marks: bool
    ) -> Mapping[str, Any]:
        """Reads the pictures, and gives the row with only marks left of them in its `columns`."""

        def parts_for(medium: MediaItem) -> list[dict[str, str]]:
            if medium.kind not in self.viewer.markers:
                self.notify(Note("the model takes no video, so its frames were given as images."))
                frames = self.viewer.frames_of(medium, folder, self.notify)
                return [part for frame in frames for part in parts_for(MediaItem("image", frame))]
            self.seen.append(
                self.viewer.see(medium, self._marker(medium.kind), folder, self.notify)
            )
            return [self.part_for(medium.kind)]

        self.seen = []
        if not columns:
            if any(row.get(name) for name in COLUMNS):
                raise RowError("formatting_func cannot place pictures. Give the row as messages.")
            return row
        placer = MediaPlacer(row, parts_for, lone_marks)
        values = placer.insert_media([row[name] for name in columns], lambda: self.marker_pattern)
        for key in unread_keys(row, bool(self.seen)):
            name = "video" if "video" in key.lower() else "image"
            raise RowError(
                f"the column {key!r} seems to hold {name}s, but is not read. Add {name}={key} to "
                "dataset_columns, or name it in ignore_columns."
            )
        return {**row, **dict.fromkeys(COLUMNS), **dict(zip(columns, values, strict=True))}

    def part_for(self, kind: str) -> dict[str, str]:
        """Of a message. What the template would leave out goes in as text."""
        return (
            {"type": kind}
            if kind in self._written
            else {"type": "text", "text": PLACEHOLDERS[kind]}
        )

    def normalize_markers(self, text: str) -> str:
        """As the processor takes it."""
        return self.marker_pattern.sub(lambda mark: self._marker(str(mark.lastgroup)), text)

    def expanded(
        self, text: str, seen: Sequence[ProcessedImage], is_start: bool = False
    ) -> tuple[str, Callable[[int], int]]:
        """With each marker replaced, and the way from a place in `text` to the same there."""
        marks = list(self.marker_pattern.finditer(text))
        pieces, done, ends, growths = [], 0, [], [0]
        for mark, own in zip_longest(marks, seen[: len(marks)] if is_start else seen):
            if not mark or not own or mark.lastgroup != own.kind:
                raise RowError(
                    f"the row has {len(seen)} images and videos, but its text comes out with "
                    f"{len(marks)} of the markers {' and '.join(self.viewer.markers.values())}. "
                    "Give one for each, in order, and use a chat template that keeps them."
                )
            pieces += [text[done : mark.start()], own.form.text]
            done = mark.end()
            ends.append(done)
            growths.append(growths[-1] + len(own.form.text) - len(mark[0]))
        return "".join(pieces) + text[done:], lambda at: at + growths[bisect_right(ends, at)]

    def locate(
        self, examples: Sequence[Any], seen: Sequence[Sequence[ProcessedImage]], first_example: int
    ) -> list[ImageSpan]:
        """Finds the pictures in each example's tokens, and takes the loss off them."""
        import numpy as np

        found = []
        for number, (tokens, labels) in enumerate(examples):
            slots = np.flatnonzero(np.isin(tokens, self.viewer.placeholders)).tolist()
            if len(slots) != (wanted := sum(own.form.slots for own in seen[number])):
                raise RowError(
                    f"the row has {len(seen[number])} images and videos, which take {wanted} image "
                    f"tokens, but its text has {len(slots)}. Give each one marker, and no others."
                )
            done = end = 0
            for own in seen[number]:
                first, done = max(slots[done] - own.form.lead, end), done + own.form.slots
                end = min(
                    slots[done - 1] + 1 + own.form.trail, *slots[done : done + 1], len(tokens)
                )
                labels[first:end] = -100
                found.append(ImageSpan(first_example + number, first, end, own))
        return found
