"""A convolution's zero point, taken out of its sums beforehand.

TMA and asynchronous loads fill the padding with 0, where the zero point belongs. So the kernel
multiplies the stored integers, and starts each sum from minus the zero point times the weights of
the taps that lie inside the input. That is one more small product: of those taps by their sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..planning.sizes import next_power_of_2
from ..planning.tensor import Tensor, require_dtype
from ..planning.window import Window, in_two_dimensions
from .tensor_core import Sums

_MOST_TAPS = 31
_MOST_TERMS = 2**15 - 1
"""A sum of so many weights has 22 bits, and is two digits that fp16 holds exactly."""


class Correction(NamedTuple):
    zero: Tensor
    sums: Tensor
    """[filters, taps]"""
    down: Window
    across: Window
    filters: int
    width: int
    """A power of 2 that has room for the taps."""


def correction_for(
    zero: Tensor, sums: Tensor, w: Tensor, windows: Sequence[Window]
) -> Correction | None:
    taps = int(math.prod(w.shape[2:]))
    require_dtype("the input of 'weight_sums'", sums, [np.dtype(np.int32)])
    if sums.shape != (w.shape[0], taps):
        raise ValueError(f"sums of shape {list(sums.shape)} do not fit a weight of {list(w.shape)}")
    if (
        any(zero.strides)
        or len(windows) > 2
        or sums.strides != (taps, 1)
        or taps > _MOST_TAPS
        or taps * w.shape[1] > _MOST_TERMS
    ):
        return None
    planar, _ = in_two_dimensions(windows)
    down, across = (window._replace(taps=int(window.taps)) for window in planar)
    return Correction(zero, sums, down, across, w.shape[0], max(8, next_power_of_2(taps)))


@triton.jit
def _taps_inside(window: Window, position: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """For each tap that is, 1 in a field of so many bits."""
    fields = tl.zeros(position.shape, tl.int32)
    for tap in tl.static_range(window.taps):
        at = position * window.stride - window.pad + tap * window.dilation
        fields |= ((at >= 0) & (at < window.size)).to(tl.int32) << tap * UNIT
    return fields


@triton.jit
def _side_by_side(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    pairs = tl.join(low.to(tl.float32).to(tl.float16), high.to(tl.float32).to(tl.float16))
    return tl.reshape(pairs, low.shape[0], 2 * low.shape[1])


@triton.jit
def first_sums(
    sums: "Sums", c: Correction, pixels: tl.tensor, filters: tl.tensor, applies: tl.tensor
) -> "Sums":
    """For `sums` that are still zero. `pixels` count through the images, and past them."""
    TAPS: tl.constexpr = c.down.taps * c.across.taps
    tap, filters = tl.arange(0, c.width)[None, :], tl.trans(filters)
    weights = tl.load(c.sums + filters * TAPS + tap, (tap < TAPS) & (filters < c.filters), 0)
    digits = _side_by_side(weights & 2047, weights >> 11)
    y, x = pixels // c.across.positions % c.down.positions, pixels % c.across.positions
    inside = _taps_inside(c.down, y, c.across.taps) * _taps_inside(c.across, x, 1)
    ones = tl.where(inside >> tap & 1 != 0, 1.0, 0.0)
    # The total lands in the low bits of this float, which spares a slow conversion.
    raised = tl.full(sums[0].shape, 1.5 * 2**23, tl.float32)
    raised = tl.dot(_side_by_side(ones, 2048 * ones), tl.trans(digits), raised)
    zero = tl.where(applies, tl.load(c.zero).to(tl.int32), 0)
    return (0x4B400000 - raised.to(tl.int32, bitcast=True)) * zero, sums[1], sums[2]
