"""A small model of the time and shared memory that a product takes with a given tile."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .plan import Device
from .product import Product, Tile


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
_BY_TMA = _Costs(1.89, 0.0806, 0.142, 9.36e-8, 2.78e-6, 1.35e-4, 1.47e-5, 5.41e-7, 2.3e-5)
_SLIDING = _Costs(2.72, 0.0136, 0.0884, 1.2e-7, 5.31e-6, 1.07e-4, 5.48e-5, 6.49e-7, 1.01e-5)
"""For TMA convolutions."""
_LAUNCH = 1.34
_PARTIAL_ELEMENT = 1e-06
_COPIED_BYTE = 4e-07
"""Read and written at 5 TB/s, as in the L2 cache: a copy is never cheaper."""
_SMALL_MMA_FACTOR = 15
"""Tiles of under 64 rows use the older, slower tensor-core instruction."""
_ROUNDING_FACTOR = 1.5
"""Threads round both factors to TF32 in registers. TMA does it as it loads."""


def predicted_times(product: Product, tiles: Sequence[Tile], device: Device) -> list[float]:
    """All the tiles use TMA, or none does. One that overfills shared memory takes forever.

    A new shape waits for this, so it treats the tiles as one whose fields are arrays.
    """
    if not tiles:
        return []
    fields: Any = np.fromiter(itertools.chain(*tiles), np.int64).reshape(len(tiles), -1).T
    every = Tile(*fields)._replace(tma=tiles[0].tma)
    room = device.shared_memory // _shared_bytes(product, every)
    return np.where(room > 0, _time(product, every, device, room), np.inf).tolist()


def joining_time(product: Product) -> float:
    """That of a launch which copies the pieces of A into one tensor."""
    channels = product.k // (product.tma.taps if product.tma else 1)
    return _copying_time(product, product.m * channels)


def repacking_time(product: Product) -> float:
    """That of the launches which copy the factors that have short loads."""
    sides = zip((product.m, product.n), product.short_loads or (1, 1), strict=True)
    return sum(_copying_time(product, side * product.k) for side, loads in sides if loads > 1)


def _copying_time(product: Product, elements: int) -> float:
    return _LAUNCH + _COPIED_BYTE * elements * product.count * product.itemsize


def _shared_bytes(product: Product, tile: Any) -> np.ndarray:
    """Operands that are rounded, split or shifted on their way pass through more buffers."""
    buffers = tile.stages + (product.itemsize != 2 and not tile.tma) + 2 * product.tf32x3
    return np.floor(tile.m * product.a_loads + tile.n) * tile.k * product.itemsize * buffers + 1024


def _time(product: Product, tile: Any, device: Device, room: np.ndarray) -> np.ndarray:
    """The busiest multiprocessor does all its tiles' work, and waits once for each batch.

    Its shared memory has `room` for so many programs at once.
    """
    costs = (_SLIDING if product.slides else _BY_TMA) if tile.tma else _BY_THREADS
    rows, cols, depth, count = map(float, (product.m, product.n, product.k, product.count))
    row_tiles = np.ceil(rows / tile.m)
    if tile.tma and product.tma and product.slides:
        row_tiles = product.tma.row_tiles(tile.m)
    programs = row_tiles * np.ceil(cols / tile.n) * count * tile.splits
    tiles, area = np.ceil(programs / device.multiprocessors), tile.m * tile.n
    threads = 32 * tile.warps
    registers = threads * np.minimum(255, np.floor(1.2 * area / threads) + 36)
    resident = np.minimum(room, 65536 // registers)
    batches = np.ceil(tiles / np.maximum(resident, 1))

    steps, depth_bytes = np.ceil(depth / (tile.k * tile.splits)), tile.k * product.itemsize
    width = _paid_width(tile.n) if tile.tma else tile.n
    multiplying = costs.multiply_add_byte * tile.m * width * depth_bytes * (1 + 2 * product.tf32x3)
    multiplying *= np.where(tile.m < 64, _SMALL_MMA_FACTOR, 1)
    a_cost, b_cost = product.short_loads or (1, 1)  # A short load costs what a whole vector does.
    loading = np.minimum(tile.m, rows) * a_cost + tile.n * b_cost
    loading = costs.loaded_byte * loading * depth_bytes
    element = costs.stored_element + costs.read_element * product.full_operands
    element += costs.instruction * product.instructions
    outputs = area / (1 + product.gated)
    work = steps * np.hypot(multiplying, loading) + outputs * element
    waiting = steps * (costs.step + costs.step_latency / np.maximum(tile.stages - 1, 1))
    waiting += outputs * costs.waiting_element * (1 + product.full_operands * (1 - tile.early))
    time = tiles * work + batches * waiting + np.where(tile.resident, 1, batches) * costs.program
    time += (tile.splits > 1) * (_LAUNCH + _PARTIAL_ELEMENT * tile.splits * rows * cols * count)
    return time * (_ROUNDING_FACTOR if product.itemsize == 4 and not tile.tma else 1)


def _paid_width(n: np.ndarray) -> np.ndarray:
    """Tensor cores wait for shared memory in each of `Tile.panels` that has under 64 columns."""
    first = 2 ** np.floor(np.log2(n))
    panels = np.stack([first, n - first])
    return np.where(panels > 0, np.maximum(panels, 32 + panels / 2), 0).sum(0)
