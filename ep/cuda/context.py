"""Calls of the CUDA driver, through cuda-bindings."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import weakref
from collections.abc import Iterator
from typing import Any


class Context:
    """A GPU's primary context, which ONNX Runtime uses too."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.driver = ordinal, _driver()
        self._context = self.call("cuDevicePrimaryCtxRetain", ordinal)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def call(self, name: str, *arguments: object) -> Any:
        """The function's result, or a list if it has not exactly one. Raises its error."""
        error, *results = getattr(self.driver, name)(*arguments)
        if error:
            cause = (self.driver.cuGetErrorString(error)[1] or b"unknown").decode()
            raise RuntimeError(f"{name} failed with CUDA error {int(error)}: {cause}")
        return results[0] if len(results) == 1 else results

    def map_page(self) -> tuple[mmap.mmap, int]:
        """Host memory that kernels write with no copy, and its address. It lasts as this does."""
        page, driver = mmap.mmap(-1, mmap.PAGESIZE), self.driver
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        with self.current():
            self.call("cuMemHostRegister", memoryview(page), len(page), flags)
            address = int(self.call("cuMemHostGetDevicePointer", memoryview(page), 0))
        weakref.finalize(self, Context(self.ordinal)._unmap, page).atexit = False
        return page, address

    def _unmap(self, page: mmap.mmap) -> None:
        with self.current():
            self.call("cuMemHostUnregister", memoryview(page))


def _driver() -> Any:
    """Importing it takes a tenth of a second, which a process with no GPU is spared."""
    driver = importlib.import_module("cuda.bindings.driver")
    driver.cuInit(0)  # If this fails, so does the next call.
    return driver
