"""Time single ops beside ONNX Runtime's kernels, or PyTorch's where it has none."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import onnx
import torch

from .... import ep
from ....ep.compile.compiler import compile_ahead
from ....ep.cuda.devices import INTERPRETER, device_at
from ....ep.host.executable import variants_of
from ....ep.host.nodes import Declared, Node, config_of
from ....ep.planning.choices import best_plan
from ....graph_rewrites import rewrite_model
from ....ops.planning.registry import Call, find_op
from ....ops.spec.node_format import DOMAIN
from ...files import write_json
from ...sessions import default_device
from ..roofline import measure_ceilings
from ..versions import library_versions
from .cases import OpCase
from .results import OpResults, Row, Timing
from .runners import Runner, Tensors, random_inputs, session_runner, time_runs, torch_runner

_ERROR_LIMITS = {torch.float16: 1e-2, torch.float32: 3e-3, torch.int32: 0.0}
"""For the worst element, over the largest. Unfused fp16 rounds often, and fp32 means TF32."""


class _Contest:
    """One case, from its rewrite to its last timing."""

    def __init__(self, case: OpCase, row: Row, device: str) -> None:
        self.case, self.row, self.device = case, row, device
        self.original = case.model()
        self.ours = self.original if case.in_torch else rewrite_model(self.original).model
        self.call = _sole_call(self.ours, device)
        self.plan = self.call.plan()
        self.nodes: list[tuple[str, Call]] = []
        self.expected: torch.Tensor | None = None
        (output,) = self.plan.outputs
        dtype = getattr(torch, case.output_dtype)
        self.output_like = torch.empty(output.shape, dtype=dtype, device="meta")
        named = zip(self.ours.graph.node[0].input, self.call.inputs, strict=True)
        moved = [output, *(tensor for name, tensor in named if name not in case.unread)]
        row.bytes = sum(int(tensor.size) * tensor.dtype.itemsize for tensor in moved)
        row.flops = int(self.plan.flops)

    def time_baseline(self) -> None:
        """The first baseline gives the expected output, and the fastest gives the time."""
        for runner in self._baselines(random_inputs(self.case, self.device)):
            if self.expected is None:
                self.expected = runner.run().to(self.device, copy=True)
            seconds, held_up = time_runs(runner)
            error = self._checked_error(runner.run().to(self.device))
            if not self.row.baseline or seconds < self.row.baseline.seconds:
                self.row.baseline = Timing(runner.description, seconds, held_up, error)

    def time_ours(self) -> Timing:
        inputs, launches = random_inputs(self.case, self.device), ep.launch_count()
        runner = session_runner(self.ours, inputs, self.output_like, self.device, with_library=True)
        with ep.record_nodes() as self.nodes:
            seconds, held_up = time_runs(runner)
        if ep.launch_count() == launches:
            raise RuntimeError("no kernel of ours ran")
        choice = best_plan(self.nodes[0][1]).choice or "-"
        return Timing(choice, seconds, held_up, self._checked_error(runner.run()))

    def _baselines(self, inputs: Tensors) -> Iterator[Runner]:
        if self.case.in_torch:
            yield torch_runner(self.case, inputs, self.device)
            return
        device = self.device if self.case.ort_has_gpu_kernel else "cpu"
        settings: list[tuple[str, ...]] = [("prefer_nhwc",) * self.case.channels_last]
        has_conv = any(node.op_type == "Conv" for node in self.original.graph.node)
        if has_conv and self.case.channels_last:  # cuDNN fuses a bias only in that layout.
            settings.append((*settings[0], "fuse_conv_bias"))
        for options in settings:
            yield session_runner(
                self.original, inputs, self.output_like, device, cuda_options=options
            )

    def _checked_error(self, output: torch.Tensor) -> float:
        if self.expected is None:
            return 0.0  # The baseline's failure is already in the row.
        if (output.shape, output.dtype) != (self.expected.shape, self.expected.dtype):
            raise RuntimeError("its output's shape or type is not the baseline's")
        expected = self.expected.double()
        error = float((output.double() - expected).abs_().max() / expected.abs().max())
        if not error <= _ERROR_LIMITS[output.dtype]:
            raise RuntimeError(f"its output differs from the baseline's by {error:.2g}")
        return error


def _sole_call(model: onnx.ModelProto, device: str) -> Call:
    """What a session will plan, known beforehand so that all cases can compile at once."""
    graph = model.graph
    if [node.domain for node in graph.node] != [DOMAIN]:
        raise RuntimeError(f"it is not one custom node, but {[n.op_type for n in graph.node]}")
    node, to_numpy = graph.node[0], onnx.helper.tensor_dtype_to_np_dtype
    values = {
        t.name: Declared(t.name, True, to_numpy(t.data_type), tuple(t.dims))
        for t in graph.initializer
    }
    for value in (*graph.input, *graph.output):
        tensor = value.type.tensor_type
        dims = tuple(dim.dim_value for dim in tensor.shape.dim)
        values[value.name] = Declared(value.name, False, to_numpy(tensor.elem_type), dims)
    plain = {a.name: a.s.decode() or onnx.helper.get_attribute_value(a) for a in node.attribute}
    inputs, outputs = (tuple(values[n] for n in names) for names in (node.input, node.output))
    shapes = [tuple(map(int, value.dims)) for value in inputs]
    ordinal = torch.cuda.current_device() if device == "cuda" else INTERPRETER
    described = Node(find_op(node.op_type), node.name, config_of(plain), inputs, outputs)
    return described.call(shapes, device_at(ordinal, True))


def run_op_benchmark(cases: Sequence[OpCase], json_path: Path | None = None) -> OpResults:
    """In Triton's interpreter this is a rehearsal, with no tuning and meaningless times."""
    device = default_device()
    ep.preload_cuda_libraries()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_empty_cache())
        if device == "cuda":
            torch.backends.cudnn.benchmark = True
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))  # ORT refuses the default.
        results = _empty_results(cases, device)
        clock = time.perf_counter()
        for stage in _run_stages(cases, results.rows, device):
            spent, clock = time.perf_counter() - clock, time.perf_counter()
            results.stage_seconds[stage] = results.stage_seconds.get(stage, 0.0) + spent
            if json_path:
                write_json(json_path, asdict(results))
    return results


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """Otherwise "untuned" would use the winners of an earlier tuning."""
    with (
        tempfile.TemporaryDirectory(prefix="ort-triton-") as folder,
        patch.dict(os.environ, ORT_TRITON_CACHE=folder),
    ):
        yield


def _run_stages(cases: Sequence[OpCase], rows: Sequence[Row], device: str) -> Iterator[str]:
    """Fill in the rows, naming the stage after each step."""
    contests = []
    for case, row in zip(cases, rows, strict=True):
        with row.attempting("planning"):
            contests.append(_Contest(case, row, device))
    yield "planning"
    compile_ahead(variant for contest in contests for variant in variants_of(contest.plan))
    yield "compiling"
    for contest in contests:
        with contest.row.attempting("baseline"):
            contest.time_baseline()
        yield "baseline"
        with contest.row.attempting("untuned"):
            contest.row.untuned = contest.time_ours()
        yield "untuned"
    if device == "cuda":
        planned = [contest for contest in contests if contest.nodes]
        _tune(planned)
        yield "tuning"
        for contest in planned:
            with contest.row.attempting("tuned"):
                contest.row.tuned = contest.time_ours()
            yield "tuned"


def _tune(contests: Sequence[_Contest]) -> None:
    try:
        ep.tune([node for contest in contests for node in contest.nodes])
    except Exception:
        for contest in contests:  # One at a time, to find the culprit and spare the rest.
            with contest.row.attempting("tuning"):
                ep.tune(contest.nodes)


def _empty_results(cases: Sequence[OpCase], device: str) -> OpResults:
    ceilings = measure_ceilings(device, "fp16")
    return OpResults(
        torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter",
        datetime.now(UTC).date().isoformat(),
        library_versions(device == "cuda"),
        ceilings["bytes_per_second"],
        ceilings["flops_per_second"],
        [Row(case.name, {**case.stored_shapes(), **case.weights}) for case in cases],
    )
