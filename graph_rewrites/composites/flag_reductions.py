"""Reduce booleans in fp32, which has kernels. Exporters write `any` and `all` in int64."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.operands import number_of
from ..graph.values import attribute_of, given_inputs, is_op, next_node, producer_of, supersede
from ..nodes.reduction_anchors import reduced_axes
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter

_BOOL = ir.DataType.BOOL
_COUNTS = (ir.DataType.INT32, ir.DataType.INT64)
_LARGEST_EXACT = 2**24


def reduce_flags_as_floats(model: ir.Model, report: Report) -> None:
    """Left alone: a count that may be too large for fp32."""
    found = list(filter(_flags_of, model.graph))
    reserved = reserved_nodes(model.graph) if found else {}
    for node in found:
        if node not in reserved and (flags := _flags_of(node)):
            with suppress(Refusal):
                supersede(node, _reduced(node, flags))
                report.simplified["reduction of booleans done in float32"] += 1


def _flags_of(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "ReduceMax", "ReduceMin", "ReduceSum"):
        return None
    x = given_inputs(node)[0]
    if x.dtype in _COUNTS and (cast := producer_of(x, "Cast")):
        x = given_inputs(cast)[0]
    return x if x.dtype == _BOOL else None


def _is_any(count: ir.Node) -> bool:
    """Whether it is only asked if it is above 0, which no rounding changes."""
    test = next_node(count, "Greater")
    return test is not None and number_of(given_inputs(test)[1]) == 0


def _reduced(node: ir.Node, flags: ir.Value) -> ir.Value:
    axes, op, dtype = reduced_axes(node), TypedInserter(node), given_inputs(node)[0].dtype
    assert dtype is not None
    if node.op_type == "ReduceSum" and not _is_any(node):
        dims = dims_of(flags)
        sizes = static(dims[axis] for axis in axes) if dims else None
        require(sizes and math.prod(sizes) <= _LARGEST_EXACT, "it may count beyond 2^24")
    numbers = op.Cast(flags, to=ir.DataType.FLOAT)
    result = op(node.op_type, numbers, axes=axes, keepdims=attribute_of(node, "keepdims", 1))
    if node.op_type == "ReduceSum":
        return op.Cast(result, to=dtype)
    verdict = op.Greater(result, 0.0)
    if dtype == _BOOL:
        return verdict
    # Of nothing, the extreme is an infinity in floats and the type's limit in integers.
    limits, is_max = np.iinfo(dtype.numpy()), node.op_type == "ReduceMax"
    is_empty = op.Less(result, 0.0) if is_max else op.Greater(result, 1.0)
    limit = np.array(limits.min if is_max else limits.max, dtype.numpy())
    return op.Where(is_empty, limit, op.Cast(verdict, to=dtype))
