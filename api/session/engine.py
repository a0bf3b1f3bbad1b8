"""One ONNX Runtime session on a prepared model, with CUDA graphs if they are wanted and safe."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort

from ..ep import Mode
from ..ep.cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from ..ep.graphs.replay import CudaGraphs, capturing
from ..ep.transfers.runner import ArrayRunner
from .preparation import Prepared
from .providers import Placement
from .session_options import add_library, config_entry


class Engine(ort.InferenceSession):
    """It never changes, so a run may go on in one while its `InferenceSession` takes another."""

    cuda_graphs: CudaGraphs | None = None
    array_runner: ArrayRunner | None = None
    obstacle: str | None
    """Why a run cannot be replayed."""

    def __init__(
        self,
        prepared: Prepared,
        placement: Placement,
        options: ort.SessionOptions,
        keywords: Mapping[str, Any],
        wants_graphs: bool,
    ) -> None:
        self.prepared, self.placement = prepared, placement
        self.obstacle = prepared.capture_obstacle
        options, settings = prepared.suitable(options), dict(placement.settings)
        if placement.mode is not Mode.BODIES:
            add_library(options)
        if placement.ort_captures and wants_graphs:
            raise ValueError("pass either cuda_graph=True or enable_cuda_graph, not both")
        self._refuse_unsafe_capture()
        if wants_graphs and placement.gpu is not None:
            self.obstacle = self.obstacle or self._obstacle_in(options)
            if not self.obstacle:
                self.cuda_graphs = CudaGraphs(placement.gpu)
                stream = {"user_compute_stream": str(int(self.cuda_graphs.stream.handle))}
                settings[CUDA_PROVIDER] = settings[CUDA_PROVIDER] | stream

        providers = None if placement.is_in_options else list(settings.items())
        with capturing:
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
        if self.cuda_graphs is not None:
            self.obstacle = self.cuda_graphs.obstacle = self._input_on_the_host()
        elif placement.ort_captures and prepared.is_known:
            self.obstacle = self._input_on_the_host()
            self._refuse_unsafe_capture()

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
        if self.cuda_graphs is None:
            runner = self.array_runner if run_options is None else None
            results = runner.run(output_names, input_feed) if runner else None
            return results or super().run(output_names, input_feed, run_options)
        return self.cuda_graphs.run(self, output_names, input_feed, run_options)

    def _refuse_unsafe_capture(self) -> None:
        if self.placement.ort_captures and self.obstacle:
            raise ValueError(
                f"enable_cuda_graph is not safe for this model: {self.obstacle}. Leave it out, or "
                "pass cuda_graph=True, which runs such a model without a graph"
            )

    def _obstacle_in(self, options: ort.SessionOptions) -> str | None:
        """Replays need the session's stream and its arena to themselves."""
        settings = self.placement.settings
        if not self.prepared.is_known:
            return "its nodes could not be read"
        if self.placement.is_in_options:
            return "its providers are set in the options, where they cannot be given a stream"
        for provider in sorted(settings.keys() - {CUDA_PROVIDER, CPU_PROVIDER}):
            return f"the session also uses {provider}"
        for name in ("user_compute_stream", "gpu_external_alloc"):
            if str(settings[CUDA_PROVIDER].get(name, 0)) != "0":
                return f"the provider option {name} is set"
        if config_entry(options, "session.use_env_allocators") == "1":
            return "the session shares its allocators with others"
        return None

    def _input_on_the_host(self) -> str | None:
        for each, memory in zip(self.get_inputs(), self.get_input_memory_infos(), strict=True):
            if memory.name != "Cuda" and each.name not in self.prepared.unread_inputs:
                return f"the input {each.name!r} is read on the host"
        return None
