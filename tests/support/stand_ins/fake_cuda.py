"""Run a test with ONNX Runtime's real CUDA provider, on GPUs that do not exist.

Placement, arenas, streams and copies are ONNX Runtime's own, and our kernels are compiled and
launched. No kernel does anything, so the values that come from a GPU mean nothing.

A test marked `fake_cuda` runs in a process of its own, where torch is a mock. The mark's arguments
are the GPUs' compute capabilities: by default there is one H100.
"""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import re
import subprocess
import sys
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint64
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

IS_ACTIVE = "ON_FAKE_CUDA" in os.environ

_MEMORIES = (None, "pinned", "device")
_HERE = Path(__file__).parent
_GRAPH_EVENTS = ("live", "instantiated", "replayed", "replaced")
_scratch = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Launch:
    """Of ONNX Runtime's own kernels only the mangled name is known."""

    kernel: str
    gpu: int
    stream: int
    arguments: tuple[int, ...]
    """A tensor map appears as the address of its tensor."""
    overlaps: bool
    code: int
    """It tells the variants of a kernel apart."""

    @property
    def is_ours(self):
        return bool(self.arguments)


@contextlib.contextmanager
def recorded_launches(on_wait=lambda stream: None, on_launch=lambda launch: None):
    """Gives a list that grows. `on_wait` is called in each thread that waits for a stream."""
    launches = []

    @CFUNCTYPE(None, c_char_p, c_int, c_uint64, POINTER(c_uint64), c_int, c_int, c_uint64)
    def launched(kernel, gpu, stream, words, count, overlaps, code):
        arguments = tuple(words[:count])
        launches.append(Launch(kernel.decode(), gpu, stream, arguments, bool(overlaps), code))
        on_launch(launches[-1])

    waiting = CFUNCTYPE(None, c_uint64)(on_wait)
    _library().fake_cuda_watch(launched, waiting)
    try:
        yield launches
    finally:
        _library().fake_cuda_watch(None, None)


def memory_at(address):
    """The kind of memory, "device" or "pinned". None if CUDA has none there."""
    return _MEMORIES[_library().fake_cuda_memory_at(c_uint64(address))]


def bytes_held(memory):
    return _count("fake_cuda_bytes_held", memory)


def bytes_copied(memory):
    """Between the GPU and this kind of host memory, by our library and not by ONNX Runtime."""
    return _count("fake_cuda_bytes_copied", memory)


@contextlib.contextmanager
def exhausted(memory):
    _library().fake_cuda_refuse(_MEMORIES.index(memory), True)
    try:
        yield
    finally:
        _library().fake_cuda_refuse(_MEMORIES.index(memory), False)


def allocate_pinned(size):
    address = c_uint64()
    _library().cudaMallocHost(ctypes.byref(address), c_size_t(size))
    return address.value


def graph_count(event):
    """How many graphs, executable or not, are "live", or how often another event has happened."""
    return _library().fake_cuda_graph_counter(_GRAPH_EVENTS.index(event))


@contextlib.contextmanager
def refusing_graphs(event):
    _library().fake_cuda_refuse_graphs(_GRAPH_EVENTS.index(event))
    try:
        yield
    finally:
        _library().fake_cuda_refuse_graphs(len(_GRAPH_EVENTS))


@contextlib.contextmanager
def capturing():
    """Every stream says that it is being captured."""
    _library().fake_cuda_pretend_to_capture(True)
    try:
        yield
    finally:
        _library().fake_cuda_pretend_to_capture(False)


def run_apart(item, capabilities):
    """Run one of pytest's items in a new process that has these GPUs."""
    path = filter(None, [_build(), os.environ.get("LD_LIBRARY_PATH")])
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name} | {
        "LD_LIBRARY_PATH": os.pathsep.join(path),
        "MOCK_CAPABILITY": " ".join(map(str, capabilities or [90])),
        "ON_FAKE_CUDA": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TRITON_INTERPRET": "0",
    }
    with tempfile.TemporaryDirectory() as folder:
        options = ["-q", "-p", "no:cacheprovider", "--basetemp", folder]
        command = [sys.executable, "-P", __file__, *options, item.nodeid]
        result = subprocess.run(
            command, cwd=item.config.rootpath, env=environment, capture_output=True, timeout=600
        )
    output = (result.stdout + result.stderr).decode(errors="replace")
    if result.returncode or "1 passed" not in output:
        pytest.fail(f"exit status {result.returncode}\n{output}", pytrace=False)


def _library():
    assert IS_ACTIVE, "mark the test with pytest.mark.fake_cuda"
    return ctypes.CDLL("libcuda.so.1")


def _count(name, memory):
    return CFUNCTYPE(c_size_t, c_int)((name, _library()))(_MEMORIES.index(memory))


def _installed(package, file):
    folders = getattr(importlib.util.find_spec(package), "submodule_search_locations", [])
    found = [path for folder in folders if (path := Path(folder, file)).exists()]
    return found[0] if found else pytest.skip(f"the stand-in for CUDA needs {package}/{file}")


@functools.cache
def _build():
    """A folder in which one library goes by the name of each that the provider loads."""
    from ..bundles import build

    provider = _installed("onnxruntime", "capi/libonnxruntime_providers_cuda.so")
    dump = subprocess.check_output(
        ["readelf", "-W", "--dynamic", "--dyn-syms", provider], text=True
    )
    libraries = re.findall(r"\[(lib(?:cu|nv)\w+\.so[.\d]*)\]", dump)
    if "libcudart.so.13" not in libraries:
        pytest.skip("the stand-in is for CUDA 13, and ONNX Runtime was built for another version")
    functions = set(re.findall(r"UND ((?:__)?(?:cu|nv)\w+)", dump))
    with provider.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        # The provider looks these up by name.
        functions |= {name.decode() for name in re.findall(rb"(cudnn[A-Z]\w+)\0", content)}

    folder = Path(_scratch.name)
    idle = (f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in functions)
    (folder / "idle.cc").write_text("".join(idle))
    # NVIDIA's libraries give their symbols a version, which is the library's name.
    (folder / "versions").write_text("".join(f"{library} {{}};\n" for library in libraries))
    build(
        *("-shared", "-fPIC", _HERE / "fake_cuda.cc", folder / "idle.cc"),
        *("-I", _installed("nvidia", "cu13/include/driver_types.h").parent),
        *("-I", _installed("triton", "backends/nvidia/include/crt").parent),
        *(f"-Wl,--version-script={folder / 'versions'}", "-o", folder / "fake_cuda.so"),
    )
    for library in {*libraries, "libcuda.so.1", "libcudnn.so.9", "libcudnn.so"}:
        (folder / library).symlink_to("fake_cuda.so")
    return str(folder)


if __name__ == "__main__":
    # The real torch would load the real CUDA libraries.
    sys.modules["torch"] = mock.MagicMock(Tensor=type("Tensor", (), {}))
    sys.exit(pytest.main(sys.argv[1:]))
