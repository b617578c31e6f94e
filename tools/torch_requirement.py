"""Tells the build backend which torch a wheel needs: the minor version that it is built with."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


class Provider:
    """A provider for scikit-build-core's dynamic metadata."""

    def build_state(self, build_state: str) -> None:
        self.source_only = build_state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], project: Mapping[str, Any]) -> Any:
        if self.source_only:
            return {"dependencies": ["torch>=2.11"]}
        major, minor = version("torch").split(".")[:2]
        return {"dependencies": [f"torch=={major}.{minor}.*"]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
