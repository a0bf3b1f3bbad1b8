"""Convolutions and products of dequantised bytes, as ConvInteger and MatMulInteger.

    sum(sx * (x - zx) * sw * (w - zw))  =  sx * sw * (sum(x * (w - zw)) - zx * sum(w - zw))

Constant weights become int8, without a zero point if they can. That of x goes into the shift,
unless the weight is computed or padding stands for it. Left in floats: other types, scales along
the depth, parameters that a run can change, and sums that int32 may not hold.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ..folding.pad_folding import merge_pad
from ..graph.dims import dims_of
from ..graph.quantizers import BYTES
from ..graph.values import attribute_of, given_inputs, is_op, producer_of
from ..nodes.window_anchors import is_padded
from ..report import Report, require
from ..shapes.inference import TypedInserter
from .grids import Grid, integers_behind
from .integer_moves import fill_of
from .scaled_sums import Sums, factor_of, lower_layers, stored_type, window_of
from .weights import Weight

_WIDEST_STEP = 255
_OVERFLOW = 2**31


def multiply_integers(model: ir.Model, report: Report) -> None:
    lowered = lower_layers(model.graph, BYTES, _sums)
    report.simplified.update(f"{op_type} computed in integers" for op_type in lowered)


def _sums(op: TypedInserter, layer: ir.Node, weight: Weight | None) -> Sums:
    if weight is None:
        return _of_activations(op, layer)
    dtype = ir.DataType.from_numpy(weight.array.dtype)
    require(dtype.is_integer() and dtype.bitwidth <= 8, "its weight has no integers of 8 bits")
    require(weight.total(abs(weight.steps)).max() * _WIDEST_STEP < _OVERFLOW, "it might overflow")
    (x, grid), (integers, zero) = factor_of(op, layer, 0), weight.as_int8()
    stored = op.once(weight.origin, lambda: op.constant(integers))
    scale = weight.scales * grid.scale
    if is_op(layer, "Conv"):
        x = _unpadded(layer, x, grid)
        if is_padded(layer) and grid.zero:
            return Sums(_product(op, layer, x, stored, grid.zero, zero), scale)
    excess = weight.total(weight.steps) * int(grid.zero)
    return Sums(_product(op, layer, x, stored, None, zero), scale, excess)


def _of_activations(op: TypedInserter, layer: ir.Node) -> Sums:
    require(stored_type(layer.inputs[1]) in BYTES, "its second factor has no bytes")
    require(_steps_in_a_row(layer) * _WIDEST_STEP < _OVERFLOW, "it might overflow")
    (a, left), (b, right) = factor_of(op, layer, 0), factor_of(op, layer, 1)
    zeros = (grid.zero if grid.zero else None for grid in (left, right))
    return Sums(_product(op, layer, a, b, *zeros), left.scale.astype(np.float64) * right.scale)


def _steps_in_a_row(layer: ir.Node) -> float:
    """The most that the first factor's integers can be from their zero point, over the depth."""
    dims, real = dims_of(layer.inputs[0]) or (), layer.inputs[0]
    axis = 0 if attribute_of(layer, "transA") else len(dims) - 1
    most = depth * _WIDEST_STEP if isinstance(depth := dims[axis], int) else math.inf
    quantize = producer_of(integers_behind(real), "QuantizeLinear") if real else None
    softmax = quantize and producer_of(quantize.inputs[0], "Softmax")
    if not softmax or not (grid := Grid.behind(real)) or grid != Grid.of(quantize):
        return most
    is_along_depth = attribute_of(softmax, "axis", -1) % len(dims) == axis == len(dims) - 1
    # Probabilities add up to about 1, and rounding at most doubles each.
    return min(most, 3 / float(grid.scale)) if is_along_depth else most


def _unpadded(conv: ir.Node, x: ir.Value, grid: Grid) -> ir.Value:
    """A Pad that adds the zero point becomes the convolution's own padding."""
    while (pad := producer_of(x, "Pad")) and (fill := fill_of(pad)) is not None:
        if not (np.array_equal(fill, grid.zero) and merge_pad(conv, pad)):
            break
        x = given_inputs(pad)[0]
    return x


def _product(op: TypedInserter, layer: ir.Node, *inputs: ir.Value | np.ndarray | None) -> ir.Value:
    window: dict[str, Any] = {each.name: each for each in window_of(layer)}
    node = op.node("ConvInteger" if is_op(layer, "Conv") else "MatMulInteger", *inputs, **window)
    node.name = layer.name
    return node.outputs[0]
