"""The rules of docs/architecture.md that a compiler does not enforce."""

import re
import subprocess
from pathlib import Path

import pytest

from burnish._native import engine

ROOT = Path(__file__).parents[2]
# In the order of the page's table.
LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
SOURCES = [path for path in ROOT.glob("src/*/**/*") if path.is_file()]


def layer_of(path):
    return path.relative_to(ROOT / "src").parts[0]


def test_each_layer_includes_only_earlier_ones():
    assert {layer_of(path) for path in SOURCES} == set(LAYERS)
    for path in SOURCES:
        allowed = LAYERS[: LAYERS.index(layer_of(path)) + 1]
        assert set(re.findall(r'#include "burnish/(\w+)/', path.read_text())) <= set(allowed), path


def test_kernels_know_nothing_of_tensors():
    for path in SOURCES:
        if layer_of(path) == "kernels":
            assert not re.search(r"\bTensor\b", path.read_text()), path


def test_no_family_is_named_outside_the_models_folder():
    names = "|".join(family["model_type"] for family in engine.families())
    for path in SOURCES:
        if layer_of(path) != "models":
            words = re.sub(r"([a-z])([A-Z])", r"\1 \2", path.read_text())  # GemmArgs is no Gemma.
            assert not re.search(names, words, re.IGNORECASE), path


def test_a_kernel_build_shares_no_code_with_the_others():
    """The linker keeps one copy of a shared inline function, which a CPU might be unable to run."""
    builds = list(ROOT.glob("build/dev/CMakeFiles/kernels_*.dir/src/kernels/cpu"))
    if not builds:
        pytest.skip("needs the object files of `make build`")
    for build in builds:
        isa = build.parents[2].stem.removeprefix("kernels_")
        objects = list(build.rglob("*.o"))
        table = subprocess.check_output(["nm", "--defined-only", *objects], text=True)
        functions = re.findall(r" [TW] (\S+)", table)
        assert functions
        assert [name for name in functions if f"{len(isa)}{isa}" not in name] == []
