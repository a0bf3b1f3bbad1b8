"""How attention's kernels address a batch of matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import Lookup, Source, lookup
from ...planning.tensor import Tensor
from ...tile.addressing import Axes, Operand, axes_of, is_lookup, load_tile, look_up, offsets
from ...tile.primitives import IS_COMPILED


class Matrices(NamedTuple):
    pointer: Any
    """A `Tensor` to the planner, and a typed pointer to the kernel."""
    batch: Axes
    rows: Axes
    cols: Axes

    @classmethod
    def of(cls, x: Tensor, row_axes: int = 1) -> Matrices:
        parts = slice(-1 - row_axes), slice(-1 - row_axes, -1), slice(-1, None)
        return cls(x, *(axes_of(x.shape[part], x.strides[part]) for part in parts))


def matrices_of(x: Source, row_axes: int = 1, *, addressed: bool = False) -> Matrices | Lookup:
    """A `Lookup` gives the elements, or else their addresses."""
    if isinstance(x, Tensor):
        return Matrices.of(x, row_axes)
    return lookup(x, x.ndim - 1, to_store=addressed, batch_axes=x.ndim - 1 - row_axes)


def padded(size: int) -> int:
    """A size that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())


padded_size = triton.constexpr_function(padded)


@triton.jit
def load_elements(
    source: "Any",
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tl.tensor:
    """As `load_tile`, from one of some `Matrices`, or through a `Lookup`."""
    if is_lookup(len(source)):
        values = look_up(source, (rows, cols, row_mask, col_mask, matrix))
        tile = values[len(values) - 1]
    else:
        one = Operand(source.pointer + offsets(matrix, source.batch), source.rows, source.cols)
        tile = load_tile(one, rows, cols, row_mask, col_mask)
    return tile


@triton.jit
def addresses(source: "Any", matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    if is_lookup(len(source)):
        everywhere = tl.full((1, 1), True, tl.int1)
        values = look_up(source, (rows, cols, everywhere, everywhere, matrix))
        pointers = values[len(values) - 2] + tl.zeros_like(rows + cols)
    else:
        at = offsets(matrix, source.batch) + offsets(rows, source.rows) + offsets(cols, source.cols)
        pointers = source.pointer + at
    return pointers


@triton.jit
def load_rows(
    source: "Matrices | Lookup",
    matrix: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whole rows, with zeros up to a size that tensor cores take."""
    cols = tl.arange(0, padded_size(WIDTH))[None, :]
    return tl.load(addresses(source, matrix, rows, cols), exists & (cols < WIDTH), other=0)


@triton.jit
def _plus_1024(tile: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    """Bytes, with some bits flipped, as the mantissas of halves. Triton would take each apart."""
    if IS_COMPILED:
        halves = tl.inline_asm_elementwise(
            "{ .reg .b32 x; xor.b32 x, $2, $3; "
            "prmt.b32 $0, x, 0x64, 0x4140; prmt.b32 $1, x, 0x64, 0x4342; }",
            "=r,=r,r,r",
            [tile, tl.full(tile.shape, FLIPPED, tl.uint8)],
            tl.float16,
            is_pure=True,
            pack=4,
        )
    else:
        halves = ((tile ^ FLIPPED).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
    return halves


@triton.jit
def load_factor(
    source: "Matrices | Lookup",
    ZERO: tl.constexpr,
    matrix: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The same for q, k or v. Bytes lose their zero and become fp16, in which they are exact."""
    tile = load_rows(source, matrix, rows, exists, WIDTH)
    if tile.dtype.is_int():
        BIAS: tl.constexpr = 128 if tile.dtype == tl.int8 else 0
        tile = _plus_1024(tile.to(tl.uint8, bitcast=True), BIAS) - (1024.0 + BIAS + ZERO)
        tile = tl.where(tl.arange(0, padded_size(WIDTH))[None, :] < WIDTH, tile, 0.0)
    return tile


@triton.jit
def compute_rows(
    source: "Matrices | Lookup",
    matrix: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The same from a source of elements, which may be computed."""
    cols = tl.arange(0, padded_size(WIDTH))[None, :]
    tile = load_elements(source, matrix, rows, cols, exists, cols < WIDTH)
    return tl.where(exists & (cols < WIDTH), tile, tl.zeros_like(tile))


@triton.jit
def store_rows(
    target: Matrices,
    matrix: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    cols = tl.arange(0, padded_size(WIDTH))[None, :]
    rounded = tile.to(target.pointer.dtype.element_ty)
    tl.store(addresses(target, matrix, rows, cols), rounded, exists & (cols < WIDTH))
