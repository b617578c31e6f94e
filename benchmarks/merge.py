"""Times merges beside mergekit's, on a base and two models tuned from it.

Every run is a new process, and the clock starts after its imports. It stops when the result is on
the disk. The inputs are in the page cache. The tools alternate, and medians are reported.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.model_shapes import SHAPES, write_random
from harness.sft_worker import KEPT_HEAP, peak_resident_bytes

METHODS = (
    *("linear", "slerp", "task_arithmetic", "ties", "dare_linear", "dare_ties"),
    *("della", "della_linear", "model_stock", "passthrough"),
)


def recipe_for(method: str, models: list[str], layers: int) -> dict[str, Any]:
    base, *tuned = models
    recipe: dict[str, Any] = {"merge_method": method, "out_dtype": "bfloat16"}
    if method == "passthrough":
        spans = zip(tuned, ([0, layers // 2], [layers // 2, layers]), strict=True)
        slices = [{"sources": [{"model": model, "layer_range": span}]} for model, span in spans]
        return recipe | {"slices": slices}
    listed = [{"model": model} for model in tuned[: 1 if method == "slerp" else 2]]
    settings = {"t": 0.4, "weight": 0.5, "density": 0.5}
    based = {} if method == "linear" else {"base_model": base}
    return recipe | based | {"models": listed, "parameters": settings}


def merge_here(tool: str, recipe: dict[str, Any], folder: str) -> None:
    if tool == "burnish":
        from burnish.weights.merge import merge
    else:
        from mergekit.config import MergeConfiguration
        from mergekit.merge import MergeOptions, run_merge

        def merge(recipe: Any, output_dir: Any, **_: Any) -> Any:  # type: ignore[misc]
            options = MergeOptions(copy_tokenizer=False, quiet=True, async_write=True)
            run_merge(MergeConfiguration.model_validate(recipe), output_dir, options)

    os.sync()
    before, started = peak_resident_bytes(), time.monotonic()
    merge(recipe, folder)
    os.sync()
    print(json.dumps([time.monotonic() - started, peak_resident_bytes() - before]))


def run_once(tool: str, recipe: dict[str, Any], folder: Path) -> list[float]:
    words = [sys.executable, __file__, "--child", tool, json.dumps(recipe), str(folder)]
    heap = KEPT_HEAP if tool == "mergekit" else {}
    child = subprocess.run(words, capture_output=True, text=True, env=os.environ | heap)
    if child.returncode != 0:
        raise SystemExit(f"{tool} failed:\n{child.stderr[-2000:]}")
    shutil.rmtree(folder)
    return list(json.loads(child.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--their-dtype", default="bfloat16", help="what mergekit computes in")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        merge_here(args.child[0], json.loads(args.child[1]), args.child[2])
        return
    with tempfile.TemporaryDirectory() as folder:
        models = [str(write_random(args.shape, Path(folder, str(n)), n)) for n in range(3)]
        print("| Method | Burnish s | mergekit s | Speed | Burnish MB | mergekit MB |")
        for method in args.methods:
            recipe = recipe_for(method, models, SHAPES[args.shape]["num_hidden_layers"])
            sides = {"burnish": recipe, "mergekit": recipe | {"dtype": args.their_dtype}}
            runs = [
                [x for tool, own in sides.items() for x in run_once(tool, own, Path(folder, "out"))]
                for _ in range(args.repeats)
            ]
            ours, our_bytes, theirs, their_bytes = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| `{method}` | {ours:.2f} | {theirs:.1f} | {theirs / ours:.1f}x |",
                f"{our_bytes / 1e6:,.0f} | {their_bytes / 1e6:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
