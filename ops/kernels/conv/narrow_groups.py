"""Convolution whose groups are narrow, so that a block of its weights stays in shared memory.

Re-reading the input for each tap is then the cost. Each thread loads the very channels that tensor
cores want in its registers, so those reads hit the L1 cache.

A program takes several neighbouring groups as one, with a block-diagonal weight. The zeros off
the diagonal would spread one group's Inf or NaN to the others, so a tile that comes out with a
NaN in it is computed again, one group at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import Dynamic, sample
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, least
from ...planning.tensor import FLOATS, Tensor
from ...planning.window import Window, in_two_dimensions
from ...tile.addressing import Image, Mode, await_inputs, image_of, launch, program_index, within
from ...tile.epilogue import EpilogueArgs, Result, finish
from ...tile.tensor_core import Arithmetic, arithmetic_for, float_dot, fragment_row

_PIXELS, _CHANNELS = tl.constexpr(64), tl.constexpr(32)
_MOST_TAP_BYTES = 50
"""A thread holds sixteen values of every tap at once."""


class _Problem(NamedTuple):
    x: Image
    w: Image
    down: Window
    across: Window
    pixels: int
    blocks: int
    """Of channels."""
    group_width: int
    constant_weights: bool
    pair: int
    """The neighbouring terms of a product that share a register: 2, or 1 in TF32."""
    arithmetic: Arithmetic


@triton.jit
def _weights(p: _Problem, first: tl.tensor) -> "tuple[tl.tensor, ...]":
    """A matrix for each tap, with its rows in the order of `_fragments`."""
    channels, filters = tl.arange(0, _CHANNELS)[None, :], tl.arange(0, _CHANNELS)[:, None]
    diagonal = channels // p.group_width == filters // p.group_width
    kernels = p.w.pointer + (first + filters) * p.w.outer + channels % p.group_width * p.w.channel
    matrices: "tuple[tl.tensor, ...]" = ()
    for tap_y in tl.static_range(p.down.taps):
        for tap_x in tl.static_range(p.across.taps):
            matrix = tl.load(kernels + (tap_y * p.w.down + tap_x * p.w.across), diagonal, other=0)
            matrix = tl.permute(
                tl.reshape(matrix, _CHANNELS, 2 // p.pair, 4, 4, p.pair), 0, 1, 3, 2, 4
            )
            matrices = matrices + (tl.trans(tl.reshape(matrix, _CHANNELS, _CHANNELS)),)
    return matrices


@triton.jit
def _fragments(p: _Problem, pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load vectors of channels, and reorder them so that none changes threads."""
    values = tl.reshape(tl.load(pointers, mask, other=0), 2 // p.pair, 2, 4, 8, 4, 4, p.pair)
    return tl.reshape(tl.permute(values, 2, 1, 3, 0, 5, 4, 6), _PIXELS, _CHANNELS)


@triton.jit
def _products(
    p: _Problem,
    weights: "tuple[tl.tensor, ...]",
    start: tl.tensor,
    first: tl.tensor,
    group: tl.tensor,
) -> tl.tensor:
    """The tile from pixel `start` and channel `first`. With a `group`, no other is read."""
    index = tl.arange(0, 8 // p.pair * _PIXELS)[:, None]
    pixel = start + fragment_row(index)
    channel = ((index >> 8) * 4 + (index & 3)) * (4 * p.pair) + tl.arange(0, 4 * p.pair)[None, :]
    left = pixel % p.across.positions * p.across.stride - p.across.pad
    top = pixel // p.across.positions % p.down.positions * p.down.stride - p.down.pad
    image = pixel // p.across.positions // p.down.positions
    corners = p.x.pointer + image * p.x.outer + top * p.x.down + left * p.x.across + first + channel
    total = tl.zeros((_PIXELS, _CHANNELS), tl.float32)
    taps: "tuple[tl.tensor, ...]" = ()
    for shift_y in tl.static_range(0, p.down.taps * p.down.dilation, p.down.dilation):
        for shift_x in tl.static_range(0, p.across.taps * p.across.dilation, p.across.dilation):
            mask = within(top, shift_y, p.down.size) & within(left, shift_x, p.across.size)
            mask &= pixel < p.pixels
            if group is not None:
                mask = mask & (channel // p.group_width == group)
            at = corners + (shift_y * p.x.down + shift_x * p.x.across)
            taps = taps + (_fragments(p, at, mask),)
    for i in tl.static_range(len(taps)):
        total = float_dot(taps[i], weights[i], total, p.arithmetic)
    return total


@triton.jit
def _narrow_groups(p: _Problem, epilogue: EpilogueArgs, mode: Mode) -> None:
    program = program_index(mode)
    first, lanes = program % p.blocks * _CHANNELS, tl.arange(0, _CHANNELS)[None, :]
    if p.constant_weights:
        weights = _weights(p, first)
    await_inputs(mode)
    if not p.constant_weights:
        weights = _weights(p, first)
    step = tl.num_programs(0) // p.blocks * _PIXELS
    for start in range(program // p.blocks * _PIXELS, p.pixels, step):
        total = _products(p, weights, start, first, None)
        if tl.max((total != total).to(tl.int32)) > 0:
            for group in range(_CHANNELS // p.group_width):
                alone = _products(p, weights, start, first, group)
                total = tl.where(lanes // p.group_width == group, alone, total)
        pixels = start + tl.arange(0, _PIXELS)[:, None]
        finish(epilogue, total, pixels, first + lanes, pixels < p.pixels, lanes >= 0)


def suits_narrow_groups(plan: Plan, x: Tensor, w: Tensor) -> bool:
    """Square groups that tile 32 channels exactly, in a channels-last input, on tensor cores."""
    channels, width = x.shape[1], w.shape[1]
    fits = w.shape[0] == channels and channels % 32 == 0 and width in (2, 4, 8, 16)
    is_small = math.prod(w.shape[2:]) * w.dtype.itemsize <= _MOST_TAP_BYTES
    on_tensor_cores = w.dtype in FLOATS and (w.dtype.itemsize == 2 or plan.device.tf32)
    return x.ndim <= 4 and fits and is_small and on_tensor_cores and x.loads_wide_along(1)


def launch_narrow_groups(
    plan: Plan, x: Tensor, w: Tensor, windows: Sequence[Window], result: Result
) -> None:
    """`result` is channels-last."""
    windows, (x, w) = in_two_dimensions(windows, x, w)
    down, across = (window._replace(taps=int(window.taps)) for window in windows)
    pixels, blocks = x.shape[0] * down.positions * across.positions, int(x.shape[1]) // 32
    plan.flops += 2 * sample(pixels * w.size)
    pair = 4 // w.dtype.itemsize
    resident = plan.choose([3, 2, 4] if pair == 2 else [2, 3])
    shares = max(1, resident * plan.device.multiprocessors // max(blocks, 1))
    sizes = (Dynamic(pixels), blocks, int(w.shape[1]), w.buffer.constant, pair)
    launch(
        plan,
        _narrow_groups,
        least(ceil_div(pixels, _PIXELS.value), shares) * blocks,
        _Problem(image_of(x), image_of(w), down, across, *sizes, arithmetic_for(plan, x, w)),
        result.epilogue_args(result.output.ndim - 1),
        num_warps=4,
        num_stages=1,
    )
