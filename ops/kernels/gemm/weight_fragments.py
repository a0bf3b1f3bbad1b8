"""Loads a weight matrix straight into the tensor cores' registers, and dequantises it there.

A *chunk* is the weights of some columns, over a range of the depth. Each warp takes its own share
of that range, and each thread whole 16-byte vectors. A sum may take its terms in any order, so the
depth is permuted until a thread's vectors are its fragments, and the other factor is permuted
alike. On a compiler that deals out elements otherwise this would be slower, and still right.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...maps.mapped import Source
from ...maps.quantized import Quantized
from ...planning.dynamic import Dynamic
from ...planning.sizes import VECTOR_BYTES, next_power_of_2
from ...planning.tensor import Tensor
from ...tile.tensor_core import sum_in_threads

_WORD = np.dtype(np.int32)

Corner = tuple[tl.tensor, tl.tensor]
"""Where a chunk starts: at which of the output's columns, and at what depth."""


class Matrix(NamedTuple):
    pointer: Any
    """A `Tensor` to the planner, and a typed pointer to the kernel."""
    pitch: int
    length: int
    """Of a row. Its elements are neighbours."""


class Weights(NamedTuple):
    """A row for each of the product's columns."""

    stored: Matrix
    """Floats, or else 32-bit words of integers."""
    bits: int
    quantisation: tuple[Matrix, ...] = ()
    """For integers: the scales, and then any zero points."""
    block: int = 0
    """How many integers share a scale: whole words, and a power of 2."""
    in_pairs: bool = False
    """Both halves of a word are dequantised at once, in fp16, which interleaves their integers."""
    exponent: int = 0
    """The bits that make a float of an integer in its lowest ones: 1024 or 2^23 more than it."""
    columns: int = 0
    """The output's. With a gate there are twice as many rows."""
    gate: tuple[int, ...] = ()
    """The fields of a `Gate`. A chunk then holds some rows of one part, and their partners."""

    @property
    def tensors(self) -> list[Tensor]:
        return [matrix.pointer for matrix in (self.stored, *self.quantisation)]

    @property
    def vector(self) -> int:
        return 8 * VECTOR_BYTES // self.bits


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


def weights_of(b: Source) -> Weights | None:
    """For a matrix whose every column is one run in memory."""
    if isinstance(b, Tensor):
        return Weights(_matrix(b.view(1, 0)), 8 * b.dtype.itemsize) if b.load_bytes(0) else None
    if not isinstance(b, Quantized) or b.axis != 0:
        return None
    packed, scales, zero_points, bits, block = b.blocks
    block = next_power_of_2(block) if block >= b.shape[0] else block
    if block.bit_count() > 1 or block * bits < 32 or packed.load_bytes(1) < _WORD.itemsize:
        return None
    if not all(x.shape[1] == 1 or x.strides[1] == 1 for x in (scales, *zero_points)):
        return None
    shape, strides = (packed.shape[0], packed.shape[1] // 4), (packed.strides[0] // 4, 1)
    words = replace(packed, dtype=_WORD, shape=shape, strides=strides)
    in_pairs = b.dtype == np.float16 and all(x.dtype == np.uint8 for x in zero_points)
    # As an argument it is held in a register, and joins the mask in one instruction.
    exponent = Dynamic(0x64006400 if in_pairs else 0x4B000000)
    quantisation = tuple(map(_matrix, (scales, *zero_points)))
    return Weights(_matrix(words), bits, quantisation, block, in_pairs, exponent)


def _matrix(x: Tensor) -> Matrix:
    return Matrix(x, x.strides[0], x.shape[1])


@triton.jit
def _vector_at(
    index: tl.tensor, weights: Weights, corner: "Corner", chunk: Chunk
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one of a chunk's vectors: its row, whether that exists, and its place in that row."""
    lane, warp, turn = index % 32, index // 32 % chunk.warps, index // (32 * chunk.warps)
    own = turn % (chunk.rows // 8) * 8 + lane // 4
    if len(weights.gate) > 0:
        column = corner[0] + own % (chunk.rows // 2)
        row = column * weights.gate[0] + own // (chunk.rows // 2) * weights.gate[1]
    else:
        column, row = corner[0] + own, corner[0] + own
    vector = (turn // (chunk.rows // 8) * chunk.warps + warp) * 4 + lane % 4
    return row, column < weights.columns, corner[1] // chunk.vector + vector


@triton.jit
def _load_vectors(weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    COUNT: tl.constexpr = 4 if len(weights.quantisation) > 0 else chunk.vector
    index = tl.arange(0, chunk.rows * chunk.depth // chunk.vector * COUNT)
    row, exists, vector = _vector_at(index // COUNT, weights, corner, chunk)
    at = vector * COUNT + index % COUNT
    pointers = weights.stored.pointer + row * weights.stored.pitch + at
    return tl.load(pointers, exists & (at < weights.stored.length), 0, cache_modifier=".cg")


@triton.jit
def _interleaved(tiles: "tuple[tl.tensor, ...]") -> tl.tensor:
    """The first element of each flat tile, then the second of each, and so on. None moves."""
    if len(tiles) == 1:
        result = tiles[0]
    else:
        joined: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(len(tiles) // 2):
            pairs = tl.join(tiles[i], tiles[len(tiles) // 2 + i])
            joined = joined + (tl.reshape(pairs, (pairs.numel,)),)
        result = _interleaved(joined)
    return result


@triton.jit
def _repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    copies: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (tile,)
    return _interleaved(copies)


@triton.jit
def _for_each_word(matrix: Matrix, weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    """The scale or the zero point of its block."""
    index = tl.arange(0, chunk.rows * chunk.depth // chunk.vector)
    row, exists, vector = _vector_at(index, weights, corner, chunk)
    BLOCKS: tl.constexpr = max(chunk.vector // weights.block, 1)
    numbers: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(BLOCKS):
        block = vector * chunk.vector // weights.block + i
        # A wide load would give them to other threads than those that have the words.
        pointers = tl.max_contiguous(matrix.pointer + row * matrix.pitch + block, (1,))
        numbers = numbers + (tl.load(pointers, exists & (block < matrix.length), 0),)
    return _repeated(_interleaved(numbers), 4 // BLOCKS)


@triton.jit
def _raised(words: tl.tensor, weights: Weights) -> tl.tensor:
    """Each integer under the `exponent`. A conversion would take several times as long."""
    fields: "tuple[tl.tensor, ...]" = ()
    MASK: tl.constexpr = ((1 << weights.bits) - 1) * (0x10001 if weights.in_pairs else 1)
    for shift in tl.static_range(0, 16 if weights.in_pairs else 32, weights.bits):
        field = (words >> shift) & MASK | weights.exponent
        if weights.in_pairs:
            fields = fields + (_as_half(field), _as_half(field >> 16))
        else:
            fields = fields + (field.to(tl.float32, bitcast=True),)
    return _interleaved(fields)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _dequantised(words: tl.tensor, weights: Weights, corner: "Corner", chunk: Chunk) -> tl.tensor:
    scales = _for_each_word(weights.quantisation[0], weights, corner, chunk)
    if len(weights.quantisation) > 1:
        zeros = _for_each_word(weights.quantisation[1], weights, corner, chunk)
    else:
        zeros = tl.full(scales.shape, 1 << weights.bits - 1, tl.uint8)
    numbers = _raised(words, weights)
    if zeros.dtype == tl.uint8:
        zeros = zeros.to(numbers.dtype) + (1024 if weights.in_pairs else 2**23)
    else:
        numbers -= 2**23  # Added to a fraction, that would round it.
    COUNT: tl.constexpr = 32 // weights.bits
    centred = numbers - _repeated(zeros.to(numbers.dtype), COUNT)
    dequantised = (centred * _repeated(scales.to(numbers.dtype), COUNT)).to(scales.dtype)
    if chunk.is_compiled:
        # Triton expects other fragments of a factor in which it can see a join or a byte.
        dequantised = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [dequantised], scales.dtype, is_pure=False, pack=chunk.pack
        )
    return dequantised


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
        x = tl.permute(words, (0, 2, 1))
    TURNS: tl.constexpr = chunk.depth // (4 * chunk.vector * chunk.warps)
    by_warp = tl.permute(tl.reshape(x, (ROWS, TURNS, chunk.warps, 4 * chunk.vector)), (2, 0, 1, 3))
    return _as_fragments(by_warp, chunk)


@triton.jit
def total_of(sums: tl.tensor, chunk: Chunk) -> tl.tensor:
    by_warp = tl.sum(tl.reshape(sums, (chunk.chains, chunk.warps, sums.shape[1], chunk.rows)), 0)
    return sum_in_threads(by_warp)
