"""The options that spread a run over processes."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from dataclasses import dataclass
from typing import Any, Literal

from burnish.config import launcher_env
from burnish.config.base import Options, option
from burnish.errors import InputError

# FSDP's strategies: the ZeRO stage, and whether the shards stay within a machine.
FSDP = {
    "no_shard": (0, False),
    "shard_grad_op": (2, False),
    "full_shard": (3, False),
    "hybrid_shard_zero2": (2, True),
    "hybrid_shard": (3, True),
}
_PASSED_ON = """tensor_parallel_size pipeline_parallel_size context_parallel_size
    expert_parallel_size virtual_pipeline_size zero_shard_size communication_data_type
    ddp_bucket_cap_mb overlap_comm"""


@dataclass(init=False)
class ParallelOptions(Options):
    num_processes: int = option(1, "ranks that a command starts on this machine")
    zero_stage: int | None = option(None, "shards: 1 the optimizer, 2 gradients too, 3 weights too")
    zero_shard_size: int | None = option(None, "ranks to shard over, if not all replicas")
    tensor_parallel_size: int = option(1, "ranks that share each matrix")
    pipeline_parallel_size: int = option(1, "ranks that share the layers")
    virtual_pipeline_size: int = option(1, "chunks of layers that each of those interleaves")
    context_parallel_size: int = option(1, "ranks that share each row's tokens")
    expert_parallel_size: int = option(1, "ranks that share a model's experts")
    communication_data_type: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "type that gradients travel in, if not their own"
    )
    ddp_bucket_cap_mb: float | None = option(
        None, "size of a transfer; by default suits the device"
    )
    overlap_comm: bool = option(True, "transfer weights and gradients while computing")
    ddp_backend: str | None = option(None, "torch.distributed's back end, if not the device's own")
    ddp_timeout: float = option(1800, "seconds for which all ranks may wait for each other")
    rank_timeout: float = option(15, "seconds of silence after which a rank counts as dead")
    fsdp: Any = option(None, "transformers' FSDP strategy, read as a ZeRO stage")
    accelerate_config: str | None = option(None, "accelerate's YAML file, or a name such as zero2")

    @property
    def world_size(self) -> int:
        return launcher_env.rank_info().world_size

    def _fsdp(self) -> tuple[int, bool] | None:
        given = self.fsdp if isinstance(self.fsdp, list) else str(self.fsdp or "").split()
        words = [str(getattr(word, "value", word)).lower() for word in given]
        if set(words) - {*FSDP, "true", "false", "auto_wrap"}:
            raise InputError(
                f"fsdp takes only auto_wrap and one of {', '.join(FSDP)}. For offload, use "
                "offload_optimizer."
            )
        if not set(words) - {"false"}:
            return None
        return next((FSDP[word] for word in words if word in FSDP), FSDP["full_shard"])

    def for_layout(self, local_ranks: int) -> dict[str, Any]:
        for name, least in (("num_processes", 1), ("ddp_timeout", 1), ("rank_timeout", 3)):
            if not getattr(self, name) >= least:
                raise InputError(f"{name} must be {least} or more, but is {getattr(self, name)}.")
        size = launcher_env.rank_info().world_size
        if launcher_env.is_launched() and self.num_processes not in (
            1,
            size,
            launcher_env.rank_info().local_world_size,
        ):
            raise InputError(
                f"num_processes is {self.num_processes}, but the launcher has started {size} "
                "ranks, which makes another batch size. Make them agree, or leave it out."
            )
        if (
            getattr(self, "save_on_each_node", False)
            and size > launcher_env.rank_info().local_world_size
        ):
            raise InputError(
                "save_on_each_node is refused: all machines write parts of one checkpoint. Leave "
                "it out, and give an output_dir that they all share."
            )
        options = {name: getattr(self, name) for name in _PASSED_ON.split()}
        stage = self.zero_stage
        if fsdp := self._fsdp():
            if stage not in (None, fsdp[0]):
                raise InputError(f"fsdp means zero_stage {fsdp[0]}, but that is {stage}. Keep one.")
            stage = fsdp[0]
            if fsdp[1] and self.zero_shard_size is None:
                options["zero_shard_size"] = max(
                    local_ranks // max(self.tensor_parallel_size, 1), 1
                )
        if stage is None:  # Stage 1 sends no more than stage 0, and spares memory and time.
            stage = 0 if getattr(self, "optim", None) == "muon" else 1
        return options | {"zero_stage": stage, "local_ranks": local_ranks}

    def check_device(self, device: str) -> None:
        if getattr(self, "full_determinism", False) and device != "cpu":
            raise InputError(
                "full_determinism is refused: only CPU runs repeat bit for bit. Set use_cpu, or "
                "leave it out: seed still fixes the order of the data, dropout and new weights."
            )

    def idle(self) -> dict[str, str]:
        idle, size = super().idle(), self.world_size
        idle |= self.unless(
            self.pipeline_parallel_size > 1, "pipeline_parallel_size is 1", "virtual_pipeline"
        )
        idle |= self.unless(self.zero_stage != 0, "zero_stage is 0", "zero_shard")
        alone = ("zero_", "communication_", "ddp_", "overlap_comm", "rank_timeout", "fsdp")
        asked = self.unless(size > 1, "training runs in one process", *alone)
        return idle | {name: why for name, why in asked.items() if getattr(self, name)}
