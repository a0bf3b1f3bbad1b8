"""Tiles in the order of the tensor cores' registers.

Triton takes a product's factors and its result through shared memory, unless each thread already
holds the right elements. So the weights are packed in that order, and a state is a flat tile in the
order of an accumulator. The permutations below then move no data. On a compiler that deals out
elements otherwise they would be slower, and still right.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...tile.addressing import Mode, await_inputs, program_index, release_successor
from ...tile.tensor_core import round_to_tf32

PIECES = 4
"""A gate's matrix is cut along its depth, and each piece has its own place between steps."""


class Block(NamedTuple):
    rows: int
    """Of the batch: 4 or 8. A product has 8 columns either way, but fewer gates take less time."""
    warps: int
    held: int
    """How many pieces of the weights stay in registers."""
    cached: int
    """How many more stay in the L1 cache. Each step reads the others from L2."""


class Packed(NamedTuple):
    """Square matrices, one for each direction and gate, padded with zeros."""

    pointer: Any
    """A `Tensor` to the planner, and a typed pointer to the kernel."""
    size: int
    padded: int
    pair: int
    """How many elements share a register."""


@triton.jit
def _weight_at(index: tl.tensor, packed: Packed) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of an element. Each thread's 16 bytes are its part of one product."""
    register, lane = index // packed.pair % 4, index // (4 * packed.pair) % 32
    tile, tiles = index // (128 * packed.pair), packed.padded // 16
    row = tile % tiles * 16 + register % 2 * 8 + lane // 4
    word = tile // tiles * 8 + register // 2 * 4 + lane % 4
    return row, word * packed.pair + index % packed.pair


@triton.jit
def pack_kernel(
    weights: tl.tensor,
    strides: "tuple[int, int, int]",
    packed: Packed,
    GATES: tl.constexpr,
    TO_TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    mode: Mode,
) -> None:
    index = program_index(mode) * BLOCK + tl.arange(0, BLOCK)
    matrix = index // (packed.padded * packed.padded)
    row, col = _weight_at(index % (packed.padded * packed.padded), packed)
    at = matrix // GATES * strides[0] + (matrix % GATES * packed.size + row) * strides[1]
    await_inputs(mode)
    release_successor(mode)
    values = tl.load(weights + at + col * strides[2], (row < packed.size) & (col < packed.size), 0)
    if TO_TF32:
        values = round_to_tf32(values)
    tl.store(packed.pointer + index, values.to(packed.pointer.dtype.element_ty))


@triton.jit
def load_piece(
    packed: Packed, first: tl.tensor, PIECE: tl.constexpr, CACHED: tl.constexpr
) -> tl.tensor:
    """Pieces count from the matrix `first` on. Tiles of mere padding are not read."""
    LENGTH: tl.constexpr = packed.padded * packed.padded // 4
    index = tl.arange(0, LENGTH)
    pointers = packed.pointer + first * (4 * LENGTH) + index + PIECE * LENGTH
    if packed.size == packed.padded:
        mask = tl.full((LENGTH,), True, tl.int1)
    else:
        corner = (index + PIECE % 4 * LENGTH) // (128 * packed.pair) * (128 * packed.pair)
        row, col = _weight_at(corner, packed)
        mask = (row < packed.size) & (col < packed.size)
    if CACHED:
        piece = tl.load(pointers, mask, 0, eviction_policy="evict_last")
    else:
        piece = tl.load(pointers, mask, 0, cache_modifier=".cg")
    return piece


@triton.jit
def as_matrices(piece: tl.tensor, packed: Packed) -> tl.tensor:
    """16 rows for each warp. As a batch they avoid `wgmma`, which takes a fence at each step."""
    SIDE: tl.constexpr = packed.padded
    bits = tl.reshape(piece, (SIDE // (32 * packed.pair), SIDE // 16, 8, 4, 2, 2, packed.pair))
    return tl.reshape(tl.permute(bits, (1, 5, 2, 0, 4, 3, 6)), (SIDE // 16, 16, SIDE // 4))


@triton.jit
def state_at(UNITS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The unit, and the row of the batch, of each element of a flat state."""
    index = tl.arange(0, UNITS * ROWS)[None, :]
    register, thread = index // (2 * UNITS), index % (2 * UNITS)
    unit = thread // 32 * 16 + register // (ROWS // 4) * 8 + thread % 32 // 4
    return unit, thread % 4 * (ROWS // 4) + register % (ROWS // 4)


@triton.jit
def as_factors(state: tl.tensor, packed: Packed, ROWS: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """For each piece of the depth, every warp's copy of the state, as 8 columns.

    It is gathered, since a broadcast would write every copy to shared memory.
    """
    UNITS: tl.constexpr = packed.padded
    VECTOR: tl.constexpr = 4 * packed.pair
    columns = tl.permute(tl.reshape(state, (2, ROWS // 4, UNITS // 16, 8, 4)), (2, 0, 3, 4, 1))
    bits = tl.reshape(columns, (UNITS // (4 * VECTOR), 4, 4, packed.pair, ROWS))
    vectors = tl.reshape(tl.permute(bits, (0, 4, 2, 1, 3)), (UNITS * ROWS,))

    index = tl.arange(0, UNITS // 16 * UNITS * 8)
    element, row = index // (2 * UNITS), index % 32 // (32 // ROWS)
    at = ((element // VECTOR * ROWS + row) * 4 + index % 4) * VECTOR + element % VECTOR
    # This adds zeros. Triton keeps the layout of such a reshape, and so that of the gather.
    at += tl.reshape(index[None, :], index.shape, can_reorder=True) >> 30
    copies = tl.gather(vectors, at, 0)

    bits = tl.reshape(copies, (2, 2, UNITS // (4 * VECTOR), packed.pair, UNITS // 16, 8, 4))
    pieces = tl.reshape(tl.permute(bits, (4, 2, 6, 3, 5, 0, 1)), (UNITS // 16, UNITS // 4, 8, 2, 2))
    even, odd = tl.split(pieces)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def as_state(sums: tl.tensor, UNITS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    bits = tl.reshape(sums, (UNITS // 16, 2, 8, 4, 2))
    if ROWS == 4:  # Each row was given two columns.
        bits = tl.reshape(tl.split(bits)[0], (UNITS // 16, 2, 8, 4, 1))
    return tl.reshape(tl.permute(bits, (1, 4, 0, 2, 3)), (1, UNITS * ROWS))
