"""Turns users' data into token ids and labels.

Each layer imports only those before it: `errors` and `values`, `formats`, `readers`, `vision`,
`tokenize`, `cache`, and then the modules here that build the engine's datasets.
"""

from burnish.data.readers.reader import MissingSplit, ReadOptions, Rows, read_rows
from burnish.data.tokenize.encoder import Encoded, EncodeOptions, encode

__all__ = ["EncodeOptions", "Encoded", "MissingSplit", "ReadOptions", "Rows", "encode", "read_rows"]
