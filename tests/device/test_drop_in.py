"""A transformers model with the fused kernels, on a GPU."""

import copy

import oracle
import pytest
import tiny
import torch

import burnish


def step(model, autocast=None):
    ids = torch.randint(256, (2, 19), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(ids < 60, -100)
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        loss = model(ids.to(model.device), labels=labels.to(model.device), use_cache=False).loss
    (loss * 256).backward()  # As a loss scaler would, for fp16.
    return loss.item(), {name: p.grad.cpu() for name, p in model.named_parameters()}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_gradients_are_as_close_to_fp32_as_the_unpatched_models(device, name, autocast):
    model = tiny.build(name).train()
    plain, patched = (copy.deepcopy(model).to(device) for _ in range(2))
    for moved in (plain, patched):
        moved.tie_weights()  # A move to a plugin's device unties them.
    burnish.apply_kernels(patched)
    loss, exact = step(model)
    _, theirs = step(plain, autocast)
    our_loss, ours = step(patched, autocast)
    worst = max(oracle.distance(theirs[key], exact[key]) for key in exact)
    oracle.assert_close(ours, exact, 1e-5 + 1.5 * worst)
    assert our_loss == pytest.approx(loss, rel=1e-5 + worst)


def test_transformers_trainer_follows_its_unpatched_run(device, tiny_model, tmp_path):
    if not device.startswith("cuda"):
        pytest.skip("accelerate does not know the emulated GPU")
    from kernel_training import trainer_for

    losses = []
    for patch in (None, "before"):
        options = {"use_cpu": False, "bf16": True}
        trainer = trainer_for("transformers", tiny_model("qwen3"), tmp_path, patch, **options)
        trainer.train()
        losses.append([line["loss"] for line in trainer.state.log_history if "loss" in line])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
