"""Host memory that kernels write directly, so that reading it takes no copy."""

from __future__ import annotations

import mmap
import weakref

import numpy as np

from .context import Context


class MappedPage:
    array: np.ndarray
    """Its bytes, for the host."""
    address: int
    """The same, for the GPU."""

    def __init__(self, ordinal: int) -> None:
        self.array = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
        context = Context(ordinal)
        flags = context.driver.CU_MEMHOSTREGISTER_PORTABLE
        flags |= context.driver.CU_MEMHOSTREGISTER_DEVICEMAP
        with context.current():
            context.call("cuMemHostRegister", self.array.data, self.array.size, flags)
            self.address = int(context.call("cuMemHostGetDevicePointer", self.array.data, 0))
        weakref.finalize(self, _unregister, context, self.array).atexit = False


def _unregister(context: Context, array: np.ndarray) -> None:
    with context.current():
        context.call("cuMemHostUnregister", array.data)
