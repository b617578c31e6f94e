"""`burnish doctor`: finds torch's devices and the job's ranks, for the engine's checkup."""

import json
from pathlib import Path
from typing import Any

import torch

from burnish._native import engine
from burnish.config import launcher_env
from burnish.config.diagnostics import DoctorCommand
from burnish.config.parallel import ParallelOptions
from burnish.console import emit_notices, info, printable
from burnish.data.readers.files import DataFile
from burnish.devices import pick_device
from burnish.distributed.process_group import job
from burnish.errors import InputError, RunError

MAX_TOPOLOGY_BYTES = 2**22


def accelerators(args: DoctorCommand) -> list[str]:
    device = torch.device(pick_device(args.device, plugin=args.device_plugin))
    if device.type == "cpu" or device.index is not None:
        return [str(device)] * (device.type != "cpu")
    return [f"{device.type}:{index}" for index in range(torch.accelerator.device_count())]


def ranks_for(args: DoctorCommand) -> int:
    """The number of ranks to launch, or 0 to run in this process."""
    if args.topology is not None or launcher_env.is_launched():
        return 0
    count = args.num_processes or (len(accelerators(args)) if args.load_seconds else 1)
    return count if count > 1 else 0


def read_topology(name: str) -> engine.Checkup:
    if not (path := Path(name).expanduser()).exists() or path.is_dir():
        raise InputError(f"{name}: there is no such file. Save one with `nvidia-smi topo -m`.")
    with DataFile(path, name).text() if path.is_file() else path.open(errors="replace") as stream:
        text = stream.read(MAX_TOPOLOGY_BYTES)
    return engine.Checkup.of_topology(text.encode(errors="replace"), printable(name))


def check_machine(args: DoctorCommand) -> engine.Checkup | None:
    """The first rank checks its machine while the others wait. Then all time the collectives."""
    device = job.join(ParallelOptions(), args.device, False, args.device_plugin)
    checkup = None
    with job.main_process_first():
        if job.is_main_process:
            if (devices := accelerators(args)) and args.load_seconds:
                info(f"loading {', '.join(devices)} for {args.load_seconds:g} s")
            build = torch.version.cuda and f"CUDA {torch.version.cuda}"
            build = build or (torch.version.hip and f"ROCm {torch.version.hip}") or "CPUs only"
            checkup = engine.Checkup.of_this_machine(
                Path(args.output_dir).expanduser(),
                devices,
                args.load_seconds,
                f"{torch.__version__}, built for {build}",
                args.device != "cpu",
            )
    try:
        measured = job.collectives(device)
    except RunError:
        if checkup:  # Its findings may explain the failure.
            info(checkup.result()[1])
        raise
    if measured and checkup:
        checkup.add(
            measured, device != "cpu" and job.place.local_world_size == job.place.world_size
        )
    return checkup


def run(args: DoctorCommand) -> Any:
    emit_notices(*args.notices())
    checkup = check_machine(args) if args.topology is None else read_topology(args.topology)
    if checkup is None:
        return None
    result, text = checkup.result()
    print(printable(text), end="")
    return json.loads(result)
