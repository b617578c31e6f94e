"""Runs each contender in its own process, and alternates between them one round at a time.

A contender pays for its start and its first allocations once, in a round that is not counted. The
machine's drift then falls on all of them alike, and each one's peak memory is its own.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from harness.common import worker_environment
from harness.sft_worker import KEPT_HEAP, Job, peak_resident_bytes

Round = dict[str, float]

# Burnish's own pool keeps freed memory, in huge pages. glibc is told to do the same for its peers.
PEER_ENVIRONMENT = KEPT_HEAP | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Turns:
    """The contender's side: `job` says what to do, and `end` closes each round."""

    def __init__(self) -> None:
        self.job: Job = json.loads(sys.stdin.readline())
        self._reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.restart()

    def restart(self) -> None:
        self._started, self._system = time.monotonic(), os.times().system

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def end(self, **metrics: float) -> None:
        """Reports the round, and waits, untimed, for the next. Exits if there is none."""
        measured = {
            "seconds": self.elapsed(),
            "system_seconds": os.times().system - self._system,
            "peak_memory_bytes": peak_resident_bytes(),
        }
        print(json.dumps(measured | metrics), file=self._reports, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.restart()


def rounds_of(command: list[str | Path], name: str, job: Job) -> Generator[Round, None, None]:
    environment = worker_environment() | ({} if job["tool"] == "burnish" else PEER_ENVIRONMENT)
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, *command],
            stdin=pipe,
            stdout=pipe,
            stderr=log,
            env=environment,
            text=True,
        ) as child,
    ):
        assert child.stdin and child.stdout
        print(json.dumps(job), file=child.stdin, flush=True)
        for report in child.stdout:
            yield json.loads(report)
            print(file=child.stdin, flush=True)
        log.seek(0)
        raise SystemExit(f"{name} ended with status {child.wait()}:\n{log.read()[-2000:]}")


def take_turns(
    command: list[str | Path], jobs: Mapping[str, Job], repeats: int
) -> dict[str, list[Round]]:
    """Each contender's rounds: the warm-up, and then `repeats` more."""
    rounds: dict[str, list[Round]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(closing(rounds_of(command, name, job)))
            for name, job in jobs.items()
        }
        for turn in range(1 + repeats):
            for name, contender in running.items():
                rounds[name].append(next(contender))
                metrics = ", ".join(f"{key} {x:.4g}" for key, x in rounds[name][-1].items())
                print(f"{name}, round {turn}: {metrics}", file=sys.stderr, flush=True)
    return rounds


def describe_machine() -> str:
    from burnish._native import engine
    from burnish.devices import require_kernels

    require_kernels("cpu", "bfloat16")
    machine = engine.machine()
    versions = ", ".join(f"{name} {version(name)}" for name in ("trl", "transformers", "torch"))
    return f"{machine['threads']} threads, {machine['kernels']} kernels; {versions}"


def show(title: str, rounds: Mapping[str, list[Round]]) -> None:
    """A table of the rounds after the warm-up, with Burnish's ratio to each other contender."""
    line = "{:>9} {:>11} {:>8} {:>14} {:>15}  {}".format
    print(f"\n{title}")
    print(line("tokens/s", "range", "peak MB", "Burnish speed", "Burnish memory", ""))
    speeds = {
        name: [turn["tokens"] / turn["seconds"] for turn in each[1:]]
        for name, each in rounds.items()
    }
    for name, each in speeds.items():
        speed, peak = statistics.median(each), rounds[name][-1]["peak_memory_bytes"]
        ratios = ["", ""]
        if name != "Burnish" and "Burnish" in rounds:
            ours = statistics.median(speeds["Burnish"]), rounds["Burnish"][-1]["peak_memory_bytes"]
            ratios = [f"{ours[0] / speed:.2f}x", f"{ours[1] / peak:.2f}x"]
        spread = f"{min(each):.0f}-{max(each):.0f}"
        print(line(f"{speed:.0f}", spread, f"{peak / 1e6:.0f}", *ratios, name), flush=True)
