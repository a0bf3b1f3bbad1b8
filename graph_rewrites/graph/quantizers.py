"""QuantizeLinear and DequantizeLinear, from ONNX's domain or from ONNX Runtime's."""

from __future__ import annotations

import onnx_ir as ir

from .dims import dims_of, rank_of
from .values import attribute_of, given_inputs

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
FLOAT8S = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)

_DOMAINS = ("", "com.microsoft")


def is_quantize(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "QuantizeLinear" and node.domain in _DOMAINS


def is_dequantize(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "DequantizeLinear" and node.domain in _DOMAINS


def is_quantizer(node: ir.Node | None) -> bool:
    return is_quantize(node) or is_dequantize(node)


def parameter_shape(node: ir.Node) -> tuple[int, ...] | None:
    """That in which its scale and zero point broadcast: () or (-1, 1, ...). None for blocks."""
    x, *parameters = given_inputs(node)
    shapes = [dims_of(value) for value in parameters]
    if not shapes or attribute_of(node, "block_size", 0):
        return None
    if all(shape in ((), (1,)) for shape in shapes):
        return ()
    axis, rank = attribute_of(node, "axis", 1), rank_of(x) or 0
    if not -rank <= axis < rank or any(shape is None or len(shape) != 1 for shape in shapes):
        return None
    return (-1, *[1] * (rank - 1 - axis % rank))
