"""Finds the longest sequence that each tool can train on, in full, under a resident memory cap.

Each trial is a new process that takes a step on a short sequence, so that the optimizer's state
exists, and then one on the long sequence. Two short trials give a line that predicts the longest.
That is then run, and so on until one fits and is within 3% of the next prediction. The peers have
their leanest usual settings: bf16 weights and moments, checkpointing and SDPA, with glibc returning
freed tensors at once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from harness.sft_worker import peak_resident_bytes

TOOLS = ("transformers", "trl", "burnish")
GRAIN = 128


def rows_of(length: int) -> list[dict[str, list[int]]]:
    return [{"input_ids": [100 + i * 7919 % 9973 for i in range(n)]} for n in (16, length)]


def train_transformers(name: str, length: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    for row in rows_of(length):
        ids = torch.tensor([row["input_ids"]])
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train(tool: str, name: str, length: int) -> None:
    if tool == "transformers":
        return train_transformers(name, length)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "output_dir": folder,
            "use_cpu": True,
            "max_length": None,
            "per_device_train_batch_size": 1,
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "save_strategy": "no",
        }
        if tool == "burnish":
            import burnish

            # The sequence may be longer than the model's context.
            lean = burnish.SFTConfig(**options | {"max_length": length}, memory_mode="lean")
            burnish.SFTTrainer(name, lean, train_dataset=rows_of(length)).train()
        else:
            import trl
            from datasets import Dataset

            config = trl.SFTConfig(**options, bf16=False, model_init_kwargs={"dtype": "bfloat16"})
            trl.SFTTrainer(name, config, train_dataset=Dataset.from_list(rows_of(length))).train()


def peak_of(tool: str, name: str, length: int) -> int:
    started = time.monotonic()
    child = subprocess.run(
        [sys.executable, __file__, "--trial", json.dumps([tool, name, length])],
        capture_output=True,
        text=True,
        env=os.environ | ({} if tool == "burnish" else {"MALLOC_MMAP_THRESHOLD_": "65536"}),
    )
    if child.returncode != 0:
        raise SystemExit(f"{tool} failed on {length} tokens:\n{child.stderr[-2000:]}")
    peak = int(child.stdout.split()[-1])
    print(
        f"{tool}, {length} tokens: {peak / 1e6:.0f} MB, {time.monotonic() - started:.0f} s",
        file=sys.stderr,
        flush=True,
    )
    return peak


def longest(tool: str, name: str, cap: float, short: list[int]) -> tuple[int, int]:
    trials = [(length, peak_of(tool, name, length)) for length in short]
    while True:
        (first, low), (last, high) = trials[0], trials[-1]
        slope = (high - low) / (last - first)
        length = int(last + (cap - high) / slope) // GRAIN * GRAIN
        if slope <= 0 or length < GRAIN:
            raise SystemExit(f"The trials of {tool} give no length that fits. Raise --gigabytes.")
        if high <= cap and length <= 1.03 * last:
            return last, high
        trials.append((length, peak_of(tool, name, length)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gigabytes", type=float, default=3.0)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trial:
        train(*json.loads(args.trial))
        print(peak_resident_bytes())
        return
    for tool in args.tools:
        short = [1024, 2048] if tool == "transformers" else [2048, 4096]
        length, peak = longest(tool, args.model, args.gigabytes * 1e9, short)
        print(f"{tool}: {length} tokens in {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
