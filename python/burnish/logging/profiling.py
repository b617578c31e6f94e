"""`--profile`: a few updates under torch's profiler, in whose trace the engine names its work."""

import os
from pathlib import Path
from typing import Any

import torch

from burnish.config.training import TrainingConfig
from burnish.console import info, note
from burnish.distributed.process_group import job

TRACED_UPDATES = 3


class Profile:
    def __init__(self, args: TrainingConfig, device: str) -> None:
        self.is_wanted, self.device = args.profile, torch.device(device).type
        rank = f"-rank{job.place.rank}" * (job.place.world_size > 1)
        self.path = Path(args.folder, f"burnish_trace{rank}.json")
        self.profiler: Any = None
        self.updates = 0  # since the trace began, or was to

    def begin(self, updates_left: int) -> None:
        """The first update, which warms everything up, is left out if there are others."""
        self.updates = -min(updates_left - 1, 1) - 1
        self.step()

    def step(self) -> None:
        self.updates += 1
        if self.is_wanted and self.updates == 0:
            if self.device == "cpu":  # Or the profiler complains of the GPU that it cannot find.
                os.environ.setdefault("KINETO_LOG_LEVEL", "5")
            kinds = {"CPU", self.device.upper()}
            offered = torch.profiler.supported_activities()  # type: ignore[no-untyped-call]
            self.profiler = torch.profiler.profile(
                activities=[a for a in offered if a.name in kinds], acc_events=True
            )
            self.profiler.start()
        elif self.updates == TRACED_UPDATES:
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
