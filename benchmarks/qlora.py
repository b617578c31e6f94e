"""Measures the speed and memory of LoRA on quantized bases, beside LoRA on bf16.

Every run is a new process that trains rank 16 on all linear modules, with one sequence of random
tokens per step. The first step is untimed. The runs alternate, and medians are reported.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.model_shapes import SHAPES, write_random
from harness.sft_worker import KEPT_HEAP, peak_resident_bytes

NF4 = {"load_in_4bit": True, "use_bnb_nested_quant": True}
BASES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "nf4": NF4,
    "fp4": NF4 | {"bnb_4bit_quant_type": "fp4"},
    "int4": NF4 | {"bnb_4bit_quant_type": "int4"},
    "int8": {"load_in_8bit": True},
    "nf4-checkpointing": NF4 | {"gradient_checkpointing": True},
}
PEER = "peft-nf4"
LORA: dict[str, Any] = {"r": 16, "target_modules": "all-linear"}


def write_tokenizer(folder: str) -> None:
    """The rows are ids already, but a trainer needs an end token."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def in_burnish(model: str, rows: list[list[int]], options: dict[str, Any]) -> list[float]:
    import burnish

    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        steps = {"per_device_train_batch_size": 1, "max_steps": len(rows), "max_length": None}
        trainer = burnish.SFTTrainer(
            model,
            burnish.SFTConfig(folder, use_cpu=True, **steps, **options),
            train_dataset=[{"input_ids": row} for row in rows],
            peft_config=burnish.LoraConfig(**LORA),
        )
        trainer._on_step = lambda _: ends.append(time.monotonic())
        trainer.train()
    return ends


def in_peft(model: str, rows: list[list[int]]) -> list[float]:
    """A plain loop on bitsandbytes, with no checkpointing."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    base = AutoModelForCausalLM.from_pretrained(
        model, quantization_config=quantization, dtype="bfloat16"
    )
    tuned = get_peft_model(base, LoraConfig(**LORA), autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], fused=True)
    ends = []
    for ids in torch.tensor(rows).split(1):
        tuned(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.monotonic())
    return ends


def train_here(base: str, model: str, args: argparse.Namespace) -> None:
    rows = [random.Random(n).choices(range(30_000), k=args.tokens) for n in range(args.steps + 1)]
    ends = in_peft(model, rows) if base == PEER else in_burnish(model, rows, BASES[base])
    seconds = statistics.median(end - start for start, end in pairwise(ends))
    print(json.dumps([args.tokens / seconds, peak_resident_bytes()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--bases", nargs="+", choices=[*BASES, PEER], default=[*BASES, PEER])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train_here(args.child[0], args.child[1], args)
        return
    runs: dict[str, list[list[float]]] = {base: [] for base in args.bases}
    with tempfile.TemporaryDirectory() as folder:
        write_random(args.shape, Path(folder))
        write_tokenizer(folder)
        for base in args.bases * args.repeats:
            words = [sys.executable, *sys.argv, "--child", base, folder]
            heap = KEPT_HEAP if base == PEER else {}
            child = subprocess.run(words, capture_output=True, text=True, env=os.environ | heap)
            if child.returncode != 0:
                raise SystemExit(f"{base} failed:\n{child.stderr[-2000:]}")
            runs[base].append(json.loads(child.stdout.splitlines()[-1]))
    first = statistics.median(run[0] for run in runs[args.bases[0]])
    print(f"| Base | Tokens/s | Range | vs. {args.bases[0]} | Peak MB |")
    for base, each in runs.items():
        speeds, peaks = zip(*each, strict=True)
        speed = statistics.median(speeds)
        print(
            f"| {base} | {speed:.1f} | {min(speeds):.1f} to {max(speeds):.1f} |",
            f"{speed / first:.0%} | {statistics.median(peaks) / 1e6:,.0f} |",
        )


if __name__ == "__main__":
    main()
