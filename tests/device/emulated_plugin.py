"""Adds the device of tests/emulated_gpu to torch, as a vendor's package would.

With EMULATED_VENDOR set it has no kernels, and otherwise it is a GPU.
"""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import torch

import burnish._native  # noqa: F401 (the library must find the engine that is already loaded)

build = Path(os.environ.get("BURNISH_TEST_BUILD") or Path(__file__).parents[2] / "build/dev")
library = ctypes.CDLL(str(build / "libemulated_gpu.so"))
library.emulated_count.restype = ctypes.c_int64
library.emulated_install(ctypes.c_bool("EMULATED_VENDOR" not in os.environ))
torch._register_device_module(
    "emulated",
    SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    ),
)


def count(name):
    return library.emulated_count(name.encode())


def under_autocast(op):
    def run(*arguments, **options):
        dtype = torch.get_autocast_dtype("emulated")
        cast = [
            x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
        ]
        with torch.autocast("emulated", enabled=False):
            return op(*cast, **options)

    return run


everything = torch.library.Library("_", "IMPL")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
aten = torch.library.Library("aten", "IMPL")
for name in ("linear", "addmm", "matmul", "scaled_dot_product_attention"):
    aten.impl(name, under_autocast(getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")
