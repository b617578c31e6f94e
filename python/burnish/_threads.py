"""Starts torch with OpenMP threads that soon sleep while they wait."""

import os
import sys

# GNU OpenMP's own 300,000 last for milliseconds, which a thread on a shared or throttled core takes
# from the one that it is waiting for. These outlast the gap between two kernels.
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
