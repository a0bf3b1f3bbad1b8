"""Take norms apart into what fusion knows: a reduction or a normalisation, and arithmetic.

ONNX Runtime's kernels for them take no neighbours, and need a convolution's result channels-first.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import widened_from
from ..graph.values import FLOATS, attribute_of, constant_of, input_of, standard_op, supersede
from ..nodes.description import OLDEST_OPSET
from ..nodes.reduction_anchors import reduced_axes
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter
from .normalisations import Normalisation, insert_normalisation, ungrouped

_FP32 = ir.DataType.FLOAT


def decompose_norms(model: ir.Model, report: Report) -> None:
    """Left alone: axes that a run can change, and groups of an unknown number of channels."""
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
        except Refusal as refusal:
            report.leave_alone(node, refusal)


def _vector_norm(node: ir.Node, x: ir.Value) -> None:
    """In fp32, from a Cast of its own, since a shared one could not be fused."""
    axes, op = reduced_axes(node), TypedInserter(node)
    source = widened_from(x) or x
    wide = source if source.dtype == _FP32 else op.Cast(source, to=_FP32)
    terms = op.Abs(wide) if node.op_type == "ReduceL1" else op.Mul(wide, wide)
    total = op.ReduceSum(terms, axes=axes, keepdims=attribute_of(node, "keepdims", 1))
    result = op.Sqrt(total) if node.op_type == "ReduceL2" else total
    supersede(node, result if x.dtype == _FP32 else op.Cast(result, to=x.dtype))


def _group_norm(node: ir.Node, x: ir.Value) -> None:
    require(attribute_of(node, "stash_type", _FP32) == _FP32, "it does not compute in float32")
    dims, groups = dims_of(x) or (), attribute_of(node, "num_groups", 0)
    channels = dims[1] if len(dims) > 1 else None
    fills = isinstance(channels, int) and 0 < groups <= channels and channels % groups == 0
    require(fills, "its channels are not known to fill its groups")
    _normalise(node, Normalisation(x, [*range(1, len(dims))], _epsilon(node), groups=groups), node)


def _instance_norm(node: ir.Node, x: ir.Value) -> None:
    rank = len(dims_of(x) or ())
    require(rank > 2, "it has no spatial axis")
    _normalise(node, *ungrouped(Normalisation(x, [*range(2, rank)], _epsilon(node)), node))


def _epsilon(node: ir.Node) -> float:
    return attribute_of(node, "epsilon", 1e-5)


def _normalise(node: ir.Node, norm: Normalisation, last: ir.Node) -> None:
    """Replace `last` by a normalisation, with the scale and the bias of `node`."""
    dims, op = dims_of(norm.x) or (), TypedInserter(last)
    affine = []
    for op_type, index, neutral in (("Mul", 1, 1), ("Add", 2, 0)):
        parameter = input_of(node, index)
        if parameter is None or len(sizes := dims_of(parameter) or ()) != 1:
            raise Refusal("its scale or bias is not known to be a vector")
        repeats = 1
        if norm.axes[0] == 1 and sizes[0] != dims[1]:
            require(sizes[0] == norm.groups, "its scale or bias fits neither groups nor channels")
            repeats = int(dims[1]) // norm.groups
        if (array := constant_of(parameter)) is None or (array != neutral).any():
            affine.append((op_type, parameter, repeats))

    assert norm.x.dtype is not None
    result = insert_normalisation(last, norm, norm.x.dtype, node.name)
    for op_type, parameter, repeats in affine:
        result = op(op_type, result, _per_channel(op, parameter, repeats, len(dims)))
    supersede(last, result)


def _per_channel(
    op: TypedInserter, parameter: ir.Value, repeats: int, rank: int
) -> ir.Value | np.ndarray:
    """A scale or bias, of which each element serves so many channels, ready to broadcast."""
    shape = [-1, *[1] * (rank - 2)]
    if (array := constant_of(parameter)) is not None:
        return array.repeat(repeats).reshape(shape)
    if repeats > 1:
        parameter = op.Expand(op.Unsqueeze(parameter, axes=[1]), [1, repeats])
    return op.Reshape(parameter, shape)


_DECOMPOSITIONS: dict[str, Callable[[ir.Node, ir.Value], None]] = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _vector_norm),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
}
