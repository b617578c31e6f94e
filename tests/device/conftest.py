"""These tests run on the device that BURNISH_TEST_DEVICE names, or else on the emulated GPU.

A plugin changes torch for the whole process, so they are run apart from tests/python.
"""

import os

import pytest


@pytest.fixture(scope="session")
def device():
    if name := os.environ.get("BURNISH_TEST_DEVICE"):
        return name
    import emulated_plugin  # noqa: F401

    return "emulated:1"  # Not the current device, so that no op may rely on that.


@pytest.fixture
def emulated(device):
    if not device.startswith("emulated"):
        pytest.skip("needs the emulated GPU")
    import emulated_plugin

    return emulated_plugin
