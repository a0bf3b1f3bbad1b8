"""QuantizeLinear and DequantizeLinear as steps, whose scales and zero points broadcast.

Kernels hold an 8-bit float as its bits, which only these two read and write. So they work on GPUs
that have no such type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from .code import Expr, Operand, constant_value, typed
from .formulas import INTEGERS, divide, equal, maximum, minimum, quotients, where

FLOAT8S = {17: np.dtype(ml_dtypes.float8_e4m3fn), 19: np.dtype(ml_dtypes.float8_e5m2)}
QUANTIZED = {code: dtype for code, dtype in INTEGERS.items() if dtype.itemsize <= 2} | FLOAT8S
"""Both are keyed by TensorProto.DataType."""

ROUNDER = 1.5 * 2**23
"""Added to a small number, it leaves the nearest integer in the low bits. A tie goes to even."""


class _Quantized(Expr):
    """An integer that remembers the float it came from, for a DequantizeLinear that follows."""

    def __init__(
        self, ratio: Expr, zero: Operand, dtype: np.dtype, is_within: bool = False
    ) -> None:
        limits = np.iinfo(dtype)
        self.zero = zero
        self.raised = (ratio if is_within else _clamped(ratio, *_ends(dtype, zero))) + ROUNDER
        if dtype.itemsize > 1:
            super().__init__(
                typed("copy", dtype), Expr("add.int32", Expr("bits", self.raised), zero)
            )
            return
        # One instruction rounds, saturates and packs two bytes. It must not round their zero point.
        if zero != limits.min:
            ratio = ratio + ROUNDER - (ROUNDER + limits.min - zero)
        super().__init__(typed("xor", dtype), Expr("byte", ratio), limits.min)


def quantize(x: Expr, scale: Expr, zero: Expr | None = None, *, to: int) -> Expr:
    """It saturates. To integers, NaN becomes the lowest, as in ONNX Runtime."""
    if to not in QUANTIZED:
        raise ValueError("the target type is not an integer of 8 or 16 bits, E4M3FN or E5M2")
    size = constant_value(scale) or 0
    if to in FLOAT8S:
        return _encoded(x if size == 1 else divide(x, scale), FLOAT8S[to], zero)
    if 2.0**64 <= size < math.inf:  # As that of a mask is. A power of 2 changes no quotient.
        x, size = x * 2.0**-65, size * 2.0**-65
    if not 2.0**-64 < size < 2.0**64:
        ratio = divide(x, scale)
    elif math.frexp(size)[0] == 0.5:
        ratio = x if size == 1 else x * (1 / size)
    else:
        low, high = _ends(QUANTIZED[to], _folded(zero))
        _, ratio = quotients(_clamped(x, low * size, high * size), size)
        return _Quantized(ratio, _folded(zero), QUANTIZED[to], is_within=True)
    return _Quantized(ratio, _folded(zero), QUANTIZED[to])


def dequantize(q: Expr, scale: Expr, zero: Expr | None = None, *, float8: int = 0) -> Expr:
    """`float8` is the type of q, if it is no integer."""
    if float8:
        if float8 not in FLOAT8S:
            raise ValueError("the 8-bit float is not E4M3FN or E5M2")
        return _decoded(q, FLOAT8S[float8], zero) * scale
    if isinstance(q, _Quantized):
        return (q.raised - (ROUNDER - q.zero + _folded(zero))) * scale
    return (q - zero if zero else q) * scale


def look_up(q: Expr, *, entries: Sequence[int], to: int) -> Expr:
    """The entry at a byte's value, modulo 256."""
    dtype = QUANTIZED.get(to, np.dtype(float))
    if dtype.name not in ("int8", "uint8"):
        raise ValueError("the target type is not int8 or uint8")
    allowed = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    if len(entries) != 256 or not all(isinstance(n, int) and n in allowed for n in entries):
        raise ValueError(f"a table has 256 entries of type {dtype}")
    table = np.array(entries, dtype)
    if isinstance(q, _Quantized) and not isinstance(q.zero, Expr):
        table, q = np.roll(table, -int(q.zero)), Expr("bits", q.raised)
    words = table.view("<i4").tolist()
    return Expr(typed("copy", dtype), Expr("table.int32", Expr("and.int32", q, 255), *words))


def _ends(dtype: np.dtype, zero: Operand) -> tuple[Operand, Operand]:
    return float(np.iinfo(dtype).min) - zero, float(np.iinfo(dtype).max) - zero


def _folded(zero: Expr | None) -> Operand:
    """A literal as a number, so that arithmetic on it makes no instruction."""
    value = constant_value(zero) if zero else 0
    return zero if zero and value is None else int(value or 0)


def _clamped(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(Expr("max_number", x, low), high)


def _format_of(dtype: np.dtype, zero: Expr | None) -> tuple[int, float]:
    """The low bits of an fp32's mantissa that it lacks, and the ratio of their exponents' zeros."""
    if zero:
        raise ValueError("an 8-bit float has no zero point")
    facts = ml_dtypes.finfo(dtype)
    return 23 - facts.nmant, 2.0 ** (126 + facts.minexp)


def _encoded(x: Expr, dtype: np.dtype, zero: Expr | None) -> Expr:
    (dropped, ratio), facts = _format_of(dtype, zero), ml_dtypes.finfo(dtype)
    size = minimum(abs(x), float(facts.max))
    binade = Expr("from_bits.int32", Expr("and.int32", Expr("bits", size), 0x7F800000))
    rounder = maximum(binade, float(facts.smallest_normal)) * 2.0**dropped
    magnitude = Expr(
        "shift_right.int32", Expr("bits", (size + rounder - rounder) * (1 / ratio)), dropped
    )
    sign = Expr("and.int32", Expr("shift_right.int32", Expr("bits", x), 24), 0x80)
    return Expr(
        "copy.uint8", Expr("or.int32", sign, Expr("where.int32", equal(x, x), magnitude, 0x7F))
    )


def _decoded(bits: Expr, dtype: np.dtype, zero: Expr | None) -> Expr:
    (dropped, ratio), largest = _format_of(dtype, zero), float(ml_dtypes.finfo(dtype).max)
    shifted = Expr("shift_left.int32", Expr("and.int32", bits, 0x7F), dropped)
    size = Expr("from_bits.int32", shifted) * ratio
    beyond = where(equal(size, 2.0**16), math.inf, math.nan)  # Only E5M2 gets so far.
    size = where(size > largest, beyond, size)
    return where(Expr("and.int32", bits, 0x80), -size, size)


TABLE = "Table"
"""The step of `look_up`, which is no ONNX op."""

QUANTIZERS: dict[str, Callable[..., Expr]] = {
    "DequantizeLinear": dequantize,
    "QuantizeLinear": quantize,
}
