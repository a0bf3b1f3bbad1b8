"""Block-quantised weights as whole words, and a launch that expands them for a large product."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...maps.mapped import Source
from ...maps.quantized import Quantized
from ...planning.dynamic import Dynamic
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, next_power_of_2
from ...planning.tensor import Tensor
from ...tile.addressing import Mode, await_inputs, launch, program_index, release_successor
from ...tile.programs import in_memory

_WORD = np.dtype(np.int32)
_WORDS_AT_ONCE = tl.constexpr(512)


class Matrix(NamedTuple):
    pointer: Any
    """A `Tensor` to the planner, and a typed pointer to the kernel."""
    pitch: int
    length: int
    """Of a row. Its elements are neighbours."""

    @classmethod
    def of(cls, x: Tensor) -> Matrix:
        return cls(x, x.strides[0], x.shape[1])


class Weights(NamedTuple):
    """A row for each of a product's columns."""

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

    @property
    def tensors(self) -> list[Tensor]:
        return [matrix.pointer for matrix in (self.stored, *self.quantisation)]


def weights_of(b: Source) -> Weights | None:
    """For a constant matrix whose every column is one run in memory."""
    if isinstance(b, Tensor):  # Asking for an activation's strides would narrow the plan's range.
        return _floats(b) if b.buffer.constant else None
    weights = _words(b) if isinstance(b, Quantized) else None
    return weights if weights and all(x.buffer.constant for x in weights.tensors) else None


def _floats(b: Tensor) -> Weights | None:
    is_along_depth = b.ndim == 2 and b.load_bytes(0)
    return Weights(Matrix.of(b.view(1, 0)), 8 * b.dtype.itemsize) if is_along_depth else None


def _words(b: Quantized) -> Weights | None:
    packed, scales, zero_points, bits, block = b.blocks
    block = next_power_of_2(block) if block >= b.shape[0] else block
    is_in_words = block.bit_count() == 1 and block * bits >= 32 and packed.load_bytes(1) >= 4
    are_rows = all(x.shape[1] == 1 or x.strides[1] == 1 for x in (scales, *zero_points))
    if b.axis != 0 or not (is_in_words and are_rows):
        return None
    shape, strides = (packed.shape[0], packed.shape[1] // 4), (packed.strides[0] // 4, 1)
    words = replace(packed, dtype=_WORD, shape=shape, strides=strides)
    in_pairs = b.dtype == np.float16 and all(x.dtype == np.uint8 for x in zero_points)
    # As an argument it is held in a register, and joins the mask in one instruction.
    exponent = Dynamic(0x64006400 if in_pairs else 0x4B000000)
    quantisation = tuple(map(Matrix.of, (scales, *zero_points)))
    return Weights(Matrix.of(words), bits, quantisation, block, in_pairs, exponent)


def expanded(plan: Plan, b: Source) -> Tensor:
    """A second factor in memory. Quantised weights keep their depth innermost."""
    if not isinstance(b, Quantized):
        return in_memory(plan, b)
    if not (weights := weights_of(b)):
        return in_memory(plan, b, b.memory_order)
    (depth, width), words = b.shape, weights.stored.pointer.size
    rows = plan.scratch((width, weights.stored.length * 32 // weights.bits), b.dtype)
    launch(plan, _expand, ceil_div(words, _WORDS_AT_ONCE.value), weights, rows, WORDS=words)
    return rows.narrow(1, 0, depth).view(1, 0)


@triton.jit
def interleaved(tiles: "tuple[tl.tensor, ...]") -> tl.tensor:
    """The first element of each flat tile, then the second of each, and so on. None moves."""
    if len(tiles) == 1:
        result = tiles[0]
    else:
        joined: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(len(tiles) // 2):
            pairs = tl.join(tiles[i], tiles[len(tiles) // 2 + i])
            joined = joined + (tl.reshape(pairs, (pairs.numel,)),)
        result = interleaved(joined)
    return result


@triton.jit
def repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    copies: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (tile,)
    return interleaved(copies)


@triton.jit
def load_singly(matrix: Matrix, row: tl.tensor, column: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """A wide load would deal the elements out to other threads."""
    pointers = tl.max_contiguous(matrix.pointer + row * matrix.pitch + column, (1,))
    return tl.load(pointers, exists & (column < matrix.length), 0)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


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
    return interleaved(fields)


@triton.jit
def dequantised(words: tl.tensor, numbers: "tuple[tl.tensor, ...]", weights: Weights) -> tl.tensor:
    """Of a flat tile. `numbers` are each word's scale and any zero point."""
    scales, raised = numbers[0], _raised(words, weights)
    if len(numbers) > 1:
        zeros = numbers[1]
    else:
        zeros = tl.full(scales.shape, 1 << weights.bits - 1, tl.uint8)
    if zeros.dtype == tl.uint8:
        zeros = zeros.to(raised.dtype) + (1024 if weights.in_pairs else 2**23)
    else:
        raised -= 2**23  # Added to a fraction, that would round it.
    COUNT: tl.constexpr = 32 // weights.bits
    centred = raised - repeated(zeros.to(raised.dtype), COUNT)
    return (centred * repeated(scales.to(raised.dtype), COUNT)).to(scales.dtype)


@triton.jit
def _expand(weights: Weights, target: tl.tensor, mode: Mode, WORDS: tl.constexpr) -> None:
    COUNT: tl.constexpr = 32 // weights.bits
    first = program_index(mode) * _WORDS_AT_ONCE
    index = first + tl.arange(0, _WORDS_AT_ONCE)
    row, word = index // weights.stored.length, index % weights.stored.length
    numbers: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(weights.quantisation)):
        block = word * COUNT // weights.block
        numbers = numbers + (load_singly(weights.quantisation[i], row, block, index < WORDS),)
    flat = dequantised(load_singly(weights.stored, row, word, index < WORDS), numbers, weights)
    if weights.in_pairs:
        halves = tl.permute(tl.reshape(flat, (_WORDS_AT_ONCE, COUNT // 2, 2)), (0, 2, 1))
        flat = tl.reshape(halves, flat.shape)
    await_inputs(mode)
    release_successor(mode)
    at = first * COUNT + tl.arange(0, _WORDS_AT_ONCE * COUNT)
    tl.store(target + at, flat, at < WORDS * COUNT)
