"""Run one op on torch tensors, on the GPU or in the interpreter, and check what it wrote."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from ort_triton import ep
from ort_triton.ep.cuda.devices import INTERPRETER, device_at
from ort_triton.ep.eager.direct import LoadedPlan, torch_device, torch_dtype
from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.plan import Output
from ort_triton.ops.planning.registry import Call, find_op
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor
from ort_triton.ops.spec.node_format import Config

from .candidates import detours, plan_with
from .graphs import assert_outputs_agree

ON_GPU = ep.execution_mode() is ep.Mode.CUDA
ORDINAL = 0 if ON_GPU else INTERPRETER
DEVICE = torch_device(ORDINAL)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=["fp16", "bf16", "fp32"])
needs_tma = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)

_MARGIN = 256
_POISON = 113


def random(*shape, dtype=torch.float32, scale=1.0, seed=0):
    """Seeded values on the CPU. Integers cover their whole range."""
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator) * scale).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, generator=generator, dtype=dtype)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def step(op, *args, **attributes):
    return {"op": op, "args": list(args), **attributes}


def numpy_dtype(dtype):
    return np.dtype(str(dtype).removeprefix("torch."))


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    wide = tensor.double() if tensor.is_floating_point() else tensor
    return wide.numpy().astype(numpy_dtype(tensor.dtype))


def assert_close(actual, expected):
    """`expected` is exact, or float64. It is rounded once, to the type of `actual`."""
    assert_outputs_agree([to_numpy(actual)], [to_numpy(expected.to(actual.dtype))])


@dataclass
class Trial:
    """One use of an op, and the result that an independent reference gives."""

    op: str
    inputs: list[torch.Tensor]
    attributes: dict
    expected: torch.Tensor | None = None
    dtype: torch.dtype | None = None
    """The output's, if not the first input's."""
    channels_last: bool = False
    """The output's layout."""
    aligned: bool = True
    tf32: bool = False
    constants: tuple[int, ...] = ()

    def call(self, device=None):
        """As in a session, the first input's first size, the batch, may change between runs."""
        inputs, batch = [], self.inputs[0].shape[:1]
        for index, x in enumerate(self.inputs):
            shape = list(x.shape)
            if x.shape[:1] == batch and index not in self.constants:
                shape[:1] = map(Dynamic, batch)
            buffer = Buffer(Role.INPUT, index, self.aligned, index in self.constants)
            inputs.append(Tensor(buffer, numpy_dtype(x.dtype), tuple(shape), x.stride()))
        output = Output(numpy_dtype(self.dtype or self.inputs[0].dtype), aligned=self.aligned)
        views = {}
        if self.channels_last:
            last = self.inputs[0].ndim - 1
            views[0] = (0, last, *range(1, last))
        device = replace(device or device_at(ORDINAL, False), tf32=self.tf32)
        return Call(find_op(self.op), Config(self.attributes, {}, views), inputs, [output], device)

    def run(self, choice=None):
        """The output. Inputs lie among NaNs, and the output in poison that must stay around it."""
        plan = plan_with(self.call(), choice)
        [stored] = plan.outputs
        start, size = _MARGIN + (not self.aligned), int(stored.size)
        memory = torch.full((start + size + _MARGIN,), _POISON).to(torch_dtype(stored.dtype))
        written, before = memory.to(DEVICE, copy=True), ep.launch_count()
        inputs = [_among_nans(x, start) for x in self.inputs]
        LoadedPlan(plan).run(inputs, [written[start:]])
        assert ep.launch_count() - before == len(plan.launches) >= bool(size)
        written = written.cpu()
        for margin in (slice(start), slice(start + size, None)):
            assert torch.equal(written[margin], memory[margin]), "it wrote outside the output"
        output = written[start : start + size].view([int(n) for n in stored.shape])
        return output.movedim(-1, 1) if self.channels_last else output

    def check(self, choice=None):
        assert_close(self.run(choice), self.expected)

    def check_launches(self, count, choice=None):
        assert len(plan_with(self.call(), choice).launches) == count
        self.check(choice)

    def check_every_path(self):
        """Check one tile for each way through the planner, or else every candidate."""
        paths = {}
        for candidate in self.call().plan().candidates:
            paths.setdefault(path_of(candidate), candidate)
        for candidate in paths.values():
            self.check(repr(candidate))
        return list(paths.values())

    def check_split_and_repacked(self):
        launches = []
        for tile in detours(self.call()):
            self.check(tile)
            launches.append(len(plan_with(self.call(), tile).launches))
        assert 1 < launches[0] < launches[2] > launches[1] > 1, "a detour was not taken"


def trial_of_shapes(op, shapes, dtype, **attributes):
    """A trial with shapes and no data, channels-last where there are images."""
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    images = len(shapes[0]) in (4, 5)
    inputs = [channels_last(x) if x.ndim in (4, 5) else x for x in inputs]
    result = None if dtype.is_floating_point else torch.int32
    weights = tuple(index for index, shape in enumerate(shapes) if shape[:1] != shapes[0][:1])
    return Trial(op, inputs, attributes, None, result, images, constants=weights)


def path_of(candidate):
    if not hasattr(candidate, "splits"):
        return candidate
    return candidate.splits > 1, *(flag for flag in candidate if isinstance(flag, bool))


def _among_nans(tensor, start):
    """The device memory from the tensor's first element on."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = reach + 1 if tensor.numel() else 0
    filler = torch.nan if tensor.is_floating_point() else _POISON
    memory = torch.full((start + span + _MARGIN,), filler).to(tensor.dtype)
    memory[start : start + span] = tensor.as_strided([span], [1])
    return memory.to(DEVICE)[start:]
