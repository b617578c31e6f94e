"""Sets up this rank's process groups and device. Rendezvous and transport are c10d's."""

import atexit
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from burnish import console
from burnish._native import engine
from burnish.config import launcher_env
from burnish.config.parallel import ParallelOptions
from burnish.devices import collective_backend, load_plugin, pick_device
from burnish.distributed.launch import STORE_FILE_ENV
from burnish.errors import InputError, RunError

# Collectives never time out on a straggler. The engine's watchdog detects a dead rank.
_NO_TIMEOUT = timedelta(days=20)


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started inside inherit SCHED_BATCH, so they do not preempt others on waking.

    Gloo's I/O thread spins on a socket's lock, so it must not preempt the sender that holds it.
    """
    changed = False
    with suppress(OSError):  # A sandbox may forbid it, which costs only speed.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Job:
    """This process's view of a distributed job. It has a world size of 1 until `join`."""

    def __init__(self) -> None:
        self.place = launcher_env.RankInfo()
        self._group: engine.Group | None = None
        self._name = self._backend = ""
        self._failed = False
        self._meshes: dict[str, engine.Mesh] = {}

    @property
    def is_main_process(self) -> bool:
        return self.place.rank == 0

    def join(self, args: ParallelOptions, name: str, use_cpu: bool, plugin: str | None) -> str:
        """Returns this rank's device. The first call does the rendezvous."""
        place = launcher_env.rank_info()
        if place.world_size == 1:
            return pick_device(name, use_cpu, plugin)
        device = _rank_device(name, use_cpu, plugin, place)
        if self._group is None:
            self._init_process_group(args, place, device)
        return device

    def _init_process_group(
        self, args: ParallelOptions, place: launcher_env.RankInfo, device: str
    ) -> None:
        kind = torch.device(device).type
        self._backend = "cpu:gloo"
        if kind != "cpu":
            self._backend += f",{kind}:{args.ddp_backend or collective_backend(device)}"
        elif args.ddp_backend not in (None, "gloo"):
            raise InputError(f"ddp_backend is {args.ddp_backend}, but CPUs use gloo. Remove it.")
        console.set_quiet(place.rank > 0)
        if STORE_FILE_ENV in os.environ and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(engine.machine()["threads"] // place.world_size, 1))
        try:
            if not dist.is_initialized():
                store = _rendezvous_store(place, timedelta(seconds=args.ddp_timeout))
                dist.init_process_group(
                    self._backend,
                    store=store,
                    rank=place.rank,
                    world_size=place.world_size,
                    timeout=_NO_TIMEOUT,
                )
                atexit.register(self._close)
            name = self._new_groups([list(range(place.world_size))])
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise RunError(
                f"rank {place.rank} failed to rendezvous: {reason} Check that all ranks have "
                "started, and check MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME."
            ) from error
        assert name is not None
        self.place, self._name, self._group = place, name, engine.Group(name)
        engine.start_watchdog(name, socket.gethostname(), args.rank_timeout, args.ddp_timeout)
        atexit.register(engine.leave_job)
        previous_hook = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            previous_hook(kind, error, trace)
            self.report_failure(f"{kind.__name__}: {error}", 1)

        sys.excepthook = excepthook

    def _close(self) -> None:
        """After a failure, destroying an NCCL group could hang on collectives in flight."""
        if dist.is_initialized() and not (self._failed and self._backend != "cpu:gloo"):
            dist.destroy_process_group()

    def _new_groups(self, sets: list[list[int]]) -> str | None:
        """Creates a process group for each set of ranks. Returns the name of this rank's."""
        own = None
        for members in sets:
            with _batch_scheduling():
                group = dist.new_group(members, _NO_TIMEOUT, self._backend)
            own = group.group_name if dist.get_rank() in members else own
        return own

    def layout(self, args: Any) -> engine.ParallelDims:
        place = self.place if self._group else launcher_env.rank_info()
        return engine.ParallelDims(
            json.dumps(args.for_layout(place.local_world_size)), place.world_size
        )

    def mesh(self, args: Any, device: str) -> engine.Mesh | None:
        if not self._group:
            return None
        key = json.dumps([args.for_layout(self.place.local_world_size), device])
        self.all_gather("creating a trainer", None)
        if key not in self._meshes:
            # The mesh's world group is the job's, so ranks that diverge are still detected.
            ready = [self._name]
            self._meshes[key] = engine.Mesh(
                self.layout(args),
                device,
                lambda sets: ready.pop() if ready else self._new_groups(sets),
            )
        return self._meshes[key]

    def collectives(self, device: str) -> engine.Collectives | None:
        """Measures collective bandwidth. Every rank must call it."""
        return engine.Collectives(self._group, device) if self._group else None

    def all_gather(self, purpose: str, value: Any) -> list[Any]:
        """Each rank's value, serialized as JSON. `purpose` appears in errors about a mismatch."""
        if not self._group:
            return [value]
        return list(map(json.loads, self._group.exchange(purpose, json.dumps(value, default=str))))

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Rank 0 runs the body first, so that the others can read its result from a cache."""
        if not self.is_main_process:
            self.all_gather("preparing data", None)
        yield
        if self.is_main_process:
            self.all_gather("preparing data", None)

    def report_failure(self, message: str, status: int) -> str:
        """Notifies the other ranks. Returns the message that this rank should still print."""
        self._failed = True
        return engine.fail_job(console.printable(message), status) if self._group else message


def _rank_device(name: str, use_cpu: bool, plugin: str | None, place: launcher_env.RankInfo) -> str:
    if plugin:
        load_plugin(plugin)
    found = torch.accelerator.current_accelerator(check_available=True)
    if use_cpu or not found or name not in ("auto", found.type) or found.type == "mps":
        return pick_device(name, use_cpu, plugin)
    count = torch.accelerator.device_count()
    # srun may make only one device visible to each task.
    index = 0 if count == 1 and "WORLD_SIZE" not in os.environ else place.local_rank
    if dist.is_initialized() and not {"LOCAL_RANK", "SLURM_LOCALID"} & os.environ.keys():
        index = torch.accelerator.current_device_index()  # The script has set the device.
    if index >= count:
        raise InputError(
            f"this machine has {count} {found.type} devices, but {place.local_world_size} ranks. "
            f"Start {count}, or set device to cpu."
        )
    torch.accelerator.set_device_index(index)
    return pick_device(f"{found.type}:{index}")


def _rendezvous_store(place: launcher_env.RankInfo, timeout: timedelta) -> Any:
    c10d: Any = dist  # Its type stubs lack these names.
    if path := os.environ.get(STORE_FILE_ENV):
        store = c10d.FileStore(path, -1)
    else:
        os.environ.setdefault("MASTER_PORT", "29500")
        # A rank that is slow to start is not an error, however short ddp_timeout is.
        start_timeout = max(timeout, timedelta(minutes=30))
        store = next(
            c10d.rendezvous("env://", place.rank, place.world_size, timeout=start_timeout)
        )[0]
    store.set_timeout(_NO_TIMEOUT)
    return c10d.PrefixStore(_attempt_id(store, place), store)


def _attempt_id(store: Any, place: launcher_env.RankInfo) -> str:
    """A key prefix for this start of the job, since torchrun's store keeps earlier starts' keys.

    Nodes may disagree on the restart count. So each rank posts a nonce, and rank 0 replies with its
    own to every nonce that it finds, until all ranks have acknowledged it.
    """
    nonce = os.urandom(8).hex()
    if place.rank > 0:
        store.set(f"burnish/hello/{place.rank}", nonce)
        name: str = store.get(f"burnish/answer/{nonce}").decode()
        store.add(f"burnish/met/{name}", 1)
        return name
    while store.add(f"burnish/met/{nonce}", 0) < place.world_size - 1:
        for rank in range(1, place.world_size):
            store.set(f"burnish/answer/{store.get(f'burnish/hello/{rank}').decode()}", nonce)
        time.sleep(0.05)
    return nonce


job = Job()
