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
    add_constant,
    add_integers,
    attribute_of,
    constant_of,
    given_inputs,
    input_of,
    is_op,
    sole_reader,
    standard_op,
    supersede,
)
from ..nodes.description import OLDEST_OPSET
from ..nodes.reduction_anchors import reduced_axes
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report
from ..shapes.inference import insert_inferred, insert_on_axes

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


class _Replacement:
    """Writes the nodes that take the place of one that computes a function of `x`.

    `op("Add", x, y)` adds one.
    """

    def __init__(self, node: ir.Node, x: ir.Value) -> None:
        assert node.graph is not None and x.dtype is not None
        self.node, self.graph, self.x, self.dtype = node, node.graph, x, x.dtype

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        return insert_inferred(self.node, op_type, inputs, **attributes)

    def constant(self, name_hint: str, array: np.ndarray | float) -> ir.Value:
        return add_constant(self.graph, name_hint, np.asarray(array, np.float32))

    def x_in_fp32(self) -> ir.Value:
        """Each reader gets a Cast of its own, since a shared one could not be fused."""
        x = widened_from(self.x) or self.x
        return x if x.dtype == _FP32 else self("Cast", x, to=int(_FP32))

    def finish(self, result: ir.Value) -> None:
        if self.dtype != _FP32:
            result = self("Cast", result, to=int(self.dtype))
        supersede(self.node, result)


def _vector_norm(node: ir.Node, x: ir.Value) -> None:
    axes, op = reduced_axes(node), _Replacement(node, x)
    x = op.x_in_fp32()
    terms = op("Abs", x) if node.op_type == "ReduceL1" else op("Mul", x, x)
    keepdims = attribute_of(node, "keepdims", 1)
    total = insert_on_axes(node, "ReduceSum", terms, axes, keepdims=keepdims)
    op.finish(op("Sqrt", total) if node.op_type == "ReduceL2" else total)


def _group_norm(node: ir.Node, x: ir.Value) -> None:
    if attribute_of(node, "stash_type", _FP32) != _FP32:
        raise Refusal("it does not compute in float32")
    _normalise(node, x, attribute_of(node, "num_groups", 0), last=node)


def _instance_norm(node: ir.Node, x: ir.Value) -> None:
    """Exporters write GroupNorm as this op on [batch, groups, rest], between two Reshapes."""
    dims, before, after = dims_of(x) or (), x.producer(), sole_reader(node.outputs[0])
    if len(dims) < 3 or not isinstance(groups := dims[1], int):
        raise Refusal("its number of channels is unknown")
    if before and after and is_op(before, *RESHAPES) and is_op(after, *RESHAPES):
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
    op, size = _Replacement(last, x), channels // groups
    is_one_reduction = groups in (1, channels)

    def group_means(value: ir.Value) -> ir.Value:
        means = insert_on_axes(last, "ReduceMean", value, range(1 if groups == 1 else 2, rank))
        if is_one_reduction:
            return means
        shape = add_integers(op.graph, "shape", [0, groups, size, *[1] * (rank - 3)])
        return insert_on_axes(last, "ReduceMean", op("Reshape", means, shape), [2])

    def to_channels(statistic: ir.Value) -> ir.Value:
        if is_one_reduction:
            return statistic
        group_of = add_integers(op.graph, "groups", [c // size for c in range(channels)])
        return op("Gather", statistic, group_of, axis=1)

    mean = to_channels(group_means(op.x_in_fp32()))
    deviation = op("Sub", op.x_in_fp32(), mean)
    variance = group_means(op("Mul", deviation, deviation))
    epsilon = op.constant("epsilon", attribute_of(node, "epsilon", 1e-5))
    inverse_root = to_channels(op("Reciprocal", op("Sqrt", op("Add", variance, epsilon))))
    # Subtracting again costs less than storing the deviations.
    result = op("Mul", op("Sub", op.x_in_fp32(), mean), inverse_root)
    for op_type, role, terms, neutral in (("Mul", "scale", scale, 1), ("Add", "bias", bias, 0)):
        if (terms != neutral).any():
            result = op(op_type, result, op.constant(role, terms.reshape(-1, *[1] * (rank - 2))))
    op.finish(result)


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
