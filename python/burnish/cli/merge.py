"""`burnish merge`, which shares its implementation with `burnish.merge`."""

from burnish.weights.merge import run

__all__ = ["run"]
