"""Workers for gpu_kernels.py, which compile side by side and then alternate on the GPU."""

import argparse
import gc
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection

from gpu.common import Record, Results, error_text, release_memory, write_json


def serve(pipe: Connection) -> None:
    while True:
        task = pipe.recv()
        try:
            record = task() or {}
        except Exception as error:
            traceback.print_exc()
            record = {"error": error_text(error)}
        try:
            release_memory()
        except (
            RuntimeError
        ) as error:  # After a device-side error, CUDA refuses all work in this process.
            record = {"error": record.get("error", str(error)), "dead": True}
        if not gc.get_freeze_count():  # Later collections need not walk what warming up loaded.
            gc.freeze()
        pipe.send(record)


class Worker:
    """A process that runs one task at a time, and holds no tensor between them."""

    def __init__(self) -> None:
        self.pipe, theirs = get_context("spawn").Pipe()
        self.process = get_context("spawn").Process(target=serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> Record:
        try:
            if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return {"error": "it timed out", "dead": True}
            return dict(self.pipe.recv())
        except (EOFError, OSError):
            return {"error": "its process crashed", "dead": True}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def compare(
    args: argparse.Namespace,
    turns: Sequence[tuple[str, str, str]],
    warm_up: Callable[[str, str], None],
    measure: Callable[[str, str, str, Results], Record],
    render: Callable[[Results], list[str]],
    timeout: float,
) -> None:
    """Gives the GPU to each (worker, row, contender) in order, once all workers have warmed up.

    A turn that lasts over `timeout` seconds has failed. Burnish's failure sets the exit status;
    a peer's, or a lack of time, is only reported.
    """
    start = time.monotonic()
    deadline = start + args.seconds
    workers: dict[str, Worker] = defaultdict(Worker)
    results: Results = {row: {} for _, row, _ in turns}
    for _, row, contender in turns:
        results[row][contender] = {}
    problems: dict[str, list[str]] = defaultdict(list)

    def receive(name: str, until: float) -> Record:
        record = workers[name].receive(until)
        if record.pop("dead", False):
            workers.pop(name).stop()
        return record

    def publish() -> str:
        notes = [f"{', '.join(places)[:120]}: {error}" for error, places in problems.items()]
        table = "\n".join([*render(results), *notes[:5]])
        if args.out:
            write_json(args.out, {"table": table, "results": results})
        return table

    failed = False
    try:
        for name in dict.fromkeys(name for name, _, _ in turns):
            workers[name].pipe.send(partial(warm_up, args.device, name))
        for name in list(workers):
            receive(name, start + 0.6 * args.seconds)
        for name, row, contender in turns:
            earlier = results[row][contender]
            if "error" in earlier or time.monotonic() > deadline:
                continue
            workers[name].pipe.send(partial(measure, args.device, row, contender, results))
            record = receive(name, min(deadline, time.monotonic() + timeout))
            print(f"{time.monotonic() - start:.0f} s, {row}, {contender}: {record}", flush=True)
            if "error" not in record:
                record["seconds"] += earlier.get("seconds", [])
            elif time.monotonic() > deadline:
                break
            else:
                problems[record["error"][:200]].append(f"{contender} on {row}")
                failed |= "Burnish" in contender
            results[row][contender] = record
            publish()
    finally:
        for worker in workers.values():
            worker.stop()
    print(publish())
    if failed or not any(record for row in results.values() for record in row.values()):
        sys.exit("A run of Burnish failed." if failed else "There was no time to measure anything.")
