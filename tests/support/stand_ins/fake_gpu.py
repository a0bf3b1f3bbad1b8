"""Stands in for the CUDA driver, so that the management of graphs can be tested on a CPU.

Its GPU memory is host memory, and launching a graph repeats the bound run that was captured.
"""

import ctypes
import itertools

import numpy as np
import onnxruntime as ort
from cuda.bindings import driver as real

from ort_triton.ep import Mode
from ort_triton.ep.cuda import context
from ort_triton.ep.graphs import replay
from ort_triton.session import providers
from ort_triton.session.engine import Engine

HOST, DEVICE = map(real.CUmemorytype, (1, 2))
KERNEL, COPY, HOST_CALL = map(real.CUgraphNodeType, (0, 1, 3))
PAGEABLE_ADDRESS, PINNED_ADDRESS, DEVICE_ADDRESS = 16, 32, 48


class FakeDriver:
    """Like cuda.bindings.driver, whose functions return an error code and then their results."""

    def __init__(self):
        self.nodes = [(KERNEL,)]
        """What each capture holds: a node's kind and, for a copy, its source and its target."""
        self.spoiled_captures = 0
        self.graphs, self.memory, self.streams = {}, {}, set()
        self.recording = None
        self._handles = itertools.count(1)

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(real, name)
        assert name in {
            *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuDevicePrimaryCtxRetain"),
            *("cuStreamSynchronize", "cuGraphDestroy", "cuGetErrorString"),
        }
        return lambda *arguments: (0, None)

    def cuStreamCreate(self, flags):
        self.streams.add(stream := next(self._handles))
        return 0, stream

    def cuStreamDestroy(self, stream):
        self.streams.remove(stream)
        return (0,)

    def cuMemAlloc(self, size):
        block = ctypes.create_string_buffer(size + 255)
        address = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.memory[address] = block
        return 0, address

    def cuMemFree(self, address):
        del self.memory[address]
        return (0,)

    def cuMemsetD8Async(self, address, byte, size, stream):
        ctypes.memset(address, byte, size)
        return (0,)

    def cuMemcpyHtoDAsync(self, address, data, size, stream):
        ctypes.memmove(address, np.asarray(data).ctypes.data, size)
        return (0,)

    def cuMemcpyDtoHAsync(self, data, address, size, stream):
        ctypes.memmove(np.asarray(data).ctypes.data, address, size)
        return (0,)

    def cuStreamBeginCapture(self, stream, mode):
        assert self.recording is None
        self.recording = []
        return (0,)

    def cuStreamEndCapture(self, stream):
        recorded, self.recording = self.recording, None
        if self.spoiled_captures:
            self.spoiled_captures -= 1
            return 901, None
        return 0, recorded

    def cuGraphGetNodes(self, graph, count=0):
        return 0, self.nodes[:count], len(self.nodes)

    def cuGraphNodeGetType(self, node):
        return 0, node[0]

    def cuGraphMemcpyNodeGetParams(self, node):
        copy = real.CUDA_MEMCPY3D()
        for end, address in zip(("src", "dst"), node[1:], strict=True):
            kind, field = (DEVICE, "Device") if address == DEVICE_ADDRESS else (HOST, "Host")
            setattr(copy, f"{end}MemoryType", kind)
            setattr(copy, end + field, address)
        return 0, copy

    def cuPointerGetAttribute(self, attribute, address):
        if int(address) == PAGEABLE_ADDRESS:
            return 1, None
        return 0, {PINNED_ADDRESS: HOST, DEVICE_ADDRESS: DEVICE}[int(address)].value

    def cuGraphInstantiate(self, recorded, flags):
        self.graphs[graph := next(self._handles)] = recorded
        return 0, graph

    def cuGraphLaunch(self, graph, stream):
        for run in self.graphs[graph]:
            run()
        return (0,)

    def cuGraphExecDestroy(self, graph):
        del self.graphs[graph]
        return (0,)


def install(monkeypatch):
    """Sessions take the CPU provider for the CUDA one, and run standard nodes on it."""
    driver, create = FakeDriver(), ort.InferenceSession.__init__

    def create_on_cpu(session, source, *arguments, **keywords):
        create(session, source, ort.SessionOptions(), ["CPUExecutionProvider"], **keywords)
        session._providers = ["CUDAExecutionProvider"]
        session._input_meminfos = [
            ort.OrtMemoryInfo(
                "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType(0)
            )
            for _ in session.get_inputs()
        ]

    def record(session, binding, options):
        native = session._sess
        driver.recording.append(lambda: native.run_with_iobinding(binding._iobinding, options))

    def either(session, *arguments, **keywords):
        ours = isinstance(session, Engine)
        (create_on_cpu if ours else create)(session, *arguments, **keywords)

    monkeypatch.setattr(ort.InferenceSession, "__init__", either)
    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", record)
    monkeypatch.setattr(context, "_driver", lambda: driver)
    monkeypatch.setattr(providers, "gpu_count", lambda: 1)
    monkeypatch.setattr(providers, "why_too_old", lambda ordinal: None)
    monkeypatch.setattr(replay, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(providers, "execution_mode", lambda: Mode.CUDA)
    return driver
