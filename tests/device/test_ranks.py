"""Two ranks on GPU tensors train as one process does. On a single GPU, they share it."""

import os

import layouts
import pytest
import torch
from test_families import aligned

from burnish.config.launcher_env import rank_info


def train_on_rank(device, *arguments, **options):
    rank = rank_info().rank
    if device.startswith("emulated"):
        import emulated_plugin  # noqa: F401
    else:
        device = f"cuda:{rank % torch.cuda.device_count()}"
        if torch.cuda.device_count() == 1:
            # NCCL refuses two ranks of one host on a GPU. As two hosts, they talk over loopback.
            os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
    return layouts.train(*arguments, device=device, **options)


@pytest.fixture(params=["gloo", "nccl"])
def both(request, device, ranks, alone, tmp_path):
    backend = request.param
    if backend == "nccl" and not device.startswith("cuda"):
        pytest.skip("needs NCCL")

    def results(words, method, folder, **options):
        size, given = layouts.layout(words)
        options |= layouts.STABLE_ADAM
        given |= options | {"ddp_backend": backend}
        ours = ranks(size, backend)(train_on_rank, device, method, folder, tmp_path, **given)
        return ours[0], alone(method, folder, device=device, **options)

    return results


@pytest.mark.parametrize(
    ("words", "method", "model"),
    [
        *((words, "SFT", "qwen3") for words in ("d2", "d2 z1", "d2 z2", "d2 z3")),
        *((words, "SFT", "qwen3") for words in ("t2", "p2", "p2 v2", "c2")),
        ("d2 e2", "SFT", "experts"),
        ("d2 e2 z3", "SFT", "experts"),
        ("d2 z3", "DPO", "window"),
        ("d2 z3", "GRPO", "window"),
    ],
)
def test_fp32_matches_one_process(both, folder_of, words, method, model):
    layouts.assert_same(*both(words, method, folder_of(model), save_steps=2))


@pytest.mark.parametrize("words", ["d2 z1", "d2 z3", "t2", "p2 v2", "c2", "d2 e2"])
def test_bf16_follows_one_process(both, tiny_model, words):
    name = "qwen3_moe" if "e" in words else "qwen3"
    folder = str(tiny_model(name, **aligned(name), num_hidden_layers=4))
    ours, wanted = both(words, "SFT", folder, bf16=True)
    for line, other in zip(ours["log"], wanted["log"], strict=True):
        assert line["loss"] == pytest.approx(other["loss"], rel=5e-3)
        assert line["grad_norm"] == pytest.approx(other["grad_norm"], rel=3e-2)
