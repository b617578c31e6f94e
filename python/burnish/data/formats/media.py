"""Finds a row's images and videos, and where in its text each belongs."""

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
# In plain text these stand for the model's own way of writing each. They are Unicode noncharacters.
PLACEHOLDERS = {"image": "\ufdd4", "video": "\ufdd5"}
_MARK = re.compile("<(image|video)>")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NEAR_MISS = re.compile(
    r"(?P<side>(chosen|rejected)_)?(image|img|picture|photo|video)s?(_?(path|url|file|bytes)s?)?",
    re.IGNORECASE,
)
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value")


class MediaItem(NamedTuple):
    kind: str
    given: Any


def kind_of(part: Any) -> str | None:
    """Of a part of a message's content, if it is an image or a video."""
    kind = str(part.get("type")).removesuffix("_url") if isinstance(part, Mapping) else None
    return kind if kind in KINDS else None


def text_in(part: Any) -> str | None:
    """Of a part of a message's content, if it is text."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else None
    is_text = part.get("type") in ("text", "thinking", "reasoning")
    keys = ("text", *_CONTENT_KEYS) if is_text else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _listed(text: str, name: str) -> Any:
    """A list of paths as JSON, Python or NumPy writes it."""
    if not re.fullmatch(rf"\s*\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)+\]\s*", text) or "'" not in text:
        return parse_structured(text, name)
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return parse_structured(text, name)


def is_media_key(key: Any) -> bool:
    return bool(_NEAR_MISS.fullmatch(str(key)))


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return bool(value) if isinstance(value, list | tuple | dict) else value is not None


def unread_keys(row: Mapping[Any, Any], has_pictures: bool) -> list[str]:
    """Those that seem to hold pictures, but are not read."""
    return [
        key
        for key, value in row.items()
        if (found := _NEAR_MISS.fullmatch(str(key))) and str(key).lower() not in COLUMNS
        if (found["side"] or not has_pictures) and is_filled(value)
    ]


def _column(row: Mapping[str, Any], kind: str) -> list[Any]:
    many, one = row.get(f"{kind}s"), row.get(kind)
    if isinstance(many, str) and many.lstrip()[:1] in ("[", ""):
        many = _listed(many, f"'{kind}s'")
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
    """Rewrites one row with what `parts_for` gives in the place of each picture, in order."""

    def __init__(
        self,
        row: Mapping[str, Any],
        parts_for: Callable[[MediaItem], list[dict[str, str]]],
        reads_lone_marks: bool,
    ) -> None:
        """Unless `reads_lone_marks`, a mark is ordinary text in a row with no such column."""
        self.waiting = {kind: OrderedDict(enumerate(_column(row, kind))) for kind in KINDS}
        self.counts = {kind: len(self.waiting[kind]) for kind in KINDS}
        self.marked = dict.fromkeys(KINDS, 0)
        self.has_placed = False
        self.parts_for, self.reads_lone_marks = parts_for, reads_lone_marks

    def _take(self, kind: str, given: Any = None, index: Any = None) -> list[dict[str, Any]]:
        """What is not `given` comes from the column: the one at `index`, or else the next."""
        if given is None:
            self.marked[kind] += 1
            if not (waiting := self.waiting[kind]):
                return []
            is_named = type(index) is int and index in waiting
            given = waiting.pop(index if is_named else next(iter(waiting)))
        self.has_placed = True
        return self.parts_for(MediaItem(kind, given))

    def _parts_of(self, text: str) -> Iterator[dict[str, Any]]:
        done = 0
        for mark in _MARK.finditer(text):
            if self.counts[mark[1]] or self.reads_lone_marks:
                if mark.start() > done:
                    yield {"type": "text", "text": text[done : mark.start()]}
                yield from self._take(mark[1])
                done = mark.end()
        if done < len(text) or not done:
            yield {"type": "text", "text": text[done:]}

    def _content(self, content: Any) -> Any:
        if isinstance(content, str) and _MARK.search(content):
            return list(self._parts_of(content))
        if not isinstance(content, list):
            return content
        parts: list[Any] = []
        for part in content:
            if kind := kind_of(part):
                keys = (kind, f"{kind}_url", "url", "path", "bytes", "value")
                own = (part[key] for key in keys if part.get(key) is not None)
                parts += self._take(kind, next(own, None), part.get("index"))
            elif _MARK.search(text := text_in(part) or ""):
                parts += self._parts_of(text)
            else:
                parts.append(part)
        return parts

    def _in_turn(self, turn: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        """As in Ollama's chats, a turn may have `images` of its own, which come before its text."""
        content = turn[key]
        if own := [{"type": "image", "image": image} for image in _column(turn, "image")]:
            content = own + (
                content if isinstance(content, list) else [{"type": "text", "text": content}]
            )
        kept = {name: value for name, value in turn.items() if not own or name not in COLUMNS}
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

    def _unmarked(self) -> list[dict[str, Any]]:
        return [p for kind in KINDS for _ in range(self.counts[kind]) for p in self._take(kind)]

    def _put_first(self, value: Any) -> Any:
        """As in TRL, at the start of the first user's turn."""
        if isinstance(value, str):
            return _as_text(self._unmarked()) + value
        for i, turn in enumerate(value if isinstance(value, list) else ()):
            key = isinstance(turn, Mapping) and _key_in(turn, _CONTENT_KEYS)
            if key and str(turn.get(_key_in(turn, _ROLE_KEYS))).lower() in ("user", "human"):
                own = turn[key] if isinstance(turn[key], list) else self._parts_of(str(turn[key]))
                return [*value[:i], {**turn, key: [*self._unmarked(), *own]}, *value[i + 1 :]]
        return value

    def insert_media(
        self, values: list[Any], own_marks: Callable[[], re.Pattern[str]]
    ) -> list[Any]:
        """Each value is a text or a chat. One that spells the model's `own_marks` is left alone."""
        values = [self._in_text(v) if isinstance(v, str) else self._in_chat(v) for v in values]
        if any(self.counts.values()) and not self.has_placed and not any(self.marked.values()):
            if own_marks().search(str(values)):
                self._unmarked()
            else:
                values[0] = self._put_first(values[0])
        for kind, count in self.counts.items():
            if (marked := self.marked[kind]) != count:
                lone = " To keep it as text, set special_tokens_in_text to 'escape'." * (not count)
                raise RowError(
                    f"the row has {count} {kind}{'s' * (count != 1)}, but {marked} "
                    f"marker{'s' * (marked != 1)} such as <{kind}>. Give one for each.{lone}"
                )
        return values
