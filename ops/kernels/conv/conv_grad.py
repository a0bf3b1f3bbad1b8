"""The gradient of a convolution's weight: filters by taps and channels, summed over pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import sample
from ...planning.plan import Plan
from ...planning.product import Product, Tile
from ...planning.registry import register_op
from ...planning.sizes import ceil_div
from ...planning.tensor import FLOATS, Tensor, require_dtype
from ...planning.tiles import tile_candidates
from ...planning.window import Window, in_two_dimensions, slide
from ...tile.addressing import (
    Image,
    Mode,
    Operand,
    await_inputs,
    image_of,
    launch,
    offsets,
    operand,
    program_index,
)
from ...tile.elementwise import repacked
from ...tile.epilogue import EpilogueArgs, Result, finish
from ...tile.reduction import summed_in_parts
from ...tile.tensor_core import Arithmetic, arithmetic_for, multiply_add, zero_sums


class _Extent(NamedTuple):
    pixels: int
    groups: int
    channels: int
    filters: int
    """Both for each group."""
    steps: int


@triton.jit
def _conv_grad_weight(
    x: Image,
    dy: Operand,
    down: Window,
    across: Window,
    epilogue: EpilogueArgs,
    extent: _Extent,
    arithmetic: Arithmetic,
    tile: Tile,
    mode: Mode,
) -> None:
    program = program_index(mode)
    patch = down.taps * across.taps * extent.channels
    col_tiles, row_tiles = (patch + tile.n - 1) // tile.n, (extent.filters + tile.m - 1) // tile.m
    cols = program % col_tiles * tile.n + tl.arange(0, tile.n)[None, :]
    filters = program // col_tiles % row_tiles * tile.m + tl.arange(0, tile.m)[:, None]
    part = program // col_tiles // row_tiles
    group, split = part % extent.groups, part // extent.groups
    row_mask, col_mask = filters < extent.filters, cols < patch

    tap = cols // extent.channels
    shift_y = tap // across.taps * down.dilation - down.pad
    shift_x = tap % across.taps * across.dilation - across.pad
    channel = group * extent.channels + cols % extent.channels
    x_cols = x.pointer + channel * x.channel + shift_y * x.down + shift_x * x.across
    dy_rows = dy.pointer + offsets(group * extent.filters + filters, dy.rows)

    await_inputs(mode)
    sums = zero_sums(arithmetic, tile.m, tile.n)
    for step in range(extent.steps):
        pixels = (split * extent.steps + step) * tile.k + tl.arange(0, tile.k)
        in_range = pixels < extent.pixels
        left = (pixels % across.positions * across.stride)[:, None]
        top = (pixels // across.positions % down.positions * down.stride)[:, None]
        image = (pixels // across.positions // down.positions)[:, None]
        mask = in_range[:, None] & col_mask
        mask &= (top + shift_y >= 0) & (top + shift_y < down.size)
        mask &= (left + shift_x >= 0) & (left + shift_x < across.size)
        x_tile = tl.load(x_cols + (image * x.outer + top * x.down + left * x.across), mask, other=0)
        dy_at = offsets(pixels, dy.cols)[None, :]
        dy_tile = tl.load(dy_rows + dy_at, row_mask & in_range[None, :], other=0)
        sums = multiply_add(sums, dy_tile, x_tile, arithmetic)
    finish(epilogue, sums[0], part * extent.filters + filters, cols, row_mask, col_mask)


@register_op("ConvGradWeight")
def conv_grad_weight(
    plan: Plan,
    dy: Tensor,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
) -> None:
    require_dtype("dy", dy, FLOATS)
    require_dtype("x", x, [dy.dtype])
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads)
    positions = tuple(window.positions for window in windows)
    if dy.shape[:1] + dy.shape[2:] != (x.shape[0], *positions):
        raise ValueError(f"dy has shape {list(dy.shape)}, but convolving x gives {list(positions)}")
    if group < 1 or x.shape[1] % group or dy.shape[1] % group:
        raise ValueError(f"attribute 'group' is {group}, which does not divide the channels")
    channels, filters = x.shape[1] // group, dy.shape[1] // group
    dw = plan.output((dy.shape[1], channels, *kernel_shape), x.dtype)
    planar, (dy, x, dw) = in_two_dimensions(windows, dy, x, dw)

    pixels = x.shape[0] * math.prod(positions)
    gathers = not (x.loads_wide_along(1) and dy.loads_wide_along(1))
    patch = channels * math.prod(kernel_shape)
    product = Product(filters, patch, pixels, group, x.dtype.itemsize, True, gathers)
    plan.flops += sample(product.flops)
    tile = plan.choose(tile_candidates(product, plan))
    if tile.repack:
        x, dy = (
            t if t.loads_wide_along(1) else repacked(plan, t, (0, 2, 3, 1), t.dtype)
            for t in (x, dy)
        )
    with summed_in_parts(plan, Result(dw.view(0, 2, 3, 1)), tile.splits) as part:
        launch(
            plan,
            _conv_grad_weight,
            product.programs(tile),
            image_of(x),
            operand(dy.view(1, 0, 2, 3), 1),
            *planar,
            part.epilogue_args(2),
            _Extent(pixels, group, channels, filters, ceil_div(pixels, tile.k * tile.splits)),
            arithmetic_for(plan, dy, x),
            tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
