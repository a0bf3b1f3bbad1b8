"""Ops on quantised tensors, each as its float op between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, rank_of, static
from ..graph.layouts import axis_last, inverse
from ..report import Refusal, require
from ..shapes.foreign_ops import CONTRIB
from ..shapes.inference import infer_node
from .speller import Speller

_SINCE, _AXES_SINCE, _BYTE_POOLS_SINCE = 10, 13, 12

_Optional = ir.Value | None


def _scalar(op: Speller, value: ir.Value) -> ir.Value:
    require(dims_of(value) in ((), (1,)), "it has more than one scale or zero point for a tensor")
    return op.Reshape(value, np.zeros(0, np.int64)) if rank_of(value) else value


def _real(op: Speller, q: ir.Value, scale: ir.Value, zero: _Optional) -> ir.Value:
    require(op.opset >= _SINCE, f"its spelling needs opset {_SINCE}")
    point = zero and _scalar(op, zero)
    return op.DequantizeLinear(q, op.wide(_scalar(op, scale)), point)


def _real_weight(op: Speller, q: ir.Value, scale: ir.Value, zero: ir.Value, axis: int) -> ir.Value:
    """Its scale and its zero point are each for the whole, or for each channel."""
    shapes = {static(dims_of(value)) for value in (scale, zero)} - {(), (1,)}
    if not shapes:
        return _real(op, q, scale, zero)
    shape = (dims_of(q) or ())[axis:][:1]
    require(shapes == {shape}, "its weight's scales or zero points are not one for each channel")
    node = op.node(
        "DequantizeLinear", q, *(op.Expand(x, shape) for x in (op.wide(scale), zero)), axis=axis
    )
    if op.opset < _AXES_SINCE:
        assert node.graph is not None
        node.domain = CONTRIB
        node.graph.opset_imports.setdefault(CONTRIB, 1)
        infer_node(node)
    return node.outputs[0]


def _stored(op: Speller, y: ir.Value, scale: ir.Value, zero: _Optional) -> ir.Value:
    dtype = op.before.outputs[0].dtype
    assert dtype is not None
    point = _scalar(op, zero) if zero else np.zeros((), dtype.numpy())
    return op.QuantizeLinear(y, op.wide(_scalar(op, scale)), point)


def _real_bias(op: Speller, bias: ir.Value, x_scale: ir.Value, w_scale: ir.Value) -> ir.Value:
    return op.Mul(op.wide(bias), op.Mul(x_scale, w_scale))


def _in_layout(
    op: Speller, channels_last: int, x: ir.Value, layer: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    if not channels_last:
        return layer(x)
    perm = axis_last(1, rank_of(x) or 0)
    return op.Transpose(layer(op.Transpose(x, perm=perm)), perm=inverse(perm))


def conv(
    op: Speller,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value,
    w: ir.Value,
    w_scale: ir.Value,
    w_zero: ir.Value,
    y_scale: ir.Value,
    y_zero: ir.Value,
    bias: _Optional = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> ir.Value:
    def layer(image: ir.Value) -> ir.Value:
        factors = _real(op, image, x_scale, x_zero), _real_weight(op, w, w_scale, w_zero, 0)
        shift = bias and _real_bias(op, bias, x_scale, w_scale)
        return _stored(op, op.product("Conv", *factors, shift, **window), y_scale, y_zero)

    return _in_layout(op, channels_last, x, layer)


def matmul(
    op: Speller,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value,
    y_scale: ir.Value,
    y_zero: ir.Value,
) -> ir.Value:
    weight = _real_weight(op, b, b_scale, b_zero, (rank_of(b) or 0) - 1)
    return _stored(op, op.product("MatMul", _real(op, a, a_scale, a_zero), weight), y_scale, y_zero)


def gemm(
    op: Speller,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value,
    c: _Optional = None,
    y_scale: _Optional = None,
    y_zero: _Optional = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> ir.Value:
    """`c` is added to the integer sums, so `alpha` scales it too. With no `y_scale`, y is float."""
    factors = _real(op, a, a_scale, a_zero), _real_weight(op, b, b_scale, b_zero, int(not transB))
    shift = _real_bias(op, c, a_scale, b_scale) if c else op.value(0.0)
    y = op.product("Gemm", *factors, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _stored(op, y, y_scale, y_zero) if y_scale else y


def binary(
    op_type: str,
    op: Speller,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: _Optional,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: _Optional,
    y_scale: ir.Value,
    y_zero: _Optional = None,
) -> ir.Value:
    y = op(op_type, _real(op, a, a_scale, a_zero), _real(op, b, b_scale, b_zero))
    return _stored(op, y, y_scale, y_zero)


def unary(
    op_type: str,
    op: Speller,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: _Optional,
    y_scale: ir.Value,
    y_zero: _Optional = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> ir.Value:
    def layer(q: ir.Value) -> ir.Value:
        y = op(op_type, _real(op, q, x_scale, x_zero), **attributes)
        return _stored(op, y, y_scale, y_zero)

    return _in_layout(op, channels_last, x, layer)


def softmax(
    op: Speller,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: _Optional,
    y_scale: ir.Value,
    y_zero: _Optional = None,
    *,
    opset: int,
    axis: int = -1,
) -> ir.Value:
    """It has the Softmax of its own `opset`. Its kernel takes 1 for a whole number of steps."""
    rank = rank_of(x) or 0
    if (opset < 13) != (op.opset < 13) and axis not in (-1, rank - 1):
        raise Refusal("its Softmax is not that of the model's opset")
    whole = op.Div(1.0, op.Floor(op.Div(1.0, y_scale)))
    return unary("Softmax", op, x, x_scale, x_zero, whole, y_zero, axis=axis % max(rank, 1))


def concat(op: Speller, y_scale: ir.Value, y_zero: ir.Value, *parts: Any, axis: int) -> ir.Value:
    require(parts and len(parts) % 3 == 0, "a part lacks its scale or its zero point")
    reals = (_real(op, *parts[start : start + 3]) for start in range(0, len(parts), 3))
    return _stored(op, op.Concat(*reals, axis=axis), y_scale, y_zero)


def where(op: Speller, condition: ir.Value, *given: Any) -> ir.Value:
    return _stored(
        op, op.Where(condition, _real(op, *given[:3]), _real(op, *given[3:6])), *given[6:]
    )


def nhwc_max_pool(op: Speller, x: ir.Value, **window: Any) -> ir.Value:
    require(op.opset >= _BYTE_POOLS_SINCE, f"its spelling needs opset {_BYTE_POOLS_SINCE}")
    return _in_layout(op, 1, x, partial(op.MaxPool, **window))


SPELLINGS: dict[tuple[str, str], Callable[..., ir.Value]] = {
    ("", "QLinearConv"): conv,
    ("", "QLinearMatMul"): matmul,
    (CONTRIB, "NhwcMaxPool"): nhwc_max_pool,
    (CONTRIB, "QGemm"): gemm,
    (CONTRIB, "QLinearAdd"): partial(binary, "Add"),
    (CONTRIB, "QLinearAveragePool"): partial(unary, "AveragePool"),
    (CONTRIB, "QLinearConcat"): concat,
    (CONTRIB, "QLinearConv"): conv,
    (CONTRIB, "QLinearGlobalAveragePool"): partial(unary, "GlobalAveragePool"),
    (CONTRIB, "QLinearLeakyRelu"): partial(unary, "LeakyRelu"),
    (CONTRIB, "QLinearMul"): partial(binary, "Mul"),
    (CONTRIB, "QLinearReduceMean"): partial(unary, "ReduceMean"),
    (CONTRIB, "QLinearSigmoid"): partial(unary, "Sigmoid"),
    (CONTRIB, "QLinearSoftmax"): softmax,
    (CONTRIB, "QLinearWhere"): where,
}
