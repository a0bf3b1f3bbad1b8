"""The CUDA libraries behind ONNX Runtime's provider, and how to load them."""

from __future__ import annotations

import functools
import importlib

from .devices import Mode, execution_mode

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
REPAIR_ONNXRUNTIME = (
    "Repair it with: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
)


@functools.cache
def preload_cuda_libraries() -> None:
    """Load the cuBLAS and cuDNN that pip installed, which ORT does not find by itself."""
    if execution_mode() is not Mode.CUDA:
        return
    import onnxruntime

    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise RuntimeError(
            "the installed onnxruntime has no CUDA provider, most likely because the CPU package "
            f"overwrote onnxruntime-gpu. {REPAIR_ONNXRUNTIME}"
        )
    # A CUDA build of torch brings those libraries and loads them, in versions that match.
    if not importlib.import_module("torch").version.cuda:
        onnxruntime.preload_dlls()
