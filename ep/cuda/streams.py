"""A CUDA stream whose work can be captured as a graph, inspected and replayed."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

from .devices import driver

Graph = c_void_p

_NON_BLOCKING = 1
_RELAXED = 2
"""The capture mode that forbids nothing to other threads, and lets ORT's arena grow."""
_KERNEL, _COPY, _FILL, _EMPTY, _ALLOCATE, _FREE = 0, 1, 2, 5, 10, 11
_MEMORY_TYPE = 2
_HOST, _DEVICE = 1, 2


class NotReplayable(Exception):
    """The captured work depends on the host. The message says how."""


class _End(ctypes.Structure):
    """The source or the target of the driver's CUDA_MEMCPY3D."""

    _fields_ = (
        ("origin", c_size_t * 4),
        ("kind", c_int),
        ("host", c_uint64),
        ("device", c_uint64),
        ("layout", c_size_t * 4),
    )


class _Copy(ctypes.Structure):
    _fields_ = (("source", _End), ("target", _End), ("extent", c_size_t * 3))


class Context:
    """A GPU's primary context, which ONNX Runtime uses too."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._driver, self._context = ordinal, driver(), c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), ordinal)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(error, byref(text))
            cause = (text.value or b"unknown").decode()
            raise RuntimeError(f"{name} failed with CUDA error {error}: {cause}")


class Stream(Context):
    """Use its methods inside `with stream.current()`, from one thread at a time."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.handle, self._memory = c_void_p(), c_uint64()
        self._graphs: list[Graph] = []
        self.capacity = 0
        with self.current():
            self.call("cuStreamCreate", byref(self.handle), _NON_BLOCKING)

    def close(self) -> None:
        # After a fault every call fails, and the fault has been reported already.
        with contextlib.suppress(RuntimeError), self.current():
            self.destroy_graphs()
            self.reserve(0)
            self.call("cuStreamDestroy_v2", self.handle)

    @property
    def address(self) -> int:
        """Of the `capacity` bytes of GPU memory that the stream owns."""
        return self._memory.value

    def reserve(self, size: int) -> None:
        """Replace the stream's memory."""
        old, self._memory, self.capacity = self._memory, c_uint64(), 0
        if old.value:
            self.call("cuMemFree_v2", old)
        if size:
            self.call("cuMemAlloc_v2", byref(self._memory), c_size_t(size))
            self.capacity = size

    def fill(self, byte: int, size: int) -> None:
        self.call("cuMemsetD8Async", self._memory, byte, c_size_t(size), self.handle)

    def upload(self, address: int, array: np.ndarray) -> None:
        source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, self.handle)

    def download(self, address: int, array: np.ndarray) -> None:
        target, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), size, self.handle)

    def launch(self, graph: Graph) -> None:
        self.call("cuGraphLaunch", graph, self.handle)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """What `enqueue` puts on the stream, none of which has run. Lasts to `destroy_graphs`."""
        recorded, graph = c_void_p(), Graph()
        try:
            try:
                self.call("cuStreamBeginCapture_v2", self.handle, _RELAXED)
                enqueue()
            except BaseException:
                self._driver.cuStreamEndCapture(self.handle, byref(recorded))
                raise
            self.call("cuStreamEndCapture", self.handle, byref(recorded))
            for node in self._nodes_of(recorded):
                self._check_replayable(node)
            self.call("cuGraphInstantiateWithFlags", byref(graph), recorded, c_uint64(0))
        finally:
            if recorded:
                self._driver.cuGraphDestroy(recorded)
        self._graphs.append(graph)
        return graph

    def destroy_graphs(self) -> None:
        while self._graphs:
            self.call("cuGraphExecDestroy", self._graphs.pop())

    def _nodes_of(self, graph: c_void_p) -> list[c_void_p]:
        count = c_size_t()
        self.call("cuGraphGetNodes", graph, None, byref(count))
        nodes = (c_void_p * count.value)()
        if nodes:
            self.call("cuGraphGetNodes", graph, nodes, byref(count))
        return [c_void_p(node) for node in nodes]

    def _check_replayable(self, node: c_void_p) -> None:
        kind = c_int()
        self.call("cuGraphNodeGetType", node, byref(kind))
        if kind.value == _COPY:
            copy = _Copy()
            self.call("cuGraphMemcpyNodeGetParams", node, byref(copy))
            if self._memory_type(copy.target) != _DEVICE:
                raise NotReplayable("a node hands its result to the CPU")
            # ORT's kernels keep the pinned buffers that a capture reads. All others are reused.
            if self._memory_type(copy.source) is None:
                raise NotReplayable("a node takes data from the CPU, which is gone by the next run")
        elif kind.value not in (_KERNEL, _FILL, _EMPTY, _ALLOCATE, _FREE):
            raise NotReplayable("a node waits for, or calls, something outside its stream")

    def _memory_type(self, end: _End) -> int | None:
        """None for memory that the driver does not know, which is ordinary host memory."""
        kind, address = c_int(), c_uint64(end.host if end.kind == _HOST else end.device)
        failed = self._driver.cuPointerGetAttribute(byref(kind), _MEMORY_TYPE, address)
        return None if failed else kind.value or None
