"""Estimates the longest sequence on which Qwen2.5-7B's shape trains LoRA on one GPU.

A step at that length is slow, so the allocator's peak at two shorter lengths is extrapolated to
the card's capacity. The line may steepen later, so for Burnish the planner's own limit caps it.
All contenders checkpoint every layer. --confirm takes a real step instead.
"""

import argparse
import resource
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from gpu.common import Record, aligned, argument_parser, write_json
from gpu.meter import Finished, Meter
from gpu.workers import Worker
from gpu.workloads import MAIN, Workload

GRAIN = 1024
OPTIONS = {
    "burnish": {},
    "burnish-no-offload": {"activation_offloading": False, "offload_param": "none"},
}
# What the planner chooses near the limit, and would not for a short sequence.
NEAR_LIMIT = {"gradient_checkpointing": True, "activation_offloading": True}
# Burnish tiles its MLPs above 32,768 tokens, so its line starts there.
LENGTHS = dict.fromkeys(OPTIONS, (36 * GRAIN, 48 * GRAIN)) | dict.fromkeys(
    ("transformers", "transformers+liger"), (8 * GRAIN, 16 * GRAIN)
)


def one_step(device: str, length: int) -> Workload:
    work = MAIN["7b-lora"].tiny() if device == "cpu" else MAIN["7b-lora"]
    return replace(work, examples=1, length=length, warm_steps=1, steps=0, options={"max_steps": 1})


def settings_of(contender: str) -> set[str]:
    return set(contender.split("+")[1:])


def preload(device: str, contender: str) -> None:
    import_module("gpu.burnish_runner")
    if contender not in OPTIONS:
        import_module("gpu.peer_runner").preload(one_step(device, 1), settings_of(contender))


def trial(device: str, contender: str, length: int, is_short: bool) -> Record:
    """One step's record, with the `capacity` that the allocator could have grown to."""
    import_module("burnish.devices").pick_device(device)  # expandable segments for the peers too
    if device == "cuda" and torch.cuda.memory_allocated() > 2e9:
        raise RuntimeError("the previous trial's tensors are still allocated")
    work = one_step(device, length)
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        meter = Meter(device, work, False, Path(folder, "record.json"))
        if contender in OPTIONS:
            options = (NEAR_LIMIT if is_short else {}) | OPTIONS[contender]
            import_module("gpu.burnish_runner").run(work, meter, options, ["sheet"])
        else:
            import_module("gpu.peer_runner").train(work, meter, settings_of(contender), 1, True)
    if device == "cuda":
        capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return meter.record | {"capacity": capacity}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return meter.record | {"bytes": peak, "capacity": 2 * peak}


def planner_limit(device: str, contender: str, capacity: int) -> Record:
    """The longest that the planner accepts, with a tenth of host memory left unpinned."""
    runner = import_module("gpu.burnish_runner")
    options = OPTIONS[contender] | {"max_memory": f"{capacity // 10**6}MB"}
    host = 0.9 * runner.engine.machine()["memory_bytes"]

    def is_too_long(length: int) -> bool:
        plan = runner.forecast(one_step(device, length), options, device)
        return not plan["fits"] or plan["pinned_bytes_per_node"] > host

    return {"length": GRAIN * bisect_left(range(GRAIN, 2**20, GRAIN), True, key=is_too_long)}


def extrapolate(trials: list[Record]) -> int:
    short, long = trials
    slope = (long["bytes"] - short["bytes"]) / (long["length"] - short["length"])
    if slope <= 0:
        return 0
    return int(long["length"] + (long["capacity"] - long["bytes"]) / slope) // GRAIN * GRAIN


def measure(args: argparse.Namespace, contender: str, worker: Worker, deadline: float) -> Record:
    short = [length // (32 if args.device == "cpu" else 1) for length in LENGTHS[contender]]
    trials: list[Record] = []
    for length in [args.confirm] if args.confirm else short:
        worker.pipe.send(partial(trial, args.device, contender, length, not args.confirm))
        trials.append(worker.receive(deadline) | {"length": length})
        if "error" in trials[-1]:
            return {"trials": trials, "error": f"at {length:,} tokens, {trials[-1]['error']}"}
    if args.confirm:
        return {"trials": trials, "longest": args.confirm}
    limits = {"extrapolated": extrapolate(trials)}
    if contender in OPTIONS:
        worker.pipe.send(partial(planner_limit, args.device, contender, trials[-1]["capacity"]))
        if "error" in (planned := worker.receive(deadline)):
            return {"trials": trials, **limits, **planned}
        limits["planned"] = planned["length"]
    return {"trials": trials, **limits, "longest": min(limits.values())}


def describe(step: Record) -> str:
    seconds = step["first_step_seconds"]
    return f"{step['length']:,} tokens, {step['bytes'] / 1e9:.1f} GB, {seconds:.0f} s"


def table(results: dict[str, Record], confirms: bool) -> str:
    rows = [["", "Measured steps, with set-up", "Extrapolated", "Planner's limit"]]
    notes, longest = [], {name: cell.get("longest") for name, cell in results.items()}
    for name, cell in results.items():
        steps = "; ".join(describe(one) for one in cell["trials"] if "bytes" in one)
        limits = [f"{cell[key]:,}" if key in cell else "" for key in ("extrapolated", "planned")]
        rows.append([name, steps, *limits])
        if "error" in cell:
            notes.append(f"{name}: {cell['error'][:400]}")
        elif name in OPTIONS and not confirms:
            peers = [(peer, most) for peer, most in longest.items() if most and peer not in OPTIONS]
            ratios = [f"{cell['longest'] / most:.2f}x {peer}" for peer, most in peers]
            notes.append(", ".join([f"{name}: {cell['longest']:,} tokens, estimated", *ratios]))
    return "\n".join(["The longest sequence of 7B LoRA", *aligned(rows), *notes])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--confirm", type=int, metavar="TOKENS", help="for each of --contenders")
    args = parser.parse_args()
    if args.confirm is not None and args.confirm < 2:
        parser.error("--confirm must be at least 2")
    deadline = time.monotonic() + args.seconds
    # Liger's kernels need a GPU.
    names = [name for name in args.contenders if args.device == "cuda" or "liger" not in name]
    workers = {name: Worker() for name in dict.fromkeys(names)}
    results: dict[str, Record] = {}
    try:
        for name, worker in workers.items():
            worker.pipe.send(partial(preload, args.device, name))
        for name, worker in workers.items():
            failure = worker.receive(deadline)
            results[name] = {"trials": []} | (failure or measure(args, name, worker, deadline))
            worker.stop()
            if args.out:
                text = table(results, bool(args.confirm))
                write_json(args.out, {"table": text, "results": results})
    finally:
        for worker in workers.values():
            worker.stop()
    print(table(results, bool(args.confirm)))
    if any("error" in cell for name, cell in results.items() if name in OPTIONS):
        sys.exit("A run of Burnish failed.")


if __name__ == "__main__":
    main()
