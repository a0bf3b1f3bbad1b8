"""Sums, means and extremes over any axes: global pooling, losses, and the end of a split product.

Sums accumulate in fp32 in an order fixed by the shapes, so results repeat exactly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..maps.mapped import Lookup, Source
from ..planning.plan import Plan
from ..planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    is_unit,
    least,
    likely_less,
    limit,
    magnitude,
    most,
    next_power_of_2,
    noting_alignment,
    rounded,
    surely_divides,
    surely_same,
)
from ..planning.tensor import Shape, Tensor
from ..spec.code import NO_CODE, Code
from .addressing import Mode, Operand, await_inputs, launch, operand, program_index
from .epilogue import EpilogueArgs, Result, finish, load_operands
from .primitives import evaluate

Kind = Literal["sum", "mean", "max", "min"]


class _Extent(NamedTuple):
    kept: int
    reduced: int
    steps: int
    """Blocks of the reduced elements for each program."""
    divisor: int
    vector: int
    """Above 1, the input is rows that start anywhere within vectors of this many elements."""


class Block(NamedTuple):
    kept: int
    reduced: int
    warps: int


@triton.jit
def _load_around(
    pointer: tl.tensor, rows: tl.tensor, cols: tl.tensor, row_mask: tl.tensor, extent: _Extent
) -> tuple[tl.tensor, tl.tensor]:
    """Load the aligned vectors that cover each row, and tell which elements belong to it."""
    start = rows * extent.reduced
    skew = start % extent.vector
    touches_row = cols // extent.vector * extent.vector < skew + extent.reduced
    aligned = pointer + start // extent.vector * extent.vector
    tile = tl.load(aligned + cols, row_mask & touches_row, other=0)
    return tile, (cols >= skew) & (cols < skew + extent.reduced)


@triton.jit
def _reduce(
    prologue: "Code",
    inputs: "tuple[Operand, ...]",
    epilogue: EpilogueArgs,
    extent: _Extent,
    mode: Mode,
    KIND: tl.constexpr,
    KEPT: tl.constexpr,
    REDUCED: tl.constexpr,
) -> None:
    tile = program_index(mode)
    row_tiles = (extent.kept + KEPT - 1) // KEPT
    part = tile // row_tiles
    rows = tile % row_tiles * KEPT + tl.arange(0, KEPT)[:, None]
    row_mask = rows < extent.kept
    is_extreme: tl.constexpr = KIND == "max" or KIND == "min"
    neutral: tl.constexpr = float("-inf") if is_extreme else 0.0
    partial = tl.full((KEPT, REDUCED), neutral, tl.float32)
    await_inputs(mode)
    for step in range(extent.steps):
        cols = (part * extent.steps + step) * REDUCED + tl.arange(0, REDUCED)[None, :]
        if extent.vector > 1:
            values, counts = _load_around(inputs[0].pointer, rows, cols, row_mask, extent)
            values = evaluate(prologue, (values,))
        else:
            counts = cols < extent.reduced
            values = evaluate(prologue, load_operands(inputs, rows, cols, row_mask, counts))
        values = tl.where(counts, values * -1.0 if KIND == "min" else values, neutral)
        if is_extreme:
            partial = tl.maximum(partial, values, propagate_nan=tl.PropagateNan.ALL)
        else:
            partial += values
    if is_extreme:
        # tl.max skips NaN, so any NaN is added back.
        nans = tl.sum(tl.where(partial == partial, 0.0, partial), 1, keep_dims=True)
        total = tl.max(partial, 1, keep_dims=True) + nans
    else:
        total = tl.sum(partial, 1, keep_dims=True)
    if KIND == "mean":
        total *= tl.div_rn(1.0, tl.cast(extent.divisor, tl.float32))
    elif KIND == "min":
        total *= -1.0
    parts = part + tl.zeros((1, 1), tl.int32)
    finish(epilogue, total, rows, parts, row_mask, parts >= 0)


def checked_axes(axes: Sequence[int], rank: int) -> set[int]:
    """The attribute `axes`, counted from the front."""
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"attribute 'axes' {list(axes)} does not fit rank {rank}")
    return {axis % rank for axis in axes}


def partial_sums(plan: Plan, parts: int, shape: Shape) -> Tensor:
    """They suit a small result, and for a far larger one they would take too much memory."""
    limit(math.prod(shape), 4 * rounded(math.prod(shape)))
    return plan.scratch((parts, *shape), np.float32)


@contextmanager
def summed_in_parts(plan: Plan, result: Result, parts: int) -> Iterator[Result]:
    """Yield a result with a leading axis of `parts`, whose sum goes to `result`."""
    stacked = result.view(None, *range(result.output.ndim))
    if parts == 1:
        yield stacked
    else:
        partials = partial_sums(plan, parts, result.output.shape)
        yield Result(partials)
        launch_reduce(plan, "sum", [partials], stacked)


def launch_reduce(
    plan: Plan,
    kind: Kind,
    inputs: Sequence[Source],
    result: Result,
    prologue: Code = NO_CODE,
    *,
    divisor: int | None = None,
    tuned: bool = False,
) -> None:
    """Reduce `prologue(inputs)` along the axes where the result has size 1."""
    largest = max(inputs, key=lambda tensor: magnitude(tensor.span))
    shape = largest.shape
    sizes_after = zip(shape, result.output.shape, strict=True)
    is_kept = [not is_unit(after) or is_unit(n) for n, after in sizes_after]
    kept_axes = [axis for axis in largest.memory_order if is_kept[axis]]
    reduced_axes = [axis for axis in largest.memory_order if axis not in kept_axes]
    kept, reduced = (math.prod(shape[a] for a in axes) for axes in (kept_axes, reduced_axes))
    order = (*kept_axes, *reduced_axes)
    result = result.view(*order)

    along_memory = bool(reduced_axes) and largest.memory_order[-1] == reduced_axes[-1]
    operands = tuple(operand(tensor.view(*order), len(kept_axes)) for tensor in inputs)
    vector = _vector_around_rows(operands, reduced)
    read = reduced + (vector - 1)
    blocks = (_blocks_along if along_memory else _blocks_across)(plan, rounded(kept), rounded(read))
    block = plan.choose(blocks) if tuned else blocks[0]
    row_tiles, steps = ceil_div(kept, block.kept), ceil_div(read, block.reduced)
    sizes = (noting_alignment(kept), noting_alignment(reduced))
    # A second launch costs about as much as eight steps.
    parts = least(8 * plan.device.multiprocessors // most(row_tiles, 1), steps // 2)
    is_split = likely_less(8, steps) and likely_less(3, parts)
    parts = most(parts, 1) if is_split else 1
    first, first_kind = result, kind
    if is_split:
        partials = plan.scratch((*result.output.shape[:-1], parts), np.float32)
        first, first_kind = Result(partials), "sum" if kind == "mean" else kind
    launch(
        plan,
        _reduce,
        row_tiles * parts,
        prologue,
        operands,
        first.epilogue_args(len(kept_axes)),
        _Extent(*sizes, ceil_div(steps, parts), divisor or reduced, vector),
        KIND=first_kind,
        KEPT=block.kept,
        REDUCED=block.reduced,
        num_warps=block.warps,
    )
    if is_split:
        launch_reduce(plan, kind, [first.output], result, divisor=divisor or reduced)


def _vector_around_rows(operands: Sequence[Operand | Lookup], length: int) -> int:
    """The width of `_load_around`'s vectors if it suits, such as for 7x7 planes, or else 1."""
    if not isinstance(operands[0], Operand):
        return 1
    tensor, rows, cols = operands[0]
    vector = VECTOR_BYTES // tensor.dtype.itemsize
    if not len(operands) == len(rows) == len(cols) == 1:
        return 1
    is_packed = surely_same((rows[0].stride, cols[0].stride), (length, 1)) and tensor.aligned
    is_ragged = is_packed and not surely_divides(vector, length) and likely_less(vector, length)
    return vector if is_ragged and surely_divides(vector, tensor.size) else 1


def _block(kept: int, reduced: int, elements: int, most_reduced: int, warps: int) -> Block:
    block_kept = min(next_power_of_2(kept), elements // most_reduced)
    return Block(block_kept, min(next_power_of_2(reduced), elements // block_kept), warps)


def _blocks_along(plan: Plan, kept: int, reduced: int) -> list[Block]:
    """For contiguous rows: as much of a row as fits, in the largest block that fills the GPU."""
    blocks = [
        _block(kept, reduced, elements, min(elements, next_power_of_2(reduced)), warps)
        for elements, warps in ((4096, 4), (2048, 4), (1024, 4), (8192, 8), (8192, 4))
    ]

    def programs(block: Block) -> int:
        count = ceil_div(kept, block.kept) * max(1, reduced // (8 * block.reduced))
        return min(count, 2 * plan.device.multiprocessors)

    return sorted(dict.fromkeys(blocks), key=lambda block: -programs(block))


def _blocks_across(plan: Plan, kept: int, reduced: int) -> list[Block]:
    """For contiguous outputs. The wider a block, the less its threads must add up between them."""
    blocks = [_block(kept, reduced, 4096, depth, 4) for depth in (4, 16, 64, 128, 256)]
    enough, is_large = 2 * plan.device.multiprocessors, kept * reduced > 2**23
    fill = (b for b in blocks if ceil_div(kept, b.kept) >= enough or (is_large and b.kept <= 64))
    others = [_block(kept, reduced, 1024, depth, 1) for depth in (4, 16)]
    return list(dict.fromkeys([next(fill, blocks[-1]), *blocks, *others]))
