"""Converts a value from a flag, a YAML file or a script to an option's declared type."""

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from burnish.errors import InputError
from burnish.redaction import describe_type

DType = Literal["float32", "bfloat16", "float16", "auto"]

BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
LIST_TYPES = (list, list[float], list[int], list[Any])
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a UTF-8 string",
    list: "a list of strings",
    list[float]: "a list of finite numbers",
    list[int]: "a list of integers",
    list[Any]: "a list",
    dict: "a JSON object",
    NoneType: "null",
}


def union_members(annotation: Any) -> tuple[Any, ...]:
    """With `list[str]` as `list` and any dict as `dict`. A `Path` is stored as a string."""
    is_union = get_origin(annotation) in (Union, UnionType)
    return tuple(
        get_origin(member)
        if get_origin(member) in _TYPE_NAMES and member not in _TYPE_NAMES
        else member
        for member in (get_args(annotation) if is_union else (annotation,))
        if member is not Path
    )


def convert(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the first member of the annotation that it fits."""
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        value = str(value).removeprefix("torch.")
    if annotation is Any:
        return value
    for member in union_members(annotation):
        with suppress(ValueError, OverflowError, RecursionError):
            return _convert_to(member, value)
    expected = " or ".join(map(_describe, union_members(annotation)))
    # A flag's value is always a string, so only another type is worth naming.
    actual = "" if isinstance(value, str) else f", but is {describe_type(value)}"
    raise InputError(f"{name} must be {expected}{actual}.")


def _describe(target: Any) -> str:
    if get_origin(target) is Literal:
        return "one of " + ", ".join(get_args(target))
    return _TYPE_NAMES[target]


def _convert_to(target: Any, value: Any) -> Any:
    lower = value.lower() if isinstance(value, str) else None
    if target is NoneType and (value is None or lower in ("none", "null")):
        return None
    if target is bool and (isinstance(value, bool) or lower in BOOLEAN_WORDS):
        return BOOLEAN_WORDS[str(value).lower()]
    if target in (int, float) and isinstance(value, Real | str) and not isinstance(value, bool):
        number = float(value)
        if target is float and math.isfinite(number):
            return number
        if number.is_integer() and abs(number) < 2**53:  # Beyond this, a float drops digits.
            return int(number)
    if target is str and lower is not None:
        return value.encode().decode()  # Fails on the surrogates that stand for invalid UTF-8.
    if target in (list, list[float], list[int]):
        items = list(value) if isinstance(value, list | tuple | set) else [value]
        if target is not list:
            return [_convert_to(get_args(target)[0], item) for item in items]
        if all(isinstance(item, str) for item in items):
            return items
    if target == list[Any]:
        items = list(value) if isinstance(value, list | tuple) else [value]
        items = [json.loads(i) if isinstance(i, str) and i[:1] in "[{" else i for i in items]
        if all(isinstance(item, str | os.PathLike | Mapping | list) for item in items):
            return items[0] if len(items) == 1 and isinstance(items[0], list) else items
    if target is dict and lower and re.fullmatch(r"[^={}]+=[^=,]*(,[^=,]+=[^=,]*)*", lower):
        pairs = (pair.partition("=") for pair in value.split(","))
        return {name.strip(): _parse_scalar(item.strip()) for name, _, item in pairs}
    if target is dict:
        value = json.loads(value) if lower else value
        if isinstance(value, Mapping):
            return dict(value)
    if get_origin(target) is Literal:
        value = "no" if value is False else value  # YAML reads a bare `no` as false.
        if value in get_args(target):
            return value
    raise ValueError


def _parse_scalar(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower())
    return text
