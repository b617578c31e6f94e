"""Checks that a bf16 fine-tune follows the loss of transformers' Trainer, step by step.

It needs no weights: Burnish first pre-trains the shape of the config.json beside --tokenizer, on
examples that the fine-tune does not use. Nothing is timed, so it may share the GPU.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from gpu.common import add_inputs, usable_device, write_json
from gpu.shapes import TINY
from harness.common import BATCH, Row, encode, labelled, read_rows

LARGEST_GAP = 0.01
PRETRAINING = {"per_device_train_batch_size": 32, "learning_rate": 1e-3}


def options_for(device: str, steps: int) -> dict[str, Any]:
    """Both trainers take these. The schedule is a linear warm-up and decay."""
    return {
        "use_cpu": device == "cpu",
        "bf16": True,
        "max_steps": steps,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "learning_rate": 1e-4,
        "warmup_steps": steps // 10,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def losses_of(trainer: Any) -> list[float]:
    trainer.train()
    return [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def write_random(args: argparse.Namespace, folder: Path) -> None:
    import burnish

    config = json.loads((args.tokenizer / "config.json").read_text(encoding="utf-8"))
    if args.device == "cpu":
        sizes = {key: TINY[key] for key in config if key in TINY and key != "vocab_size"}
        config |= sizes | {"num_hidden_layers": 2}
    burnish.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    burnish.AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)


def train_burnish(model: Path, output: Path, rows: list[Row], options: Row) -> list[float]:
    import burnish
    from burnish._native import engine

    config = burnish.SFTConfig(output_dir=str(output), **options)
    losses = losses_of(burnish.SFTTrainer(str(model), config, train_dataset=rows))
    if fallbacks := engine.fallback_counts():
        sys.exit(f"These ops fell back: {fallbacks}")
    return losses


def tokenize(folder: Path, rows: list[Row]) -> list[Row]:
    """With transformers' tokenizer. It also imports what `train_transformers` needs."""
    from transformers import AutoTokenizer, Trainer  # noqa: F401

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [labelled(*encode(tokenizer, row)) for row in rows]


def train_transformers(model: Path, output: Path, rows: list[Row], options: Row) -> list[float]:
    """With fp32 weights under bf16 autocast."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="right")
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        transformers.TrainingArguments(str(output), logging_nan_inf_filter=False, **options),
        # cuDNN's attention builds a graph for each new shape.
        transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=128),
        rows,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return losses_of(trainer)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=usable_device, choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=200, help="pre-training takes half as many")
    parser.add_argument("--out", type=Path, help="JSON with every step's loss")
    add_inputs(parser, required=True)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    return args


def main() -> None:
    args = parse_arguments()
    rows, count = read_rows(args.data), args.steps * BATCH
    if len(rows) <= count:
        sys.exit(f"These steps need over {count} examples, but --data has {len(rows)}.")
    options = options_for(args.device, args.steps)
    pretraining = options_for(args.device, args.steps // 2) | PRETRAINING
    # transformers imports during the pre-training, and the two fine-tunes run side by side.
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn")) as peer,
    ):
        folder, base = Path(name), Path(name, "base")
        tokenized = peer.submit(tokenize, args.tokenizer, rows[:count])
        write_random(args, folder / "random")
        losses = {"pretraining": train_burnish(folder / "random", base, rows[count:], pretraining)}
        theirs = peer.submit(train_transformers, base, folder / "peer", tokenized.result(), options)
        losses["burnish"] = train_burnish(base, folder / "burnish", rows[:count], options)
        losses["transformers"] = theirs.result()
    if args.out:
        write_json(args.out, losses)
    tenth = max(args.steps // 10, 1)
    for run, values in losses.items():
        print(
            f"{run}: first loss {values[0]:.4f}, last {values[-1]:.4f}; mean of the first {tenth} "
            f"{fmean(values[:tenth]):.4f}, of the last {tenth} {fmean(values[-tenth:]):.4f}"
        )
    gaps = [abs(a / b - 1) for a, b in zip(losses["burnish"], losses["transformers"], strict=True)]
    print(
        f"Relative gap over {len(gaps)} steps: largest {max(gaps):.3%} at step "
        f"{gaps.index(max(gaps)) + 1}, mean {fmean(gaps):.3%}"
    )
    if not all(gap <= LARGEST_GAP for gap in gaps):  # A NaN fails too.
        sys.exit(f"Burnish's loss is not within {LARGEST_GAP:.0%} of transformers'.")


if __name__ == "__main__":
    main()
