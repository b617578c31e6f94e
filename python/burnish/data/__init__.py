"""From users' files to token ids and labels."""

from burnish.data.readers.reader import MissingSplit, ReadOptions, Rows, read_rows
from burnish.data.tokenize.encoder import Encoded, EncodeOptions, encode

__all__ = ["EncodeOptions", "Encoded", "MissingSplit", "ReadOptions", "Rows", "encode", "read_rows"]
