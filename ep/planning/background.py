"""Brings the better plans that runs wish for (native/plans/wishes.h), while those runs go on.

Built-in ops are planned in other processes, so that no request has to wait for the GIL.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import logging
import os
import threading
import time
from dataclasses import dataclass

from ...ops.planning.plan import Device
from ..compile import compiler, workers
from ..compile.variants import Binary
from ..host import wire
from ..host.library import native_library
from ..host.nodes import Node, device_of, read_node
from .plans import best_plans

_log = logging.getLogger(__name__)
_starting = threading.Lock()
_exiting = threading.Event()

_RETRIES = 3
_FIRST_PAUSE_SECONDS, _MOST_DOUBLINGS = 0.5, 7


@dataclass(frozen=True)
class _Wish:
    number: int
    node: Node
    device: Device
    signatures: bytes


def start() -> None:
    with _starting:
        _thread()


@functools.cache
def _thread() -> None:
    thread = threading.Thread(target=_serve, name="ort-triton planner", daemon=True)
    thread.start()
    atexit.register(_stop, thread)


def _stop(thread: threading.Thread) -> None:
    """A thread that asks for the GIL from C++ after Python has ended aborts the process."""
    _exiting.set()
    while thread.is_alive():  # In a forked process it is not.
        native_library().ort_triton_end_wishes()
        workers.stop_all()
        thread.join(0.05)


def _serve() -> None:
    failures = 0
    while wishes := _awaited():
        count = 0
        try:
            count = _grant(wishes)
        except Exception as error:  # Such as a process that cannot be started.
            _log.info("made no better plans: %r", error)
        if failures := 0 if count else failures + 1:
            # Or each new shape would start workers in vain.
            _exiting.wait(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, _MOST_DOUBLINGS))
            if failures <= _RETRIES:
                native_library().ort_triton_renew_wishes()


def _awaited() -> list[_Wish]:
    size, wishes = ctypes.c_size_t(), list[_Wish]()
    address = native_library().ort_triton_await_wishes(ctypes.byref(size))
    message = wire.Reader(ctypes.string_at(address, size.value))
    while message:
        node, device = read_node(message.blob()), device_of(message.words())
        wishes.append(_Wish(len(wishes), node, device, message.blob()))
    return wishes


def _grant(wishes: list[_Wish]) -> int:
    """Returns the number of new plans."""
    begun, count = time.perf_counter(), 0
    ours = [wish for wish in wishes if wish.node.op.is_built_in]
    users = (wish for wish in wishes if not wish.node.op.is_built_in)
    half_the_cores = (len(os.sched_getaffinity(0)) + 1) // 2
    with workers.working(_fulfilled, ours, half_the_cores, politely=True) as remote:
        for number, plans, binaries in itertools.chain(map(_fulfilled, users), remote):
            compiler.binaries.update(binaries)
            listing, count = wire.encode([*plans]), count + len(plans)
            if error := native_library().ort_triton_grant(number, listing, len(listing)):
                raise RuntimeError(error.decode())
    _log.info(
        "made %d better plans in the background, in %.2f s", count, time.perf_counter() - begun
    )
    return count


def _fulfilled(wish: _Wish) -> tuple[int, list[bytes], dict[str, Binary]]:
    """With the kernels that were read or compiled for it, since the cache need not keep them."""
    known, message = set(compiler.binaries), wire.Reader(wish.signatures)
    signatures = iter(lambda: tuple(message.words()) if message else None, None)
    wanted = itertools.takewhile(lambda _: not _exiting.is_set(), signatures)
    plans = best_plans(wish.node, wanted, wish.device)
    return (
        wish.number,
        plans,
        {key: compiler.binaries[key] for key in compiler.binaries.keys() - known},
    )
