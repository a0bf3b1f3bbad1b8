"""Grouped convolution whose groups are too narrow to fill a tensor-core tile or a cache line.

A program takes several neighbouring groups as one, with a block-diagonal weight. The zeros off
the diagonal would spread one group's Inf or NaN to the others, so a tile that comes out with a
NaN in it is computed again, one group at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import (
    Image,
    Mode,
    await_inputs,
    image_of,
    launch,
    release_successor,
    widen,
    within,
)
from .epilogue import Epilogue, Result, finish
from .plan import Plan
from .sizes import Dynamic, ceil_div
from .tensor import FLOATS, Tensor
from .tensor_core import (
    Arithmetic,
    Prefetch,
    arithmetic_for,
    multiply_add,
    prefetch,
    prefetch_of,
    zero_sums,
)
from .tiles import Tile
from .window import Window, in_two_dimensions


class _Problem(NamedTuple):
    x: Image
    w: Image
    down: Window
    across: Window
    pixels: int
    channels: int
    group_width: int
    arithmetic: Arithmetic
    tile: Tile


@triton.jit
def _products(p: _Problem, pixels: tl.tensor, first: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The tile of channels from `first`, with only the `wanted` ones read from the input."""
    left = pixels % p.across.positions * p.across.stride - p.across.pad
    top = pixels // p.across.positions % p.down.positions * p.down.stride - p.down.pad
    image = pixels // p.across.positions // p.down.positions
    lanes = tl.arange(0, p.tile.n)
    corners = p.x.pointer + image * p.x.outer + top * p.x.down + left * p.x.across
    corners = corners + (first + lanes[None, :]) * p.x.channel
    kernels = p.w.pointer + (first + lanes[None, :]) * p.w.outer
    kernels = kernels + (lanes % p.group_width)[:, None] * p.w.channel
    diagonal = (lanes // p.group_width)[:, None] == (lanes // p.group_width)[None, :]
    sums = zero_sums(p.arithmetic, p.tile.m, p.tile.n)
    for tap in range(p.down.taps * p.across.taps):
        tap_y, tap_x = tap // p.across.taps, tap % p.across.taps
        shift_y, shift_x = tap_y * p.down.dilation, tap_x * p.across.dilation
        mask = within(top, shift_y, p.down.size) & within(left, shift_x, p.across.size)
        mask = mask & (pixels < p.pixels) & wanted
        x_tile = tl.load(corners + (shift_y * p.x.down + shift_x * p.x.across), mask, other=0)
        w_tile = tl.load(kernels + (tap_y * p.w.down + tap_x * p.w.across), diagonal, other=0)
        sums = multiply_add(sums, x_tile, w_tile, p.arithmetic)
    return sums[0]


@triton.jit
def _narrow_groups(
    p: _Problem, epilogue: Epilogue, weights: "tuple[Prefetch, ...]", mode: Mode
) -> None:
    program = widen(tl.program_id(0), mode)
    first = program % (p.channels // p.tile.n) * p.tile.n
    pixels = program // (p.channels // p.tile.n) * p.tile.m + tl.arange(0, p.tile.m)[:, None]
    lanes = tl.arange(0, p.tile.n)[None, :]
    prefetch(weights, 32 * p.tile.warps)
    await_inputs(mode)
    total = _products(p, pixels, first, lanes >= 0)
    if p.tile.early:
        release_successor(mode)
    if tl.max((total != total).to(tl.int32)) > 0:
        for group in range(p.tile.n // p.group_width):
            alone = lanes // p.group_width == group
            total = tl.where(alone, _products(p, pixels, first, alone), total)
    finish(epilogue, total, pixels, first + lanes, pixels < p.pixels, lanes >= 0)


def suits_narrow_groups(x: Tensor, w: Tensor) -> bool:
    """Square groups that tile 32 channels exactly, in a channels-last input."""
    channels, width = x.shape[1], w.shape[1]
    fits = w.shape[0] == channels and channels % 32 == 0 and width in (2, 4, 8, 16)
    return fits and w.dtype in FLOATS and x.loads_wide_along(1)


def launch_narrow_groups(
    plan: Plan, x: Tensor, w: Tensor, windows: Sequence[Window], result: Result
) -> None:
    """`result` is channels-last."""
    (down, across), (x, w) = in_two_dimensions(windows, x, w)
    pixels, channels = x.shape[0] * down.positions * across.positions, x.shape[1]
    plan.flops += 2 * int(pixels * w.size)
    tiles = [
        Tile(m, n, n, warps, stages, early=m == 64)
        for m, warps in ((128, 4), (64, 4), (256, 8))
        for n, stages in ((32, 4), (64, 3), (16, 4))
        if channels % n == 0 and (m + n) * n * w.dtype.itemsize * 5 < plan.device.shared_memory
    ]
    if pixels * channels < 2 * plan.device.multiprocessors * tiles[0].m * tiles[0].n:
        tiles.sort(key=lambda tile: not tile.early)
    tile = plan.choose(tiles)
    sizes = (Dynamic(pixels), int(channels), int(w.shape[1]))
    launch(
        plan,
        _narrow_groups,
        ceil_div(pixels, tile.m) * (channels // tile.n),
        _Problem(image_of(x), image_of(w), down, across, *sizes, arithmetic_for(plan, x, w), tile),
        result.epilogue(result.output.ndim - 1),
        prefetch_of(plan, w),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
