"""Tile choice for the product kernels: a menu of tiles, ranked by a small model of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .plan import Device
from .sizes import ceil_div, next_power_of_2

_CANDIDATES = 14

# Rows, columns and warps.
_USUAL_SHAPES = (
    *((16, n, 4) for n in (16, 32)),
    *((64, n, 4) for n in (16, 32, 64, 128)),
    *((128, n, 4) for n in (16, 32)),
    *((128, n, 8) for n in (64, 128)),
)
_OTHER_SHAPES = ((32, 32, 4), (128, 64, 4), (128, 128, 4), (128, 256, 8), (256, 128, 8))
_SPLITS = (1, 2, 3, 4, 6, 9, 12, 16, 24, 32, 48, 64, 128, 256)

# In microseconds, fitted to ResNet-50's layers on an H100. Only their proportions matter.
_LAUNCH = 1.04
_PROGRAM = 0.83
_STEP = 0.015
_STEP_LATENCY = 0.05
_MULTIPLY_ADD_BYTE = 0.125e-6
_LOADED_BYTE = 0.96e-5
_STORED_ELEMENT = 0.43e-4
_PARTIAL_ELEMENT = 2.1e-6
_SMALL_MMA_FACTOR = 5.3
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

    @property
    def flops(self) -> int:
        return 2 * int(self.m * self.n * self.k * self.count)

    def programs(self, tile: Tile) -> int:
        return ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n) * self.count * tile.splits


def tile_candidates(product: Product, device: Device) -> list[Tile]:
    """The tiles worth timing, the most promising first."""
    times = dict(_menu(product, device))
    by_shape: dict[tuple[int, int], list[Tile]] = {}
    for tile in sorted(times, key=times.__getitem__):
        by_shape.setdefault((tile.m, tile.n), []).append(tile)
    ranked = sorted((t for tiles in by_shape.values() for t in tiles[:3]), key=times.__getitem__)
    if not product.gathers:
        return ranked[:_CANDIDATES]
    repacked = [tile._replace(repack=True) for tile in ranked[: _CANDIDATES // 2]]
    if product.few_channels:
        # With one thread for each pixel, every load's offset from that pixel is a constant.
        n, k = min(64, max(16, next_power_of_2(product.n))), max(16, 32 // product.itemsize)
        stems = [Tile(32 * warps, n, depth, warps, 1) for depth in (2 * k, k) for warps in (4, 8)]
        return stems + repacked[:2]
    direct = [tile for tile in ranked if tile.m * tile.k <= 4096][: _CANDIDATES // 2]
    return repacked + direct if product.flops > 2e7 else direct + repacked


def _menu(product: Product, device: Device) -> Iterator[tuple[Tile, float]]:
    line = 128 // product.itemsize
    shortest = max(16, 32 // product.itemsize)
    longest = max(shortest, next_power_of_2(product.k))
    depths = sorted({min(k, longest) for k in (line // 2, line, 2 * line, 4 * line)})
    for (m, n, warps), k in itertools.product(_USUAL_SHAPES + _OTHER_SHAPES, depths):
        if n >= 2 * max(product.n, 16) or (m > 64 and m >= 2 * product.m):
            continue
        usual = (m, n, warps) in _USUAL_SHAPES and (k <= line or m < 64)
        usual &= k >= line or product.k % line != 0
        usual &= m * n <= 8192 or product.k > 2 * line
        unsplit = Tile(m, n, k, warps, 1, early=m * n <= 4096)
        for splits in _SPLITS if product.splittable else (1,):
            tile, steps = unsplit._replace(splits=splits), ceil_div(product.k, k * splits)
            if splits > 1 and (steps < 3 or product.programs(tile) > 3 * device.multiprocessors):
                break
            for stages in {min(depth, int(steps)) or 1 for depth in (3, 4, 6 if tile.early else 4)}:
                tile = tile._replace(stages=stages)
                if _shared_bytes(product, tile) <= device.shared_memory:
                    yield tile, _time(product, tile, device) * (1 if usual else _UNUSUAL_FACTOR)


def _shared_bytes(product: Product, tile: Tile) -> int:
    """Operands that are rounded or shifted on their way pass through one more buffer."""
    buffers = tile.stages + (product.itemsize != 2)
    return (tile.m + tile.n) * tile.k * product.itemsize * buffers + 1024


def _time(product: Product, tile: Tile, device: Device) -> float:
    """The busiest multiprocessor does all its programs' work, and waits once for each batch."""
    programs = ceil_div(int(product.programs(tile)), device.multiprocessors)
    threads = 32 * tile.warps
    registers = threads * min(255, int(1.2 * tile.m * tile.n / threads) + 36)
    resident = max(1, min(device.shared_memory // _shared_bytes(product, tile), 65536 // registers))

    steps, depth_bytes = ceil_div(int(product.k), tile.k * tile.splits), tile.k * product.itemsize
    multiplying = _MULTIPLY_ADD_BYTE * tile.m * tile.n * depth_bytes
    multiplying *= _SMALL_MMA_FACTOR if tile.m < 64 else 1
    loading = _LOADED_BYTE * (min(tile.m, product.m) + tile.n) * depth_bytes
    work = steps * math.hypot(multiplying, loading) + _STORED_ELEMENT * tile.m * tile.n
    waiting = _PROGRAM + steps * (_STEP + _STEP_LATENCY / max(tile.stages - 1, 1))
    time = programs * work + ceil_div(programs, resident) * waiting
    if tile.splits > 1:
        time += _LAUNCH + _PARTIAL_ELEMENT * tile.splits * product.m * product.n * product.count
    return time
