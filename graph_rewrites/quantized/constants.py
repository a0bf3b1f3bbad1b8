"""Quantisers of constants, computed at rewrite time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.quantizers import is_dequantize, is_quantize
from ..graph.values import constant_of, discard_unread, input_of, replace_with_constants
from ..report import Report
from .grids import Grid


def quantize_constants(model: ir.Model, report: Report) -> None:
    """Training leaves a weight in floats, before a pair. Biases become floats here too."""
    for node in model.graph:
        if is_quantize(node):
            _fold(node, report, lambda grid, _: grid.is_integer)
        elif is_dequantize(node):
            _fold(node, report, lambda _, array: array.ndim < 2)


def dequantize_constants(model: ir.Model, report: Report) -> None:
    """For the weights that no product takes as integers. Left alone: those in blocks."""
    for node in filter(is_dequantize, model.graph):
        _fold(node, report, lambda *_: True)


def _fold(node: ir.Node, report: Report, is_due: Callable[[Grid, np.ndarray], bool]) -> None:
    array, dtype, inputs = constant_of(input_of(node, 0)), node.outputs[0].dtype, node.inputs
    if array is None or dtype is None or not (grid := Grid.of(node)) or not is_due(grid, array):
        return
    result = grid.quantized(array) if is_quantize(node) else grid.dequantized(array, dtype.numpy())
    replace_with_constants(node, [ir.tensor(result)])
    discard_unread(*inputs)
    report.simplified[f"{node.op_type} of a constant folded"] += 1
