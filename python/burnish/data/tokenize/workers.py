"""An ordered parallel map over forked worker processes."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from burnish.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_SERIAL_SECONDS = 0.5  # By default, workers are forked only after this much work.
MAX_DEFAULT_WORKERS = 16  # A single process reads the data, and cannot feed more.
_work: Callable[[Any], Any]  # in a worker


def _init_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):  # Its thread pool does not survive the fork.
        torch.set_num_threads(1)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call(item: bytes) -> Any:
    return _work(pickle.loads(item))


def _pool(work: Callable[[Any], Any], count: int) -> ProcessPoolExecutor:
    """Forked, so that the workers need no imports and `work` need not pickle."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _init_worker, (work,))
    before = os.environ.copy()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its thread pool does not survive the fork.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded")
            pool.submit(int)
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update(before)
    return pool


def default_count() -> int:
    from burnish._native import engine

    return min(int(engine.machine()["threads"]), MAX_DEFAULT_WORKERS)


def parallel_map(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None,
    can_fork: Callable[[], bool],
) -> Iterator[Result]:
    """Works in this process until `can_fork()` is true. The items in flight are bounded."""
    rest, spent = iter(items), 0.0
    for item in rest:
        started = time.monotonic()
        result = work(item)
        spent += time.monotonic() - started
        yield result
        if can_fork() and (workers or spent > MIN_SERIAL_SECONDS):
            break
    if not (following := list(islice(rest, 1))):
        return
    count = workers or default_count()
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(work, chain(following, rest))
        return

    pool, pending = _pool(work, count), deque[Future[Result] | Item]()

    def oldest() -> Result:
        first = pending.popleft()
        return first.result() if isinstance(first, Future) else work(first)

    try:
        for item in chain(following, rest):
            try:
                pending.append(pool.submit(_call, pickle.dumps(item)))
            except (pickle.PicklingError, TypeError, AttributeError):
                pending.append(item)  # In-memory rows may not be picklable.
            if len(pending) > 2 * count:
                yield oldest()
        while pending:
            yield oldest()
    except BrokenExecutor:
        raise RunError(
            "a tokenization worker died, possibly out of memory. Lower dataset_num_proc."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
