"""The custom-op library (native/) and its Python side. Each folder imports only those above it:

cuda       the driver and the GPUs
compile    from a launch to a cubin, through the cache
host       the library's functions, the messages that cross, and the interpreter
planning   from a node to a plan that fits the GPU
bridge     the library's questions, and their answers
bundle     plans saved for a host with no Python
eager      ops on torch tensors, without ONNX Runtime
tuning     timing each planner's candidates
transfers  arrays to and from the GPU, through pinned memory
graphs     the counters of a session's CUDA graphs
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .bridge.callback import get_library_path
from .cuda.devices import Mode, execution_mode
from .cuda.runtime import preload_cuda_libraries
from .host.library import launch_count

if TYPE_CHECKING:
    from .bridge.answers import record_nodes
    from .tuning.profiles import profile
    from .tuning.tuner import tune

__all__ = [
    "Mode",
    "execution_mode",
    "get_library_path",
    "launch_count",
    "preload_cuda_libraries",
    "profile",
    "record_nodes",
    "tune",
]

_HOMES = {"profile": ".tuning.profiles", "record_nodes": ".bridge.answers", "tune": ".tuning.tuner"}


def __getattr__(name: str) -> Any:
    """These import torch or Triton, which take seconds, so they load on first use."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
