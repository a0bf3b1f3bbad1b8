"""Convolutions and products of dequantised 8-bit floats, as stand-ins that read those directly.

ONNX has no such ops, so this comes shortly before fusion. Left in wider floats: factors of two
types, scales along the depth, and batches of thin products, which attention takes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import MAX_HEAD_SIZE
from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.quantizers import FLOAT8S
from ..graph.values import attribute_of, is_op
from ..nodes.stand_ins import mark_stand_in
from ..report import Report, require
from ..shapes.inference import TypedInserter
from .constants import dequantize_float8s
from .scaled_sums import Sums, factor_of, lower_layers, stored_type, window_of
from .weights import Weight


def multiply_float8s(model: ir.Model, report: Report) -> None:
    lowered = lower_layers(model.graph, FLOAT8S, _sums)
    report.simplified.update(f"{op_type} computed in 8-bit floats" for op_type in lowered)
    dequantize_float8s(model, report)


def _sums(op: TypedInserter, layer: ir.Node, weight: Weight | None) -> Sums:
    second = ir.DataType.from_numpy(weight.array.dtype) if weight else stored_type(layer.inputs[1])
    require(second == stored_type(layer.inputs[0]), "its factors differ in type")
    flags = ("transA",) if weight else ("transA", "transB")
    require(not any(attribute_of(layer, flag) for flag in flags), "it transposes an activation")
    a, grid = factor_of(op, layer, 0)
    if weight:
        b, scale = op.once(weight.origin, lambda: op.constant(weight.array)), weight.scales
    else:
        *batch, depth, columns = dims_of(layer.inputs[1]) or ()
        is_thin = any(isinstance(n, int) and n <= MAX_HEAD_SIZE for n in (depth, columns))
        require(not (batch and is_thin), "it may be part of attention")
        b, other = factor_of(op, layer, 1)
        scale = other.scale.astype(np.float64)
    op_type = "Conv" if is_op(layer, "Conv") else "MatMul"
    node = Inserter(layer, origin=layer.outputs[0]).node(op_type, a, b)
    node.name, sums = layer.name, node.outputs[0]
    node.attributes.update({each.name: each for each in window_of(layer)})
    sums.type, sums.shape = ir.TensorType(ir.DataType.FLOAT), layer.outputs[0].shape
    mark_stand_in(node)
    return Sums(sums, scale * grid.scale)
