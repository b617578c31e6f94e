"""DPO, KTO, GRPO and GKD on a GPU follow the CPU."""

import method_oracle as methods
import oracle
import pytest
import torch
from method_oracle import Ours

from burnish import kernels

pytestmark = methods.QUIET

# A head_dim of 16 and sizes that are multiples of 8, as in real models, for flash attention.
ALIGNED = {"hidden_size": 96, "intermediate_size": 80}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 2}
RUNS = [
    ("dpo", False, {"loss_type": ["sigmoid", "aot", "sft", "orpo"], "ld_alpha": 0.5}),
    ("dpo", True, {"use_weighting": True, "loss_weights": [50], **SYNC}),
    ("kto", True, {}),
    ("grpo", False, {"beta": 0.1, "num_iterations": 2, "top_entropy_quantile": 0.6}),
    ("grpo", True, {"loss_type": "vespo", "mask_truncated_completions": True}),
    ("gkd", False, {"seq_kd": True}),
]


@pytest.mark.parametrize(("name", "lora", "options"), RUNS, ids=str)
def test_a_run_follows_the_cpus(device, tiny_model, tmp_path, name, lora, options):
    pair = methods.models(tiny_model("qwen2-window"), lora, other=name in ("kto", "gkd"))
    runs, samples, evaluations = [], [], []
    for where in (device, "cpu"):
        ours = Ours(name, pair, device=where, per_device_train_batch_size=3, **options)
        runs.append(ours.train(tmp_path / where, max_steps=3, micro_batch_tokens=80))
        evaluations.append(ours.method.evaluate(ours.data))
        samples.append(ours.samples)
    assert samples[0] == samples[1]
    for line in runs[1]["log"][:1]:  # The first rewards are equal but for rounding.
        line.pop("rewards/accuracies", None)
    runs[1]["moves"] = {key: move for key, move in runs[1]["moves"].items() if move.any()}
    methods.assert_same_run(*runs)
    methods.assert_same_metrics(*evaluations)


@pytest.mark.parametrize("family", ["llama", "qwen2-window"])
@pytest.mark.parametrize("name", ["dpo", "kto", "gkd"])
def test_bf16_gradients_are_as_close_to_fp32_as_the_cpus(device, tiny_model, name, family):
    pair = methods.models(tiny_model(family, **ALIGNED))
    options = {"lmbda": 0} if name == "gkd" else {}
    exact, theirs, ours = (
        Ours(name, pair, dtype=dtype, device=where, **options).gradients()[1]
        for dtype, where in (("float32", "cpu"), ("bfloat16", "cpu"), ("bfloat16", device))
    )
    worst = max(oracle.distance(theirs[key], exact[key]) for key in exact)
    oracle.assert_close({key: value.cpu() for key, value in ours.items()}, exact, 1.5 * worst)


@pytest.mark.parametrize("family", ["llama", "qwen2-window"])
def test_in_bf16_a_group_is_sampled_from_the_policy_that_is_trained(device, tiny_model, family):
    pair = methods.models(tiny_model(family, **ALIGNED), other=False)
    metrics, _ = Ours("grpo", pair, dtype="bfloat16", device=device).gradients()
    # Log-probabilities spread by about 1, and bf16 moves them by 0.02.
    assert metrics["sampling/sampling_logp_difference/max"] < 0.1


def test_a_run_stopped_between_iterations_resumes_on_the_cpu(device, tiny_model, tmp_path):
    pair = methods.models(tiny_model(), other=False)
    options = {"beta": 0.1, "num_iterations": 3, "per_device_train_batch_size": 6, **SYNC}
    whole = Ours("grpo", pair, **options).train(tmp_path / "whole", max_steps=5)
    first = Ours("grpo", pair, device=device, **options).train(tmp_path, 1, max_steps=5)
    rest = Ours("grpo", pair, **options).train(tmp_path, max_steps=5, resume_from_checkpoint="true")
    assert first["global_step"] < 3
    methods.assert_same_run({**rest, "log": first["log"] + rest["log"]}, whole)


@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO", "JSD"])
def test_the_fused_losses_follow_the_cpus(device, kind):
    torch.manual_seed(0)
    targets = torch.randint(131, (4, 9)).masked_fill(torch.rand(4, 9) < 0.3, -100)
    head, reference = (torch.randn(4, 9, 45), torch.randn(131, 45) / 7), torch.randn(4, 9) - 5
    rest = {
        "DPO": (targets, reference),
        "KTO": (targets, reference, torch.tensor([True, False, True, True])),
        "GRPO": (targets, torch.randn(4), reference),
        "JSD": (torch.randn(4, 9, 20), torch.randn(131, 20) / 4, targets),
    }[kind]
    module = getattr(kernels, "FusedLinearJSD" if kind == "JSD" else f"FusedLinear{kind}Loss")()
    found = []
    for where in (device, "cpu"):
        inputs = [x.to(where, copy=True).requires_grad_() for x in head]
        loss = module(*inputs, *(x.to(where) for x in rest))
        results = (loss, *torch.autograd.grad(loss, inputs))
        found.append({i: x.detach().cpu() for i, x in enumerate(results)})
    oracle.assert_close(*found, 1e-5)
