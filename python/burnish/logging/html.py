"""Renders the Jinja templates in `templates/`, with autoescaping."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

# HTML cannot hold C0 control characters, so they become their Unicode Control Pictures.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n\r"}


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("burnish.logging"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context).translate(_CONTROL_PICTURES)
