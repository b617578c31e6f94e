"""The README.md of a merged or exported model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from burnish.console import printable
from burnish.hub import ModelSource


def yaml_block(value: Any) -> str:
    """A fenced YAML block that no text in `value` can break out of."""
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def model_card(title: str, sources: Iterable[ModelSource], tags: list[str], *parts: str) -> bytes:
    """The Hub accepts only its own repository names as base_model, so local paths are omitted."""
    bases = list(dict.fromkeys(s.name for s in sources if not Path(s.name).is_absolute()))
    head = {"base_model": bases} if bases else {}
    front = yaml.safe_dump({**head, "pipeline_tag": "text-generation", "tags": ["burnish", *tags]})
    return printable("\n\n".join([f"---\n{front}---", f"# {title}", *parts]) + "\n").encode()
