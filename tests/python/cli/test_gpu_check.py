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
        assert record["forecasts"]["sheet"]["tokens_per_step"] == record["tokens"][0]
    assert variant["forecasts"]["sheet"]["micro_batch_tokens"] == 16


def test_steps_of_unequal_size_count_their_own_tokens(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    workloads, meters, tables = (
        import_module(f"gpu.{m}") for m in ("workloads", "meter", "tables")
    )
    rows = tuple({"input_ids": [1] * length} for length in (2, 3, 5, 7, 11, 13, 17, 19))
    work = workloads.Workload("chat", {}, 2, warm_steps=1, steps=3, rows=rows)
    meter = meters.Meter("cpu", work, False, tmp_path / "record.json")
    with pytest.raises(meters.Finished):
        for _ in range(4):
            meter.end_step(1.0)
    assert meter.record["tokens"] == [12, 24, 36]
    assert tables.speed(work, meter.record | {"seconds": [1, 1, 4]}) == 12


@pytest.mark.parametrize("name", ["0.5b", "moe", "hybrid"])
def test_weights_drawn_on_the_device_start_as_the_family_does(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    runner, work = import_module("gpu.burnish_runner"), import_module("gpu.workloads").MAIN[name]
    drawn = runner.make_model(work.tiny(), "cpu").state_dict()
    usual = runner.engine.Model.random(json.dumps(work.tiny().config), 0).state_dict()
    for key, weight in usual.items():
        if weight.ndim > 1:
            assert drawn[key].std() == pytest.approx(0.02, rel=0.25), key
        elif not key.endswith("A_log"):
            assert drawn[key].equal(weight), key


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
