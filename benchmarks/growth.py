"""Shows that cost grows no faster than the job: ten times the rows, the steps or the context.

Each run is a new process that trains a small Llama on random tokens, so that whatever is not
arithmetic stands out. The steps' runs also log, evaluate and save as they go.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.common import add_inputs, own_megabytes
from harness.model_shapes import SHAPES, write_random
from harness.sft_worker import peak_resident_bytes

SHAPE = "small"
BASE = {"rows": 20_000, "steps": 20, "length": 128, "batch": 4}
JOBS = {
    "rows": [BASE, BASE | {"rows": 200_000}],
    "steps": [BASE | {"steps": 200, "every": 100}, BASE | {"steps": 2000, "every": 100}],
    "context": [
        {"rows": 4, "steps": 4, "length": 2048, "batch": 1},
        {"rows": 4, "steps": 4, "length": 20_480, "batch": 1},
    ],
}


def flops_per_step(job: dict[str, int]) -> int:
    shape, length = SHAPES[SHAPE], job["length"]
    hidden_size, num_layers = shape["hidden_size"], shape["num_hidden_layers"]
    shared = shape["num_key_value_heads"] / shape["num_attention_heads"]
    layer = (2 + 2 * shared) * hidden_size + 3 * shape["intermediate_size"]
    weights = hidden_size * (num_layers * layer + shape["vocab_size"])
    return int(job["batch"] * length * 6 * (weights + num_layers * hidden_size * (length + 1)))


def write_rows(path: Path, count: int, length: int) -> None:
    import numpy as np

    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count):
            ids = rng.integers(SHAPES[SHAPE]["vocab_size"], size=length).tolist()
            file.write(json.dumps({"input_ids": ids}) + "\n")


def train(model: str, data: str, job: dict[str, int]) -> dict[str, Any]:
    from burnish import SFTConfig, SFTTrainer, TrainerCallback

    ends: list[float] = []
    held: list[float] = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())
            held.append(own_megabytes(os.getpid()))

    periodic = {"save_strategy": "no"}
    if every := job.get("every"):
        periodic = {"save_steps": every, "save_total_limit": 2}
        periodic |= {"eval_strategy": "steps", "eval_steps": every, "test_split_size": 8}
    args = SFTConfig(
        str(Path(data).with_name("out")),
        use_cpu=True,
        max_length=None,
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch"],
        **periodic,
    )
    before, start = own_megabytes(os.getpid()), time.monotonic()
    SFTTrainer(model, args, train_dataset=data, callbacks=[Watch()]).train()
    tenth = max(len(held) // 10, 1)
    return {
        "first_step_seconds": ends[0] - start,
        "step_seconds": (ends[-1] - ends[0]) / (len(ends) - 1),
        "own_mb": max(held) - before,
        "peak_mb": peak_resident_bytes() / 1e6,
        "second_tenth_mb": max(held[tenth : 2 * tenth]),
        "last_tenth_mb": max(held[-tenth:]),
    }


def run(model: Path, job: dict[str, int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(data := Path(folder, "rows.jsonl"), job["rows"], job["length"])
        child = subprocess.run(
            [sys.executable, __file__, "--trial", json.dumps([str(model), str(data), job])],
            capture_output=True,
            text=True,
            env=os.environ | {"BURNISH_CACHE": folder},
        )
    if child.returncode != 0:
        raise SystemExit(f"{job} failed:\n{child.stderr[-2000:]}")
    metrics: dict[str, float] = json.loads(child.stdout.splitlines()[-1])
    return metrics | {"gflops": flops_per_step(job) / metrics["step_seconds"] / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--of", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trial:
        return print(json.dumps(train(*json.loads(args.trial))))
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        model = write_random(SHAPE, Path(folder))
        AutoTokenizer.from_pretrained(args.model).save_pretrained(model)
        for name in args.of:
            rounds = [[run(model, job) for job in JOBS[name]] for _ in range(args.repeats)]
            for job, runs in zip(JOBS[name], zip(*rounds, strict=True), strict=True):
                medians = {key: statistics.median(own[key] for own in runs) for key in runs[0]}
                print(name, job, {key: round(value, 3) for key, value in medians.items()})


if __name__ == "__main__":
    main()
