"""Products as Hopper's TMA reads them: in boxes of rows, a tap at a time.

A tile's rows are a box, such as 2 images by 8 by 8 pixels. For each tap of a convolution the box is
moved by that tap, and what it reaches outside the input reads as zero, which is the padding.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import triton

from ..planning.dynamic import Dynamic
from ..planning.plan import Device
from ..planning.product import BOX_ROWS, TmaGeometry
from ..planning.sizes import ceil_div, rounded, surely_less
from ..planning.tensor import Shape, Tensor, TensorMap
from ..planning.window import Window
from .addressing import axes_of

_LONGEST_STEP = 256 // max(BOX_ROWS)
"""A box spans at most 256 elements of an axis."""


class TmaTerm(NamedTuple):
    x: tuple[Tensor, ...]
    """With channels last, in one or more pieces of them."""
    w: Tensor
    """A matrix of filters by taps and channels."""
    windows: tuple[Window, ...]
    """One for each axis of `x` but the last."""

    @property
    def positions(self) -> Shape:
        return tuple(window.positions for window in self.windows)

    @property
    def taps(self) -> int:
        return int(math.prod(window.taps for window in self.windows))


def pointwise_terms(pairs: Sequence[tuple[tuple[Tensor, ...], Tensor]]) -> list[TmaTerm]:
    """For the products of [..., K] by [K, N] that add up to one result, or none at all."""
    if any(b.ndim != 2 for _, b in pairs):
        return []
    inputs = [a for a, _ in pairs]
    matrices = [tuple(filter(None, map(as_matrix, pieces))) for pieces in inputs]
    if sum(map(len, matrices)) == sum(map(len, inputs)):
        inputs = matrices
    return [
        TmaTerm(x, b.view(1, 0), tuple(map(_each_of, x[0].shape[:-1])))
        for x, (_, b) in zip(inputs, pairs, strict=True)
    ]


def sliding_terms(pieces: Sequence[Tensor], w: Tensor, windows: Sequence[Window]) -> list[TmaTerm]:
    """The one for a convolution without groups, if there is one."""
    *x, w = (tensor.view(0, *range(2, w.ndim), 1) for tensor in (*pieces, w))
    if sum(piece.shape[-1] for piece in x) != w.shape[-1] or not (matrix := as_matrix(w, 1)):
        return []
    return [TmaTerm(tuple(x), matrix, (_each_of(x[0].shape[0]), *windows))]


def tma_geometry(device: Device, terms: Sequence[TmaTerm]) -> TmaGeometry | None:
    """None if this GPU has no TMA that can read them."""
    if not terms or not all(_suits_tma(device, term) for term in terms):
        return None
    boxes = tuple(box_for(terms[0].positions, rows)[1] for rows in BOX_ROWS)
    taps, depth = terms[0].taps, terms[0].w.shape[-1]
    return TmaGeometry(len(terms), taps, int(depth) // taps if taps > 1 else 0, boxes)


def as_matrix(tensor: Tensor, row_axes: int = -1) -> Tensor | None:
    """The tensor with one axis for its rows and one for its columns, if its strides allow."""
    parts = slice(row_axes), slice(row_axes, None)
    rows, cols = (math.prod(tensor.shape[part]) for part in parts)
    down, across = (axes_of(tensor.shape[part], tensor.strides[part]) for part in parts)
    if len(down) != (not surely_less(rows, 2)) or len(across) != 1:
        return None
    pitch = down[0].stride if down else cols  # A map needs one even for a single row.
    return replace(tensor, shape=(rows, cols), strides=(pitch, across[0].stride))


def box_for(positions: Shape, rows: int) -> tuple[Shape, float]:
    """The box of so many rows that covers `positions` in the fewest copies, and their number."""
    return _best_box(tuple((rounded(n), isinstance(n, Dynamic)) for n in positions), rows)


@functools.lru_cache(4096)
def _best_box(axes: tuple[tuple[int, bool], ...], rows: int) -> tuple[Shape, float]:
    def copies(box: Shape) -> float:
        # A dynamic size may be anything that rounds up to the one given.
        return math.prod(
            (ceil_div(size, side) + ceil_div(size // 2 + 1, side)) / 2
            if is_dynamic
            else ceil_div(size, side)
            for (size, is_dynamic), side in zip(axes, box, strict=True)
        )

    sides = [1 << bits for bits in range(rows.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=len(axes)) if math.prod(box) == rows)
    best = min(boxes, key=copies)
    return best, copies(best)


def box_map(
    tensor: Tensor, box: Shape, steps: Sequence[int], width: int, tf32: bool = False
) -> TensorMap:
    return TensorMap(tensor, block_of(box, width), tf32, tuple(zip(box, steps, strict=True)))


@triton.constexpr_function
def block_of(box: "Shape", width: int) -> "Shape":
    """Triton is told that a box has one axis of rows, or it would pass them through registers."""
    return (*[1] * (len(box) - 1), math.prod(box), width)


def _each_of(size: int) -> Window:
    return Window(size, size, taps=1, stride=1, dilation=1, pad=0, pad_end=0)


def _suits_tma(device: Device, term: TmaTerm) -> bool:
    """Both factors must be of one type that tensor cores take."""
    (x, *others), w, windows = term
    on_tensor_cores = x.dtype == w.dtype != np.uint8 and (w.dtype.itemsize <= 2 or device.tf32)
    if device.capability != 90 or not on_tensor_cores:
        return False
    steps_fit = all(window.stride <= _LONGEST_STEP for window in windows)
    return steps_fit and all(map(TensorMap.suits, (x, *others, w)))
