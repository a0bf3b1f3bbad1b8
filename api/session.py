"""An ONNX Runtime session that rewrites its model and loads the library by itself."""

from __future__ import annotations

import functools
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from .ep import Mode, execution_mode, get_library_path, preload_cuda_libraries
from .ep.runtime import CUDA_PROVIDER
from .graph_rewrites import Report, load_model, rewrite_model
from .graph_rewrites.model_files import ModelSource
from .graph_rewrites.new_nodes import ADDED
from .graph_rewrites.saving import needs_external_data
from .ops.node_format import CONFIG_ATTRIBUTE, DOMAIN
from .ops.registry import find_op, registered_ops

_CPU_PROVIDER = "CPUExecutionProvider"
_ORT_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_READABLE_ATTRIBUTES = ("INT", "FLOAT", "STRING", "INTS", "FLOATS")

Provider = str | tuple[str, Mapping[str, Any]]


class InferenceSession(ort.InferenceSession):
    """Takes the arguments of `onnxruntime.InferenceSession`, and those of `rewrite_model`.

    A model that is not yet rewritten is rewritten first. If a GPU is present but the CUDA
    provider does not load, this raises. With no GPU it warns, and the nodes' bodies run.
    """

    report: Report | None
    """What the rewrite did, or None if the model needed none."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: str | None = None,
        initializers_as_constants: bool = False,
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
        _check_custom_nodes(model, mode)
        if precision or initializers_as_constants or not _is_rewritten(model):
            path = None
            if needs_external_data(model):
                self._folder = tempfile.TemporaryDirectory(prefix="ort-triton-")
                path = Path(self._folder.name, "model.onnx")
            result = rewrite_model(
                source,
                path,
                precision=precision,
                initializers_as_constants=initializers_as_constants,
            )
            source, self.report = path or result.model, result.report
        del model
        if isinstance(source, onnx.ModelProto):
            source = source.SerializeToString()

        options = sess_options or ort.SessionOptions()
        if mode is not Mode.BODIES:
            preload_cuda_libraries()
            options.register_custom_ops_library(get_library_path())
        source = source if isinstance(source, bytes) else os.fspath(source)
        # ORT's fallback would retry on the CPU after any error, with only a printed notice.
        kwargs["enable_fallback"] = 0
        super().__init__(source, options, providers, provider_options, **kwargs)
        self._check_cuda_loaded()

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
        super().set_providers(providers, provider_options)
        self._check_cuda_loaded()

    def _check_cuda_loaded(self) -> None:
        if self._mode is Mode.CUDA and CUDA_PROVIDER not in self.get_providers():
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
        return mode, [_CPU_PROVIDER], None
    return mode, providers, options


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _is_rewritten(model: ir.Model) -> bool:
    """Neither a user's own op nor a node from `add_node` is a sign of that."""
    return any(
        node.domain == DOMAIN
        and node.op_type.startswith("Fused")
        and CONFIG_ATTRIBUTE in node.attributes
        and not node.overload.startswith(ADDED)
        for node in model.graph
    )


def _check_custom_nodes(model: ir.Model, mode: Mode) -> None:
    """Report what ORT would report obscurely or, for a misspelt attribute, not at all."""
    for node in model.graph.all_nodes():
        if not node.domain or node.op_identifier() in model.functions:
            continue
        if node.domain != DOMAIN and (node.domain, node.op_type) not in registered_ops():
            continue
        try:
            op = find_op(node.op_type, node.domain)
            if mode is Mode.BODIES:
                raise ValueError(
                    "it has no standard ONNX body, so it needs a GPU or TRITON_INTERPRET=1"
                )
            op.check_attribute_names(node.attributes.keys() - {CONFIG_ATTRIBUTE})
            for name, attribute in node.attributes.items():
                if attribute.type.name not in _READABLE_ATTRIBUTES:
                    raise ValueError(
                        f"attribute {name!r} is of type {attribute.type.name}, and a planner can "
                        f"be given only {', '.join(_READABLE_ATTRIBUTES)}"
                    )
            for output in node.outputs:
                if output.dtype is None:
                    raise ValueError(
                        f"its output {output.name!r} has no type: add a value_info for it"
                    )
        except ValueError as error:
            raise ValueError(f"{node.op_type} node {node.name or ''!r}: {error}") from None
