"""Times how long a checkpoint holds training up, written in the background and not.

Each run takes some steps of the same rows, and saves after the third. "Stall" is the time that
the loop stands still for it. "Cost" is all that the run took beyond one that saved nothing, and
so also counts the cores that the writer takes from training.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from harness.common import BATCH, add_inputs, read_rows

import burnish  # isort: skip
from burnish._native import engine

MODES = {
    "no checkpoint": {"save_strategy": "no"},
    "synchronous": {"async_save": False},
    "background": {"async_save": True},
}
SAVED_STEP = 3


def run(
    model: engine.Model, data: engine.Dataset, options: dict[str, object]
) -> tuple[float, float]:
    """The stall, and the time from the saved step's end to that of the second step after it."""
    reports: dict[float, tuple[float, float]] = {}

    def on_step(report: dict[str, float]) -> bool:
        reports[report["step"]] = report["saving_seconds"], time.monotonic()
        if report["step"] == SAVED_STEP + 2:
            raise StopIteration  # Stopping in the usual way would save again.
        return True

    try:
        engine.Trainer(model, data, None, json.dumps(options)).train(on_step)
    except StopIteration:
        stall, ended = reports[SAVED_STEP + 2]
    return stall, ended - reports[SAVED_STEP][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to be measured")
    parser.add_argument("--quantization", choices=["none", "int8", "int4"], default="none")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        config = burnish.SFTConfig(
            folder, max_steps=99, save_steps=SAVED_STEP, checkpoint_quantization=args.quantization
        )
        trainer = burnish.SFTTrainer(args.model, config, train_dataset=read_rows(args.data)[:BATCH])
        runs: dict[str, list[tuple[float, float]]] = {mode: [] for mode in MODES}
        for _ in range(args.repeats):
            for mode, changes in MODES.items():
                with tempfile.TemporaryDirectory(dir=folder) as output:
                    options = config.for_engine() | changes | {"output_dir": output}
                    runs[mode].append(run(trainer.model.native, trainer._train_data, options))
                print(
                    f"{mode}: stall {runs[mode][-1][0]:.3f} s, two steps {runs[mode][-1][1]:.2f} s",
                    flush=True,
                )
    medians = {
        mode: [*map(statistics.median, zip(*each, strict=True))] for mode, each in runs.items()
    }
    whole, plain = medians["synchronous"][0], medians.pop("no checkpoint")[1]
    print(f"A step takes {plain / 2:.2f} s")
    for mode, (stall, seconds) in medians.items():
        print(f"{mode}: stall {stall:.3f} s ({stall / whole:.1%}), cost {seconds - plain:.2f} s")


if __name__ == "__main__":
    main()
