"""Find out what a `SessionOptions` holds. Python can add to one, but can list none of its parts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..ep import get_library_path
from ..ops.spec.node_format import DOMAIN
from .stock_sessions import LIBRARY_MARK

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_FATAL = 4
_borrowing = threading.RLock()


def config_entry(options: ort.SessionOptions | ort.RunOptions, key: str) -> str | None:
    try:
        if isinstance(options, ort.RunOptions):
            return options.get_run_config_entry(key)
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def has_library(options: ort.SessionOptions) -> bool:
    """The library marks the options, but a copy of them has the mark without the ops."""
    if not config_entry(options, LIBRARY_MARK):
        return False
    try:
        with temporarily(options):
            _unstarted_session(options, f"{DOMAIN}.FusedElementwise")
    except Exception:
        return _opens_only_ort_files(options)
    return True


def add_library(options: ort.SessionOptions) -> None:
    if config_entry(options, LIBRARY_MARK) and not has_library(options):
        options.add_session_config_entry(LIBRARY_MARK, "")
    options.register_custom_ops_library(get_library_path())


def copy_of(options: ort.SessionOptions) -> ort.SessionOptions:
    """With their settings and initializers, but without their providers and custom ops."""
    with temporarily(options):
        copy = _unstarted_session(options).session_options
    copy.enable_profiling = options.enable_profiling
    copy.optimized_model_filepath = options.optimized_model_filepath
    return copy


def providers_in(options: ort.SessionOptions) -> dict[str, dict[str, Any]]:
    """The providers that they add or select, in order, each with its options."""
    if _opens_only_ort_files(options):
        return {}
    with temporarily(options):
        session = _unstarted_session(options)
        # Options for a certain model may not suit this one, but providers are set up first.
        with contextlib.suppress(Exception):
            session.initialize_session([], [], set())
    return {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}


def open_probe(
    graph: onnx.GraphProto,
    options: ort.SessionOptions,
    providers: Sequence[Any],
    optimize: bool = False,
) -> ort.InferenceSession:
    """A session that sees the options' overrides, writes no file and says nothing."""
    plain = copy_of(options)
    plain.enable_profiling, plain.optimized_model_filepath = False, ""
    if not optimize:
        plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain.log_severity_level = _FATAL
    for key in ("session.disable_cpu_ep_fallback", "ep.context_enable"):
        if config_entry(plain, key) == "1":
            plain.add_session_config_entry(key, "0")
    keywords = {"enable_fallback": 0, "read_config_from_model": 0}
    return ort.InferenceSession(_model_of(graph), plain, providers, **keywords)


def _opens_only_ort_files(options: ort.SessionOptions) -> bool:
    """Such options cannot be probed, but neither do they come with a model that we can rewrite."""
    return config_entry(options, "session.load_model_format") == "ORT"


def _model_of(graph: onnx.GraphProto) -> bytes:
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(DOMAIN, 1)]
    return onnx.ModelProto(ir_version=10, opset_import=opsets, graph=graph).SerializeToString()


def _unstarted_session(options: ort.SessionOptions, op: str = "Neg") -> Any:
    graph = onnx.parser.parse_graph(f"probe (float x) => (float y) {{ y = {op}(x) }}")
    return native.InferenceSession(options, _model_of(graph), False, False)


@contextlib.contextmanager
def temporarily(options: ort.SessionOptions, **settings: Any) -> Iterator[None]:
    """For a session of our own: it has these settings, and writes no file."""
    settings |= {"enable_profiling": False, "optimized_model_filepath": ""}
    with _borrowing:
        kept = {name: getattr(options, name) for name in settings}
        changed = [name for name in settings if kept[name] != settings[name]]
        try:
            for name in changed:
                setattr(options, name, settings[name])
            yield
        finally:
            for name in changed:
                setattr(options, name, kept[name])
