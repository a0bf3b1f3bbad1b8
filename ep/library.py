"""Loads the custom-op library and connects it to Python."""

from __future__ import annotations

import ctypes
import functools
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from . import wire
from .devices import Mode, execution_mode

_PATH = Path(__file__).with_name("libort_triton.so")
_ANSWERED, _FAILED, _INTERRUPTED = range(3)
_Callback = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)

_PROTOTYPES = {
    "attach": (None, _Callback),
    "reply": (None, c_void_p, c_int, c_char_p, c_size_t),
    "describe_session": (c_void_p, c_void_p, POINTER(c_size_t)),
    "load": (c_char_p, c_char_p, c_size_t, c_size_t, c_int, POINTER(c_void_p)),
    "launch": (c_char_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "unload": (None, c_void_p),
    "launch_count": (c_int64,),
}


def get_library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`.

    With no CUDA driver the library registers nothing, so the nodes' standard ONNX bodies run.
    """
    native_library()
    return str(_PATH)


def launch_count() -> int:
    """How many kernels this process has launched. Replays of a CUDA graph are not seen."""
    interpreter = sys.modules.get(f"{__package__}.interpreter")
    return native_library().ort_triton_launch_count() + getattr(interpreter, "launch_count", 0)


@functools.cache
def native_library() -> ctypes.CDLL:
    if not _PATH.exists():
        raise RuntimeError(f"{_PATH} is missing: reinstall ort-triton with pip, which builds it")
    library = ctypes.CDLL(str(_PATH))
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(library, f"ort_triton_{name}")
        function.restype, function.argtypes = result, parameters
    library.ort_triton_attach(_callback)
    return library


@_Callback
def _callback(question: int, details: int, size: int, reply: int) -> None:
    # ctypes would print an exception and carry on, so each one is turned into a reply.
    try:
        outcome, message = _ANSWERED, _answer(question, ctypes.string_at(details, size))
    except KeyboardInterrupt:
        outcome, message = _INTERRUPTED, b"interrupted"
    except BaseException as error:
        outcome, message = _FAILED, _describe(error).encode(errors="replace")
    native_library().ort_triton_reply(reply, outcome, message, len(message))


def _answer(question: int, details: bytes) -> bytes:
    if execution_mode() is Mode.BODIES:
        return wire.encode([])  # No ops, and so no further questions.
    from . import bridge  # This imports Triton.

    return bridge.answer(question, details)


def _describe(error: BaseException) -> str:
    """The message of a deliberate error. For a bug in a planner, also its type and place."""
    if isinstance(error, ValueError | RuntimeError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(str(_PATH.parents[1]))]
    frame = (outside or frames)[-1]
    return f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"
