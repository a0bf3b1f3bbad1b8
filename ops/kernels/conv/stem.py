"""A network's first convolution: few channels, stored as planes, and an even stride.

Neighbouring taps then lie in aligned pairs. Each thread loads the very pairs that tensor cores
want in its registers, so the input never passes through shared memory, and the weights stay there
while a program works through its share of the pixels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import Dynamic, known_multiple, sample
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, is_unit, least, next_power_of_2
from ...planning.tensor import FLOATS, Tensor
from ...planning.window import Window
from ...tile.addressing import Image, Mode, await_inputs, image_of, launch, program_index, within
from ...tile.epilogue import EpilogueArgs, Result, finish
from ...tile.primitives import IS_COMPILED
from ...tile.tensor_core import Arithmetic, arithmetic_for, float_dot, fragment_row
from . import IMAGE_CHANNELS

_PIXELS = tl.constexpr(64)


class _Problem(NamedTuple):
    x: Image
    w: Image
    down: Window
    across: Window
    pixels: int
    channels: int
    filters: int
    height: int
    width: int
    """Of the window, padded to powers of 2. An odd `across.pad` adds a tap on the left."""
    arithmetic: Arithmetic


@triton.jit
def _weights(p: _Problem, channel: tl.constexpr, filters: tl.tensor) -> tl.tensor:
    k = tl.arange(0, p.height * p.width)[:, None]
    tap_y, tap_x = k // p.width, k % p.width - p.across.pad % 2
    at = filters * p.w.outer + channel * p.w.channel + tap_y * p.w.down + tap_x * p.w.across
    exists = (tap_y < p.down.taps) & (tap_x >= 0) & (tap_x < p.across.taps)
    return tl.load(p.w.pointer + at, exists & (filters < p.filters), other=0)


@triton.jit
def _windows(p: _Problem, channel: tl.constexpr, first: tl.tensor) -> tl.tensor:
    """One channel of the windows from pixel `first` on, as a matrix of pixels by taps."""
    index = tl.arange(0, _PIXELS * p.height * p.width // 2)[:, None]
    pixel = first + fragment_row(index)
    pairs = (index & 3) | index >> 8 << 2
    tap_y, tap_x = pairs // (p.width // 2), pairs % (p.width // 2) * 2
    left = pixel % p.across.positions * p.across.stride - (p.across.pad + 1) // 2 * 2
    top = pixel // p.across.positions % p.down.positions * p.down.stride - p.down.pad
    image = pixel // p.across.positions // p.down.positions
    corner = p.x.pointer + image * p.x.outer + top * p.x.down + left
    mask = within(top, tap_y, p.down.size) & within(left, tap_x, p.across.size)
    mask &= (pixel < p.pixels) & (tap_y < p.down.taps)
    pair = tl.arange(0, 2)[None, :]
    values = tl.load(corner + (channel * p.x.channel + tap_y * p.x.down + tap_x + pair), mask, 0)
    # Zero weights alone would let an infinity just outside the window in.
    tap_x += pair - p.across.pad % 2
    values = tl.where((tap_x >= 0) & (tap_x < p.across.taps), values, 0)
    values = tl.reshape(values, p.height * p.width // 8, 2, 4, 8, 8)
    return tl.reshape(tl.permute(values, 2, 1, 3, 0, 4), _PIXELS, p.height * p.width)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Into two bf16 that hold 16 bits of it. The first is cut off, so that it cannot overflow."""
    high = (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
    HALF: tl.constexpr = tl.bfloat16 if IS_COMPILED else tl.float32  # The interpreter lacks bf16.
    return high.to(HALF), (x - high).to(HALF)


@triton.jit
def _in_three_products(
    windows: "tuple[tl.tensor, ...]", weights: "tuple[tl.tensor, ...]", total: tl.tensor
) -> tl.tensor:
    """For fp32, whose first layer cuDNN keeps out of TF32."""
    x: "tuple[tuple[tl.tensor, tl.tensor], ...]" = ()
    for channel in tl.static_range(len(windows)):
        x = x + (_split(windows[channel].to(tl.float32)),)
    for channel in tl.static_range(len(windows)):
        high, low = _split(weights[channel])
        total = tl.dot(x[channel][0], low, tl.dot(x[channel][1], high, total))
    total = tl.where(tl.abs(total) < float("inf"), total, 0.0)  # The main product decides those.
    for channel in tl.static_range(len(windows)):
        total = tl.dot(x[channel][0], _split(weights[channel])[0], total)
    return total


@triton.jit
def _stem(p: _Problem, epilogue: EpilogueArgs, mode: Mode, FILTERS: tl.constexpr) -> None:
    filters = tl.arange(0, FILTERS)[None, :]
    await_inputs(mode)
    weights: "tuple[tl.tensor, ...]" = ()
    for channel in tl.static_range(p.channels):
        weights = weights + (_weights(p, channel, filters),)
    for first in range(program_index(mode) * _PIXELS, p.pixels, tl.num_programs(0) * _PIXELS):
        windows: "tuple[tl.tensor, ...]" = ()
        for channel in tl.static_range(p.channels):
            windows = windows + (_windows(p, channel, first),)
        total = tl.zeros((_PIXELS, FILTERS), tl.float32)
        if p.arithmetic.tf32:
            total = _in_three_products(windows, weights, total)
        else:
            for channel in tl.static_range(p.channels):
                total = float_dot(windows[channel], weights[channel], total, p.arithmetic)
        pixels = first + tl.arange(0, _PIXELS)[:, None]
        finish(epilogue, total, pixels, filters, pixels < p.pixels, filters < p.filters)


def suits_stem(plan: Plan, x: Tensor, w: Tensor, windows: Sequence[Window]) -> bool:
    is_image = len(windows) == 2 and x.shape[1] == w.shape[1] <= IMAGE_CHANNELS
    if not is_image or w.dtype not in (FLOATS if plan.device.tf32 else FLOATS[:2]):
        return False
    across = windows[1]
    steps = (across.stride, across.size, *x.strides[:3])
    in_pairs = x.aligned and is_unit(x.strides[3]) and not any(known_multiple(n) % 2 for n in steps)
    is_small = all(2 < each.taps < 8 and each.dilation == 1 for each in windows)
    return in_pairs and is_small and 0 < w.shape[0] <= 128 and x.shape[1] > 0


def launch_stem(
    plan: Plan, x: Tensor, w: Tensor, windows: Sequence[Window], result: Result
) -> None:
    """`result` is channels-last."""
    down, across = windows
    pixels, filters = x.shape[0] * down.positions * across.positions, int(w.shape[0])
    plan.flops += 2 * sample(pixels * w.size)
    sizes = next_power_of_2(down.taps), next_power_of_2(across.taps + int(across.pad % 2))
    problem = _Problem(
        *(image_of(x), image_of(w), down, across, Dynamic(pixels), int(x.shape[1]), filters),
        *(*sizes, arithmetic_for(plan, x, w)),
    )
    resident = plan.choose([8, 4, 12])
    launch(
        plan,
        _stem,
        least(ceil_div(pixels, _PIXELS.value), resident * plan.device.multiprocessors),
        problem,
        result.epilogue_args(3),
        FILTERS=max(16, next_power_of_2(filters)),
        num_warps=4,
        num_stages=1,
    )
