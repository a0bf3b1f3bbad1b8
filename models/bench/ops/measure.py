"""What the worker of one op does: compile beside the others, then time each side alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from .... import ep
from ....ep.planning.choices import best_plan
from ....ep.tuning import tuner
from ....graph_rewrites import rewrite_model
from ....ops.spec.node_format import DOMAIN
from ...sessions import check_that_kernels_ran, planned_nodes
from ...workers.turns import Need, in_background, wait_for
from ..results import CaseName, Figures, Row
from .cases import OpCase
from .runners import Runner, Tensors, random_inputs, session_runner, time_runs, torch_runner

_ERROR_LIMITS = {torch.float16: 1e-2, torch.float32: 3e-3, torch.int32: 0.0, torch.int8: 1 / 127}
"""For the worst element, over the largest. Unfused fp16 rounds often, and fp32 means TF32."""
_FLIPPED_SHARE = 0.002
"""How many quantised results may have been rounded the other way."""


def time_case(case: OpCase, device: str) -> list[Row]:
    """A timing says `what` ran, and whether the host `held_up` the GPU with its launches."""
    wait_for(Need.SHARED_GPU)
    if device == "cuda":
        ep.preload_cuda_libraries()
        torch.backends.cudnn.benchmark = True
        torch.cuda.set_stream(torch.cuda.Stream())  # ORT refuses the default.
    contest = _Contest(case, device)
    if device == "cuda":
        in_background(tuner.compiled_contests, contest.nodes)

    wait_for(Need.WHOLE_MACHINE)
    sides = {"baseline": contest.time_baseline, "untuned": contest.time_ours}
    if device == "cuda":
        sides["tuned"] = contest.time_tuned
    rows = [Row(name := CaseName(case.name), "plan", contest.work)]
    for side, measure in sides.items():
        try:
            rows.append(Row(name, side, measure()))
        except Exception as error:
            rows.append(Row(name, side, failure=f"{type(error).__name__}: {str(error).strip()}"))
    return rows


class _Contest:
    def __init__(self, case: OpCase, device: str) -> None:
        self.case, self.device, self.original = case, device, case.model()
        self.ours = self.original if case.in_torch else rewrite_model(self.original).model
        nodes = self.ours.graph.node
        if [node.domain for node in nodes] != [DOMAIN]:
            raise RuntimeError(f"it is not one custom node, but {[n.op_type for n in nodes]}")
        inputs = zip(self.ours.graph.input, case.stored_shapes().values(), strict=True)
        feeds = {value.name: np.zeros(shape, case.dtype) for value, shape in inputs}
        self.nodes = planned_nodes(self.ours.SerializeToString(), device, feeds)
        self.expected: torch.Tensor | None = None
        _, call = self.nodes[0]
        (output,) = (plan := call.plan()).outputs
        dtype = getattr(torch, case.output_dtype)
        self.output_like = torch.empty(output.shape, dtype=dtype, device="meta")
        named = zip(nodes[0].input, call.inputs, strict=True)
        moved = [output, *(tensor for name, tensor in named if name not in case.unread)]
        self.work = {
            "shapes": {**case.stored_shapes(), **case.weights},
            "bytes": sum(int(tensor.size) * tensor.dtype.itemsize for tensor in moved),
            "flops": int(plan.flops),
        }

    def time_baseline(self) -> Figures:
        """The first baseline gives the expected output, and the fastest gives the time."""
        timings = []
        for runner in self._baselines(random_inputs(self.case, self.device)):
            if self.expected is None:
                self.expected = runner.run().to(self.device, copy=True)
            timings.append(self._time(runner))
        return min(timings, key=lambda timing: timing["seconds"])

    def time_ours(self) -> Figures:
        inputs, launches = random_inputs(self.case, self.device), ep.launch_count()
        runner = session_runner(self.ours, inputs, self.output_like, self.device, with_library=True)
        with ep.record_nodes() as self.nodes:
            timing = self._time(runner)
        check_that_kernels_ran(launches)
        return timing | {"what": best_plan(self.nodes[0][1]).choice or "-"}

    def time_tuned(self) -> Figures:
        ep.tune(self.nodes)
        return self.time_ours()

    def _time(self, runner: Runner) -> Figures:
        seconds, held_up = time_runs(runner)
        error = self._checked_error(runner.run().to(self.device))
        return {"what": runner.description, "seconds": seconds, "held_up": held_up, "error": error}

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
            return 0.0  # The baseline's failure has a row of its own.
        if (output.shape, output.dtype) != (self.expected.shape, self.expected.dtype):
            raise RuntimeError("its output's shape or type is not the baseline's")
        expected = self.expected.double()
        error = float((output.double() - expected).abs_().max() / expected.abs().max())
        if not error <= _ERROR_LIMITS[output.dtype]:
            raise RuntimeError(f"its output differs from the baseline's by {error:.2g}")
        flips = int((output != self.expected).sum()) if output.dtype == torch.int8 else 0
        if flips > max(2, _FLIPPED_SHARE * output.numel()):
            raise RuntimeError(f"{flips} elements of its output differ from the baseline's")
        return error
