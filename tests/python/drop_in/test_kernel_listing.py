"""The list of kernels is printed only on request, or when an op falls back."""

import json

import pytest
from kernel_models import build

import burnish
from burnish._native import engine
from burnish.cli.main import main


@pytest.fixture(autouse=True)
def no_kernels_requested(monkeypatch):
    monkeypatch.delenv("BURNISH_KERNELS", raising=False)


@pytest.fixture
def kernels_line(tiny_model, tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"text": "One and two."}) + "\n")

    def train(*options):
        args = ["sft", "--model_name_or_path", str(tiny_model()), "--dataset_name", str(rows)]
        args += ["--max_steps", "1", "--use_cpu", "--output_dir", str(tmp_path / "out")]
        assert main([*args, *options]) == 0
        printed = capsys.readouterr().err.splitlines()
        (line,) = (line for line in printed if line.startswith("kernels:"))
        return line

    return train


def test_a_run_names_only_its_kernel_set_and_records_the_list(kernels_line, tmp_path):
    assert kernels_line() == f"kernels: {engine.machine()['kernels']} kernels for all ops"
    assert "kernels for gemm, column_sum" in (tmp_path / "out/burnish_run.json").read_text()


def test_burnish_kernels_asks_for_the_list(kernels_line, monkeypatch):
    monkeypatch.setenv("BURNISH_KERNELS", engine.machine()["kernels"])
    assert "kernels for gemm, column_sum" in kernels_line()


def test_a_fallback_prints_the_list(kernels_line):
    # On a CPU, only GEMM has an fp16 kernel.
    assert "kernels for gemm; slower plain ops for column_sum" in kernels_line("--fp16")


def test_apply_kernels_prints_the_list_only_for_a_fallback(capsys):
    burnish.apply_kernels(build())
    assert "column_sum" not in capsys.readouterr().err
    burnish.apply_kernels(build().half())
    assert "slower plain ops for column_sum" in capsys.readouterr().err
