"""Loads the C++ engine, after checking that it was built for the installed torch."""

import torch

from burnish._build import TORCH_VERSION
from burnish._compatibility import require_same_torch

require_same_torch(built_with=TORCH_VERSION, installed=torch.__version__)

from burnish import _engine as engine  # noqa: E402

__all__ = ["engine"]
