"""Spell out vector norms, InstanceNorm and GroupNorm as reductions and arithmetic, for fusion.

ONNX Runtime's kernels for them take no neighbours, and need a convolution's result channels-first.
The reductions read any layout, and the arithmetic joins the activation and residual that follow.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import widened_from
from ..graph.values import (
    FLOATS,
    RESHAPES,
    attribute_of,
    constant_of,
    given_inputs,
    input_of,
    next_node,
    producer_of,
    standard_op,
    supersede,
)
from ..nodes.description import OLDEST_OPSET
from ..nodes.reduction_anchors import reduced_axes
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter

_FP32 = ir.DataType.FLOAT


def decompose_norms(model: ir.Model, report: Report) -> None:
    """All steps are in fp32. Left alone: axes, scales and biases that a run can change."""
    graph = model.graph
    norms = [node for node in graph if standard_op(node) in _DECOMPOSITIONS]
    if not norms or graph.opset_imports[""] < OLDEST_OPSET:
        return
    unfusable = unfusable_nodes(graph)
    for node in norms:
        try:
            if node in unfusable:
                raise Refusal(unfusable[node])
            x = input_of(node, 0)
            if x is None or x.dtype not in FLOATS or x.shape is None:
                raise Refusal("its input is not a float32, float16 or bfloat16 of known rank")
            _DECOMPOSITIONS[node.op_type](node, x)
            report.simplified[f"{node.op_type} turned into reductions"] += 1
        except Refusal as refusal:
            report.leave_alone(node, refusal)


def _in_fp32(op: TypedInserter, x: ir.Value) -> ir.Value:
    """Each reader gets a Cast of its own, since a shared one could not be fused."""
    x = widened_from(x) or x
    return x if x.dtype == _FP32 else op.Cast(x, to=_FP32)


def _like(op: TypedInserter, result: ir.Value, x: ir.Value) -> ir.Value:
    return result if x.dtype == _FP32 else op.Cast(result, to=x.dtype)


def _vector_norm(node: ir.Node, x: ir.Value) -> None:
    axes, op = reduced_axes(node), TypedInserter(node)
    wide = _in_fp32(op, x)
    terms = op.Abs(wide) if node.op_type == "ReduceL1" else op.Mul(wide, wide)
    total = op.ReduceSum(terms, axes=axes, keepdims=attribute_of(node, "keepdims", 1))
    supersede(node, _like(op, op.Sqrt(total) if node.op_type == "ReduceL2" else total, x))


def _group_norm(node: ir.Node, x: ir.Value) -> None:
    require(attribute_of(node, "stash_type", _FP32) == _FP32, "it does not compute in float32")
    _normalise(node, x, attribute_of(node, "num_groups", 0), last=node)


def _instance_norm(node: ir.Node, x: ir.Value) -> None:
    """Exporters write GroupNorm as this op on [batch, groups, rest], between two Reshapes."""
    dims, before, after = dims_of(x) or (), producer_of(x, *RESHAPES), next_node(node, *RESHAPES)
    if len(dims) < 3 or not isinstance(groups := dims[1], int):
        raise Refusal("its number of channels is unknown")
    if before and after:
        source = given_inputs(before)[0]
        whole = dims_of(source) or ()
        is_restored = after.inputs[0] is node.outputs[0] and dims_of(after.outputs[0]) == whole
        if is_restored and _channels(source, groups) and whole[0] == dims[0]:
            return _normalise(node, source, groups, last=after)
    return _normalise(node, x, groups, last=node)


def _channels(x: ir.Value, groups: int) -> int | None:
    """How many channels there are, if they have spatial axes and fill the groups evenly."""
    dims = dims_of(x) or ()
    if len(dims) < 3 or not isinstance(dims[1], int):
        return None
    return dims[1] if 0 < groups <= dims[1] and dims[1] % groups == 0 else None


def _normalise(node: ir.Node, x: ir.Value, groups: int, last: ir.Node) -> None:
    """Replace `last` by `x`, normalised in groups with the parameters of `node`.

    Each channel is averaged first, which suits any layout, and then the channels of each group.
    """
    channels, rank = _channels(x, groups), len(dims_of(x) or ())
    if channels is None:
        raise Refusal("its channels are not known to fill its groups")
    scale, bias = (_per_channel(input_of(node, index), groups, channels) for index in (1, 2))
    op, size = TypedInserter(last), channels // groups
    is_one_reduction = groups in (1, channels)

    def group_means(value: ir.Value) -> ir.Value:
        means = op.ReduceMean(value, axes=range(1 if groups == 1 else 2, rank))
        if is_one_reduction:
            return means
        return op.ReduceMean(op.Reshape(means, [0, groups, size, *[1] * (rank - 3)]), axes=[2])

    def to_channels(statistic: ir.Value) -> ir.Value:
        if is_one_reduction:
            return statistic
        return op.Gather(statistic, np.arange(channels) // size, axis=1)

    mean = to_channels(group_means(_in_fp32(op, x)))
    deviation = op.Sub(_in_fp32(op, x), mean)
    variance = group_means(op.Mul(deviation, deviation))
    root = op.Sqrt(op.Add(variance, attribute_of(node, "epsilon", 1e-5)))
    inverse_root = to_channels(op.Reciprocal(root))
    # Subtracting again costs less than storing the deviations.
    result = op.Mul(op.Sub(_in_fp32(op, x), mean), inverse_root)
    for op_type, terms, neutral in (("Mul", scale, 1), ("Add", bias, 0)):
        if (terms != neutral).any():
            result = op(op_type, result, terms.astype(np.float32).reshape(-1, *[1] * (rank - 2)))
    supersede(last, _like(op, result, x))


def _per_channel(parameter: ir.Value | None, groups: int, channels: int) -> np.ndarray:
    """A scale or bias, which is given for each group or for each channel."""
    array = constant_of(parameter)
    if array is None or array.shape not in ((groups,), (channels,)):
        raise Refusal("its scale or bias is not a constant for each group or channel")
    return array.repeat(channels // array.size)


_DECOMPOSITIONS: dict[str, Callable[[ir.Node, ir.Value], None]] = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _vector_norm),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
}
