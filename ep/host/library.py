"""Loads the custom-op library, and declares its functions."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

PATH = Path(__file__).parents[1] / "libort_triton.so"
Callback = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)

_PROTOTYPES = {
    "attach": (None, Callback),
    "reply": (None, c_void_p, c_int, c_char_p, c_size_t),
    "describe_session": (c_void_p, c_void_p, POINTER(c_size_t)),
    "fit": (c_int, c_char_p, c_size_t, POINTER(c_int64), c_size_t),
    "await_wishes": (c_void_p, POINTER(c_size_t)),
    "grant": (c_char_p, c_size_t, c_char_p, c_size_t),
    "renew_wishes": (None,),
    "end_wishes": (None,),
    "warm_up": (None, c_int),
    "observe": (None, c_int),
    "load": (c_char_p, c_char_p, c_size_t, c_size_t, c_int, POINTER(c_void_p)),
    "launch": (c_char_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "unload": (None, c_void_p),
    "launch_count": (c_int64,),
    "open_lane": (c_char_p, c_int, POINTER(c_void_p), POINTER(c_void_p)),
    "close_lane": (None, c_void_p),
    "reserve": (c_void_p, c_void_p, c_size_t),
    "copy": (c_char_p, c_void_p, c_int, c_char_p, c_size_t, c_size_t, c_size_t),
    "take_pinned": (c_void_p, c_void_p, c_size_t, c_size_t),
    "give_back_pinned": (None, c_void_p),
    "trim_pinned": (None,),
    "pinned_bytes": (c_size_t,),
    "create_replays": (c_void_p, c_size_t),
    "release_replays": (None, c_void_p),
    "choose_replays": (None, c_void_p),
    "graph_count": (c_size_t, c_void_p),
    "replay_count": (c_int64, c_void_p),
    "graph_failure": (c_char_p, c_void_p),
}


def launch_count() -> int:
    """How many kernels this process has launched, also in the library's own CUDA graphs."""
    interpreter = sys.modules.get(f"{__package__}.interpreter")
    return native_library().ort_triton_launch_count() + getattr(interpreter, "launch_count", 0)


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """This thread's runs wait for the best plans, and their nodes then take no better ones."""
    native_library().ort_triton_warm_up(True)
    try:
        yield
    finally:
        native_library().ort_triton_warm_up(False)


@functools.cache
def native_library() -> ctypes.CDLL:
    if not PATH.exists():
        raise RuntimeError(f"{PATH} is missing: reinstall ort-triton with pip, which builds it")
    library = ctypes.CDLL(str(PATH))
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(library, f"ort_triton_{name}")
        function.restype, function.argtypes = result, parameters
    return library
