"""Times a transformers model on the CPU, with and without `burnish.apply_kernels`.

The model has SmolLM2-135M's shape and random weights, and both sides checkpoint every layer. A step
is forward and backward. Every run is a fresh process, the sides alternate, and medians are given.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness.sft_worker import KEPT_HEAP, peak_resident_bytes

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "use_cache": False,
}
SIDES = ("patched", "unpatched")
PRECISIONS = ("bf16", "autocast", "fp32")
# glibc at its fastest keeps what is freed. At its leanest it returns every tensor at once.
HEAPS = {"speed": KEPT_HEAP, "memory": {"MALLOC_MMAP_THRESHOLD_": "65536"}}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # as Burnish's own pool has


def resident_bytes() -> int:
    pages = Path("/proc/self/statm").read_text(encoding="utf-8").split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def measure(side: str, precision: str, goal: str, rows: int, tokens: int) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    config = LlamaConfig(**SHAPE)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    model.train().gradient_checkpointing_enable()
    if side == "patched":
        from burnish import apply_kernels
        from burnish.devices import require_kernels

        require_kernels("cpu", "bfloat16")
        require_kernels("cpu", str(dtype).removeprefix("torch."))
        if left := apply_kernels(model).left:
            raise SystemExit(f"The model is only partly patched: {left}")
    ids = torch.randint(config.vocab_size, (rows, tokens))

    def step() -> dict[str, float]:
        # Gradients stay allocated when memory is measured, so that they can be left out of it.
        model.zero_grad(set_to_none=goal == "speed")
        started = time.monotonic()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return {"speed": rows * tokens / (time.monotonic() - started), "loss": loss.item()}

    if goal == "speed":
        # A kept heap grows for a few steps. The one that counts is the first with no such cost.
        step()
        for _ in range(6):
            system, started = os.times().system, time.monotonic()
            metrics = step()
            if os.times().system - system < 0.03 * (time.monotonic() - started):
                return metrics
        raise SystemExit("Every step lost over 3% to the operating system. Try a quieter machine.")
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # restarts the peak
    step()
    return step() | {"memory": (peak_resident_bytes() - before) / 1e6}


def run_once(side: str, precision: str, goal: str, args: argparse.Namespace) -> dict[str, float]:
    job = json.dumps([side, precision, goal, args.rows, args.tokens])
    child = subprocess.run(
        [sys.executable, __file__, "--job", job],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | HEAPS[goal] | HUGE_PAGES,
    )
    if child.returncode != 0:
        raise SystemExit(f"The {side} run failed:\n{child.stderr[-2000:]}")
    run: dict[str, float] = json.loads(child.stdout.splitlines()[-1])
    print(f"{precision}, {side}: {goal} {run[goal]:.0f}, loss {run['loss']:.4f}", file=sys.stderr)
    return run


def compare(precision: str, goal: str, args: argparse.Namespace) -> list[Any]:
    repeats = args.repeats if goal == "speed" else 1
    turns = [[run_once(side, precision, goal, args) for side in SIDES] for _ in range(repeats)]
    if any(abs(ours["loss"] - theirs["loss"]) > 0.01 for ours, theirs in turns):
        raise SystemExit("The two sides' losses differ, so their metrics cannot be compared.")
    metrics = [[run[goal] for run in runs] for runs in zip(*turns, strict=True)]
    ours, theirs = map(statistics.median, metrics)
    ranges = [f" ({min(each):.0f}-{max(each):.0f})" * (repeats > 1) for each in metrics]
    unit = "tokens/s" if goal == "speed" else "activation MB"
    return [
        precision,
        unit,
        f"{ours:.0f}{ranges[0]}",
        f"{theirs:.0f}{ranges[1]}",
        f"{ours / theirs:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4, help="the batch size")
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    parser.add_argument("--repeats", type=int, default=3, help="of each timed run")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS[:2])
    parser.add_argument("--goals", nargs="+", choices=HEAPS, default=list(HEAPS))
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rows, args.tokens - 1, args.repeats) < 1:
        parser.error("--rows and --repeats must be at least 1, and --tokens at least 2")
    if "memory" in args.goals and sys.platform != "linux":
        parser.error("memory is read from Linux's /proc. Pass --goals speed")
    if args.job:
        print(json.dumps(measure(*args.job)))
        return
    lines = [compare(precision, goal, args) for precision in args.precisions for goal in args.goals]
    versions = ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch"))
    print(f"{args.rows} x {args.tokens} tokens; {versions}")
    for cells in (["", "", *SIDES, "ratio"], *lines):
        print("{:9} {:14} {:>16} {:>16} {:>7}".format(*cells))


if __name__ == "__main__":
    main()
