"""What this process can run kernels on.

Every process asks this, with or without a GPU, so these few queries do without cuda-bindings.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os

from ...ops.planning.plan import Device

INTERPRETER = -1
"""The ordinal that stands for Triton's interpreter."""

_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY = 16, 75, 76, 97
_OLDEST_CAPABILITY = 80


class Mode(enum.Enum):
    CUDA = "Triton kernels on the GPU"
    INTERPRETER = "Triton kernels in Triton's interpreter, on the CPU"
    BODIES = "the nodes' standard ONNX bodies, on the CPU"


def execution_mode() -> Mode:
    """What runs custom nodes in this process."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return Mode.INTERPRETER
    return Mode.CUDA if _loaded_driver() else Mode.BODIES


@functools.cache
def device_at(ordinal: int, tf32: bool) -> Device:
    if ordinal == INTERPRETER:
        # Few multiprocessors, so that small tensors take the paths that large ones do on a GPU.
        return Device("interpreter", 0, 4, 227 * 1024, tf32, ordinal)
    if reason := why_too_old(ordinal):
        raise RuntimeError(reason)
    tf32 = tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    limits = _attribute(ordinal, _MULTIPROCESSORS), _attribute(ordinal, _SHARED_MEMORY)
    return Device(_name(ordinal), _capability(ordinal), *limits, tf32, ordinal)


def gpu_count() -> int:
    return _query("cuDeviceGetCount") if _loaded_driver() else 0


def driver_version() -> int:
    """Such as 12080, for CUDA 12.8."""
    return _query("cuDriverGetVersion")


def why_too_old(ordinal: int) -> str | None:
    """None if Triton supports this GPU."""
    if (capability := _capability(ordinal)) >= _OLDEST_CAPABILITY:
        return None
    return f"{_name(ordinal)} has compute capability {capability / 10}; Triton needs 8.0"


def _capability(ordinal: int) -> int:
    return 10 * _attribute(ordinal, _MAJOR) + _attribute(ordinal, _MINOR)


def _attribute(ordinal: int, number: int) -> int:
    return _query("cuDeviceGetAttribute", number, ordinal)


def _query(function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    if error := getattr(_driver(), function)(ctypes.byref(value), *arguments):
        raise RuntimeError(f"{function}{arguments} failed with CUDA error {error}")
    return value.value


def _name(ordinal: int) -> str:
    buffer = ctypes.create_string_buffer(256)
    _driver().cuDeviceGetName(buffer, len(buffer), ordinal)
    return buffer.value.decode()


def _driver() -> ctypes.CDLL:
    if library := _loaded_driver():
        return library
    raise RuntimeError("this needs an NVIDIA GPU, and no CUDA driver or device was found")


@functools.cache
def _loaded_driver() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None
