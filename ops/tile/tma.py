"""Products as Hopper's TMA reads them: in boxes of rows, a tap at a time.

A tile's rows are a box, such as 2 images by 8 by 8 pixels. For each tap of a convolution the box is
moved by that tap, and what it reaches outside the input reads as zero, which is the padding.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..maps.mapped import Source
from ..planning.dynamic import Dynamic, known_multiple
from ..planning.plan import Device
from ..planning.product import BOX_ROWS, LINE_COUNTS, LINE_ROWS, TmaGeometry
from ..planning.sizes import ceil_div, is_unit, noting_alignment, rounded, surely_less
from ..planning.tensor import FLOATS, Shape, Tensor, TensorMap
from ..planning.window import Window
from .addressing import Mode, axes_of, widen
from .epilogue import Result

_LONGEST_SIDE = 256
"""A box spans at most so many elements of an axis."""
_LONGEST_PACE = 8
"""It takes at least every eighth."""
_LONGEST_STEP = _LONGEST_SIDE // max(BOX_ROWS)
_SPECIALIZED_FLOPS = 5e8
_SPECIALIZED_DEPTH_BYTES = 128
"""With less, a product is all epilogue, for which it needs more warps."""
_FEW_COLUMNS = 16
"""A warp's stores of so few lie close together in any layout."""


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

    @property
    def is_tf32(self) -> bool:
        """TMA rounds to TF32 as it loads, so the tensor cores' truncation cuts nothing."""
        return self.w.dtype.itemsize == 4

    @property
    def shared_taps(self) -> int:
        """The most taps of an axis along which they are neighbours."""
        return max(int(window.taps) if _is_dense(window) else 1 for window in self.windows)


class Lines(NamedTuple):
    """A tile's rows as one box, or as a few along one axis."""

    box: Shape
    span: Shape
    """The positions of one, and those that they cover together."""
    axis: int = 0
    gap: int = 0
    pace: int = 1
    """Along that axis: from one line to the next, and from one of a line's rows to the next."""
    taps: int = 1
    """So many are a gap apart, and so read the same lines of the input."""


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


def tma_geometry(device: Device, terms: Sequence[TmaTerm], result: Result) -> TmaGeometry | None:
    """None if this GPU has no TMA that can read them."""
    if not terms or not all(_suits_tma(device, term) for term in terms):
        return None
    boxes = tuple(box_for(terms[0].positions, rows)[1] for rows in BOX_ROWS)
    taps, depth = terms[0].taps, terms[0].w.shape[-1]
    shared = terms[0].shared_taps
    lines = tuple(
        tuple(lines_for(terms[0], count, interleaved)[1] for count in LINE_COUNTS)
        for interleaved in (False, shared > 1)
        if _may_specialize(terms, result)
    )
    tap_depth = int(depth) // taps * (taps > 1)
    store_axis = _store_axis(result.output) if lines else None
    return TmaGeometry(len(terms), taps, tap_depth, boxes, shared, lines, store_axis)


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
    return _best_box(_as_rounded(positions), rows, (1,) * len(positions), (1,) * len(positions))


def lines_for(term: TmaTerm, count: int, interleaved: bool) -> tuple[Lines, float]:
    """The same for so many lines. Their copies are infinitely many if TMA cannot load them."""
    options, rank = [], len(term.windows)
    for axis, window in enumerate(term.windows):
        if interleaved and not (window.taps == term.shared_taps and _is_dense(window)):
            continue
        repeats = tuple(count if i == axis else 1 for i in range(rank))
        steps = tuple(int(each.stride) for each in term.windows)
        steps = tuple(map(operator.mul, steps, repeats)) if interleaved else steps
        box, copies = _best_box(_as_rounded(term.positions), LINE_ROWS, repeats, steps)
        spacing = (1, count, term.shared_taps) if interleaved else (box[axis], 1, 1)
        options.append((Lines(box, tuple(map(operator.mul, box, repeats)), axis, *spacing), copies))
    return min(options, key=operator.itemgetter(1))


def _is_dense(window: Window) -> bool:
    return window.stride == window.dilation == 1


def _as_rounded(positions: Shape) -> tuple[tuple[int, bool], ...]:
    return tuple((rounded(n), isinstance(n, Dynamic)) for n in positions)


@functools.lru_cache(4096)
def _best_box(
    axes: tuple[tuple[int, bool], ...], rows: int, repeats: Shape, steps: Shape
) -> tuple[Shape, float]:
    def copies(box: Shape) -> float:
        if max(map(operator.mul, box, steps)) > _LONGEST_SIDE or max(steps) > _LONGEST_PACE:
            return math.inf
        # A dynamic size may be anything that rounds up to the one given.
        return math.prod(
            (ceil_div(size, side) + ceil_div(size // 2 + 1, side)) / 2
            if is_dynamic
            else ceil_div(size, side)
            for (size, is_dynamic), side in zip(axes, map(operator.mul, box, repeats), strict=True)
        )

    best = min(_boxes(rows, len(axes)), key=copies)
    return best, copies(best)


@functools.cache
def _boxes(rows: int, rank: int) -> list[Shape]:
    sides = [1 << bits for bits in range(rows.bit_length())]
    return [box for box in itertools.product(sides, repeat=rank) if math.prod(box) == rows]


def box_map(
    tensor: Tensor, box: Shape, steps: Sequence[int], width: int, tf32: bool = False
) -> TensorMap:
    return TensorMap(tensor, block_of(box, width), tf32, tuple(zip(box, steps, strict=True)))


@triton.constexpr_function
def block_of(box: "Shape", width: int) -> "Shape":
    """Triton is told that a box has one axis of rows, or it would pass them through registers."""
    return (*[1] * (len(box) - 1), math.prod(box), width)


@triton.constexpr_function
def _rows_within(box: "Shape", axis: int) -> int:
    return math.prod(box[axis + 1 :])


@triton.jit
def corner_of(positions: "Shape", box: "Shape", index: tl.tensor) -> "tuple[tl.tensor, ...]":
    """The first position of one of the boxes that cover them."""
    corner: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(box) - 1, 0, -1):
        boxes = (positions[i] + box[i] - 1) // box[i]
        corner, index = (index % boxes * box[i],) + corner, index // boxes
    return (index * box[0],) + corner


@triton.jit
def rows_of(
    positions: "Shape",
    lines: Lines,
    corner: "tuple[tl.tensor, ...]",
    line: tl.tensor,
    inside: tl.tensor,
    mode: Mode,
) -> tuple[tl.tensor, tl.tensor]:
    """The result's row for each row `inside` one of a tile's lines, and whether it exists."""
    rows, exists = 0, True
    for i in tl.static_range(len(corner)):
        at = inside // _rows_within(lines.box, i) % lines.box[i]
        if i == lines.axis:
            at = line * lines.gap + at * lines.pace
        at = widen(corner[i], mode) + at
        rows, exists = rows * positions[i] + at, exists & (at < positions[i])
    return rows, exists


@triton.jit
def piece_with(
    maps: "tuple[tl.tensor, ...]", seams: "tuple[int, ...]", channel: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The map that has this channel, and its number there. One loop thus runs through them all."""
    piece, inside = maps[0], channel
    for i in tl.static_range(len(seams)):
        if channel >= seams[i]:
            piece, inside = maps[i + 1], channel - seams[i]
    return piece, inside


def _may_specialize(terms: Sequence[TmaTerm], result: Result) -> bool:
    """Gluon finds no layout for a table. And the search for lines is lost on a small product."""
    w, depth = terms[0].w, sum(rounded(term.w.shape[-1]) for term in terms)
    flops = 2 * math.prod(map(rounded, (*terms[0].positions, w.shape[0]))) * depth
    is_large = flops >= _SPECIALIZED_FLOPS and depth * w.dtype.itemsize >= _SPECIALIZED_DEPTH_BYTES
    return is_large and w.dtype in FLOATS and not result.has_table


def _store_axis(output: Source) -> int | None:
    if not isinstance(output, Tensor) or rounded(output.shape[-1]) <= _FEW_COLUMNS:
        return None
    *_, down, across = output.strides
    if is_unit(across):
        return 1 if known_multiple(noting_alignment(output.shape[-1])) % 8 else None
    return 0 if is_unit(down) else None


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
