"""One op on torch tensors, run by a session or by PyTorch, and one clock for both."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort
import torch

from ...sessions import open_session
from .cases import NHWC_AS_NCHW, OpCase

Tensors = Mapping[str, torch.Tensor]

_WARM_UP_RUNS, _ROUNDS, _RUNS = 2, 5, 8
_HEAD_START_FILLS, _FILL_BYTES = 8, 2**30
_UNWRITTEN = 113


@dataclass(frozen=True)
class Runner:
    description: str
    device: str
    run: Callable[[], torch.Tensor]
    """Queues one run on torch's current stream, and returns the output as it is stored."""


def random_inputs(case: OpCase, device: str) -> Tensors:
    generator, inputs = torch.Generator(device).manual_seed(0), {}
    for name, shape in case.stored_shapes().items():
        tensor = inputs[name] = torch.empty(shape, dtype=getattr(torch, case.dtype), device=device)
        if tensor.is_floating_point():
            tensor.normal_(generator=generator)
        else:
            limits = torch.iinfo(tensor.dtype)
            tensor.random_(limits.min, limits.max + 1, generator=generator)
    return inputs


def torch_runner(case: OpCase, inputs: Tensors, device: str) -> Runner:
    function = case.in_torch
    assert function
    if not case.channels_last:
        return Runner("PyTorch", device, lambda: function(*inputs.values()))
    seen = [tensor.permute(NHWC_AS_NCHW) for tensor in inputs.values()]
    return Runner("PyTorch", device, lambda: function(*seen).permute(0, 2, 3, 1))


def session_runner(
    model: onnx.ModelProto,
    inputs: Tensors,
    output_like: torch.Tensor,
    device: str,
    *,
    with_library: bool = False,
    cuda_options: tuple[str, ...] = (),
) -> Runner:
    """A stock session with bound tensors. Its description lists the nodes that ORT really runs."""
    options, provider_options = ort.SessionOptions(), {}
    if device == "cuda":
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider_options = dict.fromkeys(cuda_options, "1")
        provider_options["user_compute_stream"] = str(torch.cuda.current_stream().cuda_stream)
    with tempfile.TemporaryDirectory(prefix="ort-triton-") as folder:
        optimised = Path(folder, "optimised.onnx")
        if not with_library:
            options.optimized_model_filepath = str(optimised)
        session = open_session(
            model.SerializeToString(),
            device,
            with_library=with_library,
            options=options,
            cuda_options=provider_options,
        )
        ran = model if with_library else onnx.load(optimised, load_external_data=False)

    sources = [tensor.to(device) for tensor in inputs.values()]
    output = torch.full(output_like.shape, _UNWRITTEN, dtype=output_like.dtype, device=device)
    binding, run_options = session.io_binding(), ort.RunOptions()
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    values = (*model.graph.input, *model.graph.output)
    for value, tensor in zip(values, (*sources, output), strict=True):
        bind = binding.bind_output if tensor is output else binding.bind_input
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).type
        ordinal = tensor.device.index or 0
        bind(value.name, device, ordinal, dtype, list(tensor.shape), tensor.data_ptr())

    def run(keep_alive: object = sources) -> torch.Tensor:
        session.run_with_iobinding(binding, run_options)
        return output

    description = "ORT " + "+".join(node.op_type for node in ran.graph.node)
    remarks = cuda_options if device == "cuda" else ("on the CPU",)
    return Runner(", ".join([description, *remarks]), device, run)


def time_runs(runner: Runner) -> tuple[float, bool]:
    """The median seconds of a run among others, and whether the host may have held them up.

    The GPU is kept busy while the runs are queued, so launching them costs nothing.
    """
    if runner.device == "cpu":
        runner.run()
        began = time.perf_counter()
        runner.run()
        return time.perf_counter() - began, False
    for _ in range(_WARM_UP_RUNS):
        runner.run()
    ballast = torch.empty(_FILL_BYTES // 4, device="cuda")
    seconds, late_rounds = [], 0
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(_HEAD_START_FILLS):
            ballast.fill_(1.0)
        runner.run()  # Each timed run then finds the cache as another run left it.
        start.record()
        for _ in range(_RUNS):
            runner.run()
        end.record()
        late_rounds += start.query()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3 / _RUNS)
    return statistics.median(seconds), late_rounds > _ROUNDS // 2
