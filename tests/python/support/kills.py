"""Kills training runs at random moments, damages their files, and checks each restart.

Usage: kills.py MODEL FOLDER KILLS [SEED] [--fill]

A full disk is a limit on the size of files. With --fill it is real, so FOLDER must then be on a
small file system of its own. Runs are forked from this process, which has started no thread.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from burnish._native import engine
from burnish.errors import InputError, RunError

STEPS = 40
EVENTS = ("kills during a save", "flipped bytes", "full disks")
OPTIONS = {
    "per_device_train_batch_size": 2,
    "max_steps": STEPS,
    "learning_rate": 1e-3,
    "logging_steps": 3,
    "save_steps": 2,
    "save_total_limit": 3,
    "max_shard_size": "100KB",
    "resume_from_checkpoint": "auto",
}


def train(model, folder, steps, file_limit):
    """The child's side. Returns its exit status."""
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    torch.set_num_threads(1)
    tokens = torch.arange(1400, dtype=torch.int32) * 7 % 251
    data = engine.Dataset(tokens, tokens, torch.arange(0, 1401, 200), torch.arange(7), "row ")
    options = json.dumps(OPTIONS | {"output_dir": str(folder)})
    try:
        trainer = engine.Trainer(engine.Model(model, "bfloat16", exact=True), data, None, options)
        trainer.train(lambda report: os.write(steps, bytes([report["step"]])) > 0)
    except InputError as error:
        return 3 if "the disk has" in str(error) else 1
    except RunError as error:
        return 3 if "could not be written" in str(error) or "No space" in str(error) else 1
    return 0


def run(model, folder, seconds=None, after_a_step=False, file_limit=None):
    """Returns the exit status, and the steps that were taken."""
    ours, theirs = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os._exit(train(model, folder, theirs, file_limit))
        except BaseException as error:
            print(repr(error), file=sys.stderr, flush=True)
            os._exit(1)
    os.close(theirs)
    with os.fdopen(ours, "rb") as pipe:
        steps = pipe.read(1) if after_a_step else b""
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        steps += pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), list(steps)


def result(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [[line[key] for key in ("step", "loss", "grad_norm", "num_tokens")] for line in lines]
    return curve, {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def intact_steps(folder, damaged):
    def is_intact(path):
        return not any(file.read_bytes() in damaged for file in path.glob("*.safetensors"))

    return sorted(int(path.name[11:]) for path in folder.glob("checkpoint-*") if is_intact(path))


def flip_a_byte(checkpoint, rng):
    file = rng.choice(sorted(checkpoint.glob("*.safetensors")))
    content = bytearray(file.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    file.write_bytes(content)
    return bytes(content)


def run_on_a_full_disk(model, folder, rng, fill):
    if not fill:
        return run(model, folder, file_limit=rng.randrange(1, 40_000))
    filler = folder.parent / "filler"
    filler.write_bytes(bytes(max(shutil.disk_usage(folder).free - rng.randrange(200_000), 0)))
    status_and_steps = run(model, folder)
    filler.unlink()
    return status_and_steps


def main(model, top, kills, seed=0, fill=False):
    rng, counts, folder = random.Random(int(seed)), Counter(), Path(top) / "run"
    started = time.monotonic()
    assert run(model, folder) == (0, list(range(1, STEPS + 1)))
    step_seconds = (time.monotonic() - started) / STEPS
    wanted = result(folder)
    while counts["kills"] < int(kills) or not all(counts[event] for event in EVENTS):
        shutil.rmtree(folder)
        damaged, status = set(), None
        while status != 0:
            intact = intact_steps(folder, damaged)
            counts["restarts"] += 1
            if len(intact) > 1 and counts["restarts"] % 4 == 0:
                damaged.add(flip_a_byte(folder / f"checkpoint-{intact.pop()}", rng))
                counts["flipped bytes"] += 1
            if intact and intact[-1] < STEPS - 10 and counts["restarts"] % 5 == 0:
                status, steps = run_on_a_full_disk(model, folder, rng, fill)
                assert status == 3 or (fill and status == 0), status
                counts["full disks"] += status == 3
            else:
                status, steps = run(
                    model, folder, rng.uniform(0, 10 * step_seconds), rng.random() < 0.8
                )
                assert status in (0, -signal.SIGKILL), status
                counts["kills"] += status != 0
                counts["kills during a save"] += any(folder.glob(".*.partial"))
            assert steps[:1] in ([], [max(intact, default=0) + 1]), (steps, intact)
        assert result(folder) == wanted
        assert not list(folder.glob(".*.partial"))
        counts["finished runs"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*[word for word in sys.argv[1:] if word != "--fill"], fill="--fill" in sys.argv)
