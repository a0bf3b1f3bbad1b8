"""Plan attention for a few queries: how its keys are shared among warps and programs."""

from __future__ import annotations

import numpy as np

from ...planning.plan import Plan
from ...planning.sizes import (
    ceil_div,
    is_unit,
    least,
    next_power_of_2,
    rounded,
    rounded_to_power,
    surely_less,
)
from ...planning.tensor import BYTES, Tensor
from ...tile.addressing import launch
from ...tile.epilogue import EpilogueArgs
from .batch import Batch
from .cache import Updates
from .decode_kernel import Partials, Split, Tile, decode_kernel, merge_kernel
from .matrices import padded
from .running_softmax import Problem

_ROWS = 16
_SHORT_KEYS = 128
"""The kernel for many queries takes so many in one step."""
_UNSPLIT_BYTES = 128 * 2**10
"""One multiprocessor reads so many in about the time that a second launch takes."""
_MOST_PARTS = 64
_FEWEST_KEYS = 16
"""For a warp in one step."""


def suits_decoding(plan: Plan, batch: Batch, fresh: int) -> bool:
    """`fresh` counts the keys that the queries bring to a cache, or to lengths."""
    if plan.last_resort or not all(isinstance(x, Tensor) for x in (batch.k, batch.v)):
        return False
    if batch.weights.code.instructions or batch.k.dtype in BYTES or batch.v.dtype in BYTES:
        return False
    if (
        np.float32 in (batch.k.dtype, batch.v.dtype)
        and plan.device.capability
        and not plan.device.tf32
    ):
        return False  # Without tensor cores, each warp's products would not fit its registers.
    is_few = surely_less(batch.queries, _ROWS + 1) and surely_less(fresh, _ROWS + 1)
    return is_few and (surely_less(0, fresh) or surely_less(_SHORT_KEYS, batch.keys))


def launch_decode(
    plan: Plan, batch: Batch, p: Problem, updates: Updates | None, epilogue: EpilogueArgs
) -> None:
    matrices, itemsize = batch.matrices, max(batch.k.dtype.itemsize, batch.v.dtype.itemsize)
    period, fresh = batch.queries, rounded_to_power(p.history.fresh) if updates else 1
    if is_unit(period) and is_unit(p.history.fresh):  # No key is in the future of a lone query.
        period, p = (
            1,
            p._replace(queries=batch.packed, causal=False, history=p.history._replace(fresh=1)),
        )
    tile = Tile(rounded_to_power(least(p.queries, _ROWS)), period, fresh)
    tiles = matrices * ceil_div(p.queries, tile.rows)
    split = plan.choose(_splits(plan, p, max(rounded(tiles), 1), itemsize))
    ending = epilogue if split.parts == 1 else _partials(plan, p, matrices, split.parts)
    launch(
        plan,
        decode_kernel,
        tiles * split.parts,
        *(p, (updates,) if updates else (), ending, tile, split),
        num_warps=split.warps,
        maxnreg=min(65536 // (32 * split.warps), 255),
    )
    if isinstance(ending, Partials):
        launch(plan, merge_kernel, matrices * p.queries, p, ending, epilogue, split)


def _partials(plan: Plan, p: Problem, matrices: int, parts: int) -> Partials:
    widths = 1, 1, padded(p.value_size), 1
    peaks, totals, weighted, seen = (
        plan.scratch((matrices, p.queries, parts, width), np.float32) for width in widths
    )
    return Partials(peaks, totals, weighted, seen, next_power_of_2(parts))


def _splits(plan: Plan, p: Problem, tiles: int, itemsize: int) -> list[Split]:
    """They suit a full cache, since its length is not known before a run."""
    keys = min(rounded(p.history.keys), p.window or rounded(p.history.keys))
    key_bytes = (padded(p.head_size) + padded(p.value_size)) * itemsize
    per_warp = 32 if key_bytes <= 256 else 16
    room = ceil_div(3 * plan.device.multiprocessors, tiles)
    most_parts = min(room, ceil_div(keys, 4 * _FEWEST_KEYS), _MOST_PARTS)
    shared = [
        Split(parts, _FEWEST_KEYS if keys <= parts * 4 * _FEWEST_KEYS else per_warp, 4)
        for parts in (most_parts, most_parts // 2, most_parts // 4)
        if parts > 1
    ]
    whole = [Split(1, per_warp, warps) for warps in ((4, 8) if room == 1 else (8, 4))]
    whole += [Split(1, n, 16) for n in (16, 32) if n * key_bytes <= 8192 and key_bytes <= 256]
    # Without lengths the past is copied too, which is worth more multiprocessors.
    traffic = keys * key_bytes * (3 if p.history.cached and not p.history.lengths else 1)
    is_crowded = tiles * most_parts > 2 * plan.device.multiprocessors  # The next launch must wait.
    return whole + shared if traffic <= _UNSPLIT_BYTES * (1 + is_crowded) else shared + whole
