"""Joins this process to the job's other ranks. Transport and rendezvous are torch.distributed's."""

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

# No transfer gives up on a slow rank. The engine's watch finds a dead one.
FOREVER = timedelta(days=20)


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start inside do not take a busy core when they wake, but wait their turn.

    Gloo's thread spins for a socket's lock, so it must not displace the sender that holds it.
    """
    changed = False
    with suppress(OSError):  # A sandbox may refuse, which costs only speed.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Job:
    """One process by itself, until `join`."""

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
        """Gives this rank's device. The ranks meet at the first call."""
        place = launcher_env.rank_info()
        if place.world_size == 1:
            return pick_device(name, use_cpu, plugin)
        device = _own_device(name, use_cpu, plugin, place)
        if self._group is None:
            self._meet(args, place, device)
        return device

    def _meet(self, args: ParallelOptions, place: launcher_env.RankInfo, device: str) -> None:
        kind = torch.device(device).type
        self._backend = "cpu:gloo"
        if kind != "cpu":
            self._backend += f",{kind}:{args.ddp_backend or collective_backend(device)}"
        elif args.ddp_backend not in (None, "gloo"):
            raise InputError(f"ddp_backend is {args.ddp_backend}, but CPUs use gloo. Leave it out.")
        console.set_quiet(place.rank > 0)
        if STORE_FILE_ENV in os.environ and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(engine.machine()["threads"] // place.world_size, 1))
        try:
            if not dist.is_initialized():
                store = _store(place, timedelta(seconds=args.ddp_timeout))
                dist.init_process_group(
                    self._backend,
                    store=store,
                    rank=place.rank,
                    world_size=place.world_size,
                    timeout=FOREVER,
                )
                atexit.register(self._close)
            name = self._connect([list(range(place.world_size))])
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise RunError(
                f"rank {place.rank} could not meet the others: {reason} Check that all have "
                "started, and MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME."
            ) from error
        assert name is not None
        self.place, self._name, self._group = place, name, engine.Group(name)
        engine.start_watchdog(name, socket.gethostname(), args.rank_timeout, args.ddp_timeout)
        atexit.register(engine.leave_job)
        show = sys.excepthook

        def tell_others(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            show(kind, error, trace)
            self.report_failure(f"{kind.__name__}: {error}", 1)

        sys.excepthook = tell_others

    def _close(self) -> None:
        """After a failure NCCL would wait, perhaps for ever, for transfers that are under way."""
        if dist.is_initialized() and not (self._failed and self._backend != "cpu:gloo"):
            dist.destroy_process_group()

    def _connect(self, sets: list[list[int]]) -> str | None:
        own = None
        for members in sets:
            with _patient_threads():
                group = dist.new_group(members, FOREVER, self._backend)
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
        self.exchange("making a trainer", None)
        if key not in self._meshes:
            # Its world is this job's own group, so that ranks at different calls still meet.
            ready = [self._name]
            self._meshes[key] = engine.Mesh(
                self.layout(args),
                device,
                lambda sets: ready.pop() if ready else self._connect(sets),
            )
        return self._meshes[key]

    def collectives(self, device: str) -> engine.Collectives | None:
        """Every rank must call it."""
        return engine.Collectives(self._group, device) if self._group else None

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Each rank's value, as JSON carries it."""
        if not self._group:
            return [value]
        return list(map(json.loads, self._group.exchange(purpose, json.dumps(value, default=str))))

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """For work that the others then find in a cache."""
        if not self.is_main_process:
            self.exchange("preparing data", None)
        yield
        if self.is_main_process:
            self.exchange("preparing data", None)

    def report_failure(self, message: str, status: int) -> str:
        """Tells the other ranks, and gives what is left for this one to show."""
        self._failed = True
        return engine.fail_job(console.printable(message), status) if self._group else message


def _own_device(name: str, use_cpu: bool, plugin: str | None, place: launcher_env.RankInfo) -> str:
    if plugin:
        load_plugin(plugin)
    found = torch.accelerator.current_accelerator(check_available=True)
    if use_cpu or not found or name not in ("auto", found.type) or found.type == "mps":
        return pick_device(name, use_cpu, plugin)
    count = torch.accelerator.device_count()
    # srun may show each task its own device alone.
    index = 0 if count == 1 and "WORLD_SIZE" not in os.environ else place.local_rank
    if dist.is_initialized() and not {"LOCAL_RANK", "SLURM_LOCALID"} & os.environ.keys():
        index = torch.accelerator.current_device_index()  # The script has chosen.
    if index >= count:
        raise InputError(
            f"this machine has {count} {found.type} devices, but {place.local_world_size} ranks. Start "
            f"{count}, or set device to cpu."
        )
    torch.accelerator.set_device_index(index)
    return pick_device(f"{found.type}:{index}")


def _store(place: launcher_env.RankInfo, timeout: timedelta) -> Any:
    c10d: Any = dist  # Its types do not list what it exports.
    if path := os.environ.get(STORE_FILE_ENV):
        store = c10d.FileStore(path, -1)
    else:
        os.environ.setdefault("MASTER_PORT", "29500")
        # A rank that is slow to start is no fault, however short ddp_timeout is.
        patience = max(timeout, timedelta(minutes=30))
        store = next(c10d.rendezvous("env://", place.rank, place.world_size, timeout=patience))[0]
    store.set_timeout(FOREVER)
    return c10d.PrefixStore(_attempt(store, place), store)


def _attempt(store: Any, place: launcher_env.RankInfo) -> str:
    """A name for this start of the job, as torchrun's store keeps the keys of earlier ones.

    Machines may disagree on the count of restarts. So each rank leaves a word of its own, and the
    first rank answers every word that it finds until all ranks have taken the answer.
    """
    word = os.urandom(8).hex()
    if place.rank > 0:
        store.set(f"burnish/hello/{place.rank}", word)
        name: str = store.get(f"burnish/answer/{word}").decode()
        store.add(f"burnish/met/{name}", 1)
        return name
    while store.add(f"burnish/met/{word}", 0) < place.world_size - 1:
        for rank in range(1, place.world_size):
            store.set(f"burnish/answer/{store.get(f'burnish/hello/{rank}').decode()}", word)
        time.sleep(0.05)
    return word


job = Job()
