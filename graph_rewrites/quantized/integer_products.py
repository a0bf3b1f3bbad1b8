"""Convolutions and products of dequantised bytes, as sums of integers with one scale and shift.

    sum(sx * (x - zx) * sw * (w - zw)) + b  =  sx * sw * sum(x * (w - zw)) + (b - zx * ...)

Constant weights become int8, without a zero point if they can. That of x goes into the shift,
unless the weight is computed or padding stands for it. Left in floats: other types, scales along
the depth, parameters that a run can change, and sums that int32 might not hold.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..folding.channel_affines import affine_after
from ..folding.pad_folding import merge_pad
from ..graph.builder import Shared
from ..graph.dims import dims_of
from ..graph.quantizers import BYTES
from ..graph.values import (
    attribute_of,
    constant_of,
    given_inputs,
    input_of,
    is_op,
    producer_of,
    supersede,
)
from ..nodes.anchors import anchor_for
from ..nodes.reserved import reserved_nodes
from ..nodes.window_anchors import is_padded
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter, onnx_accepts
from .grids import Grid, integers_behind
from .integer_moves import fill_of
from .weights import Weight, squeezed

_FP32 = ir.DataType.FLOAT
_WIDEST_TERM = 255
_MAX_DEPTH = (2**31 - 1) // _WIDEST_TERM**2


def multiply_integers(model: ir.Model, report: Report) -> None:
    graph = model.graph
    layers = [n for n in graph if is_op(n, "Conv", "Gemm", "MatMul") and _has_bytes(input_of(n, 0))]
    reserved, shared = reserved_nodes(graph) if layers else {}, Shared()
    for layer in layers:
        try:
            require(layer not in reserved and onnx_accepts(layer), "it must stay as it is")
            anchor_for(layer)
            _lower(layer, TypedInserter(layer, layer.outputs[0], shared))
            report.simplified[f"{layer.op_type} of dequantised tensors computed in integers"] += 1
        except Refusal:
            continue


def _has_bytes(value: ir.Value | None) -> bool:
    return bool(value and Grid.behind(value) and integers_behind(value).dtype in BYTES)


@dataclass(frozen=True)
class _Sums:
    """What a layer adds up is `(value - excess) * scale`, with a number for each channel."""

    value: ir.Value
    scale: np.ndarray
    excess: np.ndarray
    spread: float = 1.0
    """How large the layer's results are for inputs of order 1."""


def _lower(layer: ir.Node, op: TypedInserter) -> None:
    result, is_conv, bias = layer.outputs[0], is_op(layer, "Conv"), _bias_of(layer)
    rank = len(dims_of(result) or ())
    require(all(len(dims_of(x) or ()) > 1 for x in layer.inputs[:2]), "a factor is a vector")
    weight = Weight.of(layer)
    sums = _with_weight(op, layer, weight) if weight else _with_activation(op, layer)
    scale = sums.scale * attribute_of(layer, "alpha", 1.0)
    channels = weight.channels if weight else 1
    affine = affine_after(result, bias, sums.spread, channels, 1 if is_conv else rank - 1)
    scale = scale * affine.scale
    shift = affine.shift - sums.excess * scale

    y = op.Cast(sums.value, to=_FP32)
    for op_type, terms in (("Mul", scale), ("Add", shift))[: 1 + bool(shift.any())]:
        terms = squeezed(terms.astype(np.float32))
        shape = (-1, *[1] * (rank - 2)) if is_conv and terms.ndim else terms.shape
        y = op(op_type, y, terms.reshape(shape))
    y = y if result.dtype == _FP32 else op.Cast(y, to=result.dtype)
    supersede([layer, *affine.nodes][-1], y)


def _bias_of(layer: ir.Node) -> np.ndarray:
    given, beta = input_of(layer, 2), attribute_of(layer, "beta", 1.0)
    if given is None or not beta:
        return np.zeros(1)
    if (array := constant_of(given)) is None or not array.size:
        raise Refusal("its bias is not constant")
    columns = (dims_of(layer.outputs[0]) or ())[1]
    require(array.shape[-1:] in ((), (1,), (columns,)), "its bias does not fit")
    return beta * array.astype(np.float64)


def _with_weight(op: TypedInserter, layer: ir.Node, weight: Weight) -> _Sums:
    dtype = ir.DataType.from_numpy(weight.array.dtype)
    require(dtype.is_integer() and dtype.bitwidth <= 8, "its weight has no integers of 8 bits")
    require(weight.total(abs(weight.steps)).max() * _WIDEST_TERM < 2**31, "its sums might overflow")
    (x, grid), (integers, zero) = _factor(op, layer, 0), weight.as_int8()
    keeps_zero = False
    if is_op(layer, "Conv"):
        x = _unpadded(layer, x, grid)
        keeps_zero = is_padded(layer) and bool(grid.zero)
    stored = op.once(weight.origin, lambda: op.constant(integers))
    sums = _product(op, layer, x, stored, grid.zero if keeps_zero else None, zero)
    scale = weight.grid.scale.astype(np.float64).ravel()
    excess = weight.total(weight.steps) * (0 if keeps_zero else int(grid.zero))
    spread = np.sqrt(np.mean(weight.total(np.square(weight.steps, dtype=np.int32)) * scale**2))
    return _Sums(sums, scale * grid.scale, excess, float(spread))


def _with_activation(op: TypedInserter, layer: ir.Node) -> _Sums:
    require(not is_op(layer, "Conv") and _has_bytes(layer.inputs[1]), "its weight has no bytes")
    depth = (dims_of(layer.inputs[0]) or ())[0 if attribute_of(layer, "transA") else -1]
    require(isinstance(depth, str) or depth <= _MAX_DEPTH, "its sums might overflow")
    (a, left), (b, right) = _factor(op, layer, 0), _factor(op, layer, 1)
    points = (grid.zero if grid.zero.any() else None for grid in (left, right))
    scale = left.scale.astype(np.float64) * right.scale
    return _Sums(_product(op, layer, a, b, *points), np.array([scale]), np.zeros(1))


def _factor(op: TypedInserter, layer: ir.Node, index: int) -> tuple[ir.Value, Grid]:
    real = given_inputs(layer)[index]
    grid, integers = Grid.behind(real), integers_behind(real)
    assert grid is not None
    is_transposed = attribute_of(layer, ("transA", "transB")[index])
    return op.Transpose(integers, perm=[1, 0]) if is_transposed else integers, grid


def _unpadded(conv: ir.Node, x: ir.Value, grid: Grid) -> ir.Value:
    """A Pad that adds the zero point becomes the convolution's own padding."""
    while (pad := producer_of(x, "Pad")) and (fill := fill_of(pad)) is not None:
        if not (np.array_equal(fill, grid.zero) and merge_pad(conv, pad)):
            break
        x = given_inputs(pad)[0]
    return x


def _product(op: TypedInserter, layer: ir.Node, *inputs: ir.Value | np.ndarray | None) -> ir.Value:
    while inputs[-1] is None:
        inputs = inputs[:-1]
    is_conv = is_op(layer, "Conv")
    attributes: dict[str, Any] = dict(layer.attributes) if is_conv else {}
    node = op.node("ConvInteger" if is_conv else "MatMulInteger", *inputs, **attributes)
    node.name = layer.name
    return node.outputs[0]
