"""The scripts behind `make gpu-check`, run on the CPU."""

import json
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def test_a_failing_run_does_not_lose_the_other_results(tmp_path):
    options = ["--device=cpu", "--workloads=7b-qlora", "--steps=2", f"--out={tmp_path / 'out'}"]
    variants = ['{"no_such_option": 1}', '{"micro_batch_tokens": 16}']
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/gpu_steps.py", *options, "--variants", *variants],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "A run of Burnish failed.")
    found = json.loads((tmp_path / "out").read_text())
    baseline, failed, variant = found["results"]["7b-qlora"].values()
    assert "no_such_option" in failed["error"] and failed["error"][:100] in found["table"]
    assert variant["plan"]["micro_batch_tokens"] == 16 != baseline["plan"]["micro_batch_tokens"]
    assert variant["losses"] == pytest.approx(baseline["losses"], rel=1e-3)
    for record in (baseline, variant):
        assert len(record["seconds"]) == 2
        assert record["profile"]["host"]


@pytest.mark.parametrize(
    ("is_current", "reason"), [(False, "other sources"), (True, "does not load here")]
)
def test_a_stale_or_broken_engine_in_the_kit_is_not_used(monkeypatch, tmp_path, is_current, reason):
    monkeypatch.syspath_prepend(ROOT / "tools")
    gpu_site = import_module("gpu_site")
    engine = tmp_path / "draft/engine"
    engine.mkdir(parents=True)
    (engine / "digest").write_text(gpu_site.source_digest() if is_current else "0")
    (engine / "_engine.so").write_text("no library")
    (engine / "_build.py").write_text((ROOT / "build/dev/_build.py").read_text())
    monkeypatch.setattr(gpu_site, "KIT", tmp_path / "kit.tar.gz")
    with tarfile.open(gpu_site.KIT, "w:gz") as archive:
        archive.add(engine.parent, ".")
    site = gpu_site.Site(tmp_path / "gpu", installed=False)
    assert reason in site.use_kit()
    assert (site.package / "cli/main.py").exists() and not (site.package / "_engine.so").exists()
