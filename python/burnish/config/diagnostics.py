"""The options of `burnish doctor`, `report` and `plan`."""

from contextlib import suppress
from typing import Any, ClassVar

from burnish.config.base import CommandOptions
from burnish.config.declaration import config_class, option
from burnish.config.device import DeviceOptions
from burnish.errors import InputError


@config_class(group="Doctor")
class DoctorCommand(DeviceOptions, CommandOptions):
    """Check this machine for problems that slow training."""

    EXAMPLES: ClassVar[tuple[str, ...]] = ("", "--topology topo.txt")

    topology: str | None = option(
        None, "Check this saved output of `nvidia-smi topo -m` instead", metavar="FILE"
    )
    load_seconds: float = option(20, "Duration of the GPU stress test; 0 only queries the GPUs")
    num_processes: int | None = option(
        None, "Ranks for the collectives benchmark; by default one per GPU"
    )
    output_dir: str = option(".", "Folder whose disk is checked")

    def finalize(self) -> None:
        if not 0 <= self.load_seconds <= 3600:
            raise InputError(f"load_seconds must be from 0 to 3600, but is {self.load_seconds}.")
        if self.num_processes is not None and self.num_processes < 1:
            raise InputError(f"num_processes must be 1 or more, but is {self.num_processes}.")

    def ignored_options(self) -> dict[str, str]:
        local = ("load_seconds", "num_processes", "output_dir", "device")
        reason = "the topology is another machine's"
        return self.unused_if(self.topology is not None, reason, *local)


@config_class(group="Report")
class ReportCommand(CommandOptions):
    """Write an HTML report on one or more runs."""

    POSITIONAL: ClassVar[dict[str, str]] = {"runs": "RUN_DIR..."}
    EXAMPLES: ClassVar[tuple[str, ...]] = ("out", "out/a out/b --prompt 'Who are you?'")

    runs: list[str] | None = option(None, "Output folders of the runs")
    output: str | None = option(
        None,
        "HTML file; by default report.html in the run's folder, or here for several runs",
        metavar="FILE",
    )
    prompt: list[str] | None = option(None, "Prompts for each final model to complete")
    max_new_tokens: int = option(128, "Maximum tokens per completion")
    device: str = option("auto", "Device for generation")

    def ignored_options(self) -> dict[str, str]:
        return self.unused_if(not self.prompt, "there is no prompt", "max_new_tokens", "device")


@config_class(group="Cluster")
class ClusterOptions(CommandOptions):
    """What `burnish plan` adds to a training command's options."""

    REQUIRED: ClassVar[tuple[str, ...]] = ("model_name_or_path",)
    COMMON: ClassVar[str] = """model_name_or_path dataset_name gpu num_gpus gpus_per_node use_peft
        load_in_4bit per_device_train_batch_size zero_stage tensor_parallel_size
        pipeline_parallel_size"""
    EXAMPLES: ClassVar[tuple[str, ...]] = (
        "--config run.yaml",
        "--config run.yaml --gpu h100 --num_gpus 16",
    )

    gpu: dict[str, Any] | str | None = option(
        None, "GPU to plan for, such as h100, or its specifications as JSON"
    )
    num_gpus: int | None = option(None, "Number of GPUs; by default num_processes")
    gpus_per_node: int = option(8, "GPUs in each node")
    gpu_link: str | None = option(None, "Intra-node link: nvlink, pcie, or GB/s per direction")
    network_gbit: float = option(400, "Inter-node bandwidth per GPU, in Gbit/s")

    @property
    def world_size(self) -> int:
        return int(self.num_processes if self.num_gpus is None else self.num_gpus)

    def for_hardware(self) -> dict[str, Any]:
        if self.num_gpus is not None and self.gpu is None:
            raise InputError(
                "num_gpus needs a gpu, such as h100. To plan for this machine, use num_processes."
            )
        if not 1 <= self.world_size <= 2**20:
            raise InputError(f"there must be from 1 to {2**20:,} ranks, not {self.world_size}.")
        link: Any = self.gpu_link
        with suppress(TypeError, ValueError):
            link = float(link) if 0 < float(link) < 1e9 else link
        names = ("gpu", "gpus_per_node", "network_gbit")
        return {name: getattr(self, name) for name in names} | {"gpu_link": link}

    def ignored_options(self) -> dict[str, str]:
        return (
            super().ignored_options()
            | self.unused_if(not self.gpu, "no gpu is named", "gpus_per_node", "network_gbit")
            | self.unused_if(self.gpu, "a gpu is named", "device", "use_cpu")
            | self.unused_if(self.world_size <= 1, "there is one rank", "gpu_link")
        )
