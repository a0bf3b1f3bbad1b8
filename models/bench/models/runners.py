"""A model set up to run again and again on buffers that stay on the device."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from ...feeds import Feeds, element_type
from ...workers.turns import Need, clock, holding
from ...zoo.catalog import LEAN, ZooModel

if TYPE_CHECKING:
    import onnxruntime as ort


class BoundSession:
    def __init__(
        self,
        session: ort.InferenceSession,
        device: str,
        feeds: Feeds,
        output_shapes: Sequence[tuple[int, ...]],
    ) -> None:
        import onnxruntime as ort

        def on_device(array: np.ndarray) -> ort.OrtValue:
            return ort.OrtValue.ortvalue_from_numpy(array.copy(), device, 0)

        self._session = session
        self._binding = session.io_binding()
        self._inputs = {name: on_device(array) for name, array in feeds.items()}
        self._outputs = {
            output.name: on_device(np.zeros(shape, element_type(output.type)))
            for output, shape in zip(session.get_outputs(), output_shapes, strict=True)
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        self._binding.synchronize_inputs()

    def run(self) -> None:
        """Run once and wait for the device."""
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def load(self, feeds: Feeds) -> None:
        """Overwrite the inputs in place."""
        for name, array in feeds.items():
            self._inputs[name].update_inplace(array)
        self._binding.synchronize_inputs()

    def outputs(self) -> list[np.ndarray]:
        return [value.numpy() for value in self._outputs.values()]


class CompiledModule:
    """torch.compile with freezing, channels-last and cudnn.benchmark, replayed as a CUDA graph.

    It has the GPU to itself whenever it times kernels to choose among them. Inductor does that to
    decide on padding while it compiles, and both it and cuDNN do when the code first runs.
    Otherwise only freezing, which folds the weights, keeps the GPU busy while it compiles.
    """

    def __init__(self, model: ZooModel, precision: str, device: str, feeds: Feeds) -> None:
        import torch
        import torch._inductor.config
        from torch._inductor import freezing

        from ...zoo.weights import DTYPES, build

        torch._inductor.config.freezing = True
        torch._inductor.config.compile_threads = len(os.sched_getaffinity(0))
        torch.backends.cudnn.benchmark = True
        if device == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, as ONNX Runtime uses.
        # Channels-last can slow a patch embedding down, and helps nothing else in a transformer.
        torch._inductor.config.layout_optimization = model.attention != LEAN
        rank = 1 + len(model.architecture.sample_shape)
        layout = torch.channels_last_3d if rank == 5 else torch.channels_last
        layout = torch.contiguous_format if model.attention == LEAN else layout
        with holding(Need.CPU):  # Seeding runs the model, which can take many seconds.
            module = build(model)
        module = module.to(device, DTYPES[precision]).to(memory_format=layout)

        def placed(array: np.ndarray) -> torch.Tensor:
            tensor = torch.tensor(array, device=device)
            tensor = tensor.to(DTYPES[precision]) if tensor.is_floating_point() else tensor
            return tensor.to(memory_format=layout) if rank >= 4 else tensor

        self._inputs = {name: placed(array) for name, array in feeds.items()}
        self._synchronize = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize

        if model.architecture.batch:  # Dynamo cannot trace the hooks that a first call installs.
            with holding(Need.WHOLE_GPU), torch.no_grad():
                module(*self._inputs.values())
                self._synchronize()
        whole = not any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules())

        start = clock()
        self._compiled = torch.compile(module, backend=self._inductor_in_turns(), fullgraph=whole)
        self._step: Callable[[], None] = self._call
        self._synchronize()
        with (
            holding(Need.CPU),
            timing_kernels_alone(),
            patch.object(freezing, "freeze", holding(Need.SHARED_GPU)(freezing.freeze)),
        ):
            self.run()
        self.first_run_seconds = clock() - start
        if device == "cuda":
            self._step = captured(self._call)

    def _inductor_in_turns(self) -> Callable[..., Any]:
        from torch._dynamo import lookup_backend

        def backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
            compiled = lookup_backend("inductor")(graph, example_inputs)
            has_run = False

            def run(*inputs: Any) -> Any:
                nonlocal has_run
                if has_run:
                    return compiled(*inputs)
                has_run = True
                with holding(Need.WHOLE_GPU):
                    outputs = compiled(*inputs)
                    self._synchronize()
                return outputs

            return run

        return backend

    def _call(self) -> None:
        import torch

        with torch.no_grad():  # Inductor freezes weights only then.
            self._output = self._compiled(*self._inputs.values())

    def run(self) -> None:
        self._step()
        self._synchronize()

    def load(self, feeds: Feeds) -> None:
        import torch

        for name, array in feeds.items():
            self._inputs[name].copy_(torch.from_numpy(array))

    def outputs(self) -> list[np.ndarray]:
        outputs = self._output if isinstance(self._output, tuple) else [self._output]
        return [output.cpu().numpy() for output in outputs]


Runner = BoundSession | CompiledModule


def timing_kernels_alone() -> AbstractContextManager:
    """Inductor then has the GPU to itself whenever it times a kernel."""
    from torch._inductor.runtime.benchmarking import benchmarker

    alone = holding(Need.WHOLE_GPU)(benchmarker.benchmark_gpu)
    return patch.object(benchmarker, "benchmark_gpu", alone)


def captured(call: Callable[[], None]) -> Callable[[], None]:
    """What replays the work of a call of PyTorch's as a CUDA graph."""
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):  # cuBLAS must have met the stream before capture.
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay
