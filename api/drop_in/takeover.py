"""What answers for a program's session: ours and, after a run that only we fail, a stock one."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from ..ep import Mode, execution_mode
from ..ep.bridge.callback import resume_exit
from ..ep.cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from ..session.inference_session import ORT_KEYWORDS, InferenceSession
from ..session.original import Original
from ..session.providers import Placement
from ..session.session_options import config_entry
from .bindings import MovableBinding
from .notices import Declined, announce, reason_for
from .users_code import import_source

T = TypeVar("T")
Choice = tuple[Any, Any]
"""Providers, and their options."""

_LOGGERS = logging.getLogger(__name__.partition(".")[0])
_import_once = functools.cache(import_source)
_OUR_ATTRIBUTES = "report", "cuda_graphs"
_PROGRAMS_DOING = re.compile(
    r"Required inputs|\[ONNXRuntimeError\].* INVALID_ARGUMENT : (?!Non-zero)"
    r"|.*Exiting due to terminate flag"
)
"""Feeds that ONNX Runtime refuses before any node runs, and runs that the program cancels."""


def within_reach(choice: Choice) -> Choice:
    """With no GPU, ORT would come to the CPU by itself, but would print its failure to stdout."""
    return choice if execution_mode() is Mode.CUDA else ([CPU_PROVIDER], None)


class _Session(InferenceSession):
    def _explain(self, placement: Placement, why_not_rewritten: str | None = None) -> None:
        if why_not_rewritten:
            raise Declined(why_not_rewritten)


class Takeover:
    def __init__(
        self,
        model: str | bytes | os.PathLike,
        options: ort.SessionOptions | None,
        choice: Choice,
        keywords: Mapping[str, Any],
        our_options: Mapping[str, Any],
    ) -> None:
        if options and (
            options.optimized_model_filepath or config_entry(options, "ep.context_enable") == "1"
        ):
            raise Declined("the session saves its model, which would then hold our nodes")
        # A program that logs at INFO has not asked for a line about each of our plans.
        _LOGGERS.setLevel(_LOGGERS.level or logging.WARNING)
        our_options = dict(our_options)
        for source, folder in our_options.pop("imports", ()):
            _import_once(source, Path(folder))
        known = {name: keywords[name] for name in keywords.keys() & ORT_KEYWORDS}
        try:
            self._ours = _Session(model, options, choice[0], choice[1], **known, **our_options)
        except Exception:
            resume_exit()
            raise
        self._current: ort.InferenceSession = self._ours
        self._model, self._options, self._choice, self._keywords = model, options, choice, keywords
        self._precision = our_options.get("precision")
        self._original = Original(model, self._ours._engine.prepared.data_files)
        self._stock: ort.InferenceSession | None = None
        self._opening = threading.Lock()

    def summary(self) -> str:
        report, placement = self._ours.report, self._ours._opener.placement
        done = "already rewritten"
        if report:
            done = f"{report.nodes_before} nodes became {report.nodes_after}"
            done += f" ({report.fused.total()} fused)"
        in_precision = f", for {self._precision}" if self._precision else ""
        missing = (f"; there is no {name}" for name in placement.left_out if name != CUDA_PROVIDER)
        return f"{done}{in_precision}; running {placement.mode.value}{''.join(missing)}"

    def lend_attributes(self, session: ort.InferenceSession) -> None:
        """Those that ORT's other methods and libraries read. A run may have changed the engine."""
        current = self._current
        if session.__dict__.get("_sess") is current._sess:
            return
        engine = self._ours._engine if current is self._ours else current
        state = {name: getattr(current, name) for name in vars(engine) if name.startswith("_")}
        state |= {name: getattr(self._ours, name) for name in ("_model_path", "_model_bytes")}
        state |= {"_sess_options_initial": self._options}
        state |= {"_enable_fallback": int(self._keywords.get("enable_fallback", 1)) == 1}
        for name in _OUR_ATTRIBUTES:
            if not hasattr(type(session), name):  # A subclass may have its own use for the name.
                state[name] = getattr(current, name, None)
        vars(session).update(state)

    def leave(self, session: ort.InferenceSession) -> None:
        for name in _OUR_ATTRIBUTES:
            vars(session).pop(name, None)

    def adopt_binding(self, binding: ort.IOBinding) -> None:
        binding._iobinding = MovableBinding(self._current)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(lambda session: session.run(*args, **kwargs))

    def run_with_ort_values(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(lambda session: session.run_with_ort_values(*args, **kwargs))

    def run_with_ortvaluevector(self, *args: Any, **kwargs: Any) -> None:
        self._answer(lambda session: session.run_with_ortvaluevector(*args, **kwargs))

    def run_with_iobinding(
        self, iobinding: ort.IOBinding, run_options: ort.RunOptions | None = None
    ) -> None:
        if not isinstance(binding := iobinding._iobinding, MovableBinding):
            return self._current.run_with_iobinding(iobinding, run_options)
        self._answer(
            lambda session: session.run_with_iobinding(binding.on(session), run_options),
            is_repeatable=binding.keeps_its_inputs,
        )

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        # A session must not be freed by one of its own threads, as `finish` is.
        reference, feeds = weakref.ref(self), dict(input_feed)

        def finish(results: list[Any], _: Any, error: str) -> None:
            if error and (takeover := reference()):
                try:
                    results, error = takeover.run(output_names, feeds, run_options), ""
                except Exception as cause:
                    error = str(cause)
            callback(results, user_data, error)

        self._current.run_async(output_names, feeds, finish, user_data, run_options)

    def _answer(
        self,
        request: Callable[[ort.InferenceSession], T],
        is_repeatable: Callable[[], bool] = lambda: True,
    ) -> T:
        """A stock session tells whose fault an error is. If it fails too, we go on serving."""
        session = self._current
        try:
            return request(session)
        except Exception as failure:  # ORT's exceptions share no base class.
            resume_exit()
            is_in_doubt = session is self._ours and not _PROGRAMS_DOING.match(str(failure))
            if not (is_in_doubt and is_repeatable() and (stock := self._open_stock())):
                raise
            reason = reason_for(failure)
        result = request(stock)
        with self._opening:
            if self._current is not stock:
                self._current = stock
                announce(self._model, f"left to ONNX Runtime, since a run failed: {reason}")
        return result

    def _open_stock(self) -> ort.InferenceSession | None:
        with self._opening, contextlib.suppress(Exception):
            self._stock = self._stock or ort.InferenceSession(
                self._original.source(),
                self._options,
                *within_reach(self._choice),
                **self._keywords,
            )
        return self._stock
