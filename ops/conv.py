"""Convolution and its transpose: check the node, and pass it to the kernel that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .depthwise import launch_depthwise, suits_depthwise
from .elementwise import fused_tail
from .implicit_gemm import forward_walk, launch_implicit_gemm, transposed_walk
from .matmul import launch_matmul
from .narrow_groups import launch_narrow_groups, suits_narrow_groups
from .plan import Plan
from .program import NO_STEPS, Program
from .registry import register_op
from .tensor import Tensor
from .tensor_core import (
    result_dtype,
    zero_points_of,
)
from .window import AutoPad, Window, slide, slide_transposed


@register_op("FusedConv")
def conv(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    *operands: Tensor,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    zero_points: Sequence[int | None] | None = None,
    tail: Program = NO_STEPS,
) -> None:
    windows = slide(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    _check_groups(x, w, group, channels=w.shape[1] * group)
    shape = (x.shape[0], w.shape[0], *(window.positions for window in windows))
    channels_last = (0, *range(2, x.ndim), 1)
    with fused_tail(plan, shape, tail, result_dtype(x, w, tail)) as result:
        result = result.view(*channels_last)
        x_zero, w_zero = (
            p and p.view(*channels_last) for p in zero_points_of(plan, zero_points, shape)
        )
        if group == 1 and all(window.taps == 1 and not window.overhangs for window in windows):
            matrix = replace(w, shape=w.shape[1::-1], strides=w.strides[1::-1])
            pixels = _pixels_read(x, windows).view(*channels_last)
            launch_matmul(plan, pixels, matrix, result, (x_zero, w_zero))
        elif suits_depthwise(x, w, windows):
            launch_depthwise(plan, x, w, windows, result)
        elif suits_narrow_groups(x, w):
            launch_narrow_groups(plan, x, w, windows, result)
        else:
            walks = [forward_walk(window) for window in windows]
            launch_implicit_gemm(plan, x, w.split(0, group), walks, result, (x_zero, w_zero))


@register_op("FusedConvTranspose")
def conv_transpose(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    *operands: Tensor,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    tail: Program = NO_STEPS,
) -> None:
    windows = slide_transposed(
        x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    _check_groups(x, w, group, channels=w.shape[0])
    shape = (x.shape[0], w.shape[1] * group, *(window.size for window in windows))
    with fused_tail(plan, shape, tail, result_dtype(x, w, tail)) as result:
        filters_first = w.split(0, group).view(0, 2, 1, *range(3, w.ndim + 1))
        walks = [transposed_walk(window) for window in windows]
        launch_implicit_gemm(plan, x, filters_first, walks, result.view(0, *range(2, x.ndim), 1))


def _pixels_read(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The part of `x` that windows of one tap read."""
    steps = (step * window.stride for step, window in zip(x.strides[2:], windows, strict=True))
    shape = (*x.shape[:2], *(window.positions for window in windows))
    return replace(x, shape=shape, strides=(*x.strides[:2], *steps))


def _check_groups(x: Tensor, w: Tensor, group: int, channels: int) -> None:
    if group < 1 or w.shape[0] % group or x.shape[1] != channels:
        raise ValueError(
            f"attribute 'group' is {group}, which does not fit an input of shape "
            f"{list(x.shape)} and a weight of shape {list(w.shape)}"
        )
