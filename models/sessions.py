"""Stock ONNX Runtime sessions that run where they were asked to, or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from .. import ep
from ..ep.cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from .feeds import Feeds, element_type

if TYPE_CHECKING:
    from ..ep.bridge.answers import Recording

_PROVIDERS = {"cuda": CUDA_PROVIDER, "cpu": CPU_PROVIDER}


def default_device() -> str:
    return "cuda" if ep.execution_mode() is ep.Mode.CUDA else "cpu"


def open_session(
    model: Path | bytes,
    device: str,
    *,
    with_library: bool = False,
    options: ort.SessionOptions | None = None,
    cuda_options: Mapping[str, str] | None = None,
) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.log_severity_level = 3
    if device == "cuda":
        ep.preload_cuda_libraries()
    if with_library:
        options.register_custom_ops_library(ep.get_library_path())

    provider = _PROVIDERS[device]
    provider_options = dict(cuda_options or {}) if device == "cuda" else {}
    session = ort.InferenceSession(
        model, options, [provider], [provider_options], enable_fallback=0
    )
    if (granted := session.get_providers()[0]) != provider:
        raise RuntimeError(f"asked ONNX Runtime for {provider} and got {granted}")
    return session


def open_reference(model: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return open_session(model, "cpu", options=options)


def run_reference(session: ort.InferenceSession, feeds: Feeds) -> list[Any]:
    """Run an fp32 model on the feeds of a narrower one."""
    types = {each.name: element_type(each.type) for each in session.get_inputs()}
    return session.run(None, {name: array.astype(types[name]) for name, array in feeds.items()})


def planned_nodes(model: Path | bytes, device: str, feeds: Feeds) -> Recording:
    """It runs on host arrays, so that no tensor stays on the GPU afterwards."""
    session = open_session(model, device, with_library=True)
    with ep.record_nodes() as nodes:
        session.run(None, feeds)
    return nodes


def check_that_kernels_ran(launches_before: int = 0) -> None:
    if ep.execution_mode() is not ep.Mode.BODIES and ep.launch_count() == launches_before:
        raise RuntimeError("no kernel of ours ran")


def what_ran(launches: int) -> str:
    """Describe a run of a rewritten model, given how many kernels the library launched in it."""
    mode = ep.execution_mode()
    if launches:
        where = "on the GPU" if mode is ep.Mode.CUDA else "in Triton's interpreter"
        return f"{launches} kernel{'s' * (launches > 1)} {where}"
    return "standard ONNX on the " + ("GPU" if mode is ep.Mode.CUDA else "CPU")
