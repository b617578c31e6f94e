"""Fine-tunes a real model, exports it in each quantization, and scores it on held-out rows.

transformers scores every export in fp32: through compressed-tensors, or its own reader of GGUF.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.common import Row, add_inputs, encode, read_rows

import burnish  # isort: skip
import torch
from transformers import AutoModelForCausalLM

from burnish.config.weights import QUANTIZATIONS

KINDS = ("none", *QUANTIZATIONS["hf"], "f16", "bf16", "q8_0", "q4_0")
# How the model is trained, and then the exports of it.
TRAININGS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "lora": ({}, KINDS),
    "qat": ({"qat": "int4"}, ("int4",)),
    "qlora": ({"load_in_4bit": True, "use_bnb_nested_quant": True}, ("none",)),
}


def perplexity(folder: Path, rows: list[tuple[list[int], int]]) -> float:
    """Of the completions' tokens."""
    file = {"gguf_file": "model.gguf"} if (folder / "model.gguf").exists() else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **file)
    total = 0.0
    with torch.no_grad():
        for ids, prompt in rows:
            logits = model(torch.tensor([ids])).logits[0, prompt - 1 : -1]
            targets = torch.tensor(ids[prompt:])
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(total / sum(len(ids) - prompt for ids, prompt in rows))


def train(args: argparse.Namespace, rows: list[Row], folder: Path, options: dict[str, Any]) -> None:
    config = burnish.SFTConfig(
        folder, max_steps=args.steps, learning_rate=5e-4, logging_steps=args.steps, **options
    )
    lora = burnish.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    burnish.SFTTrainer(args.model, config, train_dataset=rows, peft_config=lora).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--held-out", type=int, default=64, help="how many of the last rows")
    parser.add_argument("--trainings", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    args = parser.parse_args()
    rows, tokenizer = read_rows(args.data), burnish.AutoTokenizer.from_pretrained(args.model)
    rows, held = rows[: -args.held_out], [encode(tokenizer, row) for row in rows[-args.held_out :]]
    print("| Training | Export | MB | Seconds | Perplexity | KL divergence |")
    with tempfile.TemporaryDirectory() as name:
        data, out = Path(name, "train.jsonl"), Path(name, "out")
        data.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        for training in args.trainings:
            options, kinds = TRAININGS[training]
            train(args, rows, Path(name, training), options)
            for kind in kinds:
                started = time.monotonic()
                how = {"dtype": "bfloat16"} if kind == "none" else {"quantization": kind}
                result = burnish.export(Path(name, training), out, dataset_name=str(data), **how)
                seconds = time.monotonic() - started
                print(
                    f"| {training} | `{kind}` | {result['bytes'] / 1e6:.0f} | {seconds:.0f} |",
                    f"{perplexity(out, held):.4f} | {result['drift']['kl_divergence']:.2g} |",
                    flush=True,
                )
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
