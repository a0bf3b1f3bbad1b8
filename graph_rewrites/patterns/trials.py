"""Ask a user's planner whether it takes some inputs, before a model comes to depend on that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ...ops.planning.plan import Device, Output
from ...ops.planning.registry import Call, Op, users_op
from ...ops.planning.tensor import Buffer, Role, Tensor
from ...ops.spec.node_format import Config
from ..graph.dims import Dims, dims_of

_DEVICE = Device("any", capability=90, multiprocessors=132, shared_memory=227 * 1024, tf32=True)
"""A rewrite is for no GPU in particular."""

_USUAL_SIZE = 128

Trial = list[Any]
"""A question to a planner and its answer, fit for JSON."""

_recorded: ContextVar[list[Trial] | None] = ContextVar("trials", default=None)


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
    """Why the op cannot stand there, if so."""
    objection = _objection(op, attributes, inputs, outputs)
    if (trials := _recorded.get()) is not None:
        tensors = [[(each.dtype, each.dims) for each in side] for side in (inputs, outputs)]
        trials.append([op.name, op.domain, dict(attributes), tensors, objection])
    return objection


@contextmanager
def recorded_trials() -> Iterator[list[Trial]]:
    """A rewrite holds only as long as these do, and a planner's answers can depend on anything."""
    token = _recorded.set(trials := list[Trial]())
    try:
        yield trials
    finally:
        _recorded.reset(token)


def still_holds(trial: Trial) -> bool:
    name, domain, attributes, tensors, objection = trial
    inputs, outputs = (
        [Typed(ir.DataType(dtype), None if dims is None else tuple(dims)) for dtype, dims in side]
        for side in tensors
    )
    op = users_op(name, domain)
    return op is not None and _objection(op, attributes, inputs, outputs) == objection


def _objection(
    op: Op, attributes: Mapping[str, Any], inputs: Sequence[Typed], outputs: Sequence[Typed]
) -> str | None:
    """An open size may equal any other, so the planner must refuse each of them in its place."""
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
