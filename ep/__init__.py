"""The custom-op library and its Python side: compiling, tuning, caching and launching."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .devices import Mode, execution_mode
from .library import get_library_path, launch_count
from .runtime import preload_cuda_libraries

if TYPE_CHECKING:
    from .tuning import NodeProfile, profile, record_nodes, tune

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
    return getattr(importlib.import_module(".tuning", __name__), name)
