"""A layer whose factors are quantised, as their plain sums with one scale and one shift after."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..folding.channel_affines import affine_after
from ..graph.builder import Shared
from ..graph.dims import dims_of
from ..graph.values import attribute_of, constant_of, input_of, is_op, supersede
from ..nodes.anchors import anchor_for
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, require
from ..shapes.inference import TypedInserter, onnx_accepts
from .grids import Grid, integers_behind
from .weights import Weight, squeezed

_FP32 = ir.DataType.FLOAT


@dataclass(frozen=True)
class Sums:
    """What the layer adds up is `(value - excess) * scale`. Both may vary along the channels."""

    value: ir.Value
    scale: np.ndarray
    excess: np.ndarray | int = 0


Summing = Callable[[TypedInserter, ir.Node, Weight | None], Sums]
"""It is given the layer's weight, if that is constant. It may raise Refusal before any change."""


def lower_layers(graph: ir.Graph, types: Container[ir.DataType], summing: Summing) -> list[str]:
    """Those whose first factor is dequantised from one of these types. Returns their op types."""
    products = (node for node in graph if is_op(node, "Conv", "Gemm", "MatMul"))
    layers = [node for node in products if stored_type(input_of(node, 0)) in types]
    reserved, shared, lowered = reserved_nodes(graph) if layers else {}, Shared(), []
    for layer in layers:
        try:
            require(layer not in reserved and onnx_accepts(layer), "it must stay as it is")
            anchor_for(layer)
            _lower(layer, TypedInserter(layer, layer.outputs[0], shared), summing)
            lowered.append(layer.op_type)
        except Refusal:
            continue  # It runs in floats.
    return lowered


def stored_type(value: ir.Value | None) -> ir.DataType | None:
    """That of a tensor which is dequantised with one constant scale."""
    return integers_behind(value).dtype if value and Grid.behind(value) else None


def _lower(layer: ir.Node, op: TypedInserter, summing: Summing) -> None:
    require(all(len(dims_of(x) or ()) > 1 for x in layer.inputs[:2]), "a factor is a vector")
    result, is_conv = layer.outputs[0], is_op(layer, "Conv")
    rank, bias, weight = len(dims_of(result) or ()), _bias_of(layer), Weight.of(layer)
    require(weight or not is_conv, "its weight is not a quantised constant")
    sums = summing(op, layer, weight)
    gain, channels = (weight.gain, weight.channels) if weight else (1.0, 1)
    affine = affine_after(result, bias, gain, channels, axis=1 if is_conv else rank - 1)
    scale = sums.scale * affine.scale * attribute_of(layer, "alpha", 1.0)
    shift = affine.shift - sums.excess * scale

    def along_channels(terms: np.ndarray) -> np.ndarray:
        terms = squeezed(terms.astype(np.float32))
        return terms.reshape(-1, *[1] * (rank - 2)) if is_conv and terms.ndim else terms

    y = sums.value if sums.value.dtype == _FP32 else op.Cast(sums.value, to=_FP32)
    y = op.Mul(y, along_channels(scale))
    y = op.Add(y, along_channels(shift)) if shift.any() else y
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


def factor_of(op: TypedInserter, layer: ir.Node, index: int) -> tuple[ir.Value, Grid]:
    """A computed one as it is stored, but the way round that a MatMul needs."""
    real = layer.inputs[index]
    grid = Grid.behind(real)
    assert real is not None and grid is not None
    stored, is_transposed = integers_behind(real), attribute_of(layer, "trans" + "AB"[index])
    return op.Transpose(stored, perm=[1, 0]) if is_transposed else stored, grid


def window_of(layer: ir.Node) -> list[ir.Attr]:
    return list(layer.attributes.values()) if is_op(layer, "Conv") else []
