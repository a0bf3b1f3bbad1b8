"""Plan attention for a few queries: how its keys are shared among warps and programs."""

from __future__ import annotations

import numpy as np

from ...planning.plan import Plan
from ...planning.sizes import (
    ceil_div,
    least,
    next_power_of_2,
    rounded,
    rounded_to_power,
    surely_less,
)
from ...tile.addressing import launch
from ...tile.epilogue import EpilogueArgs
from .batch import Batch
from .cache import Updates
from .decode_kernel import Partials, Split, Tile, decode_kernel, merge_kernel
from .matrices import padded
from .running_softmax import Problem

_ROWS = 16
_UNSPLIT_BYTES = 256 * 2**10
"""One multiprocessor reads so many in about the time that a second launch takes."""
_MOST_PARTS = 64


def are_few(*counts: int) -> bool:
    return all(surely_less(count, _ROWS + 1) for count in counts)


def launch_decode(
    plan: Plan, batch: Batch, p: Problem, updates: Updates | None, epilogue: EpilogueArgs
) -> None:
    matrices, itemsize = batch.matrices, max(batch.k.dtype.itemsize, batch.v.dtype.itemsize)
    fresh = rounded_to_power(p.history.fresh) if updates else 1
    tile = Tile(matrices, rounded_to_power(least(p.queries, _ROWS)), batch.queries, fresh)
    tiles = matrices * ceil_div(p.queries, tile.rows)
    split = plan.choose(_splits(plan, p, max(rounded(tiles), 1), tile.rows, itemsize))
    ending = epilogue if split.parts == 1 else _partials(plan, p, matrices, split.parts)
    launch(
        plan,
        decode_kernel,
        tiles * split.parts + (updates.copiers if updates else 0),
        *(p, (updates,) if updates else (), ending, tile, split),
        num_warps=split.warps,
        num_stages=split.stages,
    )
    if isinstance(ending, Partials):
        launch(plan, merge_kernel, matrices * p.queries, p, ending, epilogue, split)


def _partials(plan: Plan, p: Problem, matrices: int, parts: int) -> Partials:
    widths = 1, 1, padded(p.value_size), 1
    peaks, totals, weighted, seen = (
        plan.scratch((matrices, p.queries, parts, width), np.float32) for width in widths
    )
    return Partials(peaks, totals, weighted, seen, next_power_of_2(parts))


def _splits(plan: Plan, p: Problem, tiles: int, rows: int, itemsize: int) -> list[Split]:
    """They suit a full cache, since its length is not known before a run."""
    keys = min(rounded(p.history.keys), p.window or rounded(p.history.keys))
    key_bytes = (padded(p.head_size) + padded(p.value_size)) * itemsize
    per_warp = 32 if key_bytes <= 256 else 16
    most_parts = min(
        2 * plan.device.multiprocessors // tiles, ceil_div(keys, 4 * per_warp), _MOST_PARTS
    )
    counts = [parts for parts in (most_parts, most_parts // 2, most_parts // 4) if parts > 1]
    shared = [Split(parts, per_warp, 4, 3) for parts in counts]
    whole = [
        Split(1, per_warp, 8, 3),
        Split(1, 16, 16, 3),
        Split(1, 16, 8, 4),
        Split(1, per_warp, 4, 3),
    ]
    if tiles > plan.device.multiprocessors:
        whole.reverse()

    def fits(split: Split) -> bool:
        buffers = split.keys * key_bytes * (split.stages - 1 + itemsize // 4)
        return split.warps * (buffers + rows * key_bytes) < plan.device.shared_memory

    usual = whole + shared if keys * key_bytes <= _UNSPLIT_BYTES else shared + whole
    return [*dict.fromkeys([*filter(fits, usual), Split(max(most_parts, 1), 16, 2, 1)])]
