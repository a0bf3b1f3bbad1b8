"""One ONNX Runtime session on a prepared model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from ..ep import Mode
from ..ep.cuda.runtime import CUDA_PROVIDER
from ..ep.graphs.replays import CudaGraphs
from ..ep.transfers.runner import ArrayRunner
from .preparation import Prepared
from .providers import Placement
from .session_options import add_library, config_entry


class Engine(ort.InferenceSession):
    """It never changes, so a run may go on in one while its `InferenceSession` takes another."""

    cuda_graphs: CudaGraphs | None = None
    array_runner: ArrayRunner | None = None

    def __init__(
        self,
        prepared: Prepared,
        placement: Placement,
        options: ort.SessionOptions,
        keywords: Mapping[str, Any],
        wants_graphs: bool,
    ) -> None:
        self.prepared, self.placement = prepared, placement
        self._refuse_capture(prepared.capture_obstacle)
        options = prepared.suitable(options)
        providers = None if placement.is_in_options else list(placement.settings.items())
        with contextlib.ExitStack() as creation:
            if placement.mode is not Mode.BODIES:
                add_library(options)
                creation.enter_context(_without_memory_patterns(options))
            if placement.mode is Mode.CUDA:
                _keep_weights_out_of_arena(options)
                graphs = CudaGraphs(is_enabled=wants_graphs)
                creation.enter_context(graphs.claiming_nodes())
                self.cuda_graphs = graphs if wants_graphs else None
            # ORT's fallback would retry on the CPU after any error, with only a printed notice.
            super().__init__(prepared.source, options, providers, **keywords, enable_fallback=0)
        self.output_names = [output.name for output in self.get_outputs()]
        if placement.gpu is not None and CUDA_PROVIDER not in self.get_providers():
            raise RuntimeError(
                "a GPU is present, but ONNX Runtime could not load its CUDA provider (its own "
                "message is above). It needs the CUDA and cuDNN versions that it was built for"
            )
        if placement.gpu is not None and not placement.ort_captures:
            self.array_runner = ArrayRunner.of(self, placement.gpu)
        if placement.ort_captures and prepared.is_known:
            self._refuse_capture(self._input_on_the_host())

    @functools.cached_property
    def alarm_shape(self) -> list[int]:
        """Of the last output, if the model has an alarm. With probes it is a vector."""
        return self.get_outputs()[-1].shape

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        runner = self.array_runner if run_options is None else None
        results = runner.run(output_names, input_feed) if runner else None
        return results or super().run(output_names, input_feed, run_options)

    def _refuse_capture(self, obstacle: str | None) -> None:
        if obstacle and self.placement.ort_captures:
            raise ValueError(
                f"enable_cuda_graph is not safe for this model: {obstacle}. Leave it out: the "
                "session replays graphs by itself, where that is safe"
            )

    def _input_on_the_host(self) -> str | None:
        for each, memory in zip(self.get_inputs(), self.get_input_memory_infos(), strict=True):
            if memory.name != "Cuda" and each.name not in self.prepared.unread_inputs:
                return f"the input {each.name!r} is read on the host"
        return None


@contextlib.contextmanager
def _without_memory_patterns(options: ort.SessionOptions) -> Iterator[None]:
    """ORT would keep one for each input shape for good, and regions plan their own memory."""
    was_enabled, options.enable_mem_pattern = options.enable_mem_pattern, False
    try:
        yield
    finally:
        if was_enabled:  # If not, another thread may be about to enable it again.
            options.enable_mem_pattern = True


def _keep_weights_out_of_arena(options: ort.SessionOptions) -> None:
    """The arena grows by doubling. Full of weights, it would double them for one workspace."""
    key = "session.use_device_allocator_for_initializers"
    if config_entry(options, key) is None:
        options.add_session_config_entry(key, "1")
