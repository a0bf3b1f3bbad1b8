"""Matrix products: MatMul, Gemm, MatMulInteger and convolutions with a 1x1 kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import Axes, Mode, await_inputs, axes_of, launch, offsets, release_successor, widen
from .elementwise import fused_tail, repacked
from .epilogue import Epilogue, Result, load_operands, store_result
from .plan import Plan
from .program import NO_STEPS, Program
from .reduce import summed_in_parts
from .registry import register_op
from .sizes import ceil_div, known_multiple, noting_alignment
from .tensor import Tensor, broadcast_shapes
from .tensor_core import (
    Arithmetic,
    Prefetch,
    ZeroPoints,
    arithmetic_for,
    load_zero,
    multiply_add,
    prefetch,
    prefetch_of,
    result_dtype,
    total,
    zero_points_of,
    zero_sums,
)
from .tiles import Product, Tile, tile_candidates


class _Factor(NamedTuple):
    pointer: Tensor
    batch: Axes
    outer: Axes
    """A's rows, or B's columns."""
    step: int
    """The stride along K."""


class _Extent(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    steps: int
    """Blocks of K for each program."""
    ragged: bool
    """The last of them may run past K."""


@triton.jit
def _matmul(
    a: _Factor,
    b: _Factor,
    epilogue: Epilogue,
    extent: _Extent,
    arithmetic: Arithmetic,
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    mode: Mode,
) -> None:
    # Columns vary fastest, so programs that run together share rows of A in the L2 cache.
    program = widen(tl.program_id(0), mode)
    col_tiles, row_tiles = (extent.n + tile.n - 1) // tile.n, (extent.m + tile.m - 1) // tile.m
    cols = program % col_tiles * tile.n + tl.arange(0, tile.n)[None, :]
    rows = program // col_tiles % row_tiles * tile.m + tl.arange(0, tile.m)[:, None]
    matrix = program // col_tiles // row_tiles
    batch, split = matrix % extent.batches, matrix // extent.batches % tile.splits
    row_mask, col_mask = rows < extent.m, cols < extent.n
    out_rows = matrix * extent.m + rows
    a_rows = a.pointer + offsets(batch, a.batch) + offsets(rows, a.outer)
    b_cols = b.pointer + offsets(batch, b.batch) + offsets(cols, b.outer)

    prefetch(weights, 32 * tile.warps)
    await_inputs(mode)
    if tile.early:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    a_zero = load_zero(arithmetic.a_zero, a.pointer, out_rows, cols, row_mask, col_mask)
    b_zero = load_zero(arithmetic.b_zero, b.pointer, out_rows, cols, row_mask, col_mask)
    sums = zero_sums(arithmetic, tile.m, tile.n)
    for step in range(extent.steps):
        k = (split * extent.steps + step) * tile.k + tl.arange(0, tile.k)
        a_mask, b_mask = row_mask, col_mask
        if extent.ragged:
            a_mask, b_mask = a_mask & (k[None, :] < extent.k), b_mask & (k[:, None] < extent.k)
        a_tile = tl.load(a_rows + k[None, :] * a.step, a_mask, other=a_zero)
        b_tile = tl.load(b_cols + k[:, None] * b.step, b_mask, other=0)
        sums = multiply_add(sums, a_tile, b_tile, arithmetic)
    if tile.early:
        release_successor(mode)
    else:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    product = total(sums, a_zero, b_zero, extent.steps * tile.k, arithmetic)
    store_result(epilogue, (product,) + operands, out_rows, cols, row_mask & col_mask)


@register_op("FusedMatMul")
def matmul(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    *operands: Tensor,
    zero_points: Sequence[int | None] | None = None,
    tail: Program = NO_STEPS,
) -> None:
    dtype = result_dtype(a, b, tail)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    # A vector is a matrix with one row or column, which the result lacks.
    rows, cols = len(batch) if a.ndim > 1 else None, len(shape) - 1 if b.ndim > 1 else None
    as_matrices = (*range(len(batch)), rows, cols)
    a, b = a if a.ndim > 1 else a.view(None, 0), b if b.ndim > 1 else b.view(0, None)
    with fused_tail(plan, shape, tail, dtype) as result:
        a_zero, b_zero = (
            p and p.view(*as_matrices) for p in zero_points_of(plan, zero_points, shape)
        )
        launch_matmul(plan, a, b, result.view(*as_matrices), (a_zero, b_zero))


def launch_matmul(
    plan: Plan, a: Tensor, b: Tensor, result: Result, zero_points: ZeroPoints
) -> None:
    """Multiply `a` of [..., M, K] by `b` of [..., K, N] into `result`."""
    *outer, n = result.output.shape
    # Batch axes along which B repeats are just more rows of A, which fills tiles better.
    b_batch = (1,) * (len(outer) + 1 - b.ndim) + b.shape[:-2]
    batch_axes = max((axis + 1 for axis, size in enumerate(b_batch) if size != 1), default=0)
    batches, m = math.prod(outer[:batch_axes]), math.prod(outer[batch_axes:])
    arithmetic = arithmetic_for(plan, a, b, zero_points, len(outer))
    gathers = not (_suits_tensor_cores(a, -1, -2) and _suits_tensor_cores(b, -2, -1))
    product = Product(m, n, a.shape[-1], batches, b.dtype.itemsize, not arithmetic.integer, gathers)
    plan.flops += product.flops
    tile = plan.choose(tile_candidates(product, plan.device))

    weights = prefetch_of(plan, b)
    if tile.repack:
        a, b = _depth_innermost(plan, a, b)
    k = a.shape[-1]
    a, b = a.broadcast_to((*outer, k)), b.broadcast_to((*outer[:-1], k, n))
    a_factor, b_factor = (
        _Factor(
            t, axes_of(t.shape[:batch_axes], t.strides[:batch_axes]), outer_axes, t.strides[along]
        )
        for t, outer_axes, along in (
            (a, axes_of(a.shape[batch_axes:-1], a.strides[batch_axes:-1]), -1),
            (b, axes_of(b.shape[-1:], b.strides[-1:]), -2),
        )
    )
    depth = tile.k * tile.splits
    steps, ragged = ceil_div(k, depth), known_multiple(k) % depth != 0
    with summed_in_parts(plan, result, tile.splits) as part:
        launch(
            plan,
            _matmul,
            product.programs(tile),
            a_factor,
            b_factor,
            part.epilogue(1 + len(outer)),
            _Extent(batches, m, noting_alignment(n), k, steps, ragged),
            arithmetic,
            weights,
            tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _suits_tensor_cores(factor: Tensor, depth_axis: int, outer_axis: int) -> bool:
    """Tensor cores can transpose an operand on the way in only if it is 16 bits wide."""
    transposable = factor.dtype.itemsize == 2 and factor.loads_wide_along(outer_axis)
    return factor.loads_wide_along(depth_axis) or transposable


def _depth_innermost(plan: Plan, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Copy whichever factors need it. If K must be padded, that is both."""
    if not b.loads_wide_along(-2):
        b = repacked(plan, b, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2), b.dtype)
    if not a.loads_wide_along(-1) or a.shape[-1] != b.shape[-2]:
        a = repacked(plan, a, range(a.ndim), a.dtype if a.dtype.kind in "iu" else b.dtype)
    return a, b
