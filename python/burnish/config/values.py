"""Turns what a flag, a YAML file or a script gives into an option's declared type."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from burnish.errors import InputError
from burnish.redaction import describe_type

BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "UTF-8 text",
    list: "a list of names",
    list[float]: "a list of finite numbers",
    list[int]: "a list of whole numbers",
    list[Any]: "a list",
    dict: "a JSON object",
    NoneType: "null",
}


def union_members(declared: Any) -> tuple[Any, ...]:
    """The members of a union, without the item types of dicts and of lists of names."""
    members = get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)
    return tuple(
        get_origin(kind) if get_origin(kind) in WANTED and kind not in WANTED else kind
        for kind in members
    )


def describe(kind: Any) -> str:
    return "one of " + ", ".join(get_args(kind)) if get_origin(kind) is Literal else WANTED[kind]


def convert(name: str, value: Any, declared: Any) -> Any:
    """`value` as the first of the declared types that it fits."""
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        value = str(value).removeprefix("torch.")
    if declared is Any:
        return value
    for kind in union_members(declared):
        with suppress(ValueError, OverflowError, RecursionError):
            return _as(kind, value)
    wanted = " or ".join(map(describe, union_members(declared)))
    # A flag's value is always text, so only another type is worth naming.
    given = "" if isinstance(value, str) else f", but is {describe_type(value)}"
    raise InputError(f"{name} must be {wanted}{given}.")


def _as(kind: Any, value: Any) -> Any:
    word = value.lower() if isinstance(value, str) else None
    if kind is NoneType and (value is None or word in ("none", "null")):
        return None
    if kind is bool and (isinstance(value, bool) or word in BOOLEAN_WORDS):
        return BOOLEAN_WORDS[str(value).lower()]
    if kind in (int, float) and isinstance(value, Real | str) and not isinstance(value, bool):
        number = float(value)
        if kind is float and math.isfinite(number):
            return number
        if number.is_integer() and abs(number) < 2**53:  # Beyond this, floats drop digits.
            return int(number)
    if kind is str and word is not None:
        return value.encode().decode()  # Bytes that were not UTF-8 fail here.
    if kind in (list, list[float], list[int]):
        items = list(value) if isinstance(value, list | tuple | set) else [value]
        if kind is not list:
            return [_as(get_args(kind)[0], item) for item in items]
        if all(isinstance(item, str) for item in items):
            return items
    if kind == list[Any]:
        items = list(value) if isinstance(value, list | tuple) else [value]
        items = [json.loads(i) if isinstance(i, str) and i[:1] in "[{" else i for i in items]
        if all(isinstance(item, str | os.PathLike | Mapping | list) for item in items):
            return items[0] if len(items) == 1 and isinstance(items[0], list) else items
    if kind is dict and word and re.fullmatch(r"[^={}]+=[^=,]*(,[^=,]+=[^=,]*)*", word):
        pairs = (pair.partition("=") for pair in value.split(","))
        return {name.strip(): _number_or_text(item.strip()) for name, _, item in pairs}
    if kind is dict:
        value = json.loads(value) if word else value
        if isinstance(value, Mapping):
            return dict(value)
    if get_origin(kind) is Literal:
        value = "no" if value is False else value  # YAML reads a bare `no` as false.
        if value in get_args(kind):
            return value
    raise ValueError


def _number_or_text(word: str) -> Any:
    with suppress(ValueError):
        return json.loads(word.lower())
    return word
