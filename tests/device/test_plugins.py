"""The command line on a device that a vendor's package adds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from burnish.cli.main import main
from burnish.devices import collective_backend, describe_kernels, require_kernels
from burnish.errors import InputError, RunError


def losses(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [(line["loss"], line["grad_norm"]) for line in map(json.loads, lines)]


@pytest.fixture
def sft(tiny_model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": f"{n} and {n}." * n}) + "\n" for n in range(1, 7)))
    return [
        *("sft", "--model_name_or_path", str(tiny_model("qwen3")), "--dataset_name", str(rows)),
        *("--max_steps", "3", "--logging_steps", "1", "--learning_rate", "1e-3"),
    ]


def test_fallbacks_train_on_a_device_with_no_kernels(emulated, sft, tmp_path):
    assert main([*sft, "--device", "cpu", "--output_dir", str(tmp_path / "cpu")]) == 0
    args = [*sft, "--device_plugin", "emulated_plugin", "--output_dir", tmp_path / "vendor"]
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    run = subprocess.run(
        [sys.executable, "-m", "burnish", *args],
        env=os.environ | {"EMULATED_VENDOR": "1", "PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "device: emulated:0" in run.stderr
    assert "kernels: slower plain ops for gemm" in run.stderr
    for ours, theirs in zip(losses(tmp_path / "vendor"), losses(tmp_path / "cpu"), strict=True):
        assert ours == pytest.approx(theirs, rel=2**-6)  # A few roundings to bf16.


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--device_plugin", "no_such_vendor"], "'no_such_vendor' could not be imported"),
        (["--device_plugin", "model/code.py"], "is not a module's name"),
        (["--device", "no_such"], "name the vendor's package with device_plugin"),
    ],
)
def test_a_missing_device_is_explained(sft, tmp_path, capsys, args, message):
    assert main([*sft, *args, "--output_dir", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err


def test_a_fallback_is_named_and_benchmarks_reject_it(device, emulated, capfd):
    emulated.library.emulated_break(b"rope")
    try:
        assert describe_kernels(device, "bfloat16").endswith("for rope (failed its check)")
        assert "no kernel image" in capfd.readouterr().err
        with pytest.raises(RunError, match="rope"):
            require_kernels(device, "bfloat16")
    finally:
        emulated.library.emulated_break(b"")


def test_the_collective_backend_follows_the_device():
    assert [collective_backend(name) for name in ("cpu", "cuda:1")] == ["gloo", "nccl"]
    with pytest.raises(InputError, match="no collective backend for meta"):
        collective_backend("meta")
