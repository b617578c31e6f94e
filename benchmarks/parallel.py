"""Measures training on several CPU ranks of one core each: scaling, overlap and ZeRO's memory.

Each run is a new job under torchrun, whose first step is not timed. `overlap` slows the loopback
of a network namespace of its own, and so needs root and iproute2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.common import Row, add_inputs, encode, peer_dtype, read_rows
from harness.sft_worker import KEPT_HEAP

Job = dict[str, Any]
Metrics = dict[str, float]

TRL = {"bf16": False, "gradient_checkpointing": False, "ddp_backend": "gloo"}
TRL_SETTINGS = {
    "DDP": TRL | {"ddp_find_unused_parameters": False},
    "FSDP": TRL | {"fsdp": True, "fsdp_config": {"reshard_after_forward": False}},
}


def status_bytes(name: str) -> int:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(status.split(f"{name}:")[1].split()[0]) * 1024


def run_rank(job: Job) -> None:
    rank, cores = int(os.environ["LOCAL_RANK"]), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    tool = __import__(job["tool"])
    make = tool.SFTTrainer
    import datasets
    import transformers

    steps: list[Metrics] = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.held = status_bytes("VmRSS") - before

        def on_log(self, *_: Any, logs: Metrics, **__: Any) -> None:
            if "loss" not in logs:
                return
            memory = {"held": self.held, "peak": status_bytes("VmHWM") - before}
            steps.append(logs | memory | {"at": time.monotonic()})
            Path(job["folder"], f"{rank}.json").write_text(json.dumps(steps), encoding="utf-8")

    options = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    options |= {"max_steps": job["steps"] + 1, "train_sampling_strategy": "sequential"}
    options["max_length"] = 1024  # TRL's default
    given = {
        "args": tool.SFTConfig(f"{job['folder']}/out", **options | job["options"]),
        "train_dataset": datasets.Dataset.from_list(job["rows"]),
        "processing_class": transformers.AutoTokenizer.from_pretrained(job["model"]),
    }
    before = status_bytes("VmRSS")
    trainer = make(job["model"], callbacks=[Clock()], **given)
    trainer.train()
    if job["options"].get("fsdp") and "FSDP" not in str(trainer.accelerator.distributed_type):
        raise SystemExit(
            f"TRL was asked for FSDP, but ran as {trainer.accelerator.distributed_type}."
        )


def run(job: Job, ranks: int, prefix: Sequence[str] = (), **options: Any) -> Metrics:
    with tempfile.TemporaryDirectory() as folder:
        job = {"tool": "burnish", **job, "folder": folder, "options": job["options"] | options}
        Path(folder, "job").write_text(json.dumps(job), encoding="utf-8")
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node"]
        command += [str(ranks), __file__, "--job", f"{folder}/job"]
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        variables |= KEPT_HEAP if job["tool"] == "trl" else {}
        child = subprocess.run(
            command, capture_output=True, text=True, check=False, env=os.environ | variables
        )
        if child.returncode:
            raise ChildProcessError(f"{job['tool']} {options} failed:\n{child.stderr[-3000:]}")
        each = [json.loads(Path(folder, f"{r}.json").read_text("utf-8")) for r in range(ranks)]
    first, last = each[0][0], each[0][-1]
    metrics = {
        "speed": (last["num_tokens"] - first["num_tokens"]) / (last["at"] - first["at"]),
        "step": (last["at"] - first["at"]) / job["steps"],
        "waited": statistics.fmean(s.get("communication_wait_seconds", 0) for s in each[0][1:]),
        **{name: max(steps[-1][name] for steps in each) / 1e6 for name in ("held", "peak")},
    }
    shown = ", ".join(f"{name} {value:.2f}" for name, value in metrics.items())
    print(f"{job['tool']} on {ranks}, {options}: {shown}", file=sys.stderr, flush=True)
    return metrics


def medians(turns: list[dict[str, Metrics]], metric: str) -> dict[str, float]:
    found = {}
    for name in turns[0]:
        each = [turn[name][metric] for turn in turns]
        found[name] = statistics.median(each)
        print(f"{name}: {metric} {found[name]:.2f} ({min(each):.2f}-{max(each):.2f})")
    return found


def scaling(job: Job, args: argparse.Namespace) -> None:
    peer = job | {
        "tool": "trl",
        "options": job["options"] | {"model_init_kwargs": {"dtype": peer_dtype()}},
    }
    turns = [
        {"one rank": run(job, 1), "two ranks": run(job, 2)}
        | {f"TRL, {setting}": run(peer, 2, **TRL_SETTINGS[setting]) for setting in args.trl}
        for _ in range(args.repeats)
    ]
    one, two, *theirs = medians(turns, "speed").values()
    print(f"of twice one rank: {two / (2 * one):.1%}")
    print(f"of TRL: {two / max(theirs):.2f}x" if theirs else "")


def overlap(job: Job, args: argparse.Namespace) -> None:
    name = f"burnish-{os.getpid()}"
    inside = ["ip", "netns", "exec", name]
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        subprocess.run([*inside, "ip", "link", "set", "lo", "up"], check=True)
        limit = ["tbf", "rate", args.link, "burst", "1mb", "latency", "100ms"]
        subprocess.run([*inside, "tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
        turns = [
            {
                setting: run(job, 2, inside, overlap_comm=setting == "on")
                for setting in ("off", "on")
            }
            for _ in range(args.repeats)
        ]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)
    waited, step = medians(turns, "waited"), medians(turns, "step")
    print(f"hidden, by the waits: {1 - waited['on'] / waited['off']:.0%}")
    print(f"hidden, by the steps: {(step['off'] - step['on']) / waited['off']:.0%}")


def memory(job: Job, args: argparse.Namespace) -> None:
    """Rows of a few tokens, so that activations count for next to nothing."""
    job = job | {"steps": 1, "rows": [{"text": f"{n} and {n}"} for n in range(64)]}
    one = run(job, 1, per_device_train_batch_size=1)
    for stage in args.stages:
        four = run(job, 4, per_device_train_batch_size=1, zero_stage=stage)
        for name in ("held", "peak"):
            fraction = four[name] / one[name]
            print(
                f"ZeRO {stage}, {name}: {four[name]:.0f} MB, {fraction:.3f} of {one[name]:.0f} MB"
            )


def rows_of_like_length(model: str, rows: list[Row], count: int) -> list[Row]:
    """Those nearest the median, so that TRL pads little and every step has the same work."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    pool = sorted(rows[:1000], key=lambda row: len(encode(tokenizer, row)[0]))
    return pool[(len(pool) - count) // 2 :][:count]


def main() -> None:
    parts = {"scaling": scaling, "overlap": overlap, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--batch", type=int, default=8, help="examples per rank")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, default=["DDP"])
    parser.add_argument("--stages", nargs="+", type=int, default=[1, 2, 3], help="for memory")
    parser.add_argument("--link", default="2gbit", help="the rate of both directions together")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        run_rank(json.loads(args.job.read_text(encoding="utf-8")))
        return
    from huggingface_hub import snapshot_download

    model = args.model
    if not Path(model).is_dir():  # A namespace has no network.
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    rows = rows_of_like_length(model, read_rows(args.data), 2 * args.batch * (args.steps + 1))
    job = {"model": model, "rows": rows, "steps": args.steps}
    for part in args.parts:
        parts[part](job | {"options": {"per_device_train_batch_size": args.batch}}, args)


if __name__ == "__main__":
    try:
        main()
    except ChildProcessError as failure:
        sys.exit(str(failure))
