"""A pytest plugin. With BURNISH_REQUIRE_HUB=1, a test that skips for want of the hub fails."""

import os
import re

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if os.environ.get("BURNISH_REQUIRE_HUB") == "1" and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if report.skipped and re.search(r"\bhub\b", reason, re.IGNORECASE):
            report.outcome = "failed"
            report.longrepr = f"{reason}. BURNISH_REQUIRE_HUB=1 does not allow that."
    return report
