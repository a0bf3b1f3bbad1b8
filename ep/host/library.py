"""Loads the custom-op library and connects it to Python."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import FrameType

from ..cuda.devices import Mode, execution_mode
from . import wire

_PATH = Path(__file__).parents[1] / "libort_triton.so"
_ANSWERED, _FAILED, _INTERRUPTED = range(3)
_Callback = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
_OUR_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = sys.stdlib_module_names | {"numpy", "onnx", "torch", "triton"}

_PROTOTYPES = {
    "attach": (None, _Callback),
    "reply": (None, c_void_p, c_int, c_char_p, c_size_t),
    "describe_session": (c_void_p, c_void_p, POINTER(c_size_t)),
    "load": (c_char_p, c_char_p, c_size_t, c_size_t, c_int, POINTER(c_void_p)),
    "launch": (c_char_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "unload": (None, c_void_p),
    "launch_count": (c_int64,),
}

Answerer = Callable[[int, bytes], bytes]
_stand_in: ContextVar[Answerer | None] = ContextVar("stand_in", default=None)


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


@contextlib.contextmanager
def asking(answerer: Answerer) -> Iterator[None]:
    """Have the library put the questions of this thread to `answerer`, and not to `bridge`."""
    token = _stand_in.set(answerer)
    try:
        yield
    finally:
        _stand_in.reset(token)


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
    if outcome == _INTERRUPTED and sys.getprofile() is None:
        sys.setprofile(_notice_interrupt)


def _notice_interrupt(frame: FrameType, event: str, argument: object) -> None:
    """Runs once as ORT returns, so that the Ctrl-C that the library resends replaces ORT's error.

    Python looks for signals only while it runs code, and the next code might print that error.
    """
    if frame.f_globals is not globals():
        sys.setprofile(None)


def _answer(question: int, details: bytes) -> bytes:
    if stand_in := _stand_in.get():
        return stand_in(question, details)
    if execution_mode() is Mode.BODIES:
        return wire.encode([])  # No ops, and so no further questions.
    from . import bridge  # This imports Triton.

    return bridge.answer(question, details)


def _describe(error: BaseException) -> str:
    """The message of a deliberate error. For a bug in a planner, also its type and place."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    by_raise = last and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if by_raise and isinstance(error, ValueError | RuntimeError) and str(error):
        return str(error)

    def blame(place: tuple[FrameType, int]) -> tuple[bool, bool]:
        package = place[0].f_globals.get("__name__", "").partition(".")[0]
        return package not in _LIBRARIES, package != _OUR_PACKAGE

    # The innermost line of the user's code or, failing that, of ours.
    frame, line = max(reversed([*traceback.walk_tb(error.__traceback__)]), key=blame)
    what = ": ".join(filter(None, [type(error).__name__, str(error)]))
    return f"{what} (at {frame.f_code.co_filename}:{line})"
