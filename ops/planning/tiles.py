"""Tile choice for the product kernels: a menu of tiles, ranked by their predicted time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from .plan import Device, Plan
from .product import Product, Tile
from .sizes import VECTOR_BYTES, ceil_div, is_open, next_power_of_2, rounded
from .specialized_tiles import specialized_times
from .tile_costs import joining_time, predicted_times, repacking_time

_CANDIDATES = 12

# Rows, columns and warps.
_USUAL_SHAPES = (
    *((16, n, 4) for n in (16, 32)),
    *((64, n, 4) for n in (16, 32, 64, 128)),
    *((128, n, 4) for n in (16, 32)),
    *((128, n, 8) for n in (64, 128)),
)
_OTHER_SHAPES = ((32, 32, 4), (128, 64, 4), (128, 128, 4), (128, 256, 8), (256, 128, 8))
_TMA_SHAPES = (
    *((64, n, 4) for n in (16, 32, 64, 96, 128, 192)),
    *((128, n, 4) for n in (64, 96, 128)),
    *((128, n, 8) for n in (128, 160, 192, 256)),
)
_SLIDING_SHAPES = ((64, 256, 4), (128, 32, 4))
_SPLITS = (2, 3, 4, 5, 6, 9, 12, 16, 24, 32, 48, 64, 128, 256)
_GATED_SPLITS = 12
"""The launch that adds these up has a load for each."""
_MOST_LOADS = 32
"""For a thread in one step. The addresses of more spill from its registers."""
_UNUSUAL_FACTOR = 1.3
"""The model flatters tiles that seldom win, so they are tried in tuning but rarely come first."""


def tile_candidates(product: Product, plan: Plan) -> tuple[Tile, ...]:
    """The tiles worth timing, the most promising first."""
    if plan.guards.general and any(map(is_open, (product.m, product.n, product.count))):
        product = replace(product, splittable=False)
    tiles = _candidates(_rounded(product), plan.device)
    return (*tiles, *_frugal_tiles(product)) if plan.last_resort or not tiles else tiles


def reads_pieces(product: Product, plan: Plan) -> bool:
    """Whether that beats a copy that joins them, after which no seam limits the tiles."""
    return not plan.last_resort and _reads_pieces(_rounded(product), plan.device)


@functools.lru_cache(4096)
def _reads_pieces(product: Product, device: Device) -> bool:
    in_place, whole = (
        min(_times(each, device).values(), default=math.inf)
        for each in (product, replace(product, seams=0))
    )
    return in_place < whole + joining_time(product)


def _rounded(product: Product) -> Product:
    m, n, k, count = map(rounded, (product.m, product.n, product.k, product.count))
    return replace(product, m=m, n=n, k=k, count=count)


def _frugal_tiles(product: Product) -> list[Tile]:
    """With one stage, only the two factors of a step are ever in shared memory."""
    return [Tile(side, side, max(16, 32 // product.itemsize), 4, 1) for side in (64, 16)]


def _times(product: Product, device: Device) -> dict[Tile, float]:
    """The quickest first."""
    times: dict[Tile, float] = {}
    for menu in (dict(_menu(product, device)), dict(_tma_menu(product, device))):
        predicted = predicted_times(product, [*menu], device)
        for (tile, usual), time in zip(menu.items(), predicted, strict=True):
            if time < math.inf:
                times[tile] = time if usual else time * _UNUSUAL_FACTOR
    times |= specialized_times(product, device)
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _ranked(times: dict[Tile, float]) -> list[Tile]:
    """The best three of each shape."""
    by_shape: dict[tuple[int, int], list[Tile]] = {}
    for tile in times:
        by_shape.setdefault((tile.m, tile.n), []).append(tile)
    return sorted((t for tiles in by_shape.values() for t in tiles[:3]), key=times.__getitem__)


@functools.lru_cache(4096)
def _candidates(product: Product, device: Device) -> tuple[Tile, ...]:
    if not (times := _times(replace(product, short_loads=None), device)):
        return ()
    ranked = _ranked(times)
    if not product.gathers:
        # A split's second launch is hard to predict, so some TMA tiles without one get a try.
        whole = [tile for tile in times if tile.tma and tile.splits == 1]
        return (*dict.fromkeys([*ranked[:_CANDIDATES], *whole[: 2 * (ranked[0].splits > 1)]]),)
    repacked = [tile._replace(repack=True) for tile in ranked[: _CANDIDATES // 2]]
    if product.few_channels:
        # With one thread for each pixel, every load's offset from that pixel is a constant.
        n, k = min(64, max(16, next_power_of_2(product.n))), max(16, 32 // product.itemsize)
        stems = [Tile(32 * warps, n, depth, warps, 1) for depth in (2 * k, k) for warps in (4, 8)]
        return (*stems, *repacked[:2])
    direct, copies_pay = _gathering(ranked), product.flops > 2e7
    if copies_pay and product.short_loads:
        slowed = _times(product, device)
        direct = _gathering([t for t in _ranked(slowed) if _loads(product, t) <= _MOST_LOADS])
        with_copies = times[ranked[0]] + repacking_time(product)
        copies_pay = all(with_copies < slowed[tile] for tile in direct)
    return (*repacked, *direct) if copies_pay else (*direct, *repacked)


def _gathering(ranked: list[Tile]) -> list[Tile]:
    """The best tiles whose threads have the registers for an address of every element."""
    return [tile for tile in ranked if tile.m * tile.k <= 4096][: _CANDIDATES // 2]


def _loads(product: Product, tile: Tile) -> int:
    of_a, of_b = product.short_loads or (1, 1)
    vectors = tile.k * product.itemsize // VECTOR_BYTES
    return (tile.m * of_a + tile.n * of_b) * vectors // (32 * tile.warps)


def _is_too_large(product: Product, m: int, n: int) -> bool:
    return n >= 2 * max(product.n, 16) or (m > 64 and m >= 2 * product.m)


def _suits_bytes(m: int, n: int, warps: int) -> bool:
    """Much of their time goes into the epilogue, which only other programs can hide."""
    return warps == 4 and m != 32 and n in (16, 32, 64, 128)


def _menu(product: Product, device: Device) -> Iterator[tuple[Tile, bool]]:
    """Each tile, and whether its like often wins."""
    if product.seams and product.slides:
        return  # Only TMA slides over pieces.
    line = 128 // product.itemsize
    shortest = max(16, 32 // product.itemsize)
    longest = max(shortest, next_power_of_2(product.k))
    depths = sorted({min(k, longest) for k in (line // 2, line, 2 * line, 4 * line)})
    for (m, n, warps), k in itertools.product(_USUAL_SHAPES + _OTHER_SHAPES, depths):
        if _is_too_large(product, m, n) or (k > line and (m + n) * k > 512 * line):
            continue
        usual = (m, n, warps) in _USUAL_SHAPES
        if product.itemsize == 1:
            usual = _suits_bytes(m, n, warps) and n <= 64 and not product.slides
        usual &= k <= line or m < 64
        usual &= k >= line or product.k % line != 0
        usual &= m * n <= 8192 or product.k > 2 * line
        small = m * n <= 4096
        early = small or not product.full_operands
        for splits, steps in _splits(product, Tile(m, n, k, warps, 1), device):
            for stages in {min(depth, steps) or 1 for depth in (3, 4, 6 if small else 4)}:
                yield Tile(m, n, k, warps, stages, splits, early), usual


def _tma_menu(product: Product, device: Device) -> Iterator[tuple[Tile, bool]]:
    tma, line = product.tma, 128 // product.itemsize
    # Threads take two terms in one loop, which is quicker unless they have to round them.
    if not tma or product.tf32x3 or (tma.terms > 1 and product.itemsize == 2):
        return
    slides, channels = product.slides, tma.tap_depth or product.k
    if channels < (line // 2 if slides or product.itemsize == 1 else line) or product.m <= 16:
        return

    fits = product.takes_steps_of
    for m, n, warps in _TMA_SHAPES + _SLIDING_SHAPES * slides:
        if _is_too_large(product, m, n):
            continue
        # A small tile has little arithmetic to hide each step's latency, so it takes long steps.
        small = m * n <= 64 * 96
        deep = {160: 3, 256: 4 if m > 64 else 5}.get(n, 5)
        long = [(2 * line, 4), (2 * line, 6), (4 * line, 4), (line, 4)]
        ways = long if small else [(line, 3), (line, deep)]
        ways += [(line // 2, 5)] * (not fits(line))
        usual = product.itemsize > 1 or _suits_bytes(m, n, warps)
        for k, depth in ways:
            if not fits(k):
                continue
            early = small or (depth == 5 and product.full_operands < 2)
            whole = Tile(m, n, k, warps, depth, tma=True)
            for splits, steps in _splits(product, whole, device):
                stages = min(depth, steps + 1)
                yield Tile(m, n, k, warps, stages, splits, early, tma=True), usual
        # Triton would buffer a full operand of the epilogue for every stage.
        if tma.terms == 1 and not (product.full_operands or product.corrected) and fits(line):
            if (m, n) == (128, 128) and product.itemsize <= 2:
                resident = Tile(m, n, line, warps, 3, tma=True, resident=2)
                has_turns = product.programs(resident) > 5 * device.multiprocessors
                is_usual = usual and has_turns if product.itemsize == 1 else not product.slow_stores
                yield resident, is_usual
            if (m, n) == (128, 64) and slides and product.n <= n:
                yield Tile(m, n, line, warps, 4, tma=True, resident=2), True


def _splits(product: Product, whole: Tile, device: Device) -> Iterator[tuple[int, int]]:
    """Ways to split K that leave each program work to do, with the steps that each then takes."""
    blocks = ceil_div(product.k, whole.k)
    yield 1, blocks
    if not product.splittable or (whole.tma and not product.slides):
        return
    programs = product.programs(whole)
    for splits in _SPLITS:
        steps = ceil_div(blocks, splits)
        if steps < 3 or programs * splits > 2 * device.multiprocessors:
            return
        if product.gated and splits > _GATED_SPLITS:
            return
        yield splits, steps
