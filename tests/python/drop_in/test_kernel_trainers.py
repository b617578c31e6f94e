"""With `apply_kernels`, other people's trainers follow the unpatched run step for step."""

import json
import os
import subprocess
import sys
import time

import kernel_training
import pytest
import tiny
import torch
from kernel_training import SHARDED, STEPS, TOOLS, history, rows, trainer_for

LAYER_OPS = {"norm", "rope", "attention", "activation", "linear"}


def assert_follows(theirs, ours, tolerance=1e-4):
    assert len(theirs["loss"]) == STEPS
    assert min(theirs["loss"][-5:]) < 0.95 * theirs["loss"][0]
    assert not theirs["ops"]
    assert set(ours["ops"]) >= LAYER_OPS
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=tolerance, atol=0)


CHECKPOINTING = {"gradient_checkpointing": True}
REENTRANT = {**CHECKPOINTING, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
CASES = {
    "alone": {},
    "peft": {"lora": True},
    "checkpointing": CHECKPOINTING,
    "peft, reentrant checkpointing": {"lora": True, **REENTRANT},
    "accumulation": {"gradient_accumulation_steps": 2},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "autocast": {"bf16": True},
}


@pytest.mark.parametrize(
    ("tool", "case", "patch"),
    [("transformers", case, "before") for case in CASES]
    + [("trl", case, "before") for case in ("alone", "peft", "checkpointing", "autocast")]
    + [(tool, "peft", "after") for tool in TOOLS],
)
def test_one_process(tiny_model, tmp_path, tool, case, patch):
    theirs, ours = (
        history(trainer_for(tool, tiny_model("qwen3"), tmp_path, when, **CASES[case]))
        for when in (None, patch)
    )
    assert_follows(theirs, ours, 2**-6 if case == "autocast" else 1e-4)
    # TRL brings its own head, and label smoothing takes the labels away from the model.
    fused = tool == "transformers" and case != "label smoothing"
    assert ("linear_cross_entropy" in ours["ops"]) == fused


def test_trls_packed_documents_stay_apart(tiny_model, tmp_path):
    options = {"padding_free": True, "max_length": None}
    padded = history(trainer_for("trl", tiny_model(), tmp_path, None))
    assert_follows(padded, history(trainer_for("trl", tiny_model(), tmp_path, "before", **options)))


def test_compute_metrics_gets_its_logits(tiny_model, tmp_path):
    extras = {"compute_metrics": lambda result: {"spread": result.predictions[:, :17].std()}}
    theirs, ours = (
        trainer_for("transformers", tiny_model(), tmp_path, when, extras=extras).evaluate(rows())
        for when in (None, "before")
    )
    for key in ("eval_loss", "eval_spread"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-5)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("llama", "qwen3"):
        tiny.save(name, folder / name, intermediate_size=78, vocab_size=268)
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "TQDM_DISABLE": "1"}
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, kernel_training.__file__, folder],
                env=env | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
            for rank in "01"
        ]
    try:
        # A rank that has lost the other would wait for half an hour.
        while None in (exit_codes := [rank.poll() for rank in ranks]) and not any(exit_codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
    assert exit_codes == [0, 0], (folder / "log").read_text()[-5000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize(
    ("tool", "case"), [(tool, case) for case, (tools, *_) in SHARDED.items() for tool in tools]
)
def test_two_ranks(two_ranks, tool, case):
    for results in two_ranks:
        theirs, ours = results[f"{tool}, {case}"]
        assert theirs["sharding"] == ours["sharding"] == f"{case.removesuffix(', tied')} on 2"
        assert_follows(theirs, ours)
        assert ("linear_cross_entropy" in ours["ops"]) == (tool == "transformers")


def test_tensor_parallel_weights_are_left_to_torch(two_ranks):
    for results in two_ranks:
        ops, error = results["tensor parallel"]
        assert {"norm", "rope", "attention"} <= set(ops)
        assert error < 2e-5
