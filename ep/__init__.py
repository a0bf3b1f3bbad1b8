"""The custom-op library and its Python side: compiling, tuning, caching and launching.

The library (native/) asks through `library`, and `bridge` answers. A node (`nodes`) is planned
(`planning`, `choices`), its launches become kernels (`binding`, `variants`, `compiler`), and the
plan goes back as a message (`executable`). `bundle` saves those messages, and `direct` launches
them without ONNX Runtime, for `eager` and `tuning`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .cuda.devices import Mode, execution_mode
from .cuda.runtime import preload_cuda_libraries
from .host.library import get_library_path, launch_count

if TYPE_CHECKING:
    from .tuning.tuner import NodeProfile, profile, record_nodes, tune

__all__ = [
    "Mode",
    "NodeProfile",
    "execution_mode",
    "get_library_path",
    "launch_count",
    "preload_cuda_libraries",
    "profile",
    "record_nodes",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Tuning imports torch and Triton, which take seconds, so it loads on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".tuning.tuner", __name__), name)
