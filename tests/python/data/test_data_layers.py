"""The layers of burnish.data, and the token cache's dependence on the source code."""

import ast
import shutil
from pathlib import Path

import pytest

import burnish
from burnish.data.cache import folder

PACKAGE = Path(burnish.__file__).parent
LAYERS = ["errors", "values", "formats", "readers", "vision", "tokenize", "cache"]


def layer_of(module):
    """The modules that build datasets, and the package itself, are the top layer."""
    name = module.removeprefix("burnish.data.").partition(".")[0]
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_points_up_a_layer():
    edges = [
        (".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts), imported)
        for path in (PACKAGE / "data").rglob("*.py")
        for imported in imports_of(path)
        if imported.startswith("burnish.data")
    ]
    assert {layer_of(imported) for _, imported in edges} == set(range(len(LAYERS) + 1))
    assert not [edge for edge in edges if layer_of(edge[1]) > layer_of(edge[0])]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the sources, which the cache then takes for the installed ones."""
    copy = tmp_path / "burnish"
    for path in PACKAGE.rglob("*.py"):
        target = copy / path.relative_to(PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    monkeypatch.setattr(burnish, "__file__", str(copy / "__init__.py"))
    monkeypatch.setattr(folder, "code_fingerprint", folder.code_fingerprint.__wrapped__)
    monkeypatch.setattr(folder, "version", lambda name: "1")
    return copy


def test_an_edit_of_any_module_changes_the_cache_key(package, tmp_path):
    cache = folder.Cache(tmp_path)
    modules = sorted(package.rglob("*.py"))
    assert {"encoder.py", "lazy_tokenizer.py", "pixels.py", "processor.py"} < {
        path.name for path in modules
    }
    keys = {cache.path(".tokens", "data")}
    for path in modules:
        path.write_bytes(path.read_bytes() + b"#")
        keys.add(cache.path(".tokens", "data"))
    assert len(keys) == len(modules) + 1


def test_a_moved_module_still_counts_in_the_cache_key(package, tmp_path):
    cache = folder.Cache(tmp_path)
    (package / "elsewhere").mkdir()
    moved = next(package.rglob("encoder.py")).rename(package / "elsewhere" / "renamed.py")
    before = cache.path(".tokens", "data")
    assert cache.path(".tokens", "data") == before
    moved.write_text("")
    assert cache.path(".tokens", "data") != before
