"""Standard ONNX for the ops that `add_node` offers, which no rewrite produces.

A writer takes an op's inputs by position and its attributes by keyword, as a planner does. It
computes in fp32, for inputs of any size, and returns the result with what is known of its shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnx_ir import DataType, Shape, Value

from ...ops.planning.window import Window, slide
from ..graph.builder import Builder

OLDEST_BODY_OPSET = 13

Dims = Sequence[int | str | None]
Reduction = Literal["none", "mean", "sum"]
Ints = Sequence[int]


def smooth_l1_loss(
    op: Builder, x: Value, target: Value, *, beta: float = 1.0, reduction: Reduction = "mean"
) -> Value:
    _check_beta(beta)
    dims = _broadcast(declared_dims(x), declared_dims(target))
    loss = distance = op.Abs(op.Sub(x, target))
    if beta:
        curve = op.Mul(op.Mul(distance, 0.5 / beta), distance)
        loss = op.Where(op.Less(distance, beta), curve, op.Sub(distance, 0.5 * beta))
    if reduction == "none":
        return _shaped(loss, dims)
    total = op.ReduceSum(op.Reshape(loss, [-1]), keepdims=0)
    return _shaped(op.Div(total, _count(op, loss)) if reduction == "mean" else total, ())


def smooth_l1_loss_grad(
    op: Builder,
    dy: Value,
    x: Value,
    target: Value,
    *,
    beta: float = 1.0,
    reduction: Reduction = "mean",
) -> Value:
    _check_beta(beta)
    difference = op.Sub(x, target)
    slope = op.Div(difference, beta or 1.0)  # Clip and Sign would not promise to keep a NaN.
    slope = op.Where(op.Less(difference, -beta), -1.0, slope)
    slope = op.Where(op.Greater(difference, beta), 1.0, slope)
    dx = op.Mul(slope, op.Div(dy, _count(op, slope)) if reduction == "mean" else dy)

    # Sum over the axes that broadcasting stretched, and drop those that it added.
    rank = op.Size(op.Shape(dx))
    aligned = op.Shape(op.Expand(x, op.Expand(1, op.Unsqueeze(rank, [0]))))
    stretched = op.Squeeze(op.NonZero(op.Equal(aligned, 1)), [0])
    added = op.Range(0, op.Sub(rank, op.Size(op.Shape(x))), 1)
    dx = op.ReduceSum(dx, stretched, noop_with_empty_axes=1)
    return _shaped(op.ReduceSum(dx, added, keepdims=0, noop_with_empty_axes=1), declared_dims(x))


def average_pool(
    op: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Value:
    pool = _Pool(op, _windows(x, kernel_shape, strides, dilations, pads, ceil_mode), ceil_mode)
    sums = pool.convolve("Conv", x, pool.begins + pool.ends)
    average = op.Div(sums, pool.divisors(x, count_include_pad, divisor_override))
    if (dims := declared_dims(x)) is None:
        return average
    sizes = zip(dims[2:], pool.windows, strict=True)
    positions = (window.positions if isinstance(size, int) else None for size, window in sizes)
    return _shaped(average, (*dims[:2], *positions))


def average_pool_grad(
    op: Builder,
    dy: Value,
    x: Value,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Value:
    pool = _Pool(op, _windows(x, kernel_shape, strides, dilations, pads, ceil_mode), ceil_mode)
    rank = len(kernel_shape)
    shares = op.Div(dy, pool.divisors(x, count_include_pad, divisor_override))
    spread = pool.convolve("ConvTranspose", shares, [0] * 2 * rank)
    # The last window may stop up to a stride short of the end.
    spread = op.Pad(spread, [0] * (rank + 4) + [window.stride for window in pool.windows])
    begins = [0, 0, *pool.begins]
    return _shaped(op.Slice(spread, begins, op.Add(op.Shape(x), begins)), declared_dims(x))


def conv_grad_weight(
    op: Builder,
    dy: Value,
    x: Value,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
) -> Value:
    """A convolution of x by dy, in which batch and channels trade places."""
    windows = _windows(x, kernel_shape, strides, dilations, pads)
    if len(windows) > 2:
        raise ValueError(f"the input has {len(windows)} spatial axes, not 1 or 2")
    filters, channels = (d[1] if d and len(d) > 1 else None for d in map(declared_dims, (dy, x)))
    if group < 1 or any(isinstance(n, int) and n % group for n in (filters, channels)):
        raise ValueError(f"attribute 'group' is {group}, which does not divide the channels")
    rank = len(windows) + 2

    def swapped(value: Value, rank: int = rank) -> Value:
        return op.Transpose(value, perm=[1, 0, *range(2, rank)])

    def reshaped(value: Value, leading: Ints, kept_from: int) -> Value:
        kept = op.Slice(op.Shape(value), [kept_from], [rank + 1])
        return op.Reshape(value, op.Concat(leading, kept, axis=0))

    one_more_image = [0] * rank + [1] + [0] * (rank - 1)  # Conv refuses to sum over none.
    images, kernels = (swapped(op.Pad(value, one_more_image)) for value in (x, dy))
    images = reshaped(swapped(reshaped(images, [group, -1], 1), rank + 1), [0, -1], 3)
    dw = op.Conv(
        images,
        kernels,
        strides=[window.dilation for window in windows],
        dilations=[window.stride for window in windows],
        pads=[window.pad for window in windows] + [window.pad_end for window in windows],
        group=group,
    )
    dw = op.Slice(swapped(dw), [0] * len(windows), kernel_shape, range(2, rank))
    per_group = channels // group if isinstance(channels, int) else None
    return _shaped(dw, (filters, per_group, *kernel_shape))


class _Pool:
    """Sums over windows, as a convolution by ones whose first spatial axis is the channels."""

    def __init__(self, op: Builder, windows: Sequence[Window], ceil_mode: bool) -> None:
        self.op, self.windows = op, windows
        if any(max(w.pad, w.pad_end) >= w.reach for w in windows):
            raise ValueError("attribute 'pads' must be smaller than the window")
        self.begins = [w.pad for w in windows]
        # Rounding up is more padding, though never enough for a window to start in it.
        self.ends = [min(w.pad_end + ceil_mode * (w.stride - 1), w.reach - 1) for w in windows]

    def convolve(self, op_type: str, value: Value, pads: Ints) -> Value:
        op, rank = self.op, len(self.windows)
        result = op(
            op_type,
            op.Unsqueeze(value, [1]),
            op.Expand(1.0, [1, 1, 1, *(window.taps for window in self.windows)]),
            strides=[1, *(window.stride for window in self.windows)],
            dilations=[1, *(window.dilation for window in self.windows)],
            pads=[0, *pads[:rank], 0, *pads[rank:]],
        )
        return op.Squeeze(result, [1])

    def divisors(self, x: Value, count_include_pad: bool, override: int | None) -> Value | float:
        if override == 0:
            raise ValueError("attribute 'divisor_override' must not be zero")
        if override:
            return float(override)
        op, pads = self.op, self.begins + self.ends
        sizes = op.Gather(op.Shape(x), range(2, 2 + len(self.windows)))
        if count_include_pad:
            sizes = op.Add(sizes, [window.pad + window.pad_end for window in self.windows])
            overhangs = [end - w.pad_end for end, w in zip(self.ends, self.windows, strict=True)]
            pads = [0] * len(self.windows) + overhangs
        counted = op.Expand(1.0, op.Concat([1, 1], sizes, axis=0))
        return op.Max(self.convolve("Conv", counted, pads), 1.0)


def _windows(
    x: Value,
    kernel_shape: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """The checked windows. A size that is not known stands as one that every window fits."""
    dims = [None] * len(kernel_shape) if x.shape is None else x.shape[2:]
    sizes = [size if isinstance(size, int) else 2**62 for size in dims]
    return slide(sizes, kernel_shape, strides, dilations, pads, ceil_mode=ceil_mode)


def declared_dims(value: Value) -> Dims | None:
    shape = value.shape
    return None if shape is None else [d if isinstance(d, int) else d.value for d in shape]


def _shaped(value: Value, dims: Dims | None) -> Value:
    value.shape = None if dims is None else Shape(dims)
    return value


def _check_beta(beta: float) -> None:
    if not 0 <= beta < math.inf:
        raise ValueError(f"attribute 'beta' must be finite and not negative, but is {beta}")


def _count(op: Builder, value: Value) -> Value:
    return op.Cast(op.Size(value), to=DataType.FLOAT)


def _broadcast(left: Dims | None, right: Dims | None) -> Dims | None:
    if left is None or right is None:
        return None
    dims: list[int | str | None] = []
    for pair in itertools.zip_longest(reversed(left), reversed(right), fillvalue=1):
        grown = set(pair) - {1} or {1}
        fixed = {size for size in grown if isinstance(size, int)}
        if len(fixed) > 1:
            raise ValueError(f"shapes {list(left)} and {list(right)} do not broadcast")
        dims.insert(0, (fixed or grown).pop() if fixed or len(grown) == 1 else None)
    return dims


@dataclass(frozen=True)
class Recipe:
    write: Callable[..., Value]
    op_type: str
    fixed: tuple[tuple[str, Any], ...] = ()
    """Attributes of the node that the user does not give."""


RECIPES = {
    "AveragePool": Recipe(average_pool, "FusedPool", (("kind", "average"),)),
    "AveragePoolGrad": Recipe(average_pool_grad, "AveragePoolGrad"),
    "ConvGradWeight": Recipe(conv_grad_weight, "ConvGradWeight"),
    "SmoothL1Loss": Recipe(smooth_l1_loss, "SmoothL1Loss"),
    "SmoothL1LossGrad": Recipe(smooth_l1_loss_grad, "SmoothL1LossGrad"),
}
