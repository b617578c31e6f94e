"""Times full fine-tuning beside PaddleFormers, on the rows of `sft.py`.

PaddleFormers needs an environment of its own, whose interpreter `--python` names:

    pip install paddlepaddle paddleformers setuptools 'pyarrow<24'

Its command starts only on an accelerator, so the script behind that command is run instead. Its
fused RMSNorm has no CPU kernel, and is turned off in a copy of the model's config.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import yaml
from harness.common import BATCH, add_inputs, read_rows
from harness.sft_worker import KEPT_HEAP, peak_resident_bytes
from sft import Metrics, Workload, choose_rows, run_once

STEP = re.compile(r"- loss: ([\d.]+),.* global_step: ")
FIXED = {
    "stage": "SFT",
    "fine_tuning": "full",
    "device": "cpu",
    "bf16": False,  # It has no autocast on a CPU.
    "train_dataset_type": "messages",
    "train_dataset_path": "rows.jsonl",
    "train_dataset_prob": "1.0",
    "mix_strategy": "concat",
    "template_backend": "jinja",
    "per_device_train_batch_size": BATCH,
    "gradient_accumulation_steps": 1,  # More fail on a CPU.
    "max_seq_len": 2048,
    "packing": False,
    "random_shuffle": False,
    "dataloader_shuffle": False,
    "do_train": True,
    "do_eval": False,
    "learning_rate": 2e-5,
    "logging_steps": 1,
    "save_strategy": "no",
    "output_dir": "out",
    "disable_tqdm": True,
    "report_to": "none",
}


def write_job(work: Workload, args: argparse.Namespace, folder: Path) -> int:
    """Returns the number of steps, of which the first is not timed."""
    from burnish.hub import ModelSource

    source = ModelSource.find(work.model, weights=True)
    (model := folder / "model").mkdir()
    for path in source.folder.iterdir():
        if path.name != "config.json":
            (model / path.name).symlink_to(path)
    (model / "config.json").write_text(json.dumps(source.config | {"fuse_rms_norm": False}))
    chats = [{"messages": row["prompt"] + row["completion"]} for row in work.grouped_rows]
    (folder / "rows.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats * 2))
    steps = 1 + len(chats) // BATCH
    own = {
        "model_name_or_path": str(model),
        "_attn_implementation": args.attention,
        "max_steps": steps,
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(FIXED | own))
    return steps


def run_paddle(work: Workload, args: argparse.Namespace) -> Metrics:
    # Without the second, its MKL leaves AVX2 unused on AMD's cores.
    threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "MKL_DEBUG_CPU_TYPE": "5"}
    ends, losses, log = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        steps = write_job(work, args, Path(folder))
        with subprocess.Popen(
            [args.python.absolute(), "-m", "paddleformers.cli.launcher", "train", "sft.yaml"],
            cwd=folder,
            env=os.environ | threads | KEPT_HEAP | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as child:
            for line in child.stdout or ():
                log.append(line)
                if found := STEP.search(line):
                    ends.append(time.monotonic())
                    losses.append(float(found[1]))
                if len(ends) == steps:
                    peak = peak_resident_bytes(child.pid)
                    child.kill()  # It would go on to save the model.
                    break
            else:
                raise SystemExit("PaddleFormers failed:\n" + "".join(log[-20:]))
    speed = work.tokens / (ends[-1] - ends[0])
    print(f"PaddleFormers: {speed:.0f} tokens/s, {peak / 1e6:.0f} MB, losses {losses}", flush=True)
    return {"tokens_per_second": speed, "peak_memory_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--python", type=Path, required=True)
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    work = Workload(args.model, None, *choose_rows(args.model, read_rows(args.data), 2 * BATCH))
    rounds = [(run_paddle(work, args), run_once(work, "burnish")) for _ in range(args.repeats)]
    for name, runs in zip(("PaddleFormers", "Burnish"), zip(*rounds, strict=True), strict=True):
        speeds = [run["tokens_per_second"] for run in runs]
        peak = statistics.median(run["peak_memory_bytes"] for run in runs)
        print(
            f"{name}: {statistics.median(speeds):.0f} tokens/s "
            f"({min(speeds):.0f}-{max(speeds):.0f}), {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
