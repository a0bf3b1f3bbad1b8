"""Sliding-window geometry, shared by convolutions and pools, with ONNX Runtime's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..spec.node_format import MAX_PHASES, MAX_SPATIAL_AXES
from .sizes import ceil_div, least, most, surely_less
from .tensor import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

_MAX_MARGIN = 2**29
"""Bounds pads and a window's reach, so that positions outside the input still fit 32 bits."""
_MAX_IDLE_TAPS = 2**24
"""A pool visits taps outside its input too, so a far larger window would hang the GPU."""


class Window(NamedTuple):
    """One spatial axis: position p reads `p * stride - pad + tap * dilation` for each tap."""

    size: int
    positions: int
    taps: int
    stride: int
    dilation: int
    pad: int
    pad_end: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhangs(self) -> bool:
        """Whether some tap may fall outside the input."""
        last = (self.positions - 1) * self.stride - self.pad + self.reach - 1
        return not (surely_less(self.pad, 1) and surely_less(last, self.size))


UNIT = Window(size=1, positions=1, taps=1, stride=1, dilation=1, pad=0, pad_end=0)
"""An axis that changes nothing."""


def in_two_dimensions(
    windows: Sequence[Window], *tensors: Tensor
) -> tuple[Sequence[Window], Sequence[Tensor]]:
    """Give 1-D windows, and their tensors of [outer, channel, width], a height of 1."""
    if len(windows) > 2:
        raise ValueError(f"the input has {len(windows)} spatial axes, not 1 or 2")
    if len(windows) == 2:
        return windows, tensors
    return (UNIT, *windows), [tensor.view(0, 1, None, 2) for tensor in tensors]


def slide(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool | None = None,
) -> tuple[Window, ...]:
    """The windows over an input of `sizes`: a pool's, or a convolution's if no `ceil_mode`."""
    windows = []
    for window in _unplaced(sizes, kernel_shape, strides, dilations, pads, auto_pad):
        size, stride = window.size, window.stride
        if auto_pad.startswith("SAME"):
            needed = (ceil_div(size, stride) - 1) * stride + window.reach - size
            window = _padded(window, needed, extra_at_end=auto_pad == "SAME_UPPER")
        slack = size + window.pad + window.pad_end - window.reach
        # ORT divides towards zero, so a pool has a window even if its input is a little short.
        positions = (ceil_div(slack, stride) if ceil_mode or slack < 0 else slack // stride) + 1
        if ceil_mode:  # The last window is dropped if it would start in the end padding.
            positions = least(positions, most(positions - 1, ceil_div(size + window.pad, stride)))
        if positions < 0 or (ceil_mode is None and slack < 0):
            raise ValueError(f"a window of {window.reach} does not fit an input of size {size}")
        windows.append(window._replace(positions=positions))
    if ceil_mode is not None and math.prod(kernel_shape) - _MAX_IDLE_TAPS > math.prod(sizes):
        raise ValueError(f"attribute 'kernel_shape' {list(kernel_shape)} dwarfs the input")
    return tuple(windows)


def slide_transposed(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: AutoPad,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
) -> tuple[Window, ...]:
    """The windows of the convolution that a ConvTranspose undoes: `size` is its output's."""
    rank = len(sizes)
    extras = _per_axis("output_padding", output_padding, rank, low=0)
    if output_shape is not None and len(output_shape) == rank + 2:
        output_shape = output_shape[2:]
    wanted = None if output_shape is None else _per_axis("output_shape", output_shape, rank, 1)
    windows = []
    unplaced = _unplaced(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    for axis, window in enumerate(unplaced):
        full = (sizes[axis] - 1) * window.stride + window.reach + extras[axis]
        if wanted or auto_pad.startswith("SAME"):
            target = wanted[axis] if wanted else sizes[axis] * window.stride
            window = _padded(window, full - target, extra_at_end=auto_pad == "SAME_UPPER")
        size = wanted[axis] if wanted else full - window.pad - window.pad_end
        if size < 0:
            raise ValueError(f"attribute 'pads' {pads} leaves no output")
        windows.append(window._replace(size=size, positions=sizes[axis]))
    if math.prod(strides or ()) > MAX_PHASES:
        raise ValueError(f"attribute 'strides' must multiply to at most {MAX_PHASES}")
    return tuple(windows)


def _unplaced(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: AutoPad,
) -> list[Window]:
    rank = len(sizes)
    if not 1 <= rank <= MAX_SPATIAL_AXES:
        raise ValueError(f"the input has {rank} spatial axes, not 1 to {MAX_SPATIAL_AXES}")
    taps = _per_axis("kernel_shape", kernel_shape, rank, low=1)
    strides = _per_axis("strides", strides, rank, low=1)
    dilations = _per_axis("dilations", dilations, rank, low=1)
    pads = _per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, low=0)
    windows = [
        Window(sizes[axis], 0, taps[axis], strides[axis], dilations[axis], *pads[axis::rank])
        for axis in range(rank)
    ]
    if max(pads) > _MAX_MARGIN:
        raise ValueError(f"attribute 'pads' must not exceed {_MAX_MARGIN}")
    if any(window.reach > _MAX_MARGIN and window.reach > window.size for window in windows):
        raise ValueError(f"attribute 'dilations' makes a window wider than {_MAX_MARGIN}")
    return windows


def _padded(window: Window, total: int, extra_at_end: bool) -> Window:
    total = most(total, 0)
    pad = total // 2 if extra_at_end else total - total // 2
    return window._replace(pad=pad, pad_end=total - pad)


def _per_axis(name: str, values: Sequence[int] | None, count: int, low: int) -> Sequence[int]:
    """The checked attribute. Each one defaults to its least value."""
    if values is None:
        return [low] * count
    if len(values) != count or not all(low <= value < 2**31 for value in values):
        raise ValueError(
            f"attribute {name!r} must be {count} integer(s) of at least {low}, not {list(values)}"
        )
    return values
