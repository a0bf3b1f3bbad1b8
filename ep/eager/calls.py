"""Calls a registered op on torch tensors, through the planner that a session would use."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import torch

from ...ops.planning.dynamic import Dynamic
from ...ops.planning.plan import Output
from ...ops.planning.registry import Call, Op, find_op
from ...ops.planning.sizes import VECTOR_BYTES, noting_alignment
from ...ops.planning.tensor import Buffer, Role, Tensor
from ...ops.spec.node_format import DOMAIN, Config
from ..cuda.devices import INTERPRETER, Mode, device_at, execution_mode
from ..planning.choices import best_plan
from ..planning.fitting import fitted
from .direct import LoadedPlan, torch_dtype

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool]
"""A tensor's type, shape, strides and alignment."""
_IMAGE_RANKS = (4, 5)
"""torch has a channels-last format for these."""


@dataclass(frozen=True)
class _Attributes:
    """Plans are looked up by the text: a caller may change its lists, and 0.0 equals -0.0."""

    text: str
    values: dict[str, Any] = field(compare=False)


def call(
    op: str,
    /,
    *inputs: torch.Tensor,
    out: torch.Tensor | Sequence[torch.Tensor] | None = None,
    domain: str = DOMAIN,
    **attributes: Any,
) -> Any:
    """Run an op on torch's current stream, and return its output or a tuple of them.

    `out` may be an input. Nothing is recorded for autograd. fp32 products use TF32 only if
    `torch.set_float32_matmul_precision` allows it.
    """
    found = find_op(op, domain)
    targets = [out] if isinstance(out, torch.Tensor) else list(out or ())
    ordinal = _ordinal_of([*inputs, *targets])
    if not found.is_built_in:  # Users' kernels are written for ONNX tensors, which are contiguous.
        inputs = tuple(tensor.contiguous() for tensor in inputs)
    reads_in_place = bool(targets) and _reads_in_place(found, attributes)
    written = [
        t if _can_write(found, t, inputs, reads_in_place) else t.new_empty(t.shape) for t in targets
    ]
    loaded = _load(
        found,
        _Attributes(repr(attributes), attributes),
        tuple(map(_layout_of, inputs)),
        tuple(map(_layout_of, written)),
        ordinal,
        torch.get_float32_matmul_precision() != "highest",
    )
    written = written or [_allocate(tensor, inputs[0].device) for tensor in loaded.plan.outputs]
    loaded.run(inputs, written)
    if targets:  # So that autograd notices if it had saved one of them.
        torch.autograd.graph.increment_version(targets)
    results = [
        t if t is w else t.copy_(w) for t, w in zip(targets or written, written, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@functools.lru_cache(1024)
def _load(
    op: Op,
    attributes: _Attributes,
    inputs: tuple[Layout, ...],
    outputs: tuple[Layout, ...],
    ordinal: int,
    tf32: bool,
) -> LoadedPlan:
    def describe(role: Role, index: int, layout: Layout) -> Tensor:
        dtype, shape, strides, aligned = layout
        if shape and shape == inputs[0][1]:  # Take its first axis for a batch.
            shape = (noting_alignment(Dynamic(shape[0])), *shape[1:])
        name = str(dtype).removeprefix("torch.")
        return Tensor(Buffer(role, index, aligned), np.dtype(name), shape, strides)

    given = [describe(Role.OUTPUT, index, layout) for index, layout in enumerate(outputs)]
    request = Call(
        op,
        Config(attributes.values),
        [describe(Role.INPUT, index, layout) for index, layout in enumerate(inputs)],
        [Output(tensor.dtype, given=tensor) for tensor in given],
        device_at(ordinal, tf32),
    )
    first = request.inputs[0]
    if not given and op.is_built_in and first.ndim in _IMAGE_RANKS and first.memory_order[-1] == 1:
        # As in torch, a channels-last input gives a channels-last output.
        outputs_last = [Output(given=_channels_last(t)) for t in request.plan().outputs]
        request = replace(request, outputs=outputs_last)
    return LoadedPlan(fitted(request, best_plan(request)))


def _channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim not in _IMAGE_RANKS:
        return tensor
    last = tensor.ndim - 1
    stored = tensor.view(0, *range(2, last + 1), 1).shape
    return Tensor.contiguous(tensor.buffer, tensor.dtype, stored).view(0, last, *range(1, last))


def _allocate(tensor: Tensor, device: torch.device) -> torch.Tensor:
    shape, strides = list(map(int, tensor.shape)), list(map(int, tensor.strides))
    return torch.empty_strided(shape, strides, dtype=torch_dtype(tensor.dtype), device=device)


def _layout_of(tensor: torch.Tensor) -> Layout:
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned


def _ordinal_of(tensors: Sequence[torch.Tensor]) -> int:
    if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise TypeError("an op takes one or more torch tensors, and its attributes by keyword")
    device, *others = {tensor.device for tensor in tensors}
    if others:
        raise ValueError(f"the tensors are on both {device} and {others[0]}")
    if device.type != ("cpu" if execution_mode() is Mode.INTERPRETER else "cuda"):
        raise ValueError(
            f"the tensors are on {device}: kernels run on CUDA tensors, "
            "or on CPU tensors with TRITON_INTERPRET=1"
        )
    return device.index if device.type == "cuda" else INTERPRETER


def _reads_in_place(op: Op, attributes: dict[str, Any]) -> bool:
    """Whether each element of the one output depends only on those in its own position."""
    if not op.is_built_in or op.name != "FusedElementwise":
        return False
    return all(step.is_elementwise for step in op.check_attributes(attributes)["epilogue"].steps)


def _can_write(
    op: Op, out: torch.Tensor, inputs: Sequence[torch.Tensor], reads_in_place: bool
) -> bool:
    """Whether kernels may write straight to `out`, rather than to a copy."""
    if not out.is_contiguous():
        if any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
            raise ValueError("out is an expanded tensor, whose elements share memory")
        if not op.is_built_in:
            return False

    def is_in_place(tensor: torch.Tensor) -> bool:
        same_elements = (tensor.data_ptr(), _layout_of(tensor)) == (out.data_ptr(), _layout_of(out))
        return reads_in_place and same_elements

    memory = out.untyped_storage().data_ptr()
    return all(t.untyped_storage().data_ptr() != memory or is_in_place(t) for t in inputs)
