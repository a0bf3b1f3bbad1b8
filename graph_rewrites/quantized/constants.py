"""Quantisers of constants, computed at rewrite time."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import rank_of
from ..graph.quantizers import FLOAT8S, is_dequantize, is_quantize, is_quantizer
from ..graph.values import (
    WEIGHTED,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    replace_with_constants,
)
from ..report import Report
from .grids import Grid


def quantize_constants(model: ir.Model, report: Report) -> None:
    """Training leaves a weight in floats, before a pair. Biases become floats here too."""
    for node in filter(is_quantizer, model.graph):
        if is_quantize(node) or rank_of(node.outputs[0]) in (0, 1):
            _fold(node, report)


def dequantize_constants(model: ir.Model, report: Report) -> None:
    """For the weights that no product takes as integers. Left alone: those in blocks."""
    for node in filter(is_dequantize, model.graph):
        if not (_has_float8s(node) and _may_meet_float8s(node.outputs[0])):
            _fold(node, report)


def dequantize_float8s(model: ir.Model, report: Report) -> None:
    """For those that were kept for a product which then did not take them."""
    for node in filter(is_dequantize, model.graph):
        _fold(node, report)


def _has_float8s(node: ir.Node | None) -> bool:
    x = input_of(node, 0) if node and is_dequantize(node) else None
    return x is not None and x.dtype in FLOAT8S


def _may_meet_float8s(weight: ir.Value) -> bool:
    def meets(node: ir.Node) -> bool:
        if is_op(node, "Transpose"):
            return _may_meet_float8s(node.outputs[0])
        return is_op(node, *WEIGHTED) and _has_float8s(given_inputs(node)[0].producer())

    return any(map(meets, weight.consumers()))


def _fold(node: ir.Node, report: Report) -> None:
    array, dtype, inputs = constant_of(input_of(node, 0)), node.outputs[0].dtype, node.inputs
    if array is None or dtype is None or not (grid := Grid.of(node)):
        return
    result = grid.quantized(array) if is_quantize(node) else grid.dequantized(array, dtype.numpy())
    replace_with_constants(node, [ir.tensor(result)])
    discard_unread(*inputs)
    report.simplified[f"{node.op_type} of a constant folded"] += 1
