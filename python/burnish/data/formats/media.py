"""Finds a row's images and videos, and their positions in its text."""

import ast
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from burnish.data.errors import RowError
from burnish.data.values import parse_structured

KINDS = ("image", "video")
COLUMNS = ("images", "image", "videos", "video")
# Unicode noncharacters that stand for the model's own image and video markers in plain text.
PLACEHOLDERS = {"image": "\ufdd4", "video": "\ufdd5"}
_MARKER = re.compile("<(image|video)>")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_MEDIA_KEY = re.compile(
    r"(?P<side>(chosen|rejected)_)?(image|img|picture|photo|video)s?(_?(path|url|file|bytes)s?)?",
    re.IGNORECASE,
)
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value")


class MediaItem(NamedTuple):
    kind: str
    given: Any


def kind_of(part: Any) -> str | None:
    """The media type of a content part, or None if it is not an image or a video."""
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, Mapping) else None
    return kind if kind in KINDS else None


def text_in(part: Any) -> str | None:
    """The text of a content part, or None if it is not text."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else None
    is_text = part.get("type") in ("text", "thinking", "reasoning")
    keys = ("text", *_CONTENT_KEYS) if is_text else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _parse_path_list(text: str, name: str) -> Any:
    """A list of paths as JSON, Python or NumPy writes it."""
    if not re.fullmatch(rf"\s*\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)+\]\s*", text) or "'" not in text:
        return parse_structured(text, name)
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return parse_structured(text, name)


def is_media_key(key: Any) -> bool:
    return bool(_MEDIA_KEY.fullmatch(str(key)))


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return bool(value) if isinstance(value, list | tuple | dict) else value is not None


def unused_media_keys(row: Mapping[Any, Any], has_images: bool) -> list[str]:
    """The columns that look like media but are not read."""
    return [
        key
        for key, value in row.items()
        if (found := _MEDIA_KEY.fullmatch(str(key))) and str(key).lower() not in COLUMNS
        if (found["side"] or not has_images) and is_filled(value)
    ]


def _column(row: Mapping[str, Any], kind: str) -> list[Any]:
    many, one = row.get(f"{kind}s"), row.get(kind)
    if isinstance(many, str) and many.lstrip()[:1] in ("[", ""):
        many = _parse_path_list(many, f"'{kind}s'")
    if isinstance(one, str) and not one.strip():
        one = None
    if many and one is not None:
        raise RowError(f"there is both '{kind}s' and '{kind}'. Keep one.")
    given = many if one is None else one
    is_list = isinstance(given, list | tuple)
    if given is None or (is_list and not given):
        return []
    return list(given) if is_list and (kind == "image" or one is None) else [given]


def _as_text(parts: Iterable[dict[str, Any]]) -> str:
    return "".join(PLACEHOLDERS.get(part["type"]) or part["text"] for part in parts)


def _key_in(message: Mapping[Any, Any], names: tuple[str, ...]) -> Any:
    keys = {str(key).strip().lower(): key for key in message if message[key] is not None}
    return next((keys[name] for name in names if name in keys), None)


class MediaPlacer:
    """Rewrites one row, replacing each image or video with the parts that `parts_for` returns."""

    def __init__(
        self,
        row: Mapping[str, Any],
        parts_for: Callable[[MediaItem], list[dict[str, str]]],
        strict_markers: bool,
    ) -> None:
        """Without `strict_markers`, <image> is ordinary text in a row that has no image column."""
        self.pending = {kind: OrderedDict(enumerate(_column(row, kind))) for kind in KINDS}
        self.counts = {kind: len(self.pending[kind]) for kind in KINDS}
        self.marker_counts = dict.fromkeys(KINDS, 0)
        self.has_placed = False
        self.parts_for, self.strict_markers = parts_for, strict_markers

    def _take(self, kind: str, given: Any = None, index: Any = None) -> list[dict[str, Any]]:
        """Without `given`, takes the column's item at `index`, or else its next one."""
        if given is None:
            self.marker_counts[kind] += 1
            if not (pending := self.pending[kind]):
                return []
            is_indexed = type(index) is int and index in pending
            given = pending.pop(index if is_indexed else next(iter(pending)))
        self.has_placed = True
        return self.parts_for(MediaItem(kind, given))

    def _parts_of(self, text: str) -> Iterator[dict[str, Any]]:
        done = 0
        for marker in _MARKER.finditer(text):
            if self.counts[marker[1]] or self.strict_markers:
                if marker.start() > done:
                    yield {"type": "text", "text": text[done : marker.start()]}
                yield from self._take(marker[1])
                done = marker.end()
        if done < len(text) or not done:
            yield {"type": "text", "text": text[done:]}

    def _content(self, content: Any) -> Any:
        if isinstance(content, str) and _MARKER.search(content):
            return list(self._parts_of(content))
        if not isinstance(content, list):
            return content
        parts: list[Any] = []
        for part in content:
            if kind := kind_of(part):
                keys = (kind, f"{kind}_url", "url", "path", "bytes", "value")
                found = (part[key] for key in keys if part.get(key) is not None)
                parts += self._take(kind, next(found, None), part.get("index"))
            elif _MARKER.search(text := text_in(part) or ""):
                parts += self._parts_of(text)
            else:
                parts.append(part)
        return parts

    def _in_turn(self, turn: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        """As in Ollama's chats, a turn may have `images` of its own, which come before its text."""
        content = turn[key]
        if found := [{"type": "image", "image": image} for image in _column(turn, "image")]:
            content = found + (
                content if isinstance(content, list) else [{"type": "text", "text": content}]
            )
        kept = {name: value for name, value in turn.items() if not found or name not in COLUMNS}
        return {**kept, key: self._content(content)}

    def _in_chat(self, turns: Any) -> Any:
        if not isinstance(turns, list | tuple):
            return turns
        keys = [isinstance(turn, Mapping) and _key_in(turn, _CONTENT_KEYS) for turn in turns]
        return [
            self._in_turn(turn, key) if key else turn for turn, key in zip(turns, keys, strict=True)
        ]

    def _in_text(self, text: str) -> str:
        return _as_text(self._parts_of(text))

    def _take_all(self) -> list[dict[str, Any]]:
        return [p for kind in KINDS for _ in range(self.counts[kind]) for p in self._take(kind)]

    def _prepend_media(self, value: Any) -> Any:
        """Puts all media at the start of the first user message, as TRL does."""
        if isinstance(value, str):
            return _as_text(self._take_all()) + value
        for i, turn in enumerate(value if isinstance(value, list) else ()):
            key = isinstance(turn, Mapping) and _key_in(turn, _CONTENT_KEYS)
            if key and str(turn.get(_key_in(turn, _ROLE_KEYS))).lower() in ("user", "human"):
                found = turn[key] if isinstance(turn[key], list) else self._parts_of(str(turn[key]))
                return [*value[:i], {**turn, key: [*self._take_all(), *found]}, *value[i + 1 :]]
        return value

    def insert_media(
        self, values: list[Any], model_markers: Callable[[], re.Pattern[str]]
    ) -> list[Any]:
        """Each value is a string or a chat. If they contain `model_markers`, none are inserted."""
        values = [self._in_text(v) if isinstance(v, str) else self._in_chat(v) for v in values]
        if (
            any(self.counts.values())
            and not self.has_placed
            and not any(self.marker_counts.values())
        ):
            if model_markers().search(str(values)):
                self._take_all()
            else:
                values[0] = self._prepend_media(values[0])
        for kind, count in self.counts.items():
            if (markers := self.marker_counts[kind]) != count:
                hint = " To keep it as text, set special_tokens_in_text to 'escape'." * (not count)
                raise RowError(
                    f"the row has {count} {kind}{'s' * (count != 1)}, but {markers} "
                    f"marker{'s' * (markers != 1)} such as <{kind}>. Give one for each.{hint}"
                )
        return values
