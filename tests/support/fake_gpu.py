"""Stands in for the CUDA driver, so that the management of graphs can be tested on a CPU.

Its GPU memory is host memory, and launching a graph repeats the bound run that was captured.
"""

import ctypes
import itertools

import onnxruntime as ort

from ort_triton.ep import Mode
from ort_triton.ep.cuda import devices
from ort_triton.ep.graphs import replay
from ort_triton.session import providers
from ort_triton.session.engine import Engine

HOST, DEVICE = 1, 2
KERNEL, COPY, HOST_CALL = 0, 1, 3
PAGEABLE_ADDRESS, PINNED_ADDRESS, DEVICE_ADDRESS = 16, 32, 48


class FakeDriver:
    def __init__(self):
        self.nodes = [(KERNEL,)]
        """What each capture holds: a node's kind and, for a copy, its source and its target."""
        self.spoiled_captures = 0
        self.graphs, self.memory, self.streams = {}, {}, set()
        self.recording = None
        self._handles = itertools.count(1)

    def __getattr__(self, name):
        assert name in {
            *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuDevicePrimaryCtxRetain"),
            *("cuStreamSynchronize", "cuGraphDestroy", "cuGetErrorString"),
        }
        return lambda *arguments: 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 1

    def cuDeviceGetAttribute(self, value, attribute, ordinal):
        value._obj.value = {75: 9, 76: 0}[attribute]

    def cuStreamCreate(self, stream, flags):
        stream._obj.value = next(self._handles)
        self.streams.add(stream._obj.value)

    def cuStreamDestroy_v2(self, stream):
        self.streams.remove(stream.value)

    def cuMemAlloc_v2(self, address, size):
        block = ctypes.create_string_buffer(size.value + 255)
        address._obj.value = ctypes.addressof(block) + -ctypes.addressof(block) % 256
        self.memory[address._obj.value] = block

    def cuMemFree_v2(self, address):
        del self.memory[address.value]

    def cuMemsetD8Async(self, address, byte, size, stream):
        ctypes.memset(address.value, byte, size.value)

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        ctypes.memmove(target.value, source.value, size.value)

    cuMemcpyDtoHAsync_v2 = cuMemcpyHtoDAsync_v2

    def cuStreamBeginCapture_v2(self, stream, mode):
        assert self.recording is None
        self.recording = []

    def cuStreamEndCapture(self, stream, graph):
        self._recorded, self.recording = self.recording, None
        if self.spoiled_captures:
            self.spoiled_captures -= 1
            return 901
        graph._obj.value = next(self._handles)

    def cuGraphGetNodes(self, graph, nodes, count):
        count._obj.value = len(self.nodes)
        if nodes:
            nodes[:] = range(1, len(self.nodes) + 1)

    def cuGraphNodeGetType(self, node, kind):
        kind._obj.value = self.nodes[node.value - 1][0]

    def cuGraphMemcpyNodeGetParams(self, node, copy):
        _, *addresses = self.nodes[node.value - 1]
        for end, address in zip((copy._obj.source, copy._obj.target), addresses, strict=True):
            end.kind = DEVICE if address == DEVICE_ADDRESS else HOST
            setattr(end, "device" if end.kind == DEVICE else "host", address)

    def cuPointerGetAttribute(self, kind, attribute, address):
        if address.value == PAGEABLE_ADDRESS:
            return 1
        kind._obj.value = {PINNED_ADDRESS: HOST, DEVICE_ADDRESS: DEVICE}[address.value]

    def cuGraphInstantiateWithFlags(self, graph, recorded, flags):
        graph._obj.value = recorded.value
        self.graphs[recorded.value] = self._recorded

    def cuGraphLaunch(self, graph, stream):
        for run in self.graphs[graph.value]:
            run()

    def cuGraphExecDestroy(self, graph):
        del self.graphs[graph.value]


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
    monkeypatch.setattr(devices, "_loaded_driver", lambda: driver)
    monkeypatch.setattr(replay, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(providers, "execution_mode", lambda: Mode.CUDA)
    return driver
