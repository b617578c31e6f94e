"""Times a run's steps, profiles one more, and keeps the metrics in a file as they come."""

import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from gpu.common import Record, write_json
from gpu.workloads import Workload


class Finished(Exception):
    """Ends a run without the model or checkpoint that a trainer would write."""


class Meter:
    def __init__(self, device: str, work: Workload, profiles: bool, path: Path) -> None:
        self.device, self.work, self.profiles, self.path = device, work, profiles, path
        self.began = time.perf_counter()
        self.record: Record = {}
        self.restart()

    def restart(self) -> None:
        self.ends: list[float] = []
        self.earlier_work = 0.0  # seconds for each step, which the run spent before its first
        self.profiler: profile | None = None
        self.record = {"seconds": [], "tokens": [], "losses": []}
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def note(self, **facts: Any) -> None:
        self.record |= facts
        write_json(self.path, self.record)

    def end_step(self, loss: float | None = None) -> None:
        """Call it once the device has finished a step. It raises Finished after the last."""
        if self.profiler:
            self.note(profile=self.stop_profile(self.profiler))
            raise Finished
        self.ends.append(time.perf_counter())
        if loss is not None:
            self.record["losses"].append(loss)
            if not math.isfinite(loss):
                raise ArithmeticError(f"the losses are {self.record['losses']}")
        if len(self.ends) > self.work.warm_steps:
            self.record["seconds"].append(self.ends[-1] - self.ends[-2] + self.earlier_work)
            self.record["tokens"].append(self.work.tokens(len(self.ends) - 1))
        self.note(first_step_seconds=self.ends[0] - self.began)
        if len(self.ends) < self.work.warm_steps + self.work.steps:
            return
        if self.device == "cuda":
            allocated, reserved = (
                torch.cuda.max_memory_allocated(),
                torch.cuda.max_memory_reserved(),
            )
            self.note(bytes=allocated, reserved_bytes=reserved)
        if not self.profiles:
            raise Finished
        self.profiler = self.start_profile()

    def start_profile(self) -> profile:
        """What is queued from here to the next call is one step, even if the host runs ahead."""
        on_gpu = self.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
        profiler.start()
        return profiler

    def stop_profile(self, profiler: profile) -> dict[str, dict[str, list[float]]]:
        """[calls, seconds] by name: the device's kernels and copies, and the host's calls."""
        if self.device == "cuda":
            torch.cuda.synchronize()
        profiler.stop()
        totals: dict[str, Any] = {
            side: defaultdict(lambda: [0, 0.0]) for side in ("device", "host")
        }
        # key_averages() builds a Python tree of all events, which takes minutes for a MoE's step.
        trace: Any = profiler.profiler
        for event in trace.kineto_results.events():
            side = "host" if event.device_type().name == "CPU" else "device"
            if not event.is_user_annotation():
                total = totals[side][event.name()]
                total[0] += 1
                total[1] += event.duration_ns() / 1e9
        return totals
