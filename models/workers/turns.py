"""A worker's side of sharing the machine: it says what it needs, and waits until it has that.

Outside a worker, every need is met at once.
"""

from __future__ import annotations

import enum
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")


class Need(enum.IntEnum):
    CPU = 0
    SHARED_GPU = 1
    WHOLE_GPU = 2
    """To choose among kernels by timing them. Workers that share the GPU are paused."""
    WHOLE_MACHINE = 3
    """To measure. Every other worker is paused, with its compilers."""


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str | None = None
    log: str = ""
    """What a failed worker printed, with its traceback."""
    peak_bytes: int | None = None


_pool: Connection | None = None
_need = Need.CPU


@contextmanager
def holding(need: Need) -> Iterator[None]:
    if need is (before := _need):
        yield
        return
    _ask_for(need)
    try:
        yield
    finally:
        _ask_for(before)


def clock() -> float:
    """Seconds, not counting those for which this worker was paused or waiting."""
    if _need >= Need.WHOLE_GPU:
        raise RuntimeError("reading the clock would give up the turn")
    held = _ask_for(_need)
    return time.perf_counter() - held


def in_background(work: Callable[..., T], *arguments: Any) -> T:
    """Run CPU work that goes on through others' GPU turns, and leaves them the cores they need."""
    # Niceness cannot be taken back, but it belongs to one thread and to what that thread starts.
    with holding(Need.CPU), ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,)) as thread:
        return thread.submit(work, *arguments).result()


def serve(work: Callable[[], Any], pool: Connection) -> None:
    global _pool
    _pool = pool
    try:
        outcome = Outcome(work())
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(failure=" ".join(str(error).split()) or type(error).__name__)
    sys.stdout.flush()
    with suppress(EOFError, OSError):
        pool.send(outcome)
        pool.recv()  # Freeing the device's memory could disturb a timing, so the pool says when.


def _ask_for(need: Need) -> float:
    global _need
    _need = need
    if _pool is None:
        return 0.0
    _pool.send(need)
    return _pool.recv()
