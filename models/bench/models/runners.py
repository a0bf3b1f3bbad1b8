"""A model set up to run again and again on buffers that stay on the device."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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

    It has the GPU to itself whenever it times kernels to choose among them. Inductor does that for
    padding, templates and their epilogues while it compiles, and both it and cuDNN do when the
    code first runs. Otherwise only freezing, which folds the weights, keeps the GPU busy.
    """

    def __init__(
        self, model: ZooModel, precision: str, device: str, feeds: Feeds, mode: str
    ) -> None:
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
        backend = self._inductor_in_turns(mode)
        self._compiled = torch.compile(module, backend=backend, fullgraph=whole)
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

    def _inductor_in_turns(self, mode: str) -> Callable[..., Any]:
        """torch.compile turns a mode into Inductor's settings only for the backend of that name."""
        from torch._dynamo import lookup_backend
        from torch._inductor import list_mode_options

        inductor: Callable[..., Any] = lookup_backend("inductor")

        def backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
            compiled = inductor(graph, example_inputs, config_patches=list_mode_options(mode))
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


@contextmanager
def timing_kernels_alone() -> Iterator[None]:
    """Inductor then has the GPU to itself to time kernels, and gives it up to compile one."""
    import torch
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    needs = [
        (benchmarker, "benchmark_gpu", Need.WHOLE_GPU),
        # Around their timings, these two fill tensors and try the kernels out.
        (AlgorithmSelectorCache, "benchmark_in_current_process", Need.WHOLE_GPU),
        (Scheduler, "benchmark_codegened_module", Need.WHOLE_GPU),
        # Coordinate descent compiles each of its candidates in the middle of the first run.
        (CachingAutotuner, "_precompile_config", Need.CPU),
    ]
    worker = threading.current_thread()

    def finish_launches() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def in_turn(function: Callable[..., Any], need: Need) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not worker:  # Inductor's own threads only compile.
                return function(*args, **kwargs)
            finish_launches()
            with holding(need):
                result = function(*args, **kwargs)
                finish_launches()
            return result

        return call

    with ExitStack() as patches:
        for owner, name, need in needs:
            patches.enter_context(patch.object(owner, name, in_turn(getattr(owner, name), need)))
        yield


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
