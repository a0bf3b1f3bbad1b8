"""The tiles of the warp-specialised kernel, and a model of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from .plan import Device
from .product import LINE_COUNTS, LINE_ROWS, Product, Tile, TmaGeometry
from .sizes import ceil_div

# Lines, columns, consumers, and whether they play ping-pong.
_SHAPES = (
    *((lines, 128, 2, True) for lines in (1, 2, 3)),
    *((lines, 64, 2, True) for lines in (2, 3, 4)),
    *((lines, n, 2, True) for lines in (2, 4, 8) for n in (16, 32)),
    (1, 256, 2, True),
    (3, 128, 3, False),
    (4, 128, 2, False),
)
_MOST_STAGES = 8
_MOST_PRODUCTS = 100
"""In a step, which is unrolled."""
_BARRIER_BYTES = 1024
_EXCHANGE_BYTES = 16384
"""The shared memory through which a consumer exchanges its sums, for a `store_axis`."""

# In microseconds, fitted to 158 layers on an H200, and then brought to the scale of `tile_costs`.
_START = 3.1
_CYCLE = 5.1e-4
_LOADED_BYTE = 7.4e-6
_SHORTEST_ROW = 112
"""A row of fewer bytes takes TMA as long."""
_STORED_ELEMENT, _READ_ELEMENT, _INSTRUCTION = 7.6e-5, 4.4e-5, 3.1e-6
_SHORT_STORES = {16: 1.4, 8: 2.75}
"""By how much the first two grow if this is the most that divides the width. With an exchange
they grow as for 8."""
_UNHIDDEN = 0.685
"""The part of an epilogue by which it slows the other consumer's loop."""
_CONTENTION = 0.62
"""The same for each other consumer's epilogue, if they run together."""


def specialized_times(product: Product, device: Device) -> dict[Tile, float]:
    if not (tma := product.tma) or not tma.lines or product.tf32x3 or product.corrected:
        return {}
    times = {tile: _time(product, tma, tile, device) for tile in _menu(product, tma, device)}
    return {tile: time for tile, time in times.items() if time < math.inf}


def _menu(product: Product, tma: TmaGeometry, device: Device) -> Iterator[Tile]:
    depths = (size // product.itemsize for size in (128, 64, 32))
    if not (depth := next(filter(product.takes_steps_of, depths), None)):
        return
    narrowest = 64 if product.gated else 0
    for (lines, n, consumers, ping_pong), interleaved in itertools.product(_SHAPES, (False, True)):
        if n >= 2 * max(product.n, 16) or n < max(min(product.n, 512) / 4, narrowest):
            continue
        if interleaved and not (
            min(lines, tma.shared_taps) > 1 and lines * tma.shared_taps <= _MOST_PRODUCTS
        ):
            continue
        tile = Tile(
            *(lines * LINE_ROWS, n, depth, 4, 0),
            tma=True,
            consumers=consumers,
            ping_pong=ping_pong,
            interleaved=interleaved,
        )
        reserved = _BARRIER_BYTES + (tma.store_axis is not None) * consumers * _EXCHANGE_BYTES
        stages = (device.shared_memory - reserved) // _step_bytes(product, tma, tile)
        if stages >= 2:
            yield tile._replace(stages=min(stages, _MOST_STAGES))


def _step_bytes(product: Product, tma: TmaGeometry, tile: Tile) -> int:
    taps = tma.shared_taps if tile.interleaved else 1
    return (tile.m + (taps - 1) * LINE_ROWS + taps * tile.n) * tile.k * product.itemsize


def _time(product: Product, tma: TmaGeometry, tile: Tile, device: Device) -> float:
    """That of the busiest multiprocessor."""
    lines, taps = tile.m // LINE_ROWS, tma.shared_taps if tile.interleaved else 1
    row_tiles = tma.lines[tile.interleaved][LINE_COUNTS.index(lines)]
    if row_tiles == math.inf:
        return math.inf
    tiles = ceil_div(math.ceil(row_tiles) * ceil_div(product.n, tile.n), device.multiprocessors)
    sharers = 1 if tile.ping_pong else tile.consumers
    if sharers > 1 and tiles != 1:  # Sharing a tile only shortens the last epilogue.
        return math.inf
    # A narrow product waits for its factors to come from shared memory.
    cycles = lines * taps * tile.k * product.itemsize / 32 * max(tile.n / 2, 16 + tile.n / 4)
    row_bytes = tile.k * product.itemsize
    loading = _step_bytes(product, tma, tile) * max(1, _SHORTEST_ROW / row_bytes) * _LOADED_BYTE
    loop = ceil_div(product.k, tile.k * taps) * max(cycles * _CYCLE, loading)
    element = _STORED_ELEMENT + _READ_ELEMENT * product.full_operands
    run = max(math.gcd(product.n, 32), 8) if tma.store_axis is None else 8
    element *= _SHORT_STORES.get(run, 1)
    element += _INSTRUCTION * product.instructions
    ending = tile.m * tile.n // sharers / (1 + product.gated) * element
    if tile.ping_pong:
        return _START + loop + ending + (tiles - 1) * max(loop + _UNHIDDEN * ending, ending)
    return _START + loop + ending * (1 + _CONTENTION * (sharers - 1))
