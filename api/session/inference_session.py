"""An ONNX Runtime session that rewrites its model and loads the library by itself."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnxruntime as ort

from ..ep.graphs.replays import CudaGraphs
from ..graph_rewrites import Report
from ..graph_rewrites.files.loading import ModelSource
from ..graph_rewrites.pipeline import conversion_for
from ..graph_rewrites.precision.peaks import Feeds
from ..graph_rewrites.report import printable
from . import alarms
from .alarms import Request, T
from .engine import Engine
from .opener import Opener
from .providers import Placement, Provider, place
from .recovery import Recovery

ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession(ort.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and how to rewrite the model.

    A model that is not yet rewritten is rewritten first. One that cannot be is served as it is,
    with a warning that says why. If a GPU is present but the CUDA provider does not load, this
    raises. With no GPU it warns, and the nodes' bodies run.

    With `precision="fp16"`, a run in which a value overflows is repeated in fp32, and the model is
    rewritten so that the value stays in fp32.

    Launches for shapes that recur are replayed as CUDA graphs, unless `cuda_graph` is False.
    """

    report: Report | None
    """What the rewrite did, or None if the model is served as it was given."""
    cuda_graphs: CudaGraphs | None = None
    """Has the number of `replays`, and as its length the number of graphs. None if they are off."""
    _engine: Engine
    _watches_for_overflow = True
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: str | None = None,
        initializers_as_constants: bool = False,
        sample_inputs: Feeds | Sequence[Feeds] = (),
        keep_fp32: str | Sequence[str] = (),
        cuda_graph: bool = True,
        **kwargs: Any,
    ) -> None:
        for name in sorted(kwargs.keys() - ORT_KEYWORDS):  # ORT would ignore it.
            raise TypeError(f"InferenceSession got an unexpected keyword argument {name!r}")
        if not isinstance(sess_options, ort.SessionOptions | None):
            raise TypeError(
                f"sess_options must be SessionOptions, not {type(sess_options).__name__}; "
                "providers come after it, or as providers=[...]"
            )
        if not isinstance(path_or_bytes, str | os.PathLike | bytes | onnx.ModelProto):
            raise TypeError(
                f"expected a path, bytes or a ModelProto, not {type(path_or_bytes).__name__}"
            )
        if fp16 := conversion_for(precision, sample_inputs, keep_fp32):
            fp16.wants_alarm = self._watches_for_overflow
        options = sess_options or ort.SessionOptions()
        self._opener = Opener(
            original=path_or_bytes,
            options=options,
            may_override=sess_options is not None,
            placement=place(options, providers, provider_options),
            keywords={name: kwargs[name] for name in kwargs.keys() - {"enable_fallback"}},
            wants_graphs=cuda_graph,
        )
        engine, reason = self._opener.serve(fp16, initializers_as_constants)
        self._recovery: Recovery | None = None
        self._explain(self._opener.placement, reason)
        if not reason and fp16 and fp16.alarm:
            self._recovery = Recovery(
                self._opener, engine.prepared, fp16, initializers_as_constants
            )
        for op, miss in (engine.prepared.report or Report()).unmatched.items():
            message = f"the pattern of {op} matches nothing in this model: {miss}"
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
        self._opener = replace(self._opener, original=b"")  # A ModelProto is not kept alive.
        self._origin = _origin_of(path_or_bytes)
        self._recovering = threading.Lock()
        self._slots: dict[int, alarms.Slot] = {}
        self._adopt(engine)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> Any:
        if self._recovery is None:
            return self._engine.run(output_names, input_feed, run_options)
        return self._answer(alarms.of_arrays(output_names, input_feed, run_options))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        if self._recovery is None:
            return super().run_async(output_names, input_feed, callback, user_data, run_options)

        def answer(feeds: Mapping[str, Any]) -> None:
            try:
                results, error = self.run(output_names, feeds, run_options), ""
            except Exception as cause:
                results, error = [], str(cause)
            callback(results, user_data, error)

        self._validate_input(list(input_feed))
        threading.Thread(target=answer, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, ort.OrtValue],
        run_options: ort.RunOptions | None = None,
    ) -> Any:
        if self._recovery is None:
            return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        return self._answer(alarms.of_values(output_names, input_dict_ort_values, run_options))

    def run_with_ortvaluevector(
        self,
        run_options: ort.RunOptions,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        arguments = run_options, feed_names, feeds, fetch_names, fetches, fetch_devices
        if self._recovery is None:
            return super().run_with_ortvaluevector(*arguments)
        for value in self._answer(alarms.of_vectors(*arguments)):
            fetches.push_back(value)

    def io_binding(self) -> ort.IOBinding:
        binding = super().io_binding()
        if self._recovery:
            alarms.HidingBinding.of(binding)
        return binding

    def run_with_iobinding(
        self, iobinding: ort.IOBinding, run_options: ort.RunOptions | None = None
    ) -> None:
        if self._recovery is None:
            return super().run_with_iobinding(iobinding, run_options)
        return self._answer(alarms.HidingBinding.of(iobinding).request(run_options, self._slots))

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """As in ONNX Runtime, except that a session cannot move to or from the GPU."""
        placement = place(self._opener.options, providers, provider_options)
        self._explain(placement)
        if placement.mode is not self._opener.placement.mode:
            raise ValueError(
                "whether a session runs Triton kernels or the nodes' bodies is fixed when it is "
                "created: create a new one with these providers"
            )
        opener = replace(self._opener, placement=placement)
        self._adopt(opener.open(self._engine.prepared))
        self._opener, self._slots = opener, {}

    def _explain(self, placement: Placement, why_not_rewritten: str | None = None) -> None:
        placement.warn_of_what_is_left_out()
        if why_not_rewritten:
            message = f"ort-triton serves this model as it is: {printable(why_not_rewritten)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _answer(self, request: Request[T]) -> T:
        engine = self._engine
        result, alarm = request(engine)
        if math.isfinite(alarm):
            return result
        with self._recovering:
            if self._recovery and engine is self._engine:
                result, better = self._recovery.answer(request, self._opener)
                if better:
                    self._adopt(better)
                return result
        return self._answer(request)  # Another thread has recovered meanwhile.

    def _adopt(self, engine: Engine) -> None:
        """Take on ORT's own attributes, which its other methods read, in one atomic step."""
        state = {name: value for name, value in vars(engine).items() if name.startswith("_")}
        if self._recovery:
            state |= {name: state[name][:-1] for name in ("_outputs_meta", "_output_meminfos")}
        state |= {"report": engine.prepared.report, "cuda_graphs": engine.cuda_graphs}
        self.__dict__.update(state | self._origin, _engine=engine)


def _origin_of(source: ModelSource) -> dict[str, Any]:
    """Libraries such as Optimum read these attributes, to find the files beside the model."""
    if isinstance(source, onnx.ModelProto):
        return {}
    if isinstance(source, bytes):
        return {"_model_path": None, "_model_bytes": source}
    return {"_model_path": os.fspath(source), "_model_bytes": None}
