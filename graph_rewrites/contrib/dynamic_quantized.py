"""The ops into which ONNX Runtime's tools fuse a dynamically quantised model."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ..graph.dims import dims_of, rank_of
from ..report import require
from . import attention, norms
from .speller import FP32, Results, Speller, shaped

_SINCE = 11


def dynamic_quantize_matmul(
    op: Speller,
    a: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    require(op.opset >= _SINCE, f"its spelling needs opset {_SINCE}")
    q = op.once(("quantized", a), lambda: op.DynamicQuantizeLinear(a, results=3))
    _, scale, zero = (q.producer() or op.before).outputs
    return matmul_integer_to_float(op, q, b, scale, b_scale, zero, b_zero, bias)


def matmul_integer_to_float(
    op: Speller,
    a: ir.Value,
    b: ir.Value,
    a_scale: ir.Value,
    b_scale: ir.Value,
    a_zero: ir.Value | None = None,
    b_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    require(op.opset >= _SINCE, f"its spelling needs opset {_SINCE}")
    for each in filter(None, (a_scale, a_zero)):
        require(dims_of(each) in ((), (1,)), "its first factor is not quantised as a whole")
    for each in filter(None, (b_scale, b_zero)):
        is_fitting = rank_of(each) in (0, 1) or rank_of(each) == rank_of(b)
        require(is_fitting and (rank_of(b) or 0) > 1, "its second factor has no columns")
    sums = op.Cast(op.product("MatMulInteger", a, b, a_zero, b_zero), to=FP32)
    y = op.Mul(sums, op.Mul(op.wide(a_scale), op.wide(b_scale)))
    return op.like(op.biased(y, bias and op.wide(bias)), a_scale)


def quantized_attention(
    op: Speller,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value,
    scale: ir.Value,
    weight_scale: ir.Value,
    mask: ir.Value | None = None,
    zero: ir.Value | None = None,
    weight_zero: ir.Value | None = None,
    past: ir.Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Results:
    """Only its projections are in integers."""
    packed = matmul_integer_to_float(op, x, weight, scale, weight_scale, zero, weight_zero, bias)
    return attention.of_projections(op, packed, mask, past, num_heads=num_heads, **options)


def quantized_embed_layer_norm(
    op: Speller,
    ids: ir.Value,
    segment_ids: ir.Value | None,
    words: ir.Value,
    positions: ir.Value,
    segments: ir.Value | None,
    gamma: ir.Value,
    beta: ir.Value,
    mask: ir.Value | None,
    *parameters: ir.Value | None,
    epsilon: float = 1e-12,
) -> Results:
    """`parameters` are the scales of those five weights, and then their zero points."""
    require(op.opset >= _SINCE, f"its spelling needs opset {_SINCE}")
    weights = (words, positions, segments, gamma, beta)
    require(len(parameters) == 2 * len(weights), "it lacks a scale or a zero point")
    shaped(ids, "input", 2)
    require(bool(segments) == bool(segment_ids), "it has only one of its two segment inputs")

    def real(index: int, q: ir.Value) -> ir.Value:
        scale, zero = parameters[index :: len(weights)]
        is_whole = all(dims_of(each) in ((), (1,)) for each in (scale, zero))
        require(is_whole, "a weight is not quantised as a whole")
        return op.DequantizeLinear(q, scale, zero)

    first_positions = op.Slice(positions, [0], op.size(ids, 1), [0])
    total = op.Add(real(0, op.Gather(words, ids)), real(1, first_positions))
    if segments and segment_ids:
        total = op.Add(total, real(2, op.Gather(segments, segment_ids)))
    y = norms.layer_norm(op, total, real(3, gamma), real(4, beta), epsilon=epsilon)
    return {0: y, 1: norms.mask_lengths(op, mask)} if mask else y
