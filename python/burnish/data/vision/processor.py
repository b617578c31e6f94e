"""A model's own processor: what tokens a picture takes, and later its pixels."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish.data.errors import Notify, RowError, short_repr
from burnish.data.formats.media import MediaItem
from burnish.data.vision import image_io
from burnish.errors import InputError

if TYPE_CHECKING:
    from burnish._native import engine

_REMEMBERED_SIZES = 4096


class ImageLayout(NamedTuple):
    """What the processor makes of a picture of some size."""

    text: str  # that takes the marker's place
    lead: int  # its tokens before the first that the tower fills in
    slots: int
    trail: int
    frames: int
    height: int
    width: int
    seconds: float


class ProcessedImage(NamedTuple):
    kind: str
    form: ImageLayout
    key: int
    origin: bytes  # a line of JSON, and then the bytes of any frames that have no file


class ImageSpan(NamedTuple):
    """A picture among an example's tokens."""

    example: int
    first: int
    end: int
    seen: ProcessedImage


def _key(kind: str, frames: Sequence[image_io.ImageBytes]) -> int:
    digests = b"".join(hashlib.sha256(frame.content).digest() for frame in frames)
    return int.from_bytes(hashlib.sha256(kind.encode() + digests).digest()[:8], "little")


def _stamp(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _lookups(frames: Sequence[image_io.ImageBytes], folder: Path | None) -> list[list[Any]]:
    """Where each of a row's paths led, and for a folder its stamp, which follows its listing."""
    ends = {f.asked: f.path.parent if f.is_listed else f.path for f in frames if f.path and f.asked}
    return [
        [asked, folder and str(folder), str(end), *(_stamp(end) if end.is_dir() else ())]
        for asked, end in ends.items()
    ]


def _in_natural_order(path: Path) -> list[Any]:
    return [int(p) if i % 2 else p for i, p in enumerate(re.split("([0-9]+)", path.name))]


class VisionProcessor:
    def __init__(
        self,
        load: Callable[[], Any],
        files: Callable[[], dict[str, bytes]],
        vision: dict[str, Any],
        args: Any,
    ) -> None:
        """`files` gives the processor's own, and `vision` is as in the engine's `limits_of`."""
        self._load, self._files, self._vision = load, files, vision
        self.limits = image_io.ImageLimits(args.max_image_pixels, args.allow_image_urls)
        self.fps = args.video_fps
        self._forms: dict[Any, ImageLayout] = {}

    def __repr__(self) -> str:
        """It is part of the token cache's keys."""
        return repr((self.limits, self.fps, self._vision, sorted(self.files.items())))

    @cached_property
    def processor(self) -> Any:
        return self._load()

    @cached_property
    def files(self) -> dict[str, bytes]:
        return self._files()

    @property
    def placeholders(self) -> list[int]:
        return list(self._vision["placeholders"])

    @cached_property
    def markers(self) -> dict[str, str]:
        """What the processor replaces, for each kind that it takes."""
        kinds = ["image"] + ["video"] * hasattr(self.processor, "video_processor")
        found = {kind: getattr(self.processor, f"{kind}_token", None) for kind in kinds}
        found["image"] = getattr(self.processor, "boi_token", found["image"])
        return {kind: str(token) for kind, token in found.items() if token}

    def frames_of(self, medium: MediaItem, folder: Path | None, notify: Notify) -> list[Any]:
        given = medium.given
        if medium.kind == "image":
            return [given]
        if isinstance(given, str | Path):
            with suppress(OSError, ValueError):
                found = image_io.resolve_path(given, folder, notify).iterdir()
                paths = sorted((p for p in found if p.name[0] != "."), key=_in_natural_order)
                given = [image_io.FramePath(path, str(given)) for path in paths]
        if not isinstance(given, list | tuple) or not given:
            raise RowError(
                f"a video is {short_repr(given)}. Give a list of its frames, or a folder of them, such "
                f"as `ffmpeg -i FILE -vf fps={self.fps:g} FOLDER/%04d.jpg` writes."
            )
        return list(given)

    def see(
        self, medium: MediaItem, marker: str, folder: Path | None, notify: Notify
    ) -> ProcessedImage:
        """Decodes each frame, so that a bad one is found before training."""
        import numpy as np

        given = self.frames_of(medium, folder, notify)
        found = [image_io.load_bytes(frame, folder, self.limits, notify) for frame in given]
        frames = [image_io.decode(frame, self.limits) for frame in found]
        if len(sizes := {frame.size for frame in frames}) > 1:
            raise RowError(f"a video's frames have the sizes {sorted(sizes)}. Give them one size.")
        if (size := (marker, len(frames), *sizes)) not in self._forms:
            ids, pixels, facts = self._process(medium.kind, frames, marker)
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            slots = np.flatnonzero(np.isin(ids, self.placeholders)).tolist()
            again = self.processor.tokenizer.encode(text, add_special_tokens=False)
            if not slots or again != ids or not len(pixels):
                raise InputError(
                    f"the processor does not turn {marker} into the model's image tokens "
                    f"{self.placeholders}. Use the model's own processor."
                )
            if len(self._forms) >= _REMEMBERED_SIZES:
                self._forms.clear()
            self._forms[size] = ImageLayout(
                text, slots[0], len(slots), len(ids) - 1 - slots[-1], *facts
            )
        key = _key(medium.kind, found)
        parts = [[str(f.path), *_stamp(f.path)] if f.path else len(f.content) for f in found]
        head = json.dumps([medium.kind, key, parts, *_lookups(found, folder)]).encode()
        origin = b"".join([head, b"\n", *(f.content for f in found if not f.path)])
        return ProcessedImage(medium.kind, self._forms[size], key, origin)

    def _process(
        self, kind: str, frames: list[Any], text: str
    ) -> tuple[list[int], Any, tuple[Any, ...]]:
        from burnish.data.vision.pixels import split_pixels

        count = len(frames)
        timing = {"fps": self.fps, "total_num_frames": count, "duration": count / self.fps}
        clip = {"video_metadata": [timing | {"frames_indices": list(range(count))}]}
        given = {"videos": [[frames]], "do_sample_frames": False, **clip}
        try:
            made = self.processor(
                text=[text],
                add_special_tokens=False,
                return_tensors="pt",
                **({"images": [frames]} if kind == "image" else given),
            )
        except Exception as error:  # It may raise anything.
            raise RowError(
                f"the processor failed on the {kind} of {frames[0].width} x {frames[0].height} "
                f"pixels, with {type(error).__name__}: {str(error)[:300]!r}. Mend or remove it."
            ) from None
        ((pixels, *facts),) = split_pixels(made, self._vision["patch_size"], by_tile=False)
        return made["input_ids"][0].tolist(), pixels, tuple(facts)

    def _pixels(self, origin: bytes) -> Any:
        """The engine calls it from threads of its own, and takes a text for a failure."""
        try:
            head, _, rest = origin.partition(b"\n")
            kind, key, parts, *_ = json.loads(head)
            found = []
            for part in parts:
                if isinstance(part, int):
                    found.append(image_io.ImageBytes("in a row", rest[:part]))
                    rest = rest[part:]
                else:
                    found.append(image_io.read_file(Path(part[0]), self.limits))
            if _key(kind, found) != key:
                return (
                    f"the {kind} {found[0].name} changed during the run. Put it back, and resume."
                )
            frames = [image_io.decode(frame, self.limits) for frame in found]
            return self._process(kind, frames, self.markers[kind])[1]
        except Exception as error:
            words = str(error) if isinstance(error, InputError) else repr(error)
            return words.encode(errors="backslashreplace").decode()

    def attach(self, gallery: engine.ImageStore) -> None:
        if len(gallery):
            _ = self.markers  # Loaded here, and not in one of the engine's threads.
            gallery.set_loader(self._pixels)

    def is_current(self, gallery: engine.ImageStore) -> bool:
        """Whether the rows still lead to the files of cached pictures, and those are unchanged."""
        try:
            for number in range(len(gallery)):
                _, _, parts, *lookups = json.loads(gallery.origin_header(number))
                files = [part for part in parts if isinstance(part, list)]
                for asked, start, name, *stamp in lookups:
                    if (
                        str(image_io.resolve_path(asked, start and Path(start), lambda _: None))
                        != name
                    ):
                        return False
                    files += [[name, *stamp]] * bool(stamp)
                if any(_stamp(Path(name)) != stamp for name, *stamp in files):
                    return False
        except OSError:
            return False
        return True


def build_image_store(pictures: Sequence[ImageSpan]) -> engine.ImageStore:
    from burnish._native import engine

    gallery = engine.ImageStore()
    for example, first, end, seen in pictures:
        facts = engine.ImageInfo(first, end - first, *seen.form[4:], seen.key)
        gallery.add(example, facts, seen.origin)
    return gallery
