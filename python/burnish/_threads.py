"""Imports torch with a short OpenMP spin-wait."""

import os
import sys

# GNU OpenMP's default of 300,000 spins lasts milliseconds. On a shared or throttled core, that time
# is taken from the thread being waited for. This count still covers the gap between two kernels.
SPINS = 5000


def import_torch() -> None:
    """OpenMP reads its settings once, as torch loads. A user's own choice is left alone."""
    if "torch" in sys.modules or {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        return
    os.environ["GOMP_SPINCOUNT"] = str(SPINS)
    try:
        import torch  # noqa: F401
    finally:
        del os.environ["GOMP_SPINCOUNT"]
