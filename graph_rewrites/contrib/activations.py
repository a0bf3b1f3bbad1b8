"""GELUs and their relatives."""

from __future__ import annotations

import onnx_ir as ir

from ..report import require
from .speller import Speller, fixed, shaped


def gelu(op: Speller, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return op.like(op.composite("Gelu", op.biased(x, bias), approximate="none"), x)


def fast_gelu(op: Speller, x: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    return op.like(op.composite("Gelu", op.biased(x, bias), approximate="tanh"), x)


def quick_gelu(op: Speller, x: ir.Value, *, alpha: float = 1.702) -> ir.Value:
    return op.like(swish(op, op.wide(x), alpha), x)


def swish(op: Speller, x: ir.Value, alpha: float = 1.0) -> ir.Value:
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))


def bias_split_gelu(op: Speller, x: ir.Value, bias: ir.Value) -> ir.Value:
    half, odd = divmod(fixed(shaped(bias, "bias", 1)[0], "bias"), 2)
    require(not odd, "its bias has no halves")
    value, gate = op.node("Split", op.Add(x, bias), split=[half, half], axis=2, results=2).outputs
    return op.Mul(value, gelu(op, gate))


def bias_add(op: Speller, x: ir.Value, bias: ir.Value, skip: ir.Value) -> ir.Value:
    return op.Add(op.Add(x, bias), skip)
