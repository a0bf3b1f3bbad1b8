"""A matrix product and a way to tile it, as the choice of tiles sees them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .sizes import ceil_div, likely_less
from .tensor import Tensor

BOX_ROWS = (64, 128)
LINE_ROWS = 64
"""Those of one warpgroup's product."""
LINE_COUNTS = (1, 2, 3, 4, 8)


class Gate(NamedTuple):
    """Column j of the output is made from the product's columns `step * j` and `step * j + gap`."""

    step: int
    gap: int

    def paired(self, x: Tensor, axis: int) -> Tensor:
        """The product's columns as two axes: the part, and the output's column."""
        pairs, stride = x.split(axis, 2), x.strides[axis]
        strides = (*x.strides[:axis], self.gap * stride, self.step * stride, *x.strides[axis + 1 :])
        return replace(pairs, strides=strides)

    def parts(self, x: Tensor, axis: int) -> list[Tensor]:
        strides = (*x.strides[:axis], self.step * x.strides[axis], *x.strides[axis + 1 :])
        width = x.shape[axis] // 2
        return [replace(x.narrow(axis, i, i + width), strides=strides) for i in (0, self.gap)]


class TmaGeometry(NamedTuple):
    """What the choice of a tile needs to know of a product's terms."""

    terms: int
    taps: int
    tap_depth: int
    """The channels of each of several taps, or 0. It is exact, where K may be rounded."""
    boxes: tuple[float, ...]
    """For each of `BOX_ROWS`, how many boxes of that many rows cover the result."""
    shared_taps: int = 1
    """The most taps that are neighbours along one axis."""
    lines: tuple[tuple[float, ...], ...] = ()
    """How many tiles of each of `LINE_COUNTS` cover it: side by side, and interleaved. Without
    these, no tile has `consumers`."""
    store_axis: int | None = None
    """If the output's rows are not whole vectors, the axis of a tile that is contiguous in it.
    Consumers then exchange their sums, so that neighbouring threads store along that axis."""

    def row_tiles(self, rows: Any) -> Any:
        """For a tile of so many rows, or for an array of such numbers."""
        counts = zip(BOX_ROWS, self.boxes, strict=True)
        return sum((rows == each) * float(math.ceil(count)) for each, count in counts)


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share one tile's K, whose results a second launch adds up."""
    early: bool = False
    """Hide latency: load the epilogue's operands before the loop, start the next kernel after."""
    repack: bool = False
    """First copy the operands into a layout that can be read in whole vectors."""
    tma: bool = False
    """TMA moves the blocks."""
    resident: int = 0
    """Programs on each multiprocessor that share out the tiles, or 0 for one to each tile."""
    consumers: int = 0
    """Warpgroups that multiply while another warp loads, or 0 if all warps do both."""
    ping_pong: bool = False
    """They take whole tiles in turn, and otherwise share the lines of each."""
    interleaved: bool = False
    """Neighbouring lines are a tap apart, so that they share their loads."""

    @property
    def panels(self) -> tuple[int, ...]:
        """The powers of 2 that make up `n`, widest first."""
        first = 1 << self.n.bit_length() - 1
        return (first, self.n - first) if self.n > first else (first,)


@dataclass(frozen=True)
class Product:
    """`count` independent products of an m by k matrix and a k by n one."""

    m: int
    n: int
    k: int
    count: int
    itemsize: int
    splittable: bool
    gathers: bool
    """An operand cannot be read in whole vectors as it is stored."""
    short_loads: tuple[int, int] | None = None
    """If its loads are asynchronous all the same, how many of them make a vector of A, and of B."""
    few_channels: bool = False
    """It gathers, and repacking would not help, as in a network's first convolution."""
    tma: TmaGeometry | None = None
    """If TMA can read both operands."""
    tf32x3: bool = False
    """As in `Arithmetic`."""
    a_loads: float = 1
    """The bytes read for a block of A, over those of one. A prologue or a wider type reads more."""
    instructions: int = 0
    full_operands: int = 0
    """These two describe the epilogue."""
    slow_stores: bool = False
    """The result is wider than the factors, or its rows are not aligned for TMA."""
    gated: bool = False
    """The epilogue makes one output from two of the n columns."""
    corrected: bool = False
    """A small product comes before the loop, for a zero point."""
    seams: int = 0
    """If A is in pieces along K, a number that divides the start of each."""

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.count

    @property
    def slides(self) -> bool:
        """Whether it is a convolution with several taps that TMA can read."""
        return self.tma is not None and self.tma.taps > 1

    @property
    def band(self) -> int:
        """Rows of tiles that go together. One is enough if all of B stays in the L2 cache."""
        return 16 if likely_less(12 * 2**20, self.n * self.k * self.itemsize) else 1

    def takes_steps_of(self, k: int) -> bool:
        """A TMA block that overran a tap would multiply the next one's weights by 0, even Inf."""
        tap_depth = self.tma.tap_depth if self.tma else 0
        return k <= (tap_depth or self.k) and not tap_depth % k and not self.seams % k

    def programs(self, tile: Tile) -> int:
        """For a TMA tile and dynamic sizes, this is an estimate."""
        row_tiles = ceil_div(self.m, tile.m)
        if tile.tma and self.tma and self.slides:
            row_tiles = int(self.tma.row_tiles(tile.m))
        return row_tiles * ceil_div(self.n, tile.n) * self.count * tile.splits
