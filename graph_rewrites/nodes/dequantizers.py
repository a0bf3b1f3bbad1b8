"""The stand-in for `DequantizeBlocks`: how it is added, and what it computes in standard ONNX."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder, Inserter
from ..graph.quantized import DEQUANTIZE, Packing, packing_of
from ..graph.values import given_inputs, replace_node
from ..report import require
from ..shapes.inference import infer_node
from .stand_ins import mark_stand_in

_FP32 = ir.DataType.FLOAT
_NEGATIVE_AXES_SINCE = 11
_END = 2**63 - 1


def dequantized(op: Builder, stored: Sequence[ir.Value], packing: Packing) -> ir.Value:
    """`stored` has the packed rows, their scales and any zero points. Raises Refusal."""
    require(op.opset >= _NEGATIVE_AXES_SINCE, f"its spelling needs opset {_NEGATIVE_AXES_SINCE}")
    node = op.node(DEQUANTIZE, *stored)
    node.meta[DEQUANTIZE] = packing
    mark_stand_in(node)
    infer_node(node)
    return node.outputs[0]


def spell_dequantizer(
    op: Builder, stored: Sequence[ir.Value], packing: Packing, dtype: ir.DataType
) -> ir.Value:
    """For any number of leading axes. It computes in fp32 and rounds once."""
    packed, scales, *zero_points = stored
    bits, block_size, size = packing

    def as_rows(groups: ir.Value) -> ir.Value:
        shape = op.Shape(groups)
        length = op.ReduceProd(op.Slice(shape, [-2], [_END]))
        rows = op.Reshape(groups, op.Concat(op.Slice(shape, [0], [-2]), length, axis=0))
        return op.Slice(rows, [0], [size], [-1])

    def repeated(per_block: ir.Value) -> ir.Value:
        column = op.Unsqueeze(op.Cast(per_block, to=_FP32), axes=[-1])
        return as_rows(op.Expand(column, [min(block_size, size)]))

    in_each_byte = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    indices = op.Cast(packed, to=ir.DataType.INT32)
    integers = as_rows(op.Gather(in_each_byte.astype(np.float32), indices))
    zero = repeated(zero_points[0]) if zero_points else float(packing.default_zero)
    result = op.Mul(op.Sub(integers, zero), repeated(scales))
    return result if dtype == _FP32 else op.Cast(result, to=dtype)


def spell_dequantizers(graph: ir.Graph) -> None:
    """For a model that is to run without being fused."""
    for node in list(graph.all_nodes()):
        if (packing := packing_of(node)) and (dtype := node.outputs[0].dtype):
            op = Inserter(node, origin=node.outputs[0])
            replace_node(node, spell_dequantizer(op, given_inputs(node), packing, dtype))
