"""Tile choice for the product kernels: a menu of tiles, ranked by a small model of their time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .epilogue import Result
from .plan import Device
from .sizes import ceil_div, next_power_of_2, rounded

_CANDIDATES = 12

# Rows, columns and warps.
_USUAL_SHAPES = (
    *((16, n, 4) for n in (16, 32)),
    *((64, n, 4) for n in (16, 32, 64, 128)),
    *((128, n, 4) for n in (16, 32)),
    *((128, n, 8) for n in (64, 128)),
)
_OTHER_SHAPES = ((32, 32, 4), (128, 64, 4), (128, 128, 4), (128, 256, 8), (256, 128, 8))
_STREAMED_SHAPES = (
    *((64, n, 4) for n in (16, 32, 64, 96, 128, 192)),
    *((128, n, 4) for n in (64, 96, 128)),
    *((128, n, 8) for n in (128, 160, 192, 256)),
)
_SPLITS = (1, 2, 3, 4, 5, 6, 9, 12, 16, 24, 32, 48, 64, 128, 256)


class _Costs(NamedTuple):
    """In microseconds, fitted to the zoo's layers on an H100. Only their proportions matter."""

    program: float
    step: float
    step_latency: float
    multiply_add_byte: float
    loaded_byte: float
    stored_element: float
    read_element: float
    instruction: float
    """For each element, as the two before."""
    waiting_element: float
    """The part of an element's cost that other programs can hide."""


_BY_THREADS = _Costs(1.92, 0.0362, 0.0829, 1.15e-7, 7e-6, 1.01e-4, 2.34e-5, 6.26e-7, 4.16e-5)
_STREAMED = _Costs(1.89, 0.0806, 0.142, 9.36e-8, 2.78e-6, 1.35e-4, 1.47e-5, 5.41e-7, 2.3e-5)
_LAUNCH = 1.34
_PARTIAL_ELEMENT = 1e-06
_SMALL_MMA_FACTOR = 15
"""Tiles of under 64 rows use the older, slower tensor-core instruction."""
_UNUSUAL_FACTOR = 1.3
"""The model flatters tiles that seldom win, so they are tried in tuning but rarely come first."""


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share one tile's K, whose results a second launch adds up."""
    early: bool = False
    """Hide latency: load the tail's operands before the loop, and start the next kernel after."""
    repack: bool = False
    """First copy the operands into a layout that can be read in whole vectors."""
    streamed: bool = False
    """Hopper's copy engine moves the blocks."""
    resident: int = 0
    """Programs on each multiprocessor that share out the tiles, or 0 for one to each tile."""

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
    few_channels: bool = False
    """Repacking would not help either, as in a network's first convolution."""
    streams: bool = False
    """The copy engine can read both operands."""
    thrice: bool = False
    """As in `Arithmetic`."""
    a_loads: float = 1
    """The bytes read for a block of A, over those of one. A head or a wider type reads more."""
    instructions: int = 0
    full_operands: int = 0
    """These two describe the tail."""

    def finishing(self, result: Result) -> Product:
        steps = sum(name != "constant" for name, *_ in result.code.instructions)
        full = sum(bool(x.strides[-1] and any(x.strides[:-1])) for x in result.operands)
        return replace(self, instructions=steps, full_operands=full)

    @property
    def flops(self) -> int:
        return 2 * int(self.m * self.n * self.k * self.count)

    @property
    def band(self) -> int:
        """Rows of tiles that go together. One is enough if all of B stays in the L2 cache."""
        return 1 if self.n * self.k * self.itemsize <= 12 * 2**20 else 16

    def programs(self, tile: Tile) -> int:
        return ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n) * self.count * tile.splits


def tile_candidates(product: Product, device: Device) -> tuple[Tile, ...]:
    """The tiles worth timing, the most promising first."""
    m, n, k, count = map(rounded, (product.m, product.n, product.k, product.count))
    return _candidates(replace(product, m=m, n=n, k=k, count=count), device)


@functools.lru_cache(4096)
def _candidates(product: Product, device: Device) -> tuple[Tile, ...]:
    times = {
        tile: _time(product, tile, device) * (1 if usual else _UNUSUAL_FACTOR)
        for tile, usual in (*_menu(product, device), *_streamed_menu(product))
        if _shared_bytes(product, tile) <= device.shared_memory
    }
    by_shape: dict[tuple[int, int], list[Tile]] = {}
    for tile in sorted(times, key=times.__getitem__):
        by_shape.setdefault((tile.m, tile.n), []).append(tile)
    ranked = sorted((t for tiles in by_shape.values() for t in tiles[:3]), key=times.__getitem__)
    if not product.gathers:
        return (*ranked[:_CANDIDATES],)
    repacked = [tile._replace(repack=True) for tile in ranked[: _CANDIDATES // 2]]
    if product.few_channels:
        # With one thread for each pixel, every load's offset from that pixel is a constant.
        n, k = min(64, max(16, next_power_of_2(product.n))), max(16, 32 // product.itemsize)
        stems = [Tile(32 * warps, n, depth, warps, 1) for depth in (2 * k, k) for warps in (4, 8)]
        return (*stems, *repacked[:2])
    direct = [tile for tile in ranked if tile.m * tile.k <= 4096][: _CANDIDATES // 2]
    return (*repacked, *direct) if product.flops > 2e7 else (*direct, *repacked)


def _is_too_large(product: Product, m: int, n: int) -> bool:
    return n >= 2 * max(product.n, 16) or (m > 64 and m >= 2 * product.m)


def _menu(product: Product, device: Device) -> Iterator[tuple[Tile, bool]]:
    """Each tile, and whether its like often wins."""
    line = 128 // product.itemsize
    shortest = max(16, 32 // product.itemsize)
    longest = max(shortest, next_power_of_2(product.k))
    depths = sorted({min(k, longest) for k in (line // 2, line, 2 * line, 4 * line)})
    for (m, n, warps), k in itertools.product(_USUAL_SHAPES + _OTHER_SHAPES, depths):
        if _is_too_large(product, m, n) or (k > line and (m + n) * k > 512 * line):
            continue
        usual = (m, n, warps) in _USUAL_SHAPES and (k <= line or m < 64)
        usual &= k >= line or product.k % line != 0
        usual &= m * n <= 8192 or product.k > 2 * line
        small = m * n <= 4096
        early = small or not product.full_operands
        tiles = ceil_div(product.m, m) * ceil_div(product.n, n) * product.count
        for splits in _SPLITS if product.splittable else (1,):
            steps = ceil_div(product.k, k * splits)
            if splits > 1 and (steps < 3 or tiles * splits > 2 * device.multiprocessors):
                break
            for stages in {min(depth, steps) or 1 for depth in (3, 4, 6 if small else 4)}:
                yield Tile(m, n, k, warps, stages, splits, early), usual


def _streamed_menu(product: Product) -> Iterator[tuple[Tile, bool]]:
    line = 128 // product.itemsize
    if not product.streams or product.k < line or product.m <= 16:
        return
    for m, n, warps in _STREAMED_SHAPES:
        if _is_too_large(product, m, n):
            continue
        # A small tile has little arithmetic to hide each step's latency, so it takes long steps.
        small = m * n <= 64 * 96
        deep = {160: 3, 256: 4}.get(n, 5)
        ways = [(2, 4), (2, 6), (4, 4), (1, 4)] if small else [(1, 3), (1, deep)]
        for lines, depth in ways:
            k = lines * line
            if k <= product.k:
                stages = min(depth, ceil_div(product.k, k) + 1)
                early = small or (depth == 5 and product.full_operands < 2)
                yield Tile(m, n, k, warps, stages, early=early, streamed=True), True
        # Triton would buffer a full operand of the tail for every stage.
        if (m, n, product.itemsize, product.full_operands) == (128, 128, 2, 0):
            yield Tile(m, n, line, warps, 3, streamed=True, resident=2), True


def _shared_bytes(product: Product, tile: Tile) -> int:
    """Operands that are rounded, split or shifted on their way pass through more buffers."""
    buffers = tile.stages + (product.itemsize != 2 and not tile.streamed) + 2 * product.thrice
    return int(tile.m * product.a_loads + tile.n) * tile.k * product.itemsize * buffers + 1024


def _time(product: Product, tile: Tile, device: Device) -> float:
    """The busiest multiprocessor does all its tiles' work, and waits once for each batch."""
    costs, area = _STREAMED if tile.streamed else _BY_THREADS, tile.m * tile.n
    tiles = ceil_div(product.programs(tile), device.multiprocessors)
    threads = 32 * tile.warps
    registers = threads * min(255, int(1.2 * area / threads) + 36)
    resident = max(1, min(device.shared_memory // _shared_bytes(product, tile), 65536 // registers))
    batches = ceil_div(tiles, resident)

    steps, depth_bytes = ceil_div(product.k, tile.k * tile.splits), tile.k * product.itemsize
    # Tensor cores wait for shared memory in panels of under 64 columns.
    width = sum(max(n, 32 + n / 2) for n in tile.panels) if tile.streamed else tile.n
    multiplying = costs.multiply_add_byte * tile.m * width * depth_bytes * (1 + 2 * product.thrice)
    multiplying *= _SMALL_MMA_FACTOR if tile.m < 64 else 1
    loading = costs.loaded_byte * (min(tile.m, product.m) + tile.n) * depth_bytes
    element = costs.stored_element + costs.read_element * product.full_operands
    element += costs.instruction * product.instructions
    work = steps * math.hypot(multiplying, loading) + area * element
    waiting = steps * (costs.step + costs.step_latency / max(tile.stages - 1, 1))
    waiting += area * costs.waiting_element * (1 + product.full_operands * (not tile.early))
    time = tiles * work + batches * waiting + (1 if tile.resident else batches) * costs.program
    if tile.splits > 1:
        time += _LAUNCH + _PARTIAL_ELEMENT * tile.splits * product.m * product.n * product.count
    return time
