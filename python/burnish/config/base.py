"""A set of options in which each one works, says that it has no effect, or is refused."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, ClassVar, NamedTuple

from burnish.config.values import convert
from burnish.console import Note
from burnish.errors import InputError
from burnish.redaction import redact_options, safe_key_name

LocatedValues = dict[
    str, tuple[Any, str]
]  # Each option's value, and the place that messages start with.

MAX_NAMED = 50  # unknown options in one message
# PaddleFormers' `_attn_implementation` is a real key. `x-` holds anchors, as in Docker Compose.
_COMMENT = re.compile(r"_(?!attn_implementation$)|#|//|\$|x-|(comments?|description)$")


class CompatOption(NamedTuple):
    """An option of a peer that Burnish knows but does not act on."""

    neutral_values: tuple[Any, ...]  # The peer's default, then other values that ask for nothing.
    reason: str
    is_rejected: bool
    fix: str = "Leave it out"  # for a refusal

    @property
    def option_types(self) -> Any:
        default, *others = self.neutral_values
        return Any if default is None or others else type(default) | None

    def is_active(self, value: Any) -> bool:
        """Whether `value`, which may be a flag's text, asks for anything."""
        for settings in self.neutral_values:
            if isinstance(settings, dict):  # Keys other than these change nothing.
                with suppress(InputError):
                    given = convert("", value, dict)
                    return any(given.get(key) not in (None, settings[key]) for key in settings)
        spelt = [
            str(harmless).lower() for harmless in (*self.neutral_values, None, "null", "[]", "{}")
        ]
        return value not in self.neutral_values and str(value).lower() not in spelt


def ignored(reason: str, names: str = "", /, **defaults: Any) -> dict[str, CompatOption]:
    """Table rows for `names`, whose default is None, and for `defaults`."""
    return {
        name: CompatOption(
            default if isinstance(default, tuple) else (default,), reason, is_rejected=False
        )
        for name, default in (dict.fromkeys(names.split()) | defaults).items()
    }


def rejected(reason: str, fix: str, names: str = "", /, **defaults: Any) -> dict[str, CompatOption]:
    """The same for options that would change the result. `fix` says what to do instead."""
    rows = ignored(reason, names, **defaults)
    return {name: row._replace(is_rejected=True, fix=fix) for name, row in rows.items()}


def option(default: Any, summary: str) -> Any:
    return field(default=default, metadata={"summary": summary})


def is_comment(key: Any) -> bool:
    return bool(_COMMENT.match(str(key)))


def unknown_option_error(
    names: str | Iterable[Any], known: Iterable[str], places: Mapping[str, str] | None = None
) -> InputError:
    """Names each on a line of its own, so that one edit can fix them all."""
    names, known = [names] if isinstance(names, str) else list(names), list(known)
    lines = []
    for name in names[:MAX_NAMED]:
        (nearest,) = get_close_matches(shown := safe_key_name(name), known, n=1, cutoff=0)
        place = (places or {}).get(name, "")
        lines.append(f"{place}unknown option {shown!r}. The nearest is {nearest!r}.")
    more = len(names) - MAX_NAMED
    return InputError("\n".join(lines + [f"And {more:,} more."] * (more > 0)))


@dataclass(init=False)
class Options:
    """Subclasses declare working options as fields. Every assignment is checked."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = {}
    ALIASES: ClassVar[dict[str, str]] = {}

    def __init__(self, **given: Any) -> None:
        given, known = {k: v for k, v in given.items() if not is_comment(k)}, self.option_types()
        if stray := [name for name in given if name not in known]:
            raise unknown_option_error(stray, known)
        for name, value in self.respell(given).items():
            setattr(self, name, value)

    def __init_subclass__(cls) -> None:
        # `dataclass` would otherwise write one that shows every value.
        cls.__repr__ = Options.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = redact_options(self.to_dict()).items()
        return f"{type(self).__name__}({', '.join(f'{k}={value!r}' for k, value in shown)})"

    @classmethod
    def option_types(cls) -> dict[str, Any]:
        """The type of every option, under each of its spellings."""
        types = {name: row.option_types for name, row in cls.COMPAT_OPTIONS.items()}
        types |= {entry.name: entry.type for entry in fields(cls)}
        return types | {old: types[new] for old, new in cls.ALIASES.items()}

    @classmethod
    def respell(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` under current names. Two spellings of one option must not disagree."""
        current = {name: value for name, value in given.items() if name not in cls.ALIASES}
        for old, new in cls.ALIASES.items():
            if given.get(old) is None:
                continue
            value = convert(old, given[old], cls.option_types()[new])
            if old.endswith("_ratio") and not 0 <= value < 1:
                raise InputError(f"{old} must be at least 0 and below 1, but is {value}.")
            default = getattr(cls, new)
            other = convert(new, current.get(new, default), cls.option_types()[new])
            if value != other and default not in (value, other):
                raise InputError(f"{old} and {new} are one option, and disagree. Keep {new} only.")
            current[new] = other if value == default else value
        return current

    def __setattr__(self, name: str, value: Any) -> None:
        types = self.option_types()
        if name not in types:
            raise unknown_option_error(name, types)
        if name in self.ALIASES:
            vars(self).update(self.respell({name: value}))
            return
        value = convert(name, value, types[name])
        row = self.COMPAT_OPTIONS.get(name)
        if row and row.is_rejected and row.is_active(value):
            raise InputError(f"{name} is refused: {row.reason}. {row.fix}.")
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name in self.ALIASES:
            return getattr(self, self.ALIASES[name])
        if name in self.COMPAT_OPTIONS:
            return self.COMPAT_OPTIONS[name].neutral_values[0]
        raise AttributeError(f"{type(self).__name__} has no option {name!r}")

    def finalize(self) -> None:
        """Sets defaults that depend on other options, once all have been given."""

    def changed(self, *prefixes: str) -> list[str]:
        """The working options that start with one of `prefixes` and are not at their default."""
        return [
            entry.name
            for entry in fields(self)
            if entry.name.startswith(prefixes) and getattr(self, entry.name) != entry.default
        ]

    def idle(self) -> dict[str, str]:
        """Why each option that asks for something will have no effect."""
        return {
            name: self.COMPAT_OPTIONS[name].reason
            for name, value in vars(self).items()
            if name in self.COMPAT_OPTIONS and self.COMPAT_OPTIONS[name].is_active(value)
        }

    def unless(self, used: Any, why: str, *prefixes: str) -> dict[str, str]:
        """Rows for `idle`."""
        return {} if used else dict.fromkeys(self.changed(*prefixes), why)

    def notices(self) -> list[str]:
        """One line for each reason. Values are left out, because some are secrets."""
        idle = self.idle()
        notices: list[str] = []
        for why in dict.fromkeys(idle.values()):
            names = [name for name in idle if idle[name] == why]
            # A working option that another one disables may not be what the user meant.
            kind = Note if self.COMPAT_OPTIONS.keys() >= set(names) else str
            notices.append(kind(f"no effect from {', '.join(names)}: {why}."))
        return notices

    def to_dict(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}
