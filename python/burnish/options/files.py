"""Reads a YAML file of options."""

from pathlib import Path

from burnish.errors import InputError
from burnish.options.paddle import Given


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
    places: dict[str, str] = {}
    for key, _ in tree.value:
        place = f"{path}, line {key.start_mark.line + 1}: "
        if key.value in places:
            raise InputError(f"{place}{key.value} is given twice. Keep one.")
        places[key.value] = place
    return {
        str(name).replace("-", "_"): (value, places.get(str(name), f"{path}: "))
        for name, value in values.items()
    }
