"""The fused DPO, KTO, GRPO and JSD modules against plain torch in float64: values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from kernel_models import distance

from burnish import kernels

B, T, H, V = 6, 11, 45, 131
IGNORE = -7
STARTS = torch.tensor([1, 4, 0, 1, 4, 0])[:, None]
ENDS = torch.tensor([2, 11, 6, 9, 7, 11])[:, None]
KEPT = (torch.arange(T) >= STARTS) & (torch.arange(T) < ENDS)
TARGETS = (torch.arange(B * T).view(B, T) * 37 % V).masked_fill(~KEPT, IGNORE)
DESIRABLE = torch.tensor([True, False, False, True, True, True])
ADVANTAGES = torch.tensor([1.0, -0.5, 0.0, 2.0, -1.5, 0.3])


def draw(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


HIDDEN, WEIGHT, BIAS = draw(B, T, H, seed=0), draw(V, H, seed=1) / H**0.5, draw(V, seed=2)
TEACHER = draw(B, T, 20, seed=3), draw(V, 20, seed=4) / 20**0.5


def log_probs(hidden, weight, bias, temperature=1.0):
    everything = (F.linear(hidden, weight, bias) / temperature).log_softmax(-1)
    return everything.gather(-1, TARGETS.clamp(min=0)[..., None])[..., 0] * KEPT


# Near the policy's, so that some ratios are clipped and some are not. Padding holds noise.
OLD, REFERENCE = (log_probs(HIDDEN, WEIGHT, BIAS) + 0.4 * draw(B, T, seed=s) for s in (5, 6))


def dpo(*head):
    chosen, rejected = ((log_probs(*head) - REFERENCE) * KEPT).sum(1).chunk(2)
    nll = -log_probs(*head)[: B // 2].sum() / KEPT[: B // 2].sum()
    return -F.logsigmoid(0.3 * (chosen - rejected)).mean() + 0.5 * nll


def simpo(*head):
    chosen, rejected = (log_probs(*head).sum(1) / KEPT.sum(1)).chunk(2)
    return -F.logsigmoid(2 * (chosen - rejected) - 0.5).mean()


def kto(*head, kl):
    z = 0.3 * (((log_probs(*head) - REFERENCE) * KEPT).sum(1) - kl)
    return torch.where(DESIRABLE, (-z).sigmoid(), 2 * z.sigmoid()).mean()


def grpo(*head):
    policy, gain = log_probs(*head, 0.9), ADVANTAGES[:, None]
    ratio, gap = (policy - OLD).exp(), REFERENCE - policy
    each = -torch.min(ratio.clamp(max=1.4) * gain, ratio.clamp(0.8, 1.3) * gain)
    each = each + 0.2 * ratio * (gap.exp() - gap - 1)
    return ((each * KEPT).sum(1) / KEPT.sum(1)).mean()


def dapo(*head):
    policy = log_probs(*head)
    return -((policy - policy.detach()).exp() * ADVANTAGES[:, None])[KEPT].mean()


def jsd(hidden, weight, beta):
    ours = F.linear(hidden, weight)[KEPT].softmax(-1)
    theirs = F.linear(*TEACHER)[KEPT].to(ours.dtype).softmax(-1)

    def kl(p, q):
        return (p * (p / q).log()).sum(-1).mean()

    if beta in (0, 1):
        return kl(ours, theirs) if beta else kl(theirs, ours)
    mixed = beta * theirs + (1 - beta) * ours
    return beta * kl(theirs, mixed) + (1 - beta) * kl(ours, mixed)


def fused(kind, *arguments, **options):
    module = getattr(kernels, f"FusedLinear{kind}Loss")(ignore_index=IGNORE, **options)
    return lambda hidden, weight, bias: module(hidden, weight, TARGETS, *arguments, bias=bias)


def fused_jsd(beta):
    module = kernels.FusedLinearJSD(beta=beta, ignore_index=IGNORE)
    return lambda hidden, weight, _: module(hidden, weight, *TEACHER, TARGETS)


KTO = {"beta": 0.3, "undesirable_weight": 2}
GRPO = {"loss_type": "grpo", "temperature": 0.9, "beta": 0.2, "epsilon_high": 0.3, "delta": 1.4}
CASES = {
    "dpo": (
        fused("DPO", REFERENCE, beta=0.3, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5]),
        dpo,
    ),
    "simpo": (fused("DPO", beta=2, loss_type=["simpo"]), simpo),
    "kto": (fused("KTO", REFERENCE, DESIRABLE, 0.8, **KTO), lambda *head: kto(*head, kl=0.8)),
    "kto, negative kl": (
        fused("KTO", REFERENCE, DESIRABLE, torch.tensor(-3.0), **KTO),
        lambda *head: kto(*head, kl=0),
    ),
    "grpo": (fused("GRPO", ADVANTAGES, OLD, REFERENCE, **GRPO), grpo),
    "dapo": (fused("GRPO", ADVANTAGES), dapo),
    **{
        f"jsd {beta}": (fused_jsd(beta), lambda hidden, weight, _, b=beta: jsd(hidden, weight, b))
        for beta in (0, 0.25, 1)
    },
}


def results(function, dtype=torch.float32, autocast=False):
    head = [x.to(dtype, copy=True).requires_grad_() for x in (HIDDEN, WEIGHT, BIAS)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = function(*head)
    found = torch.autograd.grad(-2.5 * loss, head, allow_unused=True)
    return [loss.detach(), *(gradient for gradient in found if gradient is not None)]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_plain_torch(case):
    ours, theirs = CASES[case]
    for found, exact in zip(results(ours), results(theirs, torch.float64), strict=True):
        assert found.dtype == torch.float32
        assert distance(found, exact) < 5e-6


@pytest.mark.parametrize("case", ["dpo", "kto", "dapo", "jsd 0.25"])
def test_autocast_rounds_the_operands_and_no_more(case):
    ours, theirs = CASES[case]
    found, exact = results(ours, autocast=True), results(theirs, torch.float64)
    assert found[0].dtype == torch.float32
    # Three operands are each rounded once, by up to 2**-8.
    assert 1e-4 < max(map(distance, found, exact)) < 3 * 2**-8


def test_each_token_takes_its_own_upstream_weight():
    module = kernels.FusedLinearGRPOLoss(ignore_index=IGNORE, temperature=0.6)
    weights = torch.tensor([0.0, 1.0, -2.0]).repeat(B * T // 3).view(B, T)
    ours = results(lambda h, w, b: (module.log_probs(h, w, TARGETS, b) * weights).sum())
    theirs = results(lambda *head: (log_probs(*head, 0.6) * weights).sum(), torch.float64)
    assert max(map(distance, ours, theirs)) < 5e-6


@pytest.mark.parametrize("larger", [0, 1])
def test_jsd_uses_the_smaller_vocabulary(larger):
    heads = [WEIGHT.clone(), TEACHER[1].clone()]
    heads[larger] = F.pad(heads[larger], (0, 0, 0, 9), value=1.0)
    weight, teacher = (head.requires_grad_() for head in heads)
    module = kernels.FusedLinearJSD(beta=0.25, ignore_index=IGNORE)
    loss = module(HIDDEN, weight, TEACHER[0], teacher, TARGETS)
    loss.backward()
    exact, _, gradient = results(CASES["jsd 0.25"][1], torch.float64)
    assert distance(loss.detach(), exact) < 5e-6
    assert distance(-2.5 * weight.grad[:V], gradient) < 5e-6
    assert not weight.grad[V:].any() and teacher.grad is None


@pytest.mark.parametrize("kind", ["grpo", "dapo", "jsd"])
def test_a_batch_with_no_target_has_no_loss_and_no_gradient(kind):
    nothing = torch.full_like(TARGETS, -100)

    def loss(hidden, weight, _):
        if kind == "jsd":
            return kernels.FusedLinearJSD()(hidden, weight, *TEACHER, nothing)
        return kernels.FusedLinearGRPOLoss(loss_type=kind)(hidden, weight, nothing, ADVANTAGES)

    assert [x.abs().max().item() for x in results(loss)] == [0, 0, 0]


def dpo_of(rows):
    return kernels.FusedLinearDPOLoss(ignore_index=IGNORE)(
        HIDDEN[:rows], WEIGHT, TARGETS[:rows], REFERENCE[:rows]
    )


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda *_: dpo_of(5), "5 sequences"),
        (fused("DPO"), "reference"),
        (fused("DPO", REFERENCE.sum(1)), "shapes"),
        (fused("DPO", REFERENCE, use_weighting=True), "use_weighting"),
        (lambda *_: fused("DPO", betta=1), "betta"),
        (fused("KTO", REFERENCE, DESIRABLE[:2]), "each completion"),
        (fused("GRPO", ADVANTAGES[:2]), "each completion"),
        (fused("GRPO", ADVANTAGES, beta=0.1), "reference"),
        (fused("GRPO", ADVANTAGES, top_entropy_quantile=0.5), "top_entropy_quantile"),
        (lambda *_: fused("GRPO", temperature=0), "temperature"),
        (fused_jsd(1.5), "beta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls_are_rejected(call, named):
    with pytest.raises((ValueError, RuntimeError), match=named):
        call(HIDDEN, WEIGHT, BIAS)
