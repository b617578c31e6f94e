"""`burnish export`, which shares its implementation with `burnish.export`."""

from burnish.weights.export import run

__all__ = ["run"]
