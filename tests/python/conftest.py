import os

from require_hub import pytest_runtest_makereport  # noqa: F401

# These tests are of the CPU path, which `device="auto"` would leave on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
