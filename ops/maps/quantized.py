"""Weights that are stored as small integers, with a scale and a zero point for each block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..planning.sizes import ceil_div
from ..planning.tensor import FLOATS, Tensor, require_dtype
from ..spec.code import Expr
from .indices import Condition
from .mapped import Mapped, Position, Source, read
from .movements import movement

_UINT8 = np.dtype(np.uint8)


class Blocks(NamedTuple):
    """Each tensor has the same rows. A byte holds its first integer in its lowest bits."""

    packed: Tensor
    scales: Tensor
    zero_points: tuple[Tensor, ...]
    """Without one, zero is the middle of the integers' range."""
    bits: int
    size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized(Mapped):
    """A matrix that shows how it is stored, so that a product can load whole words of it."""

    blocks: Blocks
    axis: int
    """The one that is cut into blocks."""

    def view(self, *axes: int | None) -> Source:
        seen = super().view(*axes)
        if axes != (1, 0) or not isinstance(seen, Mapped):
            return seen
        parts = seen.shape, seen.dtype, seen.element, True
        return Quantized(*parts, blocks=self.blocks, axis=1 - self.axis)


@movement("DequantizeBlocks")
def _dequantize_blocks(
    packed: Source,
    scales: Source,
    zero_points: Source | None = None,
    *,
    bits: Literal[2, 4, 8],
    block_size: int,
    size: int,
) -> Source:
    require_dtype("a quantised weight", packed, [_UINT8])
    require_dtype("its scale", scales, FLOATS)
    if zero_points:
        require_dtype("its zero point", zero_points, [_UINT8, *FLOATS])
    rows, per_byte = packed.shape[:-1], 8 // bits
    if not (packed.ndim and block_size > 0 and 0 < size <= packed.shape[-1] * per_byte):
        raise ValueError(f"shape {list(packed.shape)} does not hold rows of {size} integers")
    for x in filter(None, (scales, zero_points)):
        if x.shape != (*rows, ceil_div(size, block_size)):
            raise ValueError(f"shape {list(x.shape)} does not have one number for each block")

    def element(at: Position, mask: Condition) -> Expr:
        *row, column = at
        byte, place = divmod(column, per_byte)
        shifted = Expr("shift_right.int32", read(packed, (*row, byte), mask), (place * bits).expr)
        block = (*row, column // block_size)
        zero = read(zero_points, block, mask) if zero_points else 2.0 ** (bits - 1)
        return (Expr("and.int32", shifted, 2**bits - 1) - zero) * read(scales, block, mask)

    parts = (*rows, size), scales.dtype, element, True
    stored = [x for x in (packed, scales, zero_points) if x]
    tensors = [x for x in stored if isinstance(x, Tensor)]
    if packed.ndim != 2 or len(tensors) < len(stored):
        return Mapped(*parts).simplified()
    blocks = Blocks(tensors[0], tensors[1], tuple(tensors[2:]), bits, block_size)
    return Quantized(*parts, blocks=blocks, axis=1)
