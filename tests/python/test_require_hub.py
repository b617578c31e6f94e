"""CI must not pass by skipping the tests that need real weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
import hub_models

@pytest.fixture
def model():
    return hub_models.fetch(hub_models.CHAT_MODEL)

def test_in_a_fixture(model): ...
def test_in_the_body(): hub_models.fetch(hub_models.CHAT_MODEL)
def test_for_another_reason(): pytest.skip("needs nvcc")
"""


@pytest.mark.parametrize(
    ("required", "summary"), [("1", "1 failed, 1 skipped, 1 error"), ("", "3 skipped")]
)
def test_a_skip_for_the_hub_fails_when_the_hub_is_required(tmp_path, required, summary):
    (tmp_path / "test_weights.py").write_text(TESTS)
    env = os.environ | {
        "BURNISH_REQUIRE_HUB": required,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "empty"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).with_name("support")),
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "require_hub"]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert summary in run.stdout
    assert run.returncode == (1 if required else 0)


def test_the_suite_has_the_hook(pytestconfig):
    hooks = pytestconfig.hook.pytest_runtest_makereport.get_hookimpls()
    assert "require_hub" in {hook.function.__module__ for hook in hooks}
