"""Spreads chunks of work over processes, and gives the results in order."""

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

WORTH_SPREADING = 0.5  # seconds of work, after which there may well be much more
MOST_BY_DEFAULT = 16  # One process reads for all, and more would wait for it.
_work: Callable[[Any], Any]  # in a worker


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):  # An image processor uses it, and its threads are gone.
        torch.set_num_threads(1)

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(item: bytes) -> Any:
    return _work(pickle.loads(item))


def _pool(work: Callable[[Any], Any], count: int) -> ProcessPoolExecutor:
    """Forked, so that the workers need no imports and `work` need not pickle."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
    before = os.environ.copy()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads are not in the copy.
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

    return min(int(engine.machine()["threads"]), MOST_BY_DEFAULT)


def parallel_map(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None,
    may_spread: Callable[[], bool],
) -> Iterator[Result]:
    """The first items are done here, until `may_spread`. Few are ever under way at once."""
    rest, spent = iter(items), 0.0
    for item in rest:
        started = time.monotonic()
        result = work(item)
        spent += time.monotonic() - started
        yield result
        if may_spread() and (workers or spent > WORTH_SPREADING):
            break
    if not (following := list(islice(rest, 1))):
        return
    count = workers or default_count()
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(work, chain(following, rest))
        return

    pool, waiting = _pool(work, count), deque[Future[Result] | Item]()

    def oldest() -> Result:
        first = waiting.popleft()
        return first.result() if isinstance(first, Future) else work(first)

    try:
        for item in chain(following, rest):
            try:
                waiting.append(pool.submit(_call, pickle.dumps(item)))
            except (pickle.PicklingError, TypeError, AttributeError):
                waiting.append(item)  # Rows in memory may hold anything.
            if len(waiting) > 2 * count:
                yield oldest()
        while waiting:
            yield oldest()
    except BrokenExecutor:
        raise RunError(
            "a process that was tokenising died, perhaps for want of memory. Lower "
            "dataset_num_proc."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
