"""What the GPU benchmarks share: options, records and tables."""

import argparse
import gc
import json
import re
from collections.abc import Sequence
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]  # `seconds` (every sample) and `bytes`, and any `error`
Results = dict[str, dict[str, Record]]  # by row, then by contender

# Liger's `chunk_mem_const`. At its default of 1, the head's GEMMs have a few hundred rows or less.
LARGE_CHUNKS = 32


def usable_device(name: str) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch sees no CUDA GPU. Pass cpu to rehearse.")
    return name


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=usable_device, choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=1800, help="later turns are left out")
    parser.add_argument("--out", type=Path, help="JSON, written again after every turn")
    return parser


def add_inputs(parser: argparse.ArgumentParser, required: bool) -> None:
    add = partial(parser.add_argument, type=Path, required=required)
    add("--data", help="GSM8K as JSONL, whose `prompt` and `completion` are messages")
    add("--tokenizer", help="a folder with a tokenizer and its chat template")


def data_sheet(device: str) -> str:
    """The card's name in `burnish plan --gpu`, as in h100 for an NVIDIA H100 80GB HBM3."""
    name = torch.cuda.get_device_name().lower() if device == "cuda" else "h100"
    found = re.search(r"[abhl]\d+s?( pcie)?|rtx \d+", name)
    return found[0] if found else name


def has_liger(device: str) -> bool:
    return device == "cuda" and find_spec("liger_kernel") is not None


def versions(*packages: str) -> str:
    found = {name: next(iter(distributions(name=name)), None) for name in packages}
    return ", ".join(f"{name} {it.version if it else 'absent'}" for name, it in found.items())


def compiled(function: Any, device: str) -> Any:
    backend = "inductor" if device == "cuda" else "aot_eager"  # a rehearsal need not wait for g++
    return torch.compile(function, dynamic=False, backend=backend)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def error_text(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def write_json(path: Path, value: Any) -> None:
    """The file is whole whenever the process is stopped."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(value), encoding="utf-8")
    draft.replace(path)


def gap(record: Record) -> str:
    """What stands in a table for a record with no metrics."""
    return "failed" if "error" in record else "no time"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
