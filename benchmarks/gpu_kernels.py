"""Times each fused op, forward and backward in bf16, beside torch, torch.compile and Liger."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from gpu.common import (
    LARGE_CHUNKS,
    Record,
    Results,
    aligned,
    argument_parser,
    compiled,
    gap,
    has_liger,
    release_memory,
    versions,
)
from gpu.workers import compare
from gpu.workloads import WORKLOADS
from torch import Tensor

# With the name that the self-check has for each one's kernel.
OPS = {
    "fused head": "cross_entropy",
    "cross-entropy": "cross_entropy",
    "add + RMSNorm": "norm",
    "LayerNorm": "norm",
    "RoPE": "rope",
    "SwiGLU": "activation",
    "GeGLU": "activation",
}
SIZES = ("0.5B", "7B")
CONTENDERS = ("Burnish", "torch", "Liger", "Liger, large chunks", "torch.compile")
EPS = 1e-6
# Two right bf16 results differ by a few roundings of 2^-9 each.
TOLERANCE = 16 * 2**-9


@dataclass
class Case:
    inputs: list[Tensor]  # each gets a gradient
    plain: Callable[..., Any]
    burnish: Callable[..., Any]
    liger: Callable[..., Any]  # takes Liger's functional module first


def make_case(device: str, op: str, size: str) -> Case:
    work = WORKLOADS[size.lower()]
    config, ops = (work if device == "cuda" else work.tiny()).config, torch.ops.burnish
    hidden_size, vocab_size = config["hidden_size"], config["vocab_size"]
    batch, length = (8, 2048) if device == "cuda" else (2, 8)
    tokens = batch * length
    torch.manual_seed(0)
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)

    if op == "add + RMSNorm":
        return Case(
            [randn(tokens, hidden_size), randn(tokens, hidden_size), randn(hidden_size)],
            lambda x, delta, w: (total := x + delta, F.rms_norm(total, (hidden_size,), w, EPS)),
            lambda x, delta, w: ops.add_norm(x, delta, w, None, EPS),
            lambda liger, x, delta, w: liger.liger_fused_add_rms_norm(delta, x, w, EPS)[::-1],
        )
    if op == "LayerNorm":
        return Case(
            [randn(tokens, hidden_size), randn(hidden_size), randn(hidden_size)],
            lambda x, w, b: F.layer_norm(x, (hidden_size,), w, b, EPS),
            lambda x, w, b: ops.norm(x, w, b, EPS, True),
            lambda liger, x, w, b: liger.liger_layer_norm(x, w, b, EPS),
        )
    if op == "RoPE":
        heads = config["num_attention_heads"], config["num_key_value_heads"]
        half = hidden_size // heads[0] // 2
        theta = 6.28 * torch.rand(1, length, half, device=device)
        angles = torch.cat([theta.cos(), theta.sin()], -1)
        cos, sin = (part.repeat(1, 1, 2).bfloat16() for part in angles.chunk(2, -1))

        def rotate(x: Tensor) -> Tensor:
            rotated_half = torch.cat([-x[..., half:], x[..., :half]], -1)
            return x * cos[:, :, None] + rotated_half * sin[:, :, None]

        def by_liger(liger: Any, q: Tensor, k: Tensor) -> list[Tensor]:
            pair = liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
            return [x.transpose(1, 2) for x in pair]

        return Case(
            [randn(batch, length, count, 2 * half) for count in heads],
            lambda q, k: (rotate(q), rotate(k)),
            lambda q, k: (ops.rope(q, angles), ops.rope(k, angles)),
            by_liger,
        )
    if op in ("SwiGLU", "GeGLU"):
        function = F.silu if op == "SwiGLU" else partial(F.gelu, approximate="tanh")
        return Case(
            [randn(tokens, config["intermediate_size"]) for _ in range(2)],
            lambda x, value: function(x) * value,
            lambda x, value: ops.activation(x, value, "silu" if op == "SwiGLU" else "gelu_tanh"),
            lambda liger, x, value: getattr(liger, f"liger_{op.lower()}")(x, value),
        )
    targets = torch.randint(vocab_size, (tokens // 2,), device=device)
    if op == "cross-entropy":
        return Case(
            [randn(len(targets), vocab_size)],
            lambda logits: F.cross_entropy(logits.float(), targets),
            lambda logits: ops.cross_entropy(logits, targets),
            lambda liger, logits: liger.liger_cross_entropy(logits, targets),
        )
    return Case(
        [randn(len(targets), hidden_size), randn(vocab_size, hidden_size) * hidden_size**-0.5],
        lambda x, w: F.cross_entropy(F.linear(x, w).float(), targets),
        lambda x, w: ops.linear_cross_entropy(x, w, None, targets),
        lambda liger, x, w, **more: liger.liger_fused_linear_cross_entropy(x, w, targets, **more),
    )


def listed(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def run_once(
    function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Sequence[Tensor]
) -> tuple[float, int, list[Tensor]]:
    """Seconds, bytes beyond the inputs', and the outputs and gradients."""
    leaves = [x.clone().requires_grad_() for x in inputs]  # Liger overwrites what it is given.
    upstream = [x.clone() for x in upstream]

    def forward_backward() -> list[Tensor]:
        outputs = listed(function(*leaves))
        given = [x.to(y.dtype) for x, y in zip(upstream, outputs, strict=True)]
        return [*outputs, *torch.autograd.grad(outputs, leaves, given)]

    if not inputs[0].is_cuda:
        began, results = perf_counter(), forward_backward()
        return perf_counter() - began, 0, results
    cuda: Any = torch.cuda
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(2**28, dtype=torch.uint8, device="cuda")  # pushes the inputs out of the L2 cache
    cuda.reset_peak_memory_stats()
    held = cuda.memory_allocated()
    cuda._sleep(5_000_000)  # The host gets 2 ms ahead, so that launching is not timed.
    start.record()
    results = forward_backward()
    end.record()
    cuda.synchronize()
    return start.elapsed_time(end) / 1e3, cuda.max_memory_allocated() - held, results


def measure(device: str, row: str, contender: str, _: Results, repeats: int = 8) -> Record:
    op, size = row.rsplit(", ", 1)
    case = make_case(device, op, size)
    function = case.plain
    if contender == "Burnish":
        from burnish._native import engine

        if failure := engine.kernel_report(device, "bfloat16")["failed"].get(OPS[op]):
            raise RuntimeError(f"its kernel failed its self-check: {failure}")
        function = case.burnish
    elif contender == "torch.compile":
        function = compiled(case.plain, device)
    elif "Liger" in contender:
        more = {"chunk_mem_const": LARGE_CHUNKS} if "large" in contender else {}
        function = partial(
            case.liger, import_module("liger_kernel.transformers.functional"), **more
        )

    upstream = [torch.randn_like(y) if y.ndim else y**0 for y in listed(case.plain(*case.inputs))]
    run = partial(run_once, inputs=case.inputs, upstream=upstream)
    samples = [run(function)[:2] for _ in range(2 + repeats)]
    record = {"seconds": [seconds for seconds, _ in samples[2:]], "bytes": samples[-1][1]}
    if contender == "Burnish" and repeats:
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        pairs = zip(run(function)[2], run(case.plain)[2], strict=True)
        errors = [(norm(x.detach() - y.detach()) / norm(y.detach())).item() for x, y in pairs]
        if not all(error < TOLERANCE for error in errors):
            raise ArithmeticError(f"outputs and gradients differ from torch's by {errors}")
        return record | {"differences": errors}
    return record


def contenders(device: str, op: str) -> list[str]:
    names = [name for name in CONTENDERS if "Liger" not in name or has_liger(device)]
    return [name for name in names if "large" not in name or op == "fused head"]


def warm_up(device: str, op: str) -> None:
    """Compiles, while the other ops' workers do. A failure shows again in the timed turn."""
    for size in SIZES:
        for contender in reversed(contenders(device, op)):
            with suppress(Exception):
                measure(device, f"{op}, {size}", contender, {}, repeats=0)
            release_memory()


def render(results: Results) -> list[str]:
    def cell(record: Record | None) -> str:
        if record is None or "seconds" not in record:
            return "" if record is None else gap(record)
        return f"{median(record['seconds']) * 1e3:.3f} ({record['bytes'] / 1e6:,.0f})"

    rows = [[row, *(cell(cells.get(c)) for c in CONTENDERS)] for row, cells in results.items()]
    title = f"Kernels, forward and backward in bf16: ms (peak MB); {versions('liger-kernel')}"
    return [title, *aligned([["", *CONTENDERS], *rows])]


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Each op has its own process.
    turns = []
    for op in OPS:
        names = contenders(args.device, op)
        turns += [(op, f"{op}, {size}", name) for size in SIZES for name in names + names[::-1]]
    compare(args, turns, warm_up, measure, render, timeout=30)


if __name__ == "__main__":
    main()
