"""A model set up to run again and again on buffers that stay on the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .feeds import Feeds, element_type
from .workers import wait_for_turn
from .zoo import ZooModel

if TYPE_CHECKING:
    import onnxruntime as ort


class Runner(Protocol):
    def run(self) -> None:
        """Run once and wait for the device."""

    def load(self, feeds: Feeds) -> None:
        """Overwrite the inputs in place."""

    def outputs(self) -> list[np.ndarray]: ...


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
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def load(self, feeds: Feeds) -> None:
        for name, array in feeds.items():
            self._inputs[name].update_inplace(array)
        self._binding.synchronize_inputs()

    def outputs(self) -> list[np.ndarray]:
        return [value.numpy() for value in self._outputs.values()]


class CompiledModule:
    """torch.compile with freezing, channels-last and cudnn.benchmark, replayed as a CUDA graph.

    Compiling counts as preparation. The turn starts just before the compiled code first runs,
    which is when cuDNN and Inductor time their kernels to choose among them.
    """

    def __init__(self, model: ZooModel, precision: str, device: str, feeds: Feeds) -> None:
        import torch
        import torch._inductor.config

        from .weights import DTYPES, build

        torch.set_grad_enabled(False)
        torch._inductor.config.freezing = True
        torch.backends.cudnn.benchmark = True
        if device == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, as ONNX Runtime uses.
        placement: dict[str, Any] = {
            "device": device,
            "dtype": DTYPES[precision],
            "memory_format": torch.channels_last,
        }
        module = build(model).to(**placement)
        (images,) = feeds.values()
        self._input = torch.tensor(images).to(**placement)
        self._synchronize = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
        self._waited: float | None = None

        start = time.perf_counter()
        self._compiled = torch.compile(module, backend=self._pausing_inductor(), fullgraph=True)
        self._step: Callable[[], None] = self._call
        self.run()
        self.first_run_seconds = time.perf_counter() - start - (self._waited or 0.0)
        if device == "cuda":
            self._step = self._capture()

    def _pausing_inductor(self) -> Callable[..., Any]:
        from torch._dynamo import lookup_backend

        def backend(graph: Any, example_inputs: Any) -> Callable[..., Any]:
            compiled = lookup_backend("inductor")(graph, example_inputs)

            def run(*inputs: Any) -> Any:
                if self._waited is None:
                    self._synchronize()
                    self._waited = wait_for_turn()
                return compiled(*inputs)

            return run

        return backend

    def _call(self) -> None:
        self._output = self._compiled(self._input)

    def _capture(self) -> Callable[[], None]:
        import torch

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):  # cuBLAS must have met the stream before capture.
            for _ in range(3):
                self._call()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            self._call()
        return graph.replay

    def run(self) -> None:
        self._step()
        self._synchronize()

    def load(self, feeds: Feeds) -> None:
        import torch

        (images,) = feeds.values()
        self._input.copy_(torch.from_numpy(images))

    def outputs(self) -> list[np.ndarray]:
        outputs = self._output if isinstance(self._output, tuple) else [self._output]
        return [output.cpu().numpy() for output in outputs]
