"""What is installed: the CMake package, and the pin to one version of torch."""

import os
import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch
import transformers

from burnish._compatibility import require_cuda_torch, require_same_torch
from burnish._native import engine
from burnish._threads import SPINS


def test_the_cpp_example_builds_against_the_installed_package_and_learns(tmp_path):
    cmake = Path(sys.executable).with_name("cmake")
    example = Path(__file__).parents[3] / "examples/cpp"
    prefix = f"-DCMAKE_PREFIX_PATH={Path(engine.__file__).parent}"
    subprocess.run([cmake, "-S", example, "-B", tmp_path, prefix], check=True)
    subprocess.run([cmake, "--build", tmp_path], check=True)

    linked = subprocess.check_output(["ldd", tmp_path / "count"], text=True)
    assert "libburnish" in linked
    assert "libpython" not in linked
    assert "libtorch_python" not in linked
    printed = subprocess.check_output([tmp_path / "count", tmp_path / "out"], text=True)
    assert printed.strip().endswith("22 23 24 25 26")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model(torch.tensor([[40, 41]])).logits[0, -1].argmax() == 42


def test_each_installed_header_finds_the_others_that_it_includes():
    root = Path(engine.__file__).parent / "include"
    text = "".join(path.read_text() for path in root.rglob("*.h"))
    names = set(re.findall(r'#include "(burnish/.+)"', text))
    assert len(names) > 50
    assert [name for name in names if not (root / name).exists()] == []


def test_the_package_requires_the_torch_that_it_was_built_with():
    major, minor = torch.__version__.split(".")[:2]
    assert f"torch=={major}.{minor}.*" in requires("burnish")


def test_another_minor_version_of_torch_is_one_line_with_the_fix():
    require_same_torch("2.11", "2.11.3+cu130")
    with pytest.raises(ImportError, match=r"^[^\n]*pip install 'torch==2\.11\.\*'[^\n]*$"):
        require_same_torch("2.11", "2.12.0")


def test_a_cuda_build_beside_a_cpu_torch_is_one_line_with_the_fix():
    require_cuda_torch(True, "13.0")
    require_cuda_torch(False, None)
    with pytest.raises(ImportError, match=r"^[^\n]*rebuild Burnish[^\n]*$"):
        require_cuda_torch(True, None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads GNU OpenMP's report and sets affinity")
def test_threads_follow_the_affinity_and_sleep_at_barriers():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from burnish import SFTTrainer; from burnish._native import engine;"
        "print(engine.machine()['threads'], os.environ.get('GOMP_SPINCOUNT'))"
    )
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env = clean | {"OMP_DISPLAY_ENV": "verbose"}
    child = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert child.stdout.split() == ["1", "None"], child.stderr
    assert f"GOMP_SPINCOUNT = '{SPINS}'" in child.stderr
