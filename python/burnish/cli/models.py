"""`burnish models`."""

from typing import Any

from burnish._native import engine
from burnish.config.commands import ModelsCommand


def run(_: ModelsCommand) -> list[dict[str, Any]]:
    families = engine.families()
    for family in families:
        print("{model_type:<12} {architecture:<22} {summary}".format(**family))
    return families
