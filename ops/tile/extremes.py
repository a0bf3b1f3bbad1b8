"""The extremes of a result, noted by the kernel that stores it, so that no launch has to read it.

Each program has a pair of floats to itself. They start at 0, and end up as a value that is no lower
than any that it stored, and one that is no higher. A NaN takes the place of either.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..planning.tensor import Tensor


class Tally(NamedTuple):
    output: int
    """Which of an epilogue's."""
    pairs: Tensor


@triton.jit
def ranks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As integers, floats rank by size: positive ones first if signed, and else negative ones."""
    x = x.to(tl.float32)
    return x.to(tl.int32, bitcast=True), x.to(tl.uint32, bitcast=True)


@triton.jit
def own_pair(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = pairs + 2 * tl.program_id(0).to(tl.int64)
    return first.to(tl.pointer_type(tl.int32)), (first + 1).to(tl.pointer_type(tl.uint32))


@triton.jit
def clear_pair(pairs: tl.tensor) -> None:
    high, low = own_pair(pairs)
    tl.store(high, 0)
    tl.store(low, 0)


@triton.jit
def note_extremes(tally: Tally, tile: tl.tensor, mask: tl.tensor) -> None:
    """Atomics need no reply, so the program goes on at once.

    The thread that notes has cleared the pair itself, or has met that one at a barrier since.
    """
    upwards, downwards = ranks(tl.where(mask, tile.to(tl.float32), 0.0))
    high, low = own_pair(tally.pairs)
    tl.atomic_max(high, tl.max(upwards), sem="relaxed")
    tl.atomic_max(low, tl.max(downwards), sem="relaxed")
