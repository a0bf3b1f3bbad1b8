"""A CUDA stream whose work can be captured as a graph, inspected and replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NewType

import numpy as np

from .context import Context

Graph = NewType("Graph", object)

_SELF_CONTAINED = {
    f"CU_GRAPH_NODE_TYPE_{kind}" for kind in ("KERNEL", "MEMSET", "EMPTY", "MEM_ALLOC", "MEM_FREE")
}


class NotReplayable(Exception):
    """The captured work depends on the host. The message says how."""


class Stream(Context):
    """Use its methods inside `with stream.current()`, from one thread at a time."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.address = self.capacity = 0
        """Of the GPU memory that the stream owns."""
        self._graphs: list[Graph] = []
        with self.current():
            flags = self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.handle = self.call("cuStreamCreate", flags.value)

    def close(self) -> None:
        # After a fault every call fails, and the fault has been reported already.
        with contextlib.suppress(RuntimeError), self.current():
            self.destroy_graphs()
            self.reserve(0)
            self.call("cuStreamDestroy", self.handle)

    def reserve(self, size: int) -> None:
        """Replace the stream's memory."""
        old, self.address, self.capacity = self.address, 0, 0
        if old:
            self.call("cuMemFree", old)
        if size:
            self.address, self.capacity = int(self.call("cuMemAlloc", size)), size

    def fill(self, byte: int, size: int) -> None:
        self.call("cuMemsetD8Async", self.address, byte, size, self.handle)

    def upload(self, address: int, array: np.ndarray) -> None:
        self.call("cuMemcpyHtoDAsync", address, array.data, array.nbytes, self.handle)

    def download(self, address: int, array: np.ndarray) -> None:
        # The array itself would be taken for an address if it held one integer.
        self.call("cuMemcpyDtoHAsync", array.data, address, array.nbytes, self.handle)

    def launch(self, graph: Graph) -> None:
        self.call("cuGraphLaunch", graph, self.handle)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """What `enqueue` puts on the stream, none of which has run. Lasts to `destroy_graphs`."""
        # This mode forbids nothing to other threads, and lets ORT's arena grow.
        mode, recorded = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED, None
        try:
            try:
                self.call("cuStreamBeginCapture", self.handle, mode)
                enqueue()
            except BaseException:
                _, recorded = self.driver.cuStreamEndCapture(self.handle)
                raise
            recorded = self.call("cuStreamEndCapture", self.handle)
            _, count = self.call("cuGraphGetNodes", recorded)
            for node in self.call("cuGraphGetNodes", recorded, count)[0]:
                self._check_replayable(node)
            graph = self.call("cuGraphInstantiate", recorded, 0)
        finally:
            if recorded is not None:
                self.driver.cuGraphDestroy(recorded)
        self._graphs.append(graph)
        return graph

    def destroy_graphs(self) -> None:
        while self._graphs:
            self.call("cuGraphExecDestroy", self._graphs.pop())

    def _check_replayable(self, node: Any) -> None:
        kind = self.call("cuGraphNodeGetType", node).name
        if kind == "CU_GRAPH_NODE_TYPE_MEMCPY":
            copy = self.call("cuGraphMemcpyNodeGetParams", node)
            target = self._memory_type(copy.dstMemoryType, copy.dstHost, copy.dstDevice)
            if target != self.driver.CUmemorytype.CU_MEMORYTYPE_DEVICE:
                raise NotReplayable("a node hands its result to the CPU")
            # ORT's kernels keep the pinned buffers that a capture reads. All others are reused.
            if not self._memory_type(copy.srcMemoryType, copy.srcHost, copy.srcDevice):
                raise NotReplayable("a node takes data from the CPU, which is gone by the next run")
        elif kind not in _SELF_CONTAINED:
            raise NotReplayable("a node waits for, or calls, something outside its stream")

    def _memory_type(self, declared: int, host: int, device: Any) -> int:
        """Of one end of a copy. Zero for ordinary host memory, which the driver does not know."""
        address = host if declared == self.driver.CUmemorytype.CU_MEMORYTYPE_HOST else device
        attribute = self.driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        error, kind = self.driver.cuPointerGetAttribute(attribute, address)
        return 0 if error else kind
