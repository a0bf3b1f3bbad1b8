"""Matrix products and convolutions with a transposition, a scale or an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graph.dims import dims_of
from ..report import require
from .activations import fast_gelu, swish
from .speller import Speller, shaped

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
"""Those of each activation, in FusedConv's order."""


def fused_matmul(
    op: Speller,
    a: ir.Value,
    b: ir.Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> ir.Value:
    factors = _transposed(op, a, transA, transBatchA), _transposed(op, b, transB, transBatchB)
    y = op.product("MatMul", *factors)
    return y if alpha == 1 else op.like(op.Mul(op.wide(y), alpha), a)


def _transposed(op: Speller, x: ir.Value, matrix: int, batch: int) -> ir.Value:
    """`batch` says that the first axis holds the rows. A vector is its own transpose."""
    axes = list(range(len(dims_of(x) or ())))
    if len(axes) < 2 or not (matrix or batch):
        return x
    rows, columns = axes.pop(0 if batch else -2), axes.pop()
    return op.Transpose(x, perm=[*axes, columns, rows] if matrix else [*axes, rows, columns])


def gemm_fast_gelu(op: Speller, x: ir.Value, w: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return fast_gelu(op, op.product("MatMul", x, w), bias)


def fused_gemm(
    op: Speller,
    a: ir.Value,
    b: ir.Value,
    c: ir.Value | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> ir.Value:
    given = {
        name: attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")
    }
    parameters = [given.get(name) for name in _PARAMETERS.get(activation, ())]
    return _activated(op, op.product("Gemm", a, b, c, **attributes), activation, parameters)


def fused_conv(
    op: Speller,
    x: ir.Value,
    w: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> ir.Value:
    y = op.biased(op.product("Conv", x, w, bias, **window), residual)
    return _activated(op, y, activation, activation_params)


def nhwc_conv(
    op: Speller, x: ir.Value, w: ir.Value, bias: ir.Value | None = None, **window: Any
) -> ir.Value:
    """The weight is channels-last too, whatever the op's schema says."""
    last = len(shaped(w, "weight", 3, 4)) - 1
    x, w = (op.Transpose(each, perm=[0, last, *range(1, last)]) for each in (x, w))
    y = op.product("Conv", x, w, bias, **window)
    return op.Transpose(y, perm=[0, *range(2, last + 1), 1])


def _activated(op: Speller, x: ir.Value, name: str, parameters: Sequence[float | None]) -> ir.Value:
    if not name:
        return x
    if name == "Silu":
        return swish(op, x)
    if name == "HardSwish":
        return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6))
    require(name in _PARAMETERS, f"its activation {name!r} is unknown")
    keys = _PARAMETERS[name]
    require(
        len(parameters) >= len(keys) and None not in parameters, f"its {name} lacks a parameter"
    )
    return op.like(op(name, op.wide(x), **dict(zip(keys, parameters, strict=False))), x)
