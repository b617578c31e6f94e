"""From users' files to token ids and labels."""

from burnish.data.encoding import Encoded, EncodeOptions, encode
from burnish.data.reading import MissingSplit, ReadOptions, Rows, read_rows

__all__ = ["EncodeOptions", "Encoded", "MissingSplit", "ReadOptions", "Rows", "encode", "read_rows"]
