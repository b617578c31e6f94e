"""Trains with Burnish and with TRL at their defaults, and compares the held-out losses.

Both get the same rows and the same seed, and so the same batches. transformers scores both saved
models in fp32, so neither trainer marks its own work.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from harness.common import BATCH, Row, add_inputs, encode, read_rows

Result = dict[str, Any]


def held_out_loss(model: str, rows: list[Row]) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    total, targets = 0.0, 0
    with torch.inference_mode():
        for row in rows:
            tokens, prompt = encode(tokenizer, row)
            ids = torch.tensor(tokens)
            logits = network(ids[None, :-1], logits_to_keep=len(ids) - prompt).logits[0]
            total += torch.nn.functional.cross_entropy(logits, ids[prompt:], reduction="sum").item()
            targets += len(ids) - prompt
    return total / targets


def train(tool: str, model: str, rows: list[Row], steps: int, folder: str) -> list[float]:
    """Leaves the trained model in `folder`, and returns each step's loss."""
    options: dict[str, Any] = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
    options["max_length"] = 1024  # TRL's default
    trainer: Any
    if tool == "trl":
        from datasets import Dataset
        from trl.trainer.sft_config import SFTConfig
        from trl.trainer.sft_trainer import SFTTrainer

        config: Any = SFTConfig(output_dir=folder, use_cpu=True, **options)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows))
        trainer.train()
        trainer.save_model(folder)
    else:
        import burnish

        config = burnish.SFTConfig(output_dir=folder, use_cpu=True, **options)
        trainer = burnish.SFTTrainer(model, config, train_dataset=rows)
        trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def measure(tool: str, args: argparse.Namespace, rows: list[Row]) -> Result:
    """Runs one tool, unless --keep holds its result for the same task."""
    train_rows, held_out = rows[: -args.held_out], rows[-args.held_out :]
    task = {"model": args.model, "steps": args.steps, "rows": len(rows), "held_out": held_out}
    kept = args.keep / f"{tool}.json" if args.keep and tool == "trl" else None
    if kept and kept.exists():
        result: Result = json.loads(kept.read_text(encoding="utf-8"))
        if result["task"] != task:
            raise SystemExit(f"{kept} is for other options or rows. Choose another --keep folder.")
        return result
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        losses = train(tool, args.model, train_rows, args.steps, folder)
        result = {"task": task, "losses": losses, "after": held_out_loss(folder, held_out)}
    if tool == "trl":
        result["before"] = held_out_loss(args.model, held_out)
    if kept:
        kept.write_text(json.dumps(result), encoding="utf-8")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--held-out", type=int, default=64, help="how many of the last rows")
    parser.add_argument("--keep", type=Path, help="a folder that keeps TRL's result for next time")
    parser.add_argument("--trl-only", action="store_true", help="run only TRL, to fill --keep")
    args = parser.parse_args()
    rows = read_rows(args.data)
    if args.steps < 1 or not 0 < args.held_out <= len(rows) - BATCH:
        parser.error(f"--steps must be positive, and --held-out from 1 to {len(rows) - BATCH}")

    theirs = measure("trl", args, rows)
    ours = None if args.trl_only else measure("burnish", args, rows)
    print(f"Held-out loss on {args.held_out} rows, after {args.steps} steps")
    print(f"  untrained  {theirs['before']:.5f}\n  TRL        {theirs['after']:.5f}")
    if ours:
        gaps = [abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
        print(f"  Burnish    {ours['after']:.5f}")
        print(f"Relative gap: {ours['after'] / theirs['after'] - 1:+.3%}")
        print(f"Largest gap in a step's training loss: {max(gaps):.3%}")


if __name__ == "__main__":
    main()
