"""Reads YAML in bounded time and memory. Errors never quote the text, which may hold secrets."""

from pathlib import Path
from typing import Any

from burnish.config.base import LocatedValues, is_comment
from burnish.errors import InputError
from burnish.redaction import safe_key_name, strip_quoted_input

MAX_CONFIG_SIZE = 1_000_000  # characters of a config, also with its aliases expanded
MAX_DEPTH = 64


class InvalidYaml(InputError):
    """A syntax error, as opposed to a size limit or a duplicate key."""


def _check_expansion(tree: Any, source: str) -> None:
    """Rejects a "billion laughs" document. Aliased nodes are shared, so each is measured once."""
    measured: dict[Any, tuple[int, int]] = {}

    def measure(node: Any, depth: int) -> tuple[int, int]:
        """The node's size with aliases expanded, and its height."""
        if node.id == "scalar":
            return len(node.value) + 1, 0
        if node not in measured and depth <= MAX_DEPTH:
            children = node.value if node.id == "sequence" else [n for p in node.value for n in p]
            inner = [measure(child, depth + 1) for child in children]
            measured[node] = 1 + sum(s for s, _ in inner), 1 + max((h for _, h in inner), default=0)
        size, height = measured.get(node, (0, 0))
        if size > MAX_CONFIG_SIZE or depth + height > MAX_DEPTH:
            raise InputError(
                f"{source}, line {node.start_mark.line + 1}: with its aliases expanded, this "
                f"has more than {MAX_CONFIG_SIZE:,} characters or {MAX_DEPTH} levels. Reduce the "
                "nesting, and check for an alias that refers to itself."
            )
        return size, height

    measure(tree, 0)


def _reject_duplicate_keys(tree: Any, path: str) -> None:
    """YAML keeps the last of two equal keys, so a missing dash would drop a list's entry."""
    stack, seen = [(tree, False)], set()
    while stack:
        node, is_entry = stack.pop()
        if node.id == "scalar" or node in seen:
            continue
        seen.add(node)
        if node.id == "sequence":
            stack += [(entry, True) for entry in node.value]
            continue
        names = set()
        for key, value in node.value:
            if key.id != "scalar" or is_comment(key.value):
                continue
            if key.value in names and (key.value != "<<" or node is tree):
                raise InputError(
                    f"{path}, line {key.start_mark.line + 1}: "
                    f"{'<<' if key.value == '<<' else safe_key_name(key.value)} is given twice. "
                    f"Keep one{', or start a new entry with a dash' * is_entry}."
                )
            names.add(key.value)
            stack.append((value, False))


def parse_yaml(text: str | bytes, source: str) -> tuple[Any, dict[str, int]]:
    """The value, and the line of each key at its top level."""
    import yaml

    if len(text) > MAX_CONFIG_SIZE:
        raise InputError(
            f"{source} has more than {MAX_CONFIG_SIZE:,} bytes. Check that it is a config."
        )
    try:
        loader = yaml.SafeLoader(text)
        if (tree := loader.get_single_node()) is None:
            return None, {}
        _check_expansion(tree, source)
        _reject_duplicate_keys(tree, source)
        keys = [key for key, _ in tree.value] if isinstance(tree, yaml.MappingNode) else []
        lines = {key.value: key.start_mark.line + 1 for key in keys if key.id == "scalar"}
        return loader.construct_document(tree), lines
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        at = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = f"{strip_quoted_input(error.problem or 'there is an error')}{at}"
    except yaml.YAMLError:
        cause = "it is not UTF-8 text, or holds a control character"
    except RecursionError:
        cause = f"it has more than {MAX_DEPTH} levels"
    except (ValueError, LookupError, AttributeError):  # from a constructor, as for month 13
        cause = "a date, a number or a tagged value is malformed"
    raise InvalidYaml(
        f"{source} cannot be read as YAML: {cause}. Check the indentation and the quoting."
    )


def read_yaml(path: str) -> tuple[Any, dict[str, int]]:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MAX_CONFIG_SIZE + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}. Check the path.") from None
    return parse_yaml(text, path)


def read_config(path: str) -> LocatedValues:
    """Each option's value, and its location in the file."""
    values, lines = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `option: value`.")
    locations = {name: f"{path}, line {line}: " for name, line in lines.items()}
    return {
        str(name).replace("-", "_"): (value, locations.get(str(name), f"{path}: "))
        for name, value in values.items()
        if not is_comment(name)
    }
