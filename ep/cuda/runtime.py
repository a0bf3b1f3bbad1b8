"""The CUDA libraries behind ONNX Runtime's provider, and how to load them."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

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
    if "torch" not in sys.modules and (builtins := _nvrtc_builtins(onnxruntime)):
        onnxruntime.preload_dlls()  # Importing torch would take seconds.
        ctypes.CDLL(str(builtins))  # cuDNN compiles with NVRTC, which does not find this by itself.
    elif not importlib.import_module("torch").version.cuda:  # Or it has loaded its own.
        onnxruntime.preload_dlls()


def _nvrtc_builtins(onnxruntime: ModuleType) -> Path | None:
    """None unless ORT and torch share NVIDIA's wheels, so that ORT loads just what torch would."""
    site, torch = Path(onnxruntime.__path__[0]).parent, importlib.util.find_spec("torch")
    is_shared = torch and torch.origin and Path(torch.origin).parents[1] == site
    if not (is_shared and (site / "nvidia/cudnn/lib").is_dir()):
        return None
    major = onnxruntime.cuda_version.partition(".")[0]
    return next(site.glob(f"nvidia/*/lib/libnvrtc-builtins.so.{major}.*"), None)
