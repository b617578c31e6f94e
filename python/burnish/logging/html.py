"""Renders the Jinja templates in `templates/`, with autoescaping."""

from functools import cache
from typing import Any

# HTML cannot hold C0 control characters, so they become their Unicode Control Pictures.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n\r"}


@cache
def _environment() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # Most runs render no HTML.

    return Environment(
        loader=PackageLoader("burnish.logging"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, **context: Any) -> str:
    html: str = _environment().get_template(template).render(context)
    return html.translate(_CONTROL_PICTURES)
