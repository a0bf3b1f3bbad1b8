"""Loads a weight matrix straight into the tensor cores' registers, and dequantises it there.

A *chunk* is the weights of some columns, over a range of the depth. Each warp takes its own share
of that range, and each thread whole 16-byte vectors. A sum may take its terms in any order, so the
depth is permuted until a thread's vectors are its fragments, and the other factor is permuted
alike. On a compiler that deals out elements otherwise this would be slower, and still right.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...tile.tensor_core import sum_in_threads
from .dequantise import Matrix, Weights, dequantised, interleaved, load_singly, repeated

Corner = tuple[tl.tensor, tl.tensor]
"""Where a chunk starts: at which of the output's columns, and at what depth."""


class Chunk(NamedTuple):
    rows: int
    depth: int
    warps: int
    vector: int
    """The weights in 16 bytes."""
    pack: int
    """The factors in a register."""
    chains: int
    """A warp's share is cut into so many sums, since each instruction waits for its sum's last."""
    is_compiled: bool
    columns: int
    """The output's. With a gate the weights have twice as many rows."""
    gate: tuple[int, ...]
    """The fields of a `Gate`. A chunk then holds some rows of one part, and their partners."""


@triton.jit
def _vector_at(
    index: tl.tensor, corner: "Corner", chunk: Chunk
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one of a chunk's vectors: its row, whether that exists, and its place in that row."""
    lane, warp, turn = index % 32, index // 32 % chunk.warps, index // (32 * chunk.warps)
    own = turn % (chunk.rows // 8) * 8 + lane // 4
    if len(chunk.gate) > 0:
        column = corner[0] + own % (chunk.rows // 2)
        row = column * chunk.gate[0] + own // (chunk.rows // 2) * chunk.gate[1]
    else:
        column, row = corner[0] + own, corner[0] + own
    vector = (turn // (chunk.rows // 8) * chunk.warps + warp) * 4 + lane % 4
    return row, column < chunk.columns, corner[1] // chunk.vector + vector


@triton.jit
def _load_vectors(weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    COUNT: tl.constexpr = 4 if len(weights.quantisation) > 0 else chunk.vector
    index = tl.arange(0, chunk.rows * chunk.depth // chunk.vector * COUNT)
    row, exists, vector = _vector_at(index // COUNT, corner, chunk)
    at = vector * COUNT + index % COUNT
    pointers = weights.stored.pointer + row * weights.stored.pitch + at
    return tl.load(pointers, exists & (at < weights.stored.length), 0, cache_modifier=".cg")


@triton.jit
def _for_each_word(matrix: Matrix, weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    """The scale or the zero point of its block."""
    index = tl.arange(0, chunk.rows * chunk.depth // chunk.vector)
    row, exists, vector = _vector_at(index, corner, chunk)
    BLOCKS: tl.constexpr = max(chunk.vector // weights.block, 1)
    numbers: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(BLOCKS):
        block = vector * chunk.vector // weights.block + i
        numbers = numbers + (load_singly(matrix, row, block, exists),)
    return repeated(interleaved(numbers), 4 // BLOCKS)


@triton.jit
def _dequantised(words: tl.tensor, weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    numbers: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(weights.quantisation)):
        numbers = numbers + (_for_each_word(weights.quantisation[i], weights, corner, chunk),)
    return _opaque(dequantised(words, numbers, weights), chunk)


@triton.jit
def _opaque(flat: tl.tensor, chunk: Chunk) -> tl.tensor:
    """Triton picks slower layouts for a factor in which it sees a join, a byte or a plain load."""
    if chunk.is_compiled:
        flat = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [flat], flat.dtype, is_pure=False, pack=chunk.pack
        )
    return flat


@triton.jit
def _as_fragments(tile: tl.tensor, chunk: Chunk) -> tl.tensor:
    """From [warps, rows, turns, 4 lanes' vectors] to a [rows, depth] for each of their sums."""
    WARPS_ROWS: tl.constexpr = tile.shape[0] * tile.shape[1]
    registers = tl.reshape(
        tile, (WARPS_ROWS, tile.shape[2], 4, chunk.vector // chunk.pack, chunk.pack)
    )
    DEPTH: tl.constexpr = chunk.depth // (chunk.warps * chunk.chains)
    chains = tl.reshape(tl.permute(registers, (0, 1, 3, 2, 4)), (WARPS_ROWS, chunk.chains, DEPTH))
    return tl.reshape(
        tl.permute(chains, (1, 0, 2)), (chunk.chains * chunk.warps, tile.shape[1], DEPTH)
    )


@triton.jit
def load_chunk(weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    """The second factor of each sum."""
    flat = _load_vectors(weights, corner, chunk)
    if len(weights.quantisation) > 0:
        flat = _dequantised(flat, weights, corner, chunk)
    TURNS: tl.constexpr = chunk.depth // (4 * chunk.vector * chunk.warps)
    bits = tl.reshape(flat, (TURNS, chunk.rows // 8, chunk.warps, 8, 4 * chunk.vector))
    by_warp = tl.permute(bits, (2, 1, 3, 0, 4))
    tile = tl.reshape(by_warp, (chunk.warps, chunk.rows, TURNS, 4 * chunk.vector))
    return tl.permute(_as_fragments(tile, chunk), (0, 2, 1))


@triton.jit
def partners_of(x: tl.tensor, weights: Weights, chunk: Chunk) -> tl.tensor:
    """The first ones, from some rows over a chunk's depth."""
    ROWS: tl.constexpr = x.shape[0]
    if weights.in_pairs:
        words = tl.reshape(x, (x.numel * weights.bits // 32, 2, 16 // weights.bits))
        x = _opaque(tl.reshape(tl.permute(words, (0, 2, 1)), (x.numel,)), chunk)
    TURNS: tl.constexpr = chunk.depth // (4 * chunk.vector * chunk.warps)
    by_warp = tl.permute(tl.reshape(x, (ROWS, TURNS, chunk.warps, 4 * chunk.vector)), (2, 0, 1, 3))
    return _as_fragments(by_warp, chunk)


@triton.jit
def total_of(sums: tl.tensor, chunk: Chunk) -> tl.tensor:
    by_warp = tl.sum(tl.reshape(sums, (chunk.chains, chunk.warps, sums.shape[1], chunk.rows)), 0)
    return sum_in_threads(by_warp)
