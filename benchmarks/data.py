"""Measures the time from a file to the first step: packing, preparation at scale, a warm start."""

import argparse
import itertools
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

import numpy as np
from harness.common import Row, add_inputs, encode, own_megabytes, read_rows

LENGTH = 2048
# One short step, so that the time is that of starting and not of training.
START = {"max_steps": 1, "per_device_train_batch_size": 1, "logging_steps": 1, "use_cpu": True}
START["max_length"] = 1024  # TRL's default


def packed(lengths: Any) -> tuple[Any, float]:
    """Each packed sequence's length, and the seconds that packing took."""
    from burnish._native import engine

    offsets = np.concatenate([[0], np.cumsum(lengths)])
    tokens = np.ones(offsets[-1], np.int32)
    with tempfile.TemporaryDirectory() as folder:
        writer = engine.TokenWriter(f"{folder}/a.tokens", True)
        writer.append(tokens, tokens, offsets, np.arange(len(lengths)))
        writer.commit("row ", [], "{}")
        corpus = engine.Corpus.open(f"{folder}/a.tokens")
    options = json.dumps({"max_length": LENGTH, "packing": True})
    started = time.monotonic()
    dataset = engine.Dataset.mixed([(corpus, "{}")], "{}", options, None, None)
    return np.array(dataset.sequence_lengths()), time.monotonic() - started


def packing(model: str, rows: list[Row]) -> None:
    from transformers import AutoTokenizer

    from burnish._native import engine

    tokenizer = AutoTokenizer.from_pretrained(model)
    lengths = np.array([len(encode(tokenizer, row)[0]) for row in rows])
    fill = packed(lengths)[0] / LENGTH
    print(
        f"{len(rows):,} examples in {len(fill):,} sequences: {fill.mean():.2%} full; "
        f"sequences under 99%: {np.sort(fill[fill < 0.99]).round(3).tolist()}"
    )
    million = np.random.default_rng(0).choice(lengths, 1_000_000)
    runs, alone = [packed(million) for _ in range(3)], []
    for _ in range(3):
        started = time.monotonic()
        engine.packed_rows(million.tolist(), LENGTH)
        alone.append(time.monotonic() - started)
    print(
        f"a million examples: packed in {statistics.median(alone):.2f} s, "
        f"{runs[0][0].mean() / LENGTH:.2%} full; with both passes over their tokens, "
        f"{statistics.median(seconds for _, seconds in runs):.2f} s"
    )


def write_rows(path: Path, rows: list[Row], megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        size = 0
        for number, row in enumerate(itertools.cycle(rows)):
            asked = {"role": "user", "content": f"{number}. {row['prompt'][-1]['content']}"}
            size += file.write(json.dumps(row | {"prompt": [asked]}) + "\n")
            if size >= megabytes * 1e6:
                return


def scale(model: str, rows: list[Row], sizes: Sequence[int]) -> None:
    for megabytes in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.jsonl"), rows, megabytes)
            command = [sys.executable, "-m", "burnish", "inspect", "--json", "--packing"]
            command += ["--model_name_or_path", model, "--dataset_name", str(path)]
            command += ["--max_length", str(LENGTH), "--dataset_cache_dir", folder]
            started, peak = time.monotonic(), 0.0
            with Path(folder, "out").open("w+", encoding="utf-8") as out:
                child = subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
                while child.poll() is None:
                    peak = max(peak, own_megabytes(child.pid))
                    time.sleep(0.02)
                out.seek(0)
                if child.returncode:
                    raise SystemExit(f"{' '.join(command)} failed.")
                tokens = json.load(out)["tokens"]
            seconds = time.monotonic() - started
        print(f"{megabytes} MB, {tokens:,} tokens: {seconds:.0f} s, {peak:.0f} MB of its own")


def first_step(tool: str, model: str, folder: str) -> None:
    """Prints the time at the end of the first step, and ends the process."""
    path, options = f"{folder}/rows.jsonl", START | {"output_dir": f"{folder}/{tool}"}
    if tool == "burnish":
        from burnish import SFTConfig, SFTTrainer

        args = SFTConfig(**options, dataset_cache_dir=folder, overwrite_output_dir=True)
        trainer: Any = SFTTrainer(model, args, train_dataset=path)
    else:
        import datasets
        import trl

        data = datasets.load_dataset("json", data_files=path, split="train", cache_dir=folder)
        fast = {"bf16": False, "gradient_checkpointing": False, "dataset_num_proc": os.cpu_count()}
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**options, **fast), train_dataset=data)

    class Ends(list[Any]):
        def append(self, _: Any) -> None:
            print(f"\n{time.monotonic()}", flush=True)
            os._exit(0)

    if tool == "burnish":
        trainer.state.log_history = Ends()
    else:
        trainer.log = lambda logs, *_: Ends().append(logs)
    trainer.train()


def warm_start(model: str, rows: list[Row], megabytes: int) -> None:
    def once(tool: str) -> float:
        started = time.monotonic()
        command = [sys.executable, __file__, "--model", model, "--first-step", tool, folder]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        if child.returncode:
            raise SystemExit(f"{tool} failed:\n{child.stderr[-2000:]}")
        return float(child.stdout.split()[-1]) - started

    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder, "rows.jsonl"), rows, megabytes)
        turns = [{tool: once(tool) for tool in ("burnish", "trl")} for _ in range(4)]
    for tool, cold in turns[0].items():
        warm = sorted(turn[tool] for turn in turns[1:])
        print(f"{tool}: cold {cold:.1f} s, warm {warm[1]:.1f} s ({warm[0]:.1f}-{warm[2]:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parts = ["packing", "scale", "start"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 1000], help="in MB")
    parser.add_argument("--start-size", type=int, default=20, help="in MB")
    parser.add_argument("--first-step", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_step:
        first_step(args.first_step[0], args.model, args.first_step[1])
    rows = read_rows(args.data)
    if "packing" in args.parts:
        packing(args.model, rows)
    if "scale" in args.parts:
        scale(args.model, rows, args.sizes)
    if "start" in args.parts:
        warm_start(args.model, rows, args.start_size)


if __name__ == "__main__":
    main()
