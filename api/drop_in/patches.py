"""ONNX Runtime's classes, changed in place, so that every alias and subclass of them is too.

A session that we serve is still the program's own object. It has the attributes of our session,
and its `Takeover` answers the methods that run it. Any other session goes ONNX Runtime's way.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime as ort

from .installing import installed_options
from .notices import announce, reason_for

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TAKEOVER = "_ort_triton"
_OUR_PACKAGE = __name__.partition(".")[0]
_RUNS = "run", "run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector"

_stock = {
    name: getattr(ort.InferenceSession, name) for name in ("__init__", "set_providers", *_RUNS)
}
_stock_binding = ort.IOBinding.__init__


def apply() -> None:
    patches: dict[str, Callable[..., Any]] = {"__init__": _init, "set_providers": _set_providers}
    for name, patch in (patches | {name: _forwarded(name) for name in _RUNS}).items():
        setattr(ort.InferenceSession, name, functools.wraps(_stock[name])(patch))
    ort.IOBinding.__init__ = functools.wraps(_stock_binding)(_init_binding)


def _init(
    self: ort.InferenceSession,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **kwargs: Any,
) -> None:
    def as_stock(*choice: Any) -> None:
        _stock["__init__"](self, path_or_bytes, sess_options, *choice, **kwargs)

    _open(self, as_stock, path_or_bytes, sess_options, (providers, provider_options), kwargs)


def _set_providers(
    self: ort.InferenceSession, providers: Any = None, provider_options: Any = None
) -> None:
    as_stock = functools.partial(_stock["set_providers"], self)
    model, options = self._model_path or self._model_bytes, self._sess_options_initial
    keywords = {
        "enable_fallback": self._enable_fallback,
        "read_config_from_model": self._read_config_from_model,
    }
    _open(self, as_stock, model, options, (providers, provider_options), keywords)


def _open(
    session: ort.InferenceSession,
    as_stock: Callable[..., None],
    model: Any,
    options: Any,
    choice: tuple[Any, Any],
    keywords: dict[str, Any],
) -> None:
    """`choice` is the providers and their options, which `as_stock` takes."""
    if earlier := vars(session).pop(_TAKEOVER, None):
        earlier.leave(session)
    is_model = isinstance(model, str | bytes | os.PathLike)
    if not is_model or _is_called_by_us() or not _asks_for_cuda(options, choice[0]):
        return as_stock(*choice)
    for_stock = choice
    try:
        from . import takeover

        for_stock = takeover.within_reach(choice)
        served = takeover.Takeover(model, options, choice, keywords, installed_options())
    except Exception as failure:
        reason = reason_for(failure)
    else:
        served.lend_attributes(session)
        vars(session)[_TAKEOVER] = served
        return announce(model, served.summary())
    as_stock(*for_stock)  # If this fails too, the program gets the error that it knows.
    if not hasattr(session, "report"):
        vars(session)["report"] = None
    announce(model, f"left to ONNX Runtime: {reason}")


def _is_called_by_us() -> bool:
    """Our own sessions are ONNX Runtime's underneath, and open others to look at a model."""
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name != __name__ and str(name).startswith(f"{_OUR_PACKAGE}.") for name in callers)


def _asks_for_cuda(options: Any, providers: Any) -> bool:
    """Before the CPU, which takes all that is left when its turn comes."""
    if not providers and isinstance(options, ort.SessionOptions) and options.has_providers():
        with contextlib.suppress(Exception):
            from ..session.session_options import providers_in

            providers = list(providers_in(options))
    if not isinstance(providers, Sequence):
        return False
    names = (each[0] if each and isinstance(each, tuple) else each for each in providers)
    return _CUDA in itertools.takewhile(lambda name: name != _CPU, names)


def _forwarded(name: str) -> Callable[..., Any]:
    stock = _stock[name]

    def method(self: ort.InferenceSession, *args: Any, **kwargs: Any) -> Any:
        if (served := self.__dict__.get(_TAKEOVER)) is None:
            return stock(self, *args, **kwargs)
        try:
            return getattr(served, name)(*args, **kwargs)
        finally:
            served.lend_attributes(self)

    return method


def _init_binding(self: ort.IOBinding, session: ort.InferenceSession) -> None:
    _stock_binding(self, session)
    if served := vars(session).get(_TAKEOVER):
        served.adopt_binding(self)
