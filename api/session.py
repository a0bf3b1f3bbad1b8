"""An ONNX Runtime session that rewrites its model and loads the library by itself."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi._pybind_state import InvalidProtobuf, NoSuchFile

from .custom_nodes import check_custom_nodes, inline_bodies, is_rewritten
from .ep import Mode
from .ep.replay import CudaGraphs, capturing, warn_of
from .ep.runtime import CPU_PROVIDER, CUDA_PROVIDER
from .graph_rewrites import ModelError, Report
from .graph_rewrites.files.loading import ModelSource
from .graph_rewrites.pipeline import Pass, passes, run_passes
from .graph_rewrites.report import printable
from .preparation import Prepared, as_it_is, check_overrides, load_original, serialized
from .providers import Placement, Provider, place
from .session_options import add_library, config_entry, has_library

_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


def _not_with_graphs(method: Callable[..., Any]) -> Callable[..., Any]:
    """For methods that keep values in ORT's arena between runs, where a replay would hit them."""

    @functools.wraps(method)
    def guarded(self: InferenceSession, *args: Any, **kwargs: Any) -> Any:
        if self.cuda_graphs is not None:
            raise RuntimeError(
                f"{method.__name__} cannot be used with cuda_graph=True, which serves run() and "
                "run_async(). To bind GPU memory, use the provider option enable_cuda_graph"
            )
        return method(self, *args, **kwargs)

    return guarded


class InferenceSession(ort.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and those of `rewrite_model`.

    A model that is not yet rewritten is rewritten first. One that cannot be is served as it is,
    with a warning that says why. If a GPU is present but the CUDA provider does not load, this
    raises. With no GPU it warns, and the nodes' bodies run.

    With `cuda_graph=True`, `run` replays a CUDA graph for each set of shapes that it has met twice.
    A model that cannot be replayed gets a warning that says why, and runs without.
    """

    report: Report | None
    """What the rewrite did, or None if the model is served as it was given."""
    cuda_graphs: CudaGraphs | None = None
    """Has the number of `replays`, and as its length the number of graphs."""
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
        cuda_graph: bool = False,
        **kwargs: Any,
    ) -> None:
        for name in sorted(kwargs.keys() - _ORT_KEYWORDS):  # ORT would ignore it.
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
        pipeline = passes(precision, initializers_as_constants)
        self._original, self._options = path_or_bytes, sess_options or ort.SessionOptions()
        self._has_callers_options = sess_options is not None
        self._placement = place(self._options, providers, provider_options)
        self._wants_graphs = cuda_graph
        # ORT's fallback would retry on the CPU after any error, with only a printed notice.
        self._keywords = kwargs | {"enable_fallback": 0}
        if reason := self._serve(pipeline, bool(precision or initializers_as_constants)):
            message = f"ort-triton serves this model as it is: {printable(reason)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._warn_of_obstacle()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> Any:
        if self.cuda_graphs is None:
            return super().run(output_names, input_feed, run_options)
        return self.cuda_graphs.run(self, output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: ort.RunOptions | None = None,
    ) -> None:
        if self.cuda_graphs is None:
            return super().run_async(output_names, input_feed, callback, user_data, run_options)

        def answer(feeds: Mapping[str, Any]) -> None:
            try:
                results, error = self.run(output_names, feeds, run_options), ""
            except Exception as cause:
                results, error = [], str(cause)
            callback(results, user_data, error)

        self._validate_input(list(input_feed))
        threading.Thread(target=answer, args=[dict(input_feed)]).start()

    io_binding = _not_with_graphs(ort.InferenceSession.io_binding)
    run_with_iobinding = _not_with_graphs(ort.InferenceSession.run_with_iobinding)
    run_with_ort_values = _not_with_graphs(ort.InferenceSession.run_with_ort_values)
    run_with_ortvaluevector = _not_with_graphs(ort.InferenceSession.run_with_ortvaluevector)
    create_ortvalue_from_shape_and_type = _not_with_graphs(
        ort.InferenceSession.create_ortvalue_from_shape_and_type
    )

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """As in ONNX Runtime, except that a session cannot move to or from the GPU."""
        placement = place(self._options, providers, provider_options)
        if placement.mode is not self._placement.mode:
            raise ValueError(
                "whether a session runs Triton kernels or the nodes' bodies is fixed when it is "
                "created: create a new one with these providers"
            )
        self._open(self._prepared, placement)
        self._warn_of_obstacle()

    def _serve(self, pipeline: list[Pass], even_if_rewritten: bool) -> str | None:
        """Open the model rewritten or, failing that, as it is. Returns the reason for that."""
        try:
            model = self._load()
        except Exception as failure:
            self._open_unread(failure)
            return _reason(failure)
        check_custom_nodes(model, self._placement.mode)
        if self._has_callers_options:
            check_overrides(model, self._original, self._options)
        if self._placement.too_old or (is_rewritten(model) and not even_if_rewritten):
            prepared = self._prepare(model)
            del model  # ORT is about to hold the weights too.
            self._open(prepared, self._placement)
            return self._placement.too_old

        try:
            prepared = self._prepare(model, pipeline)
            del model
            self._open(prepared, self._placement)
            return None
        except Exception as failure:
            reason = f"rewriting it failed: {_reason(failure)}"
        self._open(self._prepare(self._load()), self._placement)
        return reason

    def _load(self) -> ir.Model:
        options = self._options if self._has_callers_options else None
        return load_original(self._original, options, self._placement)

    def _prepare(self, model: ir.Model, pipeline: list[Pass] | None = None) -> Prepared:
        """This uses `model` up."""
        report = run_passes(model, pipeline) if pipeline else None
        # A library cannot be taken out of the options again, and it would claim the nodes.
        is_in_the_way = self._placement.mode is Mode.BODIES and has_library(self._options)
        if (is_in_the_way and inline_bodies(model)) or report:
            return serialized(model, report)
        return as_it_is(self._original, model)

    def _open_unread(self, failure: Exception) -> None:
        """ORT may open what we could not read. If not, our account of why is the plainer one."""
        try:
            self._open(as_it_is(self._original, None), self._placement)
        except (NoSuchFile, InvalidProtobuf):
            raise failure from None
        except Exception as refusal:
            if not isinstance(failure, ModelError):
                raise
            message = f"{failure}. ONNX Runtime cannot open it either: {_reason(refusal)}"
            raise ModelError(printable(message)) from None

    def _open(self, prepared: Prepared, placement: Placement) -> None:
        """Create ORT's session in place of any earlier one, with graphs if they are safe."""
        options = prepared.suitable(self._options)
        if placement.mode is not Mode.BODIES:
            add_library(options)
        settings, graphs, obstacle = dict(placement.settings), None, prepared.capture_obstacle
        cuda = {} if placement.gpu is None else settings[CUDA_PROVIDER]
        ort_captures = str(cuda.get("enable_cuda_graph")).lower() in ("1", "true")
        if ort_captures and self._wants_graphs:
            raise ValueError("pass either cuda_graph=True or enable_cuda_graph, not both")
        if ort_captures and obstacle:
            raise _unsafe_capture(obstacle)
        if self._wants_graphs and placement.gpu is not None:
            obstacle = obstacle or _obstacle_to_graphs(prepared, placement, options)
            if not obstacle:
                graphs = CudaGraphs(placement.gpu)
                stream = str(graphs.stream.handle.value)
                settings[CUDA_PROVIDER] = cuda | {"user_compute_stream": stream}

        providers = None if placement.is_in_options else list(settings.items())
        with capturing:
            super().__init__(prepared.source, options, providers, None, **self._keywords)
        self._prepared, self._placement = prepared, placement
        self.report, self.cuda_graphs = prepared.report, graphs
        self._name_the_original()
        if placement.gpu is not None:
            self._check_cuda_loaded()
        is_captured = graphs is not None or (ort_captures and prepared.is_known)
        if is_captured and (obstacle := self._input_on_the_host()):
            if graphs is None:
                raise _unsafe_capture(obstacle)
            graphs.obstacle = obstacle
        self._obstacle = obstacle

    def _name_the_original(self) -> None:
        """Libraries such as Optimum read these, to find the files that lie beside the model."""
        if isinstance(self._original, bytes):
            self._model_path, self._model_bytes = None, self._original
        elif not isinstance(self._original, onnx.ModelProto):
            self._model_path, self._model_bytes = os.fspath(self._original), None

    def _warn_of_obstacle(self) -> None:
        if self._wants_graphs and self._placement.gpu is not None and self._obstacle:
            warn_of(self._obstacle, stacklevel=3)

    def _input_on_the_host(self) -> str | None:
        for each, memory in zip(self.get_inputs(), self.get_input_memory_infos(), strict=True):
            if memory.name != "Cuda" and each.name not in self._prepared.unread_inputs:
                return f"the input {each.name!r} is read on the host"
        return None

    def _check_cuda_loaded(self) -> None:
        if CUDA_PROVIDER not in self.get_providers():
            raise RuntimeError(
                "a GPU is present, but ONNX Runtime could not load its CUDA provider (its own "
                "message is above). It needs the CUDA and cuDNN versions that it was built for"
            )


def _obstacle_to_graphs(
    prepared: Prepared, placement: Placement, options: ort.SessionOptions
) -> str | None:
    """Replays need the session's stream and its arena to themselves."""
    if not prepared.is_known:
        return "its nodes could not be read"
    if placement.is_in_options:
        return "its providers are set in the options, where they cannot be given a stream"
    for provider in sorted(placement.settings.keys() - {CUDA_PROVIDER, CPU_PROVIDER}):
        return f"the session also uses {provider}"
    for name in ("user_compute_stream", "gpu_external_alloc"):
        if str(placement.settings[CUDA_PROVIDER].get(name, 0)) != "0":
            return f"the provider option {name} is set"
    if config_entry(options, "session.use_env_allocators") == "1":
        return "the session shares its allocators with others"
    return None


def _unsafe_capture(obstacle: str) -> ValueError:
    return ValueError(
        f"enable_cuda_graph is not safe for this model: {obstacle}. Leave it out, or pass "
        "cuda_graph=True, which runs such a model without a graph"
    )


def _reason(failure: Exception) -> str:
    text = " ".join(str(failure).split())
    return text if isinstance(failure, ModelError) else f"{type(failure).__name__}: {text}"
