"""`burnish doctor`: this machine, fake NVML GPUs, and saved topologies, which are model-written."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

FAKE = Path(__file__).parents[3] / "build/dev/fake_nvml"
# Runs in a subprocess, since the library search path is read when a process starts.
CHECKUP_SCRIPT = """
import json, os, sys
from burnish._native import engine
for gpus in sys.argv[1:]:
    os.environ["FAKE_NVML"] = gpus
    result, text = engine.Checkup.of_this_machine(".", [], 0, "torch", True).result()
    print(json.dumps(json.loads(result) | {"text": text}))
"""
EXPECTED_FINDINGS = {
    "healthy": [],
    "idle": [],  # It has lowered its clocks and its link to save power.
    "unsupported": [],
    "hot": ["thermal_throttling"],
    "warm": ["warm"],
    "older": ["hot"],  # It has no threshold of its own, and only the older calls.
    "limited": ["power_limit_lowered"],
    "braked": ["power_brake"],
    "once-braked": ["power_brake_earlier"],
    "starved": ["power_short"],
    "narrow": ["narrow_link"],
    "old-slot": ["old_link"],
    "lost": ["gpu_lost"],
}
MACHINES = [
    " ".join(EXPECTED_FINDINGS),
    "bridged " * 4,
    "switched " * 3 + "nvlink-down",
    "mismatched",
    "unloaded",
]


@pytest.fixture(scope="module")
def machines():
    if not FAKE.exists():
        pytest.skip("needs the fake NVML of `make test`")
    env = os.environ | {"LD_LIBRARY_PATH": str(FAKE)}
    lines = subprocess.check_output(
        [sys.executable, "-c", CHECKUP_SCRIPT, *MACHINES], env=env, text=True
    )
    return [json.loads(line) for line in lines.splitlines()]


def findings(result, subject):
    return {
        finding["code"]: finding for finding in result["findings"] if finding["subject"] == subject
    }


@pytest.mark.parametrize("kind", EXPECTED_FINDINGS)
def test_each_gpu_gets_exactly_its_findings(machines, kind):
    found = findings(machines[0], f"GPU{list(EXPECTED_FINDINGS).index(kind)}")
    assert list(found) == EXPECTED_FINDINGS[kind]
    assert all(finding["cost"] and finding["fix"] for finding in found.values())


def test_findings_give_the_measurements_and_the_fix(machines):
    messages = {finding["code"]: " ".join(finding.values()) for finding in machines[0]["findings"]}
    for code, words in {
        "thermal_throttling": ["89 °C", "1860 of 3100 MHz", "40%", "70 to 75 °C"],
        "warm": ["85 °C", "from 89 °C"],
        "hot": ["84 to 90 °C"],
        "power_limit_lowered": ["250 W, down from 450 W", "30%", "nvidia-smi -i 6 -pl 450"],
        "power_brake": ["75 W", "150 W", "500 to 600 W", "never a split one"],
        "power_brake_earlier": ["2.5 s"],
        "narrow_link": ["4 x4", "4 x16", "7.87 GB/s", "31.5 GB/s", "4 times"],
        "torch_sees_no_gpu": ["CUDA_VISIBLE_DEVICES"],
    }.items():
        assert [word for word in words if word not in messages[code]] == []
    healthy, _, unsupported = machines[0]["gpus"][:3]
    assert (healthy["watts"], healthy["watt_limit"], healthy["degrees"]) == (440, 450, 72)
    assert (healthy["bus"], healthy["memory_bytes"]) == ("0000:3a:00.0", 24 << 30)
    assert unsupported["watts"] is unsupported["degrees"] is unsupported["pcie_width"] is None
    assert "under load: 440 of 450 W, 72 °C" in machines[0]["text"]
    assert machines[0]["findings"][0]["level"] == "problem"


def test_the_links_between_gpus_come_from_nvml(machines):
    bridged, switched = machines[1:3]
    assert [link["kind"] for link in bridged["links"]] == ["NV4", *["SYS"] * 4, "NV4"]
    assert bridged["devices"][2] == {
        "name": "GPU2",
        "alias": "",
        "cpu_affinity": "16-31,80-95",
        "numa_affinity": "1",
    }
    assert list(findings(bridged, "links")) == ["partial_nvlink", "across_sockets"]
    assert [link["kind"] for link in switched["links"]] == [
        "NV18",
        "NV18",
        "NV16",
        "NV18",
        "NV16",
        "NV16",
    ]
    assert findings(switched, "links")["nvlink_down"]["what"].endswith(
        "18 NVLinks, but GPU3 has 16"
    )


def test_a_broken_driver_is_distinguished_from_a_missing_one(machines):
    broken, absent = machines[3:]
    assert "version mismatch" in findings(broken, "driver")["driver_broken"]["what"]
    assert not findings(absent, "driver")
    assert broken["gpus"] == absent["gpus"] == []


def test_the_cpu_is_described_and_measured_with_or_without_a_driver(burnish, tmp_path):
    result, text = burnish("doctor", "--json", "--output_dir", tmp_path / "new")
    assert result["cpu"]["logical_cpus"] == psutil.cpu_count()
    assert result["memory"]["bytes"] == psutil.virtual_memory().total
    assert result["disk"]["free_bytes"] == pytest.approx(psutil.disk_usage(tmp_path).free, rel=0.2)
    assert (
        min(
            result["cpu"]["peak_flops"],
            result["cpu"]["matmul_flops"],
            result["memory"]["bytes_per_second"],
        )
        > 0
    )
    assert "attention" in result["kernels"]["cpu"]["passed"]
    assert "GFLOP/s" in text
    assert not (tmp_path / "new").exists()


def test_collectives_are_timed_between_ranks():
    command = [sys.executable, "-m", "burnish", "doctor", "--num_processes", "2", "--json"]
    measured = json.loads(subprocess.check_output(command))["collectives"]
    assert measured.pop("ranks") == 2
    assert len(measured) == 4
    assert min(measured.values()) > 0


def kind_between(a, b, gpus):
    if a == b:
        return "X"
    if "NIC" not in a + b:
        return {2: "NV2", 8: "NV12"}[gpus]
    near = {int(n[3:]) * (4 if "NIC" in n else 1) // 4 for n in (a, b)}
    return "PXB" if len(near) == 1 else "SYS"


def topology(gpus, nics, tabs, color, legend):
    names = [f"GPU{i}" for i in range(gpus)] + [f"NIC{i}" for i in range(nics)]
    rows = [["", *names, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]]
    for a in names:
        cells = [
            kind_between(a, b, gpus).replace("X", " X ") if a == b else kind_between(a, b, gpus)
            for b in names
        ]
        rows.append([a, *cells, *["0-23,48-71", "0", "", "N/A"] * ("GPU" in a)])
    if color:
        rows[0][1], rows[0][-1] = f"{color}[4mGPU0", f"GPU NUMA ID{color}[0m"
    text = "\n".join("\t".join(row) for row in rows) + "\n"
    if legend:
        text = (
            "$ nvidia-smi topo -m\n"
            + text
            + "\nLegend:\n\n  X    = Self\n  SYS  = By the sockets\n"
        )
        text += "  NV#  = Bonded links\n\nNIC Legend:\n\n" + "".join(
            f"  NIC{i}: mlx5_{i}\n" for i in range(nics)
        )
    return names, text if tabs else text.expandtabs().replace("\n", "\r\n")


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_a_saved_topology_is_read_however_it_was_saved(burnish, tmp_path, gpus):
    forms = itertools.product([0, 2], [True, False], ["", "\x1b", "^["], [True, False])
    for form, encoding in zip(
        forms, itertools.cycle(["utf-8", "utf-16", "utf-8-sig", "utf-8", "utf-8"])
    ):
        names, text = topology(gpus, *form)
        (tmp_path / "topo.txt").write_bytes(text.encode(encoding))
        result = burnish("doctor", "--topology", tmp_path / "topo.txt", "--json")[0]
        pairs = [(a, b) for a, b in itertools.combinations(names, 2) if "GPU" in a]
        assert result["links"] == [
            {"a": a, "b": b, "kind": kind_between(a, b, gpus)} for a, b in pairs
        ]
        assert result["devices"][0]["cpu_affinity"] == "0-23,48-71"
        assert result["devices"][-1]["alias"] == "mlx5_1" * (form[0] > 0 and form[3])
        assert result["findings"] == []


def test_an_older_table_with_named_nics_is_diagnosed(burnish, tmp_path):
    text = (
        "\tGPU0\tGPU1\tmlx5_0\tCPU Affinity\nGPU0\t X \tSOC\tPIX\t0-7\nGPU1\tSOC\t X \tSOC\t8-15\n"
    )
    (tmp_path / "t").write_text(text + "mlx5_0\tPIX\tSOC\t X \t\n")
    found = findings(burnish("doctor", "--topology", tmp_path / "t", "--json")[0], "links")
    assert list(found) == ["no_nvlink", "across_sockets", "far_network"]
    assert found["far_network"]["what"].endswith("with GPU1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no table"),
        ("GPU0 GPU1\nGPU0 X NV2\n", "ends before the row of GPU1"),
        ("GPU0 GPU1 CPU Affinity\nGPU0 X 0-7\n", "line 2: the row of GPU0 has 1 links"),
        ("GPU0 GPU1\nGPU0 X NV2\nGPU1 PHB X\n", "line 3: GPU1 to GPU0 is PHB, but the reverse"),
    ],
)
def test_a_corrupt_topology_is_rejected_with_its_line(burnish, tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    assert message in burnish("doctor", "--topology", tmp_path / "t", status=2)[1]
