"""Connects the library to Python: takes its questions, and turns exceptions into replies."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType

from ..cuda.devices import Mode, execution_mode
from ..host import wire
from ..host.library import PATH, Callback, native_library

_ANSWERED, _FAILED, _INTERRUPTED = range(3)
_OUR_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = sys.stdlib_module_names | {"numpy", "onnx", "torch", "triton"}

Answerer = Callable[[int, bytes], bytes]
_stand_in: ContextVar[Answerer | None] = ContextVar("stand_in", default=None)
_refusals: ContextVar[list[str] | None] = ContextVar("refusals", default=None)
_exit: ContextVar[SystemExit | None] = ContextVar("exit", default=None)


def get_library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`.

    With no CUDA driver the library registers nothing, so the nodes' standard ONNX bodies run.
    """
    native_library().ort_triton_attach(_callback)
    return str(PATH)


@contextlib.contextmanager
def asking(answerer: Answerer) -> Iterator[None]:
    """Have the library put the questions of this thread to `answerer`, and not to `answers`."""
    token = _stand_in.set(answerer)
    try:
        yield
    finally:
        _stand_in.reset(token)


@contextlib.contextmanager
def refusals() -> Iterator[list[str]]:
    """Collects the `ValueError`s with which planners turn down this thread's runs."""
    token = _refusals.set(messages := list[str]())
    try:
        yield messages
    finally:
        _refusals.reset(token)


def resume_exit() -> None:
    """Raise the `SystemExit` that became an error of ORT's, as from a program's signal handler."""
    if wanted := _exit.get():
        _exit.set(None)
        raise wanted from None


@Callback
def _callback(question: int, details: int, size: int, reply: int) -> None:
    # ctypes would print an exception and carry on, so each one is turned into a reply.
    try:
        outcome, message = _ANSWERED, _answer(question, ctypes.string_at(details, size))
    except KeyboardInterrupt:
        outcome, message = _INTERRUPTED, b"interrupted"
    except BaseException as error:
        outcome, message = _FAILED, _describe(error).encode(errors="replace")
        messages = _refusals.get()
        if messages is not None and isinstance(error, ValueError) and _is_deliberate(error):
            messages.append(str(error))
        _exit.set(SystemExit(error.code) if isinstance(error, SystemExit) else None)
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
    from . import answers  # This imports Triton.

    return answers.answer(question, details)


def _is_deliberate(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    by_raise = last and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return bool(by_raise and isinstance(error, ValueError | RuntimeError) and str(error))


def _describe(error: BaseException) -> str:
    """The message of a deliberate error. For a bug in a planner, also its type and place."""
    if _is_deliberate(error):
        return str(error)

    def blame(place: tuple[FrameType, int]) -> tuple[bool, bool]:
        package = place[0].f_globals.get("__name__", "").partition(".")[0]
        return package not in _LIBRARIES, package != _OUR_PACKAGE

    # The innermost line of the user's code or, failing that, of ours.
    frame, line = max(reversed([*traceback.walk_tb(error.__traceback__)]), key=blame)
    what = ": ".join(filter(None, [type(error).__name__, str(error)]))
    return f"{what} (at {frame.f_code.co_filename}:{line})"
