"""The options of doctor, plan and report."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from burnish.config import commands
from burnish.config.base import Options, option
from burnish.errors import InputError


@dataclass(init=False)
class DoctorCommand(Options):
    """Check this machine, and say what slows it."""

    topology: str | None = option(None, "judge this saved `nvidia-smi topo -m` instead")
    load_seconds: float = option(20, "how long idle GPUs are loaded for; 0 only reads them")
    num_processes: int | None = option(None, "ranks to time collectives over; by default each GPU")
    output_dir: str = option(".", "the folder whose disk is looked at")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")

    def finalize(self) -> None:
        if not 0 <= self.load_seconds <= 3600:
            raise InputError(f"load_seconds must be from 0 to 3600, but is {self.load_seconds}.")
        if self.num_processes is not None and self.num_processes < 1:
            raise InputError(f"num_processes must be 1 or more, but is {self.num_processes}.")

    def idle(self) -> dict[str, str]:
        others = ("load_seconds", "num_processes", "output_dir", "device")
        return self.unless(self.topology is None, "the topology is another machine's", *others)


@dataclass(init=False)
class ReportCommand(Options):
    """Write one HTML page about some runs."""

    runs: list[str] | None = option(None, "the runs' output folders")
    output: str | None = option(None, "the page; report.html in an only run's folder, or else here")
    prompt: list[str] | None = option(None, "texts for each final model to answer")
    max_new_tokens: int = option(128, "most tokens in such an answer")
    device: str = option("auto", "where the models answer")

    def idle(self) -> dict[str, str]:
        return self.unless(self.prompt, "there is no prompt", "max_new_tokens", "device")


@dataclass(init=False)
class ClusterOptions(Options):
    """What `burnish plan` adds to a method's options."""

    gpu: dict[str, Any] | str | None = option(None, "a card such as h100, or its figures as JSON")
    num_gpus: int | None = option(None, "how many of them; by default num_processes")
    gpus_per_node: int = option(8, "cards in each machine")
    gpu_link: str | None = option(None, "within a machine: nvlink, pcie, or its GB/s each way")
    network_gbit: float = option(400, "between machines, for each card")

    @property
    def world_size(self) -> int:
        return int(self.num_processes if self.num_gpus is None else self.num_gpus)

    def for_hardware(self) -> dict[str, Any]:
        if self.num_gpus is not None and self.gpu is None:
            raise InputError("num_gpus needs a gpu, such as h100. For this machine, num_processes.")
        if not 1 <= self.world_size <= 2**20:
            raise InputError(f"there must be from 1 to {2**20:,} ranks, not {self.world_size}.")
        link: Any = self.gpu_link
        with suppress(TypeError, ValueError):
            link = float(link) if 0 < float(link) < 1e9 else link
        names = ("gpu", "gpus_per_node", "network_gbit")
        return {name: getattr(self, name) for name in names} | {"gpu_link": link}

    def idle(self) -> dict[str, str]:
        idle = super().idle() | self.unless(self.gpu, "no gpu is named", "gpus_per", "network_g")
        idle |= self.unless(not self.gpu, "a gpu is named", "device", "use_cpu")
        return idle | self.unless(self.world_size > 1, "there is one rank", "gpu_link")


def _planned(command: type[Options]) -> type[Options]:
    return dataclass(init=False)(
        type(command.__name__, (ClusterOptions, command), {"__doc__": command.__doc__})
    )


PLANS = {
    "sft": _planned(commands.SFTCommand),
    "pretrain": _planned(commands.PretrainCommand),
    "dpo": _planned(commands.DPOCommand),
    "kto": _planned(commands.KTOCommand),
    "grpo": _planned(commands.GRPOCommand),
    "gkd": _planned(commands.GKDCommand),
}
