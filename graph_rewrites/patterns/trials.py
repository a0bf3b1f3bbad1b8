"""Ask a user's planner whether it takes some inputs, before a model comes to depend on that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ...ops.planning.plan import Device, Output
from ...ops.planning.registry import Call, Op
from ...ops.planning.tensor import Buffer, Role, Tensor
from ...ops.spec.node_format import Config
from ..graph.dims import Dims, dims_of

_DEVICE = Device("any", capability=90, multiprocessors=132, shared_memory=227 * 1024, tf32=True)
"""A rewrite is for no GPU in particular."""

_USUAL_SIZE = 128


@dataclass(frozen=True)
class Typed:
    dtype: ir.DataType
    dims: Dims | None

    @classmethod
    def of(cls, value: ir.Value, dtype: ir.DataType | None = None) -> Typed:
        assert value.dtype is not None
        return cls(dtype or value.dtype, dims_of(value))

    def shape(self, open_size: int) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else open_size for dim in self.dims or ())


def objection_of(
    op: Op, attributes: Mapping[str, Any], inputs: Sequence[Typed], outputs: Sequence[Typed]
) -> str | None:
    """Why the op cannot stand there, if so.

    A size that is open may equal any other, so the planner must refuse each of them in its place.
    """
    if any(each.dims is None for each in inputs):
        return "the rank of an input is unknown"
    dims = [dim for each in inputs for dim in each.dims or ()]
    fixed = [dim for dim in dims if isinstance(dim, int)]
    objections = []
    for size in dict.fromkeys([_USUAL_SIZE, *(fixed if len(fixed) < len(dims) else ())]):
        try:
            _plan(op, attributes, inputs, outputs, size)
        except Exception as error:  # Whatever it raises would fail the run.
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            objections.append(f"the planner refuses: {kind}{error}")
        else:
            return None
    return objections[0]


def _plan(
    op: Op,
    attributes: Mapping[str, Any],
    inputs: Sequence[Typed],
    outputs: Sequence[Typed],
    open_size: int,
) -> None:
    tensors = [
        Tensor.contiguous(Buffer(Role.INPUT, index), each.dtype.numpy(), each.shape(open_size))
        for index, each in enumerate(inputs)
    ]
    expected = [Output(each.dtype.numpy()) for each in outputs]
    plan = Call(op, Config(dict(attributes)), tensors, expected, _DEVICE).plan()
    open_dims = {dim for each in inputs for dim in each.dims or () if isinstance(dim, str)}
    for planned, each in zip(plan.outputs, outputs, strict=True):
        if each.dims is None:
            continue
        sizes = zip(planned.shape, each.dims, each.shape(open_size), strict=False)
        known = [(size, want) for size, dim, want in sizes if dim == want or dim in open_dims]
        if planned.ndim != len(each.dims) or any(size != want for size, want in known):
            raise ValueError(
                f"it gives the shape {list(planned.shape)} where the model has "
                f"{list(each.shape(open_size))}"
            )
