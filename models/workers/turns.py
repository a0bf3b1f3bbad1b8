"""A worker's side of the lock: it says what it needs, and waits until it has that.

Outside a worker, every need is met at once.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from .lock import Need

T = TypeVar("T")

pool: Connection | None = None
_need = Need.CPU
_seconds_waited = 0.0


def wait_for(need: Need) -> None:
    """Give up what this worker holds for `need`, which it keeps until it asks again or ends."""
    global _need, _seconds_waited
    before, _need = _need, need
    if pool and need is not before:
        start = time.perf_counter()
        pool.send(need)
        os.sched_setaffinity(0, pool.recv())
        _seconds_waited += time.perf_counter() - start


@contextmanager
def holding(need: Need) -> Iterator[None]:
    before = _need
    wait_for(need)
    try:
        yield
    finally:
        wait_for(before)


def all_cores() -> set[int]:
    """Those of the whole run, of which a worker has a share until it measures."""
    return os.sched_getaffinity(os.getppid() if pool else 0)


def clock() -> float:
    """Seconds, not counting those spent at the lock."""
    return time.perf_counter() - _seconds_waited


def in_background(work: Callable[..., T], *arguments: Any) -> T:
    """Run CPU work that goes on through others' GPU turns, and leaves them the cores they need."""
    # Niceness cannot be taken back, but it belongs to one thread and to what that thread starts.
    with holding(Need.CPU), ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,)) as thread:
        return thread.submit(work, *arguments).result()
