"""An ONNX Runtime session that rewrites its model and loads the library by itself."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from .custom_nodes import check_custom_nodes, is_rewritten
from .ep import Mode, execution_mode, get_library_path, preload_cuda_libraries
from .ep.replay import CudaGraphs, capturing, warn_of
from .ep.runtime import CPU_PROVIDER, CUDA_PROVIDER
from .graph_rewrites import Report, load_model
from .graph_rewrites.files.loading import ModelSource
from .graph_rewrites.files.saving import needs_external_data, save_model, to_bytes
from .graph_rewrites.pipeline import passes, run_passes
from .graph_rewrites.standard.capture import capture_obstacle

_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))

Provider = str | tuple[str, Mapping[str, Any]]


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

    A model that is not yet rewritten is rewritten first. If a GPU is present but the CUDA
    provider does not load, this raises. With no GPU it warns, and the nodes' bodies run.

    With `cuda_graph=True`, `run` replays a CUDA graph for each set of shapes that it has met twice.
    A model that cannot be replayed gets a warning that says why, and runs without.
    """

    report: Report | None
    """What the rewrite did, or None if the model needed none."""
    cuda_graphs: CudaGraphs | None = None
    """Has the number of `replays`, and as its length the number of graphs."""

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
        mode, providers, provider_options = _placement(providers, provider_options)
        self._mode = mode

        model, source, self.report = load_model(path_or_bytes), path_or_bytes, None
        check_custom_nodes(model, mode)
        if precision or initializers_as_constants or not is_rewritten(model):
            self.report = run_passes(model, passes(precision, initializers_as_constants))
            if needs_external_data(model):
                self._folder = tempfile.TemporaryDirectory(prefix="ort-triton-")
                source = Path(self._folder.name, "model.onnx")
                save_model(model, source)
            else:
                source = to_bytes(model)
        self._obstacle = capture_obstacle(model, _ORT_VERSION)
        self._unread = {value.name for value in model.graph.inputs if not value.uses()}
        self._wants_graphs = cuda_graph
        del model
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()

        options = self._options = sess_options or ort.SessionOptions()
        if mode is not Mode.BODIES:
            preload_cuda_libraries()
            options.register_custom_ops_library(get_library_path())
        source = source if isinstance(source, bytes) else os.fspath(source)
        # ORT's fallback would retry on the CPU after any error, with only a printed notice.
        kwargs["enable_fallback"] = 0
        create = functools.partial(super().__init__, source, options, **kwargs)
        self._start(create, providers, provider_options)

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
        mode, providers, provider_options = _placement(providers, provider_options)
        if mode is not self._mode:
            raise ValueError(
                "whether a session runs Triton kernels or the nodes' bodies is fixed when it is "
                "created: create a new one with these providers"
            )
        self._start(super().set_providers, providers, provider_options)

    def _start(
        self,
        create: Callable[[Sequence[Provider], Sequence[Mapping[str, Any]] | None], None],
        providers: Sequence[Provider],
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        """Create ORT's session, with the graphs that were asked for if they are safe."""
        if self._mode is not Mode.CUDA:
            return create(providers, provider_options)
        settings = _settings_of(providers, provider_options)
        cuda, graphs, obstacle = settings[CUDA_PROVIDER], None, self._obstacle
        ort_captures = str(cuda.get("enable_cuda_graph")).lower() in ("1", "true")
        if ort_captures and self._wants_graphs:
            raise ValueError("pass either cuda_graph=True or enable_cuda_graph, not both")
        if ort_captures and obstacle:
            raise _unsafe_capture(obstacle)
        if self._wants_graphs and not (obstacle := obstacle or self._obstacle_in(settings)):
            graphs = CudaGraphs(int(cuda.get("device_id", 0)))
            cuda["user_compute_stream"] = str(graphs.stream.handle.value)
            providers, provider_options = list(settings.items()), None

        with capturing:
            create(providers, provider_options)
        self.cuda_graphs = graphs
        self._check_cuda_loaded()
        if (ort_captures or graphs is not None) and (obstacle := self._input_on_the_host()):
            if graphs is None:
                raise _unsafe_capture(obstacle)
            graphs.obstacle = obstacle
        if self._wants_graphs and obstacle:
            warn_of(obstacle, stacklevel=3)

    def _obstacle_in(self, settings: Mapping[str, Any]) -> str | None:
        """Replays need the session's stream and its arena to themselves."""
        for provider in sorted(settings.keys() - {CUDA_PROVIDER, CPU_PROVIDER}):
            return f"the session also uses {provider}"
        for name in ("user_compute_stream", "gpu_external_alloc"):
            if str(settings[CUDA_PROVIDER].get(name, 0)) != "0":
                return f"the provider option {name} is set"
        with contextlib.suppress(RuntimeError):  # The entry is not set.
            if self._options.get_session_config_entry("session.use_env_allocators") == "1":
                return "the session shares its allocators with others"
        return None

    def _input_on_the_host(self) -> str | None:
        for each, memory in zip(self.get_inputs(), self.get_input_memory_infos(), strict=True):
            if memory.name != "Cuda" and each.name not in self._unread:
                return f"the input {each.name!r} is read on the host"
        return None

    def _check_cuda_loaded(self) -> None:
        if CUDA_PROVIDER not in self.get_providers():
            raise RuntimeError(
                "a GPU is present, but ONNX Runtime could not load its CUDA provider (its own "
                "message is above). It needs the CUDA and cuDNN versions that it was built for"
            )


def _placement(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[Mode, Sequence[Provider], Sequence[Mapping[str, Any]] | None]:
    """What will run the custom nodes, and the providers and options to give ORT for that."""
    providers = providers or [CUDA_PROVIDER]
    names = [p[0] if isinstance(p, tuple) and p else p for p in providers]
    if isinstance(providers, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"providers must be a list of names or (name, options) tuples, not {providers!r}"
        )
    mode = execution_mode()
    if mode is Mode.CUDA and CUDA_PROVIDER not in names:
        return Mode.BODIES, providers, options  # The caller asked for the CPU.
    if mode is not Mode.CUDA and CUDA_PROVIDER in names:
        _say_once(f"ort-triton is not using a GPU. It runs {mode.value}.")
        return mode, [CPU_PROVIDER], None
    return mode, providers, options


def _settings_of(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> dict[str, dict[str, Any]]:
    """Each provider's options, in whichever of ORT's two ways they were given."""
    if options and len(options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    settings: dict[str, dict[str, Any]] = {}
    for provider, listed in zip(providers, options or [{}] * len(providers), strict=True):
        name, own = provider if isinstance(provider, tuple) else (provider, {})
        settings.setdefault(name, {**own, **listed})
    return settings


def _unsafe_capture(obstacle: str) -> ValueError:
    return ValueError(
        f"enable_cuda_graph is not safe for this model: {obstacle}. Leave it out, or pass "
        "cuda_graph=True, which runs such a model without a graph"
    )


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
