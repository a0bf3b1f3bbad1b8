"""A small model of the time and shared memory that a product takes with a given tile."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from .plan import Device
from .sizes import ceil_div

if TYPE_CHECKING:
    from .tiles import Product, Tile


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
_SLIDING = _Costs(2.72, 0.0136, 0.0884, 1.2e-7, 5.31e-6, 1.07e-4, 5.48e-5, 6.49e-7, 1.01e-5)
"""For streamed convolutions."""
_LAUNCH = 1.34
_PARTIAL_ELEMENT = 1e-06
_SMALL_MMA_FACTOR = 15
"""Tiles of under 64 rows use the older, slower tensor-core instruction."""
_ROUNDING_FACTOR = 1.5
"""Threads round both factors to TF32 in registers. The copy engine does it as it loads."""


def shared_bytes(product: Product, tile: Tile) -> int:
    """Operands that are rounded, split or shifted on their way pass through more buffers."""
    buffers = tile.stages + (product.itemsize != 2 and not tile.streamed) + 2 * product.thrice
    return int(tile.m * product.a_loads + tile.n) * tile.k * product.itemsize * buffers + 1024


def predicted_time(product: Product, tile: Tile, device: Device) -> float:
    """The busiest multiprocessor does all its tiles' work, and waits once for each batch."""
    costs = (_SLIDING if product.slides else _STREAMED) if tile.streamed else _BY_THREADS
    area = tile.m * tile.n
    tiles = ceil_div(product.programs(tile), device.multiprocessors)
    threads = 32 * tile.warps
    registers = threads * min(255, int(1.2 * area / threads) + 36)
    resident = max(1, min(device.shared_memory // shared_bytes(product, tile), 65536 // registers))
    batches = ceil_div(tiles, resident)

    steps, depth_bytes = product.steps(tile), tile.k * product.itemsize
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
    return time * (_ROUNDING_FACTOR if product.itemsize == 4 and not tile.streamed else 1)
