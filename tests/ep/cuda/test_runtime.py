import onnxruntime as ort
import pytest

from ort_triton.ep.cuda import runtime

from support.sessions import run_python


def test_the_libraries_load_without_torch_and_are_those_that_torch_then_uses():
    if not runtime._nvrtc_builtins(ort):
        pytest.skip("ONNX Runtime and torch do not share NVIDIA's wheels")
    script = """import ctypes, pathlib, sys
import onnxruntime
from ort_triton.ep.cuda import runtime

runtime.execution_mode = lambda: runtime.Mode.CUDA
runtime.preload_cuda_libraries()
assert "torch" not in sys.modules
nvrtc, program = ctypes.CDLL(f"libnvrtc.so.{onnxruntime.cuda_version[:2]}"), ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void f() {}", b"f.cu", 0, None, None)
assert nvrtc.nvrtcCompileProgram(program, 0, None) == 0

import torch

mapped = set(pathlib.Path("/proc/self/maps").read_text().split())
for name in ("/libcublas.so", "/libcudart.so", "/libcudnn.so"):
    assert sum(name in path for path in mapped) == 1"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
