"""Writes Megatron's indexed dataset format."""

import struct
from pathlib import Path

import numpy as np


def write_megatron(prefix, documents):
    lengths = np.array(list(map(len, documents)), np.int32)
    pointers = np.concatenate([[0], lengths[:-1].cumsum() * 2]).astype(np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    bounds = np.arange(len(lengths) + 1, dtype=np.int64)
    Path(f"{prefix}.idx").write_bytes(
        header + lengths.tobytes() + pointers.tobytes() + bounds.tobytes()
    )
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype(np.uint16).tobytes())
