"""Made-up tensors for one call, on which its plans can be compared and timed."""

from __future__ import annotations

import statistics

import torch

from ...ops.planning.plan import Plan
from ...ops.planning.registry import Call
from ...ops.planning.tensor import Tensor
from ...ops.spec.program import QUANTIZED_RESULT
from ..eager.direct import LoadedPlan, torch_device, torch_dtype

_REPLAYS = 5
_L2_FLUSH_BYTES = 256 * 2**20
_COPIES_BYTES = 512 * 2**20
# Summing in another order changes the last bits, and a miscompiled kernel changes far more.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 2e-3, torch.float64: 1e-9}
# Before a quantiser, those bits can decide a whole step.
_FLIPPED_SHARE, _LARGEST_FLIP = 0.02, 1 / 32


class Workbench:
    def __init__(self, call: Call) -> None:
        self._ordinal = ordinal = call.device.ordinal
        self._call = call
        self.quantizes = '"QuantizeLinear"' in call.config.to_json()
        self._generator = torch.Generator(torch_device(ordinal)).manual_seed(0)
        self.inputs = [self._random(tensor) for tensor in call.inputs]
        for index, value in call.plan().typical.items():
            self.inputs[index].fill_(value)

    def outputs(self, plan: Plan) -> list[torch.Tensor]:
        """What `plan` computes, into memory that shows any element it leaves unwritten."""
        outputs = [self._allocate(tensor).fill_(113) for tensor in plan.outputs]
        LoadedPlan(plan).run(self.inputs, outputs)
        if f'"{QUANTIZED_RESULT}"' in self._call.config.to_json():
            # A last bit of the range moves many bytes, so only the range and the floats compare.
            outputs[-3:] = [outputs[-2]]
        return outputs

    def seconds(self, plan: Plan, repeats: int = 16) -> float:
        """The time of one run of `plan` among others in a CUDA graph.

        As in a real run, activations are in the L2 cache if they fit, and weights are not.
        """
        loaded, runs = LoadedPlan(plan), self.runs(plan, repeats)
        flush = torch.zeros(_L2_FLUSH_BYTES // 4, device=self._ordinal)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._ordinal)
        stream.wait_stream(torch.cuda.current_stream(self._ordinal))
        with torch.cuda.stream(stream):
            # Unlike torch.cuda.graph, this neither collects garbage nor empties the allocator.
            graph.capture_begin()
            try:
                for inputs, outputs in runs:
                    loaded.run(inputs, outputs)
            finally:
                graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * _REPLAYS)]
            spans = list(zip(events[::2], events[1::2], strict=True))
            for start, end in spans:
                flush.sum()
                start.record()
                graph.replay()
                end.record()
            stream.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3 / len(runs)

    def runs(self, plan: Plan, most: int) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Inputs and outputs. Each run has its own weights, and its own caches, in place."""
        outputs = [self._allocate(tensor) for tensor in plan.outputs]
        shared = {o: i for o, i in plan.in_place if outputs[o].shape == self.inputs[i].shape}
        cold = {i for i, t in enumerate(self._call.inputs) if t.buffer.constant and t.aligned}
        cold.update(i for i in shared.values() if self._call.inputs[i].aligned)
        cold_bytes = sum(self.inputs[index].nbytes for index in cold)
        runs = []
        for _ in range(max(2, min(most, _COPIES_BYTES // max(cold_bytes, 1)))):
            inputs = [x.clone() if i in cold else x for i, x in enumerate(self.inputs)]
            runs.append(
                (inputs, [inputs[shared[o]] if o in shared else y for o, y in enumerate(outputs)])
            )
        return runs

    def _allocate(self, tensor: Tensor) -> torch.Tensor:
        skew = 0 if tensor.aligned else 1
        device, dtype = torch_device(self._ordinal), torch_dtype(tensor.dtype)
        memory = torch.zeros(int(tensor.span) + skew, dtype=dtype, device=device)
        return memory.as_strided(list(map(int, tensor.shape)), list(map(int, tensor.strides)), skew)

    def _random(self, tensor: Tensor) -> torch.Tensor:
        """Wide integers stay zero, since they may be indices."""
        values = self._allocate(tensor)
        if values.is_floating_point():
            values.normal_(0, 0.1 if tensor.buffer.constant else 1, generator=self._generator)
        elif values.element_size() == 1:
            values.random_(generator=self._generator)
        return values


def agree(outputs: list[torch.Tensor], expected: list[torch.Tensor], flips: bool = False) -> bool:
    """Whether two plans computed the same, apart from rounding, and from `flips` of a quantiser."""
    for actual, wanted in zip(outputs, expected, strict=True):
        if not wanted.is_floating_point():
            close = actual == wanted
        else:
            tolerance, actual, wanted = _TOLERANCES[wanted.dtype], actual.double(), wanted.double()
            typical = float(wanted.nan_to_num(0, 0, 0).abs().mean().nan_to_num())
            close = torch.isclose(actual, wanted, tolerance, tolerance * typical, equal_nan=True)
        if not (close.all() or (flips and _are_flips(actual[~close], wanted[~close], wanted))):
            return False
    return True


def _are_flips(actual: torch.Tensor, wanted: torch.Tensor, whole: torch.Tensor) -> bool:
    """Few, and small. Later steps may have scaled them, so the step itself is unknown."""
    peak = float(whole.double().nan_to_num(0, 0, 0).abs().max())
    largest = max(peak * _LARGEST_FLIP, 0 if whole.is_floating_point() else 1)
    are_small = bool(((actual.double() - wanted.double()).abs() <= largest).all())
    return are_small and len(actual) <= max(2, _FLIPPED_SHARE * whole.numel())
