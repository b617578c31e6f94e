"""Reads a YAML file of options."""

from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.options.paddle import Given


def _refuse_repeats(tree: Any, path: str) -> None:
    """YAML keeps the last of two equal keys, so a missing dash would drop a list's entry."""
    waiting, seen = [(tree, False)], set()
    while waiting:
        node, is_entry = waiting.pop()
        if node.id == "scalar" or node in seen:
            continue
        seen.add(node)
        if node.id == "sequence":
            waiting += [(entry, True) for entry in node.value]
            continue
        names = set()
        for key, value in node.value:
            if key.value in names and (key.value != "<<" or node is tree):
                raise InputError(
                    f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. "
                    f"Keep one{', or start a new entry with a dash' * is_entry}."
                )
            names.add(key.value)
            waiting.append((value, False))


def read_config(path: str) -> Given:
    """Each option's value, and its place in the file."""
    import yaml

    try:
        text = Path(path).read_bytes()
        tree, values = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    if tree is None or not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `option: value`.")
    _refuse_repeats(tree, path)
    places = {key.value: f"{path}, line {key.start_mark.line + 1}: " for key, _ in tree.value}
    return {
        str(name).replace("-", "_"): (value, places.get(str(name), f"{path}: "))
        for name, value in values.items()
    }
