"""Sine and cosine without a branch.

`tl.sin` is libdevice's. For each element it has a loop over local memory, which an epilogue that
holds a hundred elements in registers cannot afford.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _reduce_small(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whole quarter turns and the rest, up to 2^20 (Cody and Waite).

    The three parts of pi / 2 are all positive, so that -0 keeps its sign.
    """
    shifted = libdevice.fma(x, 0.6366197723675814, 12582912.0)  # Its last place is worth 1.
    quarters = shifted - 12582912.0
    rest = libdevice.fma(quarters, -1.570796251296997, x)
    rest = libdevice.fma(quarters, -7.549789415861596e-08, rest)
    rest = libdevice.fma(quarters, -5.390302858158119e-15, rest)
    return shifted.to(tl.uint32, bitcast=True), rest


@triton.jit
def _word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint32)


@triton.jit
def _shifted_in(high: tl.tensor, low: tl.tensor, count: tl.tensor) -> tl.tensor:
    pair = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    return (pair << count.to(tl.uint64) >> 32).to(tl.uint32)


@triton.jit
def _reduce_large(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same from 2 on, to 32 bits of a turn (Payne and Hanek).

    The exponent picks the 64 bits of 1 / (2 pi) that matter: higher ones only add whole turns.
    """
    bits = x.to(tl.uint32, bitcast=True)
    exponent = (bits >> 23) - 128
    skips_two, skips_one = exponent & 64 != 0, exponent & 32 != 0
    a = tl.where(skips_two, _word(0x441529FC), _word(0x000000A2))
    b = tl.where(skips_two, _word(0x2757D1F5), _word(0xF9836E4E))
    c = tl.where(skips_two, _word(0x34DDC0DB), _word(0x441529FC))
    d = tl.where(skips_two, _word(0x6295993C), _word(0x2757D1F5))
    a, b, c = tl.where(skips_one, b, a), tl.where(skips_one, c, b), tl.where(skips_one, d, c)
    high, low = _shifted_in(a, b, exponent & 31), _shifted_in(b, c, exponent & 31)
    mantissa = bits & 0x7FFFFF | 0x800000
    turn = mantissa * high + (mantissa.to(tl.uint64) * low.to(tl.uint64) >> 32).to(tl.uint32)
    turn = tl.where(x < 0, 0 - turn, turn)
    rest = (turn << 2).to(tl.int32, bitcast=True).to(tl.float32) * (1.5707963267948966 / 2**32)
    return (turn + (1 << 29)) >> 30, libdevice.fma(x, 0.0, rest)  # NaN for an infinity.


@triton.jit
def _sine_of(quarters: tl.tensor, rest: tl.tensor) -> tl.tensor:
    s = rest * rest
    odd = rest * (1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880)))))
    even = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320))))
    magnitude = tl.where(quarters & 1 == 0, odd, even).to(tl.uint32, bitcast=True)
    return (magnitude ^ (quarters >> 1 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _small_sine(x: tl.tensor, phase: tl.tensor) -> tl.tensor:
    quarters, rest = _reduce_small(x)
    return _sine_of(quarters + phase, rest)


@triton.jit
def _any_sine(x: tl.tensor, phase: tl.tensor) -> tl.tensor:
    quarters, rest = _reduce_small(x)
    large_quarters, large_rest = _reduce_large(x)
    is_large = tl.abs(x) > 2**20
    quarters = tl.where(is_large, large_quarters, quarters)
    return _sine_of(quarters + phase, tl.where(is_large, large_rest, rest))


@triton.jit
def sine(x: tl.tensor, QUARTERS: tl.constexpr, IS_SMALL: tl.constexpr) -> tl.tensor:
    """Of `x` plus so many quarter turns. An angle that may pass 2^20 more than doubles the work.

    One element is finished before the next, or all their temporaries would need registers at once.
    """
    if IS_SMALL:
        result = tl.map_elementwise(_small_sine, x, _word(QUARTERS))
    else:
        result = tl.map_elementwise(_any_sine, x, _word(QUARTERS))
    return result
