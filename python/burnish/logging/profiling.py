"""`--profile`: traces a few steps with torch.profiler. The engine labels its phases and ops."""

import os
from pathlib import Path
from typing import Any

import torch

from burnish.config.training import TrainingConfig
from burnish.console import info, note
from burnish.distributed.process_group import job

_TRACED_STEPS = 3


class Profiler:
    def __init__(self, args: TrainingConfig, device: str) -> None:
        self.enabled, self.device = args.profile, torch.device(device).type
        rank = f"-rank{job.place.rank}" * (job.place.world_size > 1)
        self.path = Path(args.folder, f"burnish_trace{rank}.json")
        self.profiler: Any = None
        self.steps = 0  # since the trace began; negative during warm-up

    def begin(self, steps_left: int) -> None:
        """Skips the first step as warm-up, unless it is the only one."""
        self.steps = -min(steps_left - 1, 1) - 1
        self.step()

    def step(self) -> None:
        self.steps += 1
        if self.enabled and self.steps == 0:
            if self.device == "cpu":  # Silences Kineto's warning that it found no GPU.
                os.environ.setdefault("KINETO_LOG_LEVEL", "5")
            kinds = {"CPU", self.device.upper()}
            supported = torch.profiler.supported_activities()  # type: ignore[no-untyped-call]
            self.profiler = torch.profiler.profile(
                activities=[a for a in supported if a.name in kinds], acc_events=True
            )
            self.profiler.start()
        elif self.steps == _TRACED_STEPS:
            self.end()

    def end(self) -> None:
        profiler, self.profiler = self.profiler, None
        if profiler is None:
            return
        profiler.stop()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(self.path))
            info(f"trace: {self.path}")
        except (OSError, RuntimeError) as error:
            note(f"the trace could not be written: {error}")
