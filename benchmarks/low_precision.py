"""Measures how low-precision training and quantized checkpoints affect held-out loss.

Every run takes the same batches. transformers scores the saved models in fp32.
"""

import argparse
import json
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.common import Row, add_inputs, encode, read_rows
from quality import held_out_loss

import burnish  # isort: skip
import torch

from burnish._native import engine
from burnish.errors import RunError

VARIANTS: dict[str, dict[str, Any]] = {
    "bf16-gradients": {"grad_accum_dtype": "bf16"},
    "adamw-8bit": {"optim": "adamw_8bit"},
    "fp8-blockwise": {"fp8": "e4m3", "fp8_recipe": "blockwise"},
    "fp8-tensorwise-hybrid": {"fp8": "hybrid"},
    "lean": {"memory_mode": "lean"},
}
QUANTIZATIONS = ("int8", "int4")
PARTS = ["accumulation", *QUANTIZATIONS, *VARIANTS]


class Runs:
    def __init__(self, args: argparse.Namespace, rows: list[Row], folder: Path) -> None:
        self.args, self.folder = args, folder
        self.rows, self.held_out = rows[: args.steps * args.batch], rows[-args.held_out :]

    def train(self, name: str, stop_at: int = 0, **options: Any) -> Path:
        """Each row is a micro-batch, so that gradients are really accumulated."""
        options = {
            "save_strategy": "no",
            "overwrite_output_dir": True,
            "logging_steps": 50,
            "micro_batch_tokens": 1,
        } | options
        config = burnish.SFTConfig(
            self.folder / name,
            max_steps=self.args.steps,
            per_device_train_batch_size=self.args.batch,
            **options,
        )
        trainer = burnish.SFTTrainer(self.args.model, config, train_dataset=self.rows)
        self.parameters = trainer.model.num_parameters()
        trainer._on_step = lambda step: step == stop_at and signal.raise_signal(signal.SIGTERM)
        try:
            trainer.train()
        except RunError:
            if not (self.folder / name / f"checkpoint-{stop_at}").exists():
                raise
        return self.folder / name

    def score(self, model: Path) -> float:
        loss = held_out_loss(str(model), self.held_out)
        shutil.rmtree(model)
        return loss

    def compare(self, parts: list[str]) -> Iterator[str]:
        middle = self.args.steps // 2
        before, kept = self.folder / f"start/checkpoint-{middle - 1}", self.folder / "default.txt"
        if not kept.exists():
            self.train("start", middle - 1)
            kept.write_text(str(self.score(self.train("default", resume_from_checkpoint=before))))
        default = float(kept.read_text())
        yield f"held-out loss by default: {default:.5f}"
        for name in parts:
            size = ""
            if name in QUANTIZATIONS:
                saved = (
                    self.train(
                        f"{name}-saved",
                        middle,
                        resume_from_checkpoint=before,
                        checkpoint_quantization=name,
                    )
                    / f"checkpoint-{middle}"
                )
                each = sum(file.stat().st_size for file in saved.iterdir()) / self.parameters
                size = f", {each:.3f} bytes per parameter, {1 - each / 14:.1%} less than 14"
                loss = self.score(self.train(name, resume_from_checkpoint=saved))
            else:
                loss = self.score(self.train(name, **VARIANTS[name]))
            yield f"{name}: {loss:.5f} ({loss / default - 1:+.3%}){size}"


def accumulation(name: str, rows: list[Row]) -> Iterator[str]:
    """The matrices' gradient over 256 micro-batches of 32 tokens, against its sum in fp32."""
    model = burnish.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").native
    tokenizer = burnish.AutoTokenizer.from_pretrained(name)
    encoded = (encode(tokenizer, row) for row in rows[:256])
    micro_batches = torch.tensor(
        [ids[prompt - 16 : prompt + 16] for ids, prompt in encoded], dtype=torch.int32
    )

    def gradient(part: torch.Tensor, **options: str) -> torch.Tensor:
        ids, count = part.flatten(), len(part)
        data = engine.Dataset(ids, ids, 32 * torch.arange(count + 1), torch.arange(count), "row ")
        _, found = engine.gradients(model, data, json.dumps({"micro_batch_tokens": 32, **options}))
        return torch.cat([value.flatten() for value in found.values() if value.ndim == 2])

    exact = torch.zeros_like(gradient(micro_batches[:1]))
    nearest = exact.bfloat16()
    for micro_batch in micro_batches.split(1):
        own = gradient(micro_batch)
        exact.add_(own, alpha=1 / len(micro_batches))
        nearest.copy_(own.div_(len(micro_batches)).add_(nearest))
    exact = exact.double()
    for rounding, found in (
        ("stochastic", gradient(micro_batches, grad_accum_dtype="bf16")),
        ("nearest", nearest),
    ):
        error = found.double() - exact
        bias = error @ exact / (exact @ exact)
        noise = (error * exact).norm() / (exact @ exact)
        size = error.norm() / exact.norm()
        yield f"{rounding}: error {size:.3%}, bias {bias:+.4%} (standard error {noise:.4%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--steps", type=int, default=200, help="checkpoints are saved halfway")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--held-out", type=int, default=64, help="how many of the last rows")
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the default run for next time"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    rows = read_rows(args.data)
    if args.steps < 4 or not 0 < args.held_out <= len(rows) - args.steps * args.batch:
        parser.error("--steps must be at least 4, and leave rows for --held-out")
    if "accumulation" in args.parts:
        print(*accumulation(args.model, rows), sep="\n", flush=True)
    if parts := [part for part in args.parts if part != "accumulation"]:
        with tempfile.TemporaryDirectory() as folder:
            for line in Runs(args, rows, args.keep or Path(folder)).compare(parts):
                print(line, flush=True)


if __name__ == "__main__":
    main()
