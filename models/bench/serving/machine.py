"""What a worker takes from its machine, by the kernel's and the driver's account, not ours."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....ep.cuda.context import Context
from ...sessions import default_device
from ...workers.turns import Need, wait_for

MIB = 2**20

_IDLE_SECONDS = 0.3
_MMAP_THRESHOLD = -3
_PROBE_BYTES = MIB // 4

_sessions: list[object] = []


def take_machine() -> None:
    """Threads that a session has started get every core too, as they would in a server."""
    wait_for(Need.WHOLE_MACHINE)
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), os.sched_getaffinity(0))


def keep_until_weighed(session: object) -> None:
    """The parent reads a worker's GPU memory after its work has returned."""
    _sessions.append(session)


def outlast_background(
    serve: Callable[[], Any], most_seconds: float, pause: float = _IDLE_SECONDS
) -> bool:
    """Go on serving until the processes that this one has started are idle, if they get so.

    The pause between requests leaves them the cores.
    """
    deadline, before = time.perf_counter() + most_seconds, _descendants()
    while before:
        if (start := time.perf_counter()) > deadline:
            return False
        while time.perf_counter() < start + _IDLE_SECONDS:
            serve()
            time.sleep(pause)
        if (now := _descendants()) == before and all(state != "R" for state, _ in now.values()):
            break
        before = now
    return True


def _descendants() -> dict[int, tuple[str, int]]:
    """The state and the CPU time of each process below this one."""
    children: dict[int, list[int]] = {}
    activity = {}
    for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):  # It may have ended.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
            children.setdefault(int(fields[1]), []).append(pid)
            activity[pid] = fields[0], sum(map(int, fields[11:15]))
    family = [os.getpid()]
    for pid in family:
        family += children.get(pid, [])
    return {pid: activity[pid] for pid in family[1:]}


def process_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def return_large_blocks() -> None:
    """Or malloc would keep up to 64 MiB of them for each thread, as it happens to find room."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, MIB)


def host_bytes() -> int:
    """Resident memory, without what malloc merely keeps for later."""
    ctypes.CDLL(None).malloc_trim(0)
    return process_bytes("VmRSS")


def gpu_bytes() -> int:
    """Of the whole card."""
    if default_device() != "cuda":
        return 0
    with (context := Context(0)).current():
        free, total = context.call("cuMemGetInfo")
    return total - free


def pinned_bytes() -> int:
    """The driver is asked about every quarter of a MiB that this process can write."""
    if default_device() != "cuda":
        return 0
    context, total = Context(0), 0
    driver = context.driver
    kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    with context.current():
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, permissions, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            for address in range(start, end, _PROBE_BYTES) if "w" in permissions else ():
                error, memory = driver.cuPointerGetAttribute(kind, address)
                if not error and memory == driver.CUmemorytype.CU_MEMORYTYPE_HOST:
                    total += min(_PROBE_BYTES, end - address)
    return total
