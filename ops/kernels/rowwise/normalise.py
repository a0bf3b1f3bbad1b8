"""Lay out a norm or a softmax over any axes as rows, and launch its kernels."""

from __future__ import annotations

import math
from collections.abc import Set
from functools import partial

import numpy as np

from ...maps.evaluation import Lowered
from ...planning.dynamic import Dynamic
from ...planning.plan import Plan
from ...planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    least,
    magnitude,
    noting_alignment,
    rounded,
    surely_less,
)
from ...spec.code import NO_CODE, Code
from ...tile.addressing import launch
from ...tile.epilogue import EpilogueArgs, ProgramArgs, Result
from . import normalise_kernels as kernels
from .normalise_blocks import (
    MOST_ROWS_POOLED,
    Held,
    Problem,
    Streamed,
    block_candidates,
    count_parts,
    most_parts,
)
from .normalise_kernels import Extent, Partials, Sweep, Tile
from .statistics import Kind

_SPARE_PARTIALS = 2**24
"""Short rows may have more partial statistics than elements, but only by so many."""


def launch_normalise(
    plan: Plan,
    kind: Kind,
    prologue: Lowered,
    result: Result,
    axes: Set[int],
    *,
    groups: int = 1,
    epsilon: float = 0.0,
    factor: Code = NO_CODE,
    tuned: bool = True,
) -> None:
    """Normalise the prologue's result over `axes`, of which the first is cut into `groups`."""
    code, sources = prologue
    largest = max(sources, key=lambda source: magnitude(source.span))
    itemsize = 2 if largest.dtype.itemsize <= 2 else 4
    kept = [axis for axis in largest.memory_order if axis not in axes]
    pooled = row_unit = 1
    if groups > 1 and largest.size:
        channels = min(axes)
        pooled = int(largest.shape[channels]) // groups
        is_innermost = largest.memory_order[-1] == channels
        row_unit = math.lcm(pooled, VECTOR_BYTES // itemsize if is_innermost else 1)
        if row_unit > MOST_ROWS_POOLED:
            prologue = Lowered(code, tuple(x.split(channels, groups) for x in sources))
            result = result.map(lambda y: y.split(channels, groups))
            within = {axis + 1 for axis in axes}
            launch_normalise(plan, kind, prologue, result, within, epsilon=epsilon, factor=factor)
            return
        # Each channel is a row, so that a vector may span groups and a row has one scale.
        kept.append(channels)

    reduced = [axis for axis in largest.memory_order if axis not in kept]
    rows, cols = (math.prod(largest.shape[axis] for axis in side) for side in (kept, reduced))
    is_across = largest.memory_order[-1] in kept and not surely_less(cols * pooled, 2)
    narrowest = min(y.dtype.itemsize for y in (result.output, *result.more_outputs))
    problem = Problem(rows, cols, itemsize, is_across, row_unit, itemsize == 4 * narrowest)
    blocks = block_candidates(plan, problem, kind in ("softmax", "log_softmax"))
    block = plan.choose(blocks) if tuned else blocks[0]
    rows, cols = noting_alignment(rows) if is_across else Dynamic(rows), noting_alignment(cols)
    _launch(
        plan,
        kind,
        ProgramArgs.of(code, [x.view(*kept, *reduced) for x in sources], len(reduced)),
        result.view(*kept, *reduced).epilogue_args(len(kept)),
        Extent(rows, cols, pooled, cols * pooled, epsilon, factor),
        Tile(block.rows, problem.used(block.rows), block.cols, block.chunks),
        block,
    )


def _launch(
    plan: Plan,
    kind: Kind,
    prologue: ProgramArgs,
    epilogue: EpilogueArgs,
    extent: Extent,
    tile: Tile,
    block: Held | Streamed,
) -> None:
    run = partial(launch, plan, extent=extent, tile=tile, KIND=kind, num_warps=block.warps)
    row_tiles = ceil_div(extent.rows, tile.used_rows) if extent.cols else 0
    if isinstance(block, Held):
        run(kernels.normalise_held, row_tiles, prologue, epilogue)
        return

    # Unless it is offered this many registers, ptxas saves some by putting off the loads.
    run = partial(run, maxnreg=128)
    steps, capacity = ceil_div(extent.cols, tile.cols * tile.chunks), most_parts(tile.rows)
    parts = count_parts(plan, rounded(row_tiles), rounded(steps), capacity) if block.shared else 1
    shape = extent.rows // extent.pooled, capacity
    if parts == 1 or math.prod(shape) > extent.rows * extent.cols + _SPARE_PARTIALS:
        run(kernels.normalise_streamed, row_tiles, prologue, epilogue, sweep=Sweep(1, steps))
        return

    parts = least(parts, steps)  # A part with no elements would have no mean.
    partials = Partials(plan.scratch(shape, np.float32), plan.scratch(shape, np.float32), capacity)
    sweep = Sweep(Dynamic(parts), Dynamic(ceil_div(steps, parts)))
    run(kernels.measure_parts, row_tiles * parts, prologue, partials, sweep=sweep)
    run(kernels.normalise_parts, row_tiles * parts, prologue, epilogue, partials, sweep=sweep)
