"""Depthwise convolution, which has no matrix product for tensor cores to do.

Each thread takes a few channels of a column of outputs. It loads every input row of that column
once for each horizontal tap, and adds it to all the outputs whose windows contain it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import Dynamic
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, round_up, rounded
from ...planning.tensor import BYTES, FLOATS, Tensor
from ...planning.window import UNIT, Window, in_two_dimensions
from ...tile.addressing import Image, Mode, await_inputs, image_of, launch, program_index
from ...tile.epilogue import EpilogueArgs, Result, finish
from ...tile.tensor_core import Arithmetic, ZeroPoints, arithmetic_for, load_zero
from .eight_bits import EXACT_TERMS, are_by_channel

_MOST_FILTERS = 8
"""For each channel. More are a product that fills the tensor cores' tiles."""


class Column(NamedTuple):
    height: int
    """Outputs in a thread's column."""
    channels: int
    """For each thread."""
    warps: int


class _Planes(NamedTuple):
    """A volume is convolved as planes, each a sum over the taps of this axis."""

    window: Window
    x_stride: int
    w_stride: int


@triton.constexpr_function
def _tap_between(row: int, output: int, stride: int, dilation: int, taps: int) -> int:
    """The tap through which `output` reads input `row`, or -1."""
    tap, between = divmod(row - output * stride, dilation)
    return tap if 0 <= tap < taps and not between else -1


@triton.jit
def _raised(byte: tl.tensor) -> tl.tensor:
    """2^23 more than it, or for int8 another 128 more. A conversion would take far longer."""
    FLIP: tl.constexpr = 0x80 if byte.dtype == tl.int8 else 0
    bits = byte.to(tl.uint8, bitcast=True).to(tl.int32) ^ (0x4B000000 | FLIP)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _less_zero(x: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """In fp32, in which a window's sum of products of bytes is exact."""
    return _raised(x) - _raised(zero) if x.dtype.is_int() else x.to(tl.float32)


@triton.jit
def _columns(
    down: Window,
    across: Window,
    mode: Mode,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """For each of this program's: its image, its first row, its place across, and its channel."""
    index = program_index(mode) * BLOCK + tl.arange(0, BLOCK)[None, :]
    channel, pixel = index % CHANNELS, index // CHANNELS
    out_x, band = pixel % across.positions, pixel // across.positions
    bands = (down.positions + HEIGHT - 1) // HEIGHT
    return band // bands, band % bands * HEIGHT, out_x, channel


@triton.jit
def _depthwise(
    x: Image,
    w: Image,
    planes: _Planes,
    down: Window,
    across: Window,
    epilogue: EpilogueArgs,
    arithmetic: Arithmetic,
    images: tl.tensor,
    mode: Mode,
    CHANNELS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    SHARERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS_READ: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A channel has `MULTIPLIER` filters, and `SHARERS` of them in a thread share one load."""
    channel = _columns(down, across, mode, CHANNELS, HEIGHT, BLOCK)[3]
    image, out_y, out_x, read = _columns(
        down, across, mode, CHANNELS // SHARERS, HEIGHT, BLOCK // SHARERS
    )
    top = out_y * down.stride - down.pad
    front = image % planes.window.positions * planes.window.stride - planes.window.pad
    volume = image // planes.window.positions
    corner = (
        x.pointer + volume * x.outer + read // (MULTIPLIER // SHARERS) * x.channel + top * x.down
    )

    sums: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(HEIGHT):
        sums = sums + (tl.zeros((1, BLOCK), tl.float32),)
    await_inputs(mode)
    x_zero = load_zero(arithmetic.a_zero, x.pointer, channel, channel, True, True)
    w_zero = load_zero(arithmetic.b_zero, w.pointer, channel, channel, True, True)
    for tap in range(planes.window.taps * across.taps):
        tap_z = tap // across.taps if planes.window.taps > 1 else 0
        tap_x, at_z = tap - tap_z * across.taps, front + tap_z * planes.window.dilation
        at_x = out_x * across.stride - across.pad + tap_x * across.dilation
        inside = (image < images) & (at_x >= 0) & (at_x < across.size)
        inside &= (at_z >= 0) & (at_z < planes.window.size)
        plane = corner + at_z * planes.x_stride
        filters = w.pointer + channel * w.outer + tap_z * planes.w_stride
        weights: "tuple[tl.tensor, ...]" = ()
        for tap_y in tl.static_range(down.taps):
            weight = tl.load(filters + tap_y * w.down + tap_x * w.across)
            weights = weights + (_less_zero(weight, w_zero),)
        for row in tl.static_range(ROWS_READ):
            mask = inside & (top + row >= 0) & (top + row < down.size)
            value = tl.load(plane + at_x * x.across + row * x.down, mask, other=x_zero)
            value = _less_zero(value if arithmetic.integer else value.to(weight.dtype), x_zero)
            if SHARERS > 1:
                value = tl.broadcast_to(value[:, :, None], 1, BLOCK // SHARERS, SHARERS)
                value = tl.reshape(value, 1, BLOCK)
            updated: "tuple[tl.tensor, ...]" = ()
            for i in tl.static_range(HEIGHT):
                updated = updated + (_add_tap(sums[i], value, weights, row, i, down),)
            sums = updated

    image, out_y, out_x, channel = _columns(down, across, mode, CHANNELS, HEIGHT, BLOCK)
    for i in tl.static_range(HEIGHT):
        pixel = (image * down.positions + out_y + i) * across.positions + out_x
        exists = (image < images) & (out_y + i < down.positions)
        finish(epilogue, sums[i], pixel, channel, exists, channel >= 0)


@triton.jit
def _add_tap(
    total: tl.tensor,
    value: tl.tensor,
    weights: "tuple[tl.tensor, ...]",
    ROW: tl.constexpr,
    OUTPUT: tl.constexpr,
    down: Window,
) -> tl.tensor:
    tap: tl.constexpr = _tap_between(ROW, OUTPUT, down.stride, down.dilation, down.taps)
    if tap >= 0:
        total += value * weights[tap]
    return total


def suits_depthwise(
    x: Tensor, w: Tensor, windows: Sequence[Window], zero_points: ZeroPoints
) -> bool:
    """Each filter reads one channel, and has few enough rows to unroll."""
    rows = windows[-2].reach if len(windows) > 1 else 1
    taps = math.prod(w.shape[2:])
    is_exact = w.dtype in BYTES and taps <= EXACT_TERMS and are_by_channel(zero_points)
    are_few = w.shape[1] == 1 and 0 < w.shape[0] <= _MOST_FILTERS * x.shape[1]
    return are_few and (w.dtype in FLOATS or is_exact) and rows <= 15


def launch_depthwise(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    windows: Sequence[Window],
    result: Result,
    zero_points: ZeroPoints,
) -> None:
    """`result` is channels-last."""
    planes = _Planes(UNIT, 0, 0)
    if len(windows) == 3:
        planes = _Planes(windows[0]._replace(taps=int(windows[0].taps)), x.strides[2], w.strides[2])
        down, across = windows[1:]
    else:
        (down, across), (x, w) = in_two_dimensions(windows, x, w)
    images = x.shape[0] * planes.window.positions
    down = down._replace(taps=int(down.taps))
    outputs, rows = rounded(result.output.size), rounded(down.positions)
    column = plan.choose(_column_candidates(plan, outputs, rows))
    block = 32 * column.warps * column.channels
    bands, multiplier = ceil_div(down.positions, column.height), int(w.shape[0] // x.shape[1])
    launch(
        plan,
        _depthwise,
        ceil_div(images * bands * across.positions * w.shape[0], block),
        image_of(x),
        image_of(w),
        planes,
        down,
        across,
        result.epilogue_args(result.output.ndim - 1),
        arithmetic_for(plan, x, w, zero_points, result.output.ndim - 1),
        Dynamic(images),
        backwards=True,
        CHANNELS=w.shape[0],
        MULTIPLIER=multiplier,
        SHARERS=math.gcd(multiplier, column.channels),
        HEIGHT=column.height,
        ROWS_READ=(column.height - 1) * down.stride + down.reach,
        BLOCK=block,
        num_warps=column.warps,
    )


def _column_candidates(plan: Plan, outputs: int, rows: int) -> list[Column]:
    """Tall columns reuse the most. First comes the largest that leaves threads to fill the GPU."""
    shapes = (
        (7 if rows % 7 == 0 else 8, 4),
        (4, 4),
        (4, 2),
        (2, 2),
        (1, 4),
        (1, 2),
        (7, 8),
        (4, 8),
        (7, 2),
    )
    columns = [Column(h, channels, 4) for h, channels in shapes if round_up(rows, h) <= 1.2 * rows]
    most = outputs / (300 * plan.device.multiprocessors)
    first = next((c for c in columns if c.height * c.channels <= most), Column(1, 2, 4))
    return list(dict.fromkeys([first, *columns]))
