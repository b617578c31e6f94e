"""`--num_processes`: launches a command's ranks on this machine, and stops them together."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from burnish.console import info
from burnish.distributed.signals import stop_signals

STORE_FILE_ENV = "BURNISH_STORE_FILE"  # a FileStore's path, so rendezvous opens no port
_GRACE_SECONDS = 5  # for the other ranks to exit by themselves after one has failed
_PR_SET_PDEATHSIG = 1


def _rank_environment(rank: int, count: int, folder: str) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return {
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        STORE_FILE_ENV: str(Path(folder, "store")),
    }


def exit_with_launcher() -> None:
    """A rank calls this so that it does not outlive a killed launcher."""
    if STORE_FILE_ENV in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> int:
    """Waits until all ranks exit or one fails, and returns the exit status."""
    while True:
        codes = [child.poll() for child in children]
        for rank, code in enumerate(codes):
            if code and code < 0:
                cause = " It may have run out of memory." * (-code == signal.SIGKILL)
                info(
                    f"error: Rank {rank} (process {children[rank].pid}) has died: "
                    f"{signal.strsignal(-code)}.{cause} To resume from the last checkpoint, run "
                    "again with `--resume_from_checkpoint true`."
                )
                return 1
        if failed := [code for code in codes if code]:
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and any(c.poll() is None for c in children):
                time.sleep(0.05)
            return failed[0]
        if None not in codes:
            return 0
        time.sleep(0.05)


def launch(command: Sequence[str], count: int) -> int:
    children: list[subprocess.Popen[bytes]] = []

    def forward_signal(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    before = {number: signal.signal(number, forward_signal) for number in stop_signals()}
    with TemporaryDirectory(prefix="burnish-") as folder:
        try:
            for rank in range(count):
                # A new session, so that Ctrl-C reaches it only through forward_signal.
                child = subprocess.Popen(
                    command,
                    env=_rank_environment(rank, count, folder),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
                children.append(child)
            return _wait(children)
        finally:
            for child in children:
                child.kill()
                child.wait()
            for number, handler in before.items():
                signal.signal(number, handler)
