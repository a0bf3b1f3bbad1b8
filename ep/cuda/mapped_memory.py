"""Host memory that kernels write directly, so that reading it takes no copy."""

from __future__ import annotations

import ctypes
import mmap
import weakref

import numpy as np

from .streams import Context

_PORTABLE_AND_MAPPED = 3


class MappedPage:
    array: np.ndarray
    """Its bytes, for the host."""
    address: int
    """The same, for the GPU."""

    def __init__(self, ordinal: int) -> None:
        self.array = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
        context, host = Context(ordinal), ctypes.c_void_p(self.array.ctypes.data)
        size, address = ctypes.c_size_t(self.array.size), ctypes.c_uint64(self.array.ctypes.data)
        with context.current():
            context.call("cuMemHostRegister_v2", host, size, _PORTABLE_AND_MAPPED)
            context.call("cuMemHostGetDevicePointer_v2", ctypes.byref(address), host, 0)
        self.address = address.value
        weakref.finalize(self, _unregister, context, self.array).atexit = False


def _unregister(context: Context, array: np.ndarray) -> None:
    with context.current():
        context.call("cuMemHostUnregister", ctypes.c_void_p(array.ctypes.data))
