"""The rules of docs/architecture.md that a compiler does not enforce."""

import ast
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from burnish._native import engine

ROOT = Path(__file__).parents[2]
ENGINE, PACKAGE = ROOT / "src/burnish", ROOT / "python/burnish"
SOURCES = [path for path in ENGINE.glob("*/**/*") if path.is_file()]
MODULES = list(PACKAGE.rglob("*.py"))
ENTRY_POINTS = {"__init__", "__main__"}


def layers_in(heading):
    """The names in the first column of that section's table, lowest layer first."""
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)


def layer_of(path):
    return path.relative_to(ENGINE).parts[0]


def imports_of(path):
    """The members of `burnish` that a module imports: at the top, in a function or by a string."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = re.findall(r"burnish\.\w+", ast.unparse(node))
        yield from (name.split(".")[1] for name in names if name.startswith("burnish."))


def test_each_cpp_layer_includes_only_lower_ones():
    layers = layers_in("C++ layers")
    assert {layer_of(path) for path in SOURCES} == set(layers)
    for path in SOURCES:
        allowed = layers[: layers.index(layer_of(path)) + 1]
        assert set(re.findall(r'#include "burnish/(\w+)/', path.read_text())) <= set(allowed), path


def test_each_python_layer_imports_only_lower_ones():
    """The top-level modules are the lowest layer, except for the entry points, which are on top."""
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    top_level = {path.stem for path in PACKAGE.glob("*.py*")} - ENTRY_POINTS
    layers = [name for name in layers_in("Python layers") if name not in top_level | ENTRY_POINTS]
    assert set(layers) == packages
    for path in MODULES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if own not in ENTRY_POINTS:
            lower = layers[: layers.index(own) + 1] if own in packages else []
            assert set(imports_of(path)) <= top_level | set(lower), path


def test_few_python_modules_are_outside_a_package():
    assert len(list(PACKAGE.glob("*.py"))) <= 12


def test_no_source_folder_has_over_30_files():
    suffixes = {".py", ".pyi", ".h", ".cpp", ".cu", ".cuh"}
    roots = ["src", "python", "tests", "benchmarks", "tools", "examples"]
    files = [path for root in roots for path in (ROOT / root).rglob("*") if path.suffix in suffixes]
    counts = Counter(path.parent for path in files)
    assert {folder: count for folder, count in counts.items() if count > 30} == {}


@pytest.mark.parametrize(
    "term",
    [
        *("MLA", "GQA", "1F1B", "ZeRO", "MFU"),
        *("(?i)column-parallel", "(?i)prefill", "(?i)straggler", "(?i)stochastic rounding"),
    ],
)
def test_a_search_for_a_technique_finds_its_code_and_its_docs(term):
    for files in (SOURCES, ROOT.glob("docs/*.md")):
        assert any(re.search(term, path.read_text()) for path in files)


def test_kernels_know_nothing_of_tensors():
    for path in SOURCES:
        if layer_of(path) == "kernels":
            assert not re.search(r"\bTensor\b", path.read_text()), path


def test_no_family_is_named_outside_the_models_folder():
    """The GGUF export is the exception, as it maps families to llama.cpp's architectures."""
    names = "|".join(family["model_type"] for family in engine.families())
    for path in SOURCES:
        if layer_of(path) != "models" and path.with_suffix("") != ENGINE / "weights/gguf":
            words = re.sub(r"([a-z])([A-Z])", r"\1 \2", path.read_text())  # GemmArgs is no Gemma.
            assert not re.search(names, words, re.IGNORECASE), path


def test_a_kernel_build_shares_no_code_with_the_others():
    """The linker keeps one copy of a shared inline function, which a CPU might be unable to run."""
    builds = list(ROOT.glob("build/dev/CMakeFiles/kernels_*.dir/src/burnish/kernels/cpu"))
    if not builds:
        pytest.skip("needs the object files of `make build`")
    for build in builds:
        isa = build.parents[3].stem.removeprefix("kernels_")
        objects = list(build.rglob("*.o"))
        table = subprocess.check_output(["nm", "--defined-only", *objects], text=True)
        functions = re.findall(r" [TW] (\S+)", table)
        assert functions
        assert [name for name in functions if f"{len(isa)}{isa}" not in name] == []
