"""Matrix products: MatMul, Gemm, MatMulInteger and convolutions with a 1x1 kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.plan import Plan
from ...planning.product import Product, Tile
from ...planning.registry import register_op
from ...planning.sizes import ceil_div, known_multiple, noting_alignment
from ...planning.tensor import Tensor, broadcast_shapes
from ...planning.tiles import tile_candidates
from ...spec.code import NO_CODE, Code
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import (
    Axes,
    Mode,
    await_inputs,
    axes_of,
    launch,
    offsets,
    program_index,
    release_successor,
    tile_at,
)
from ...tile.elementwise import computed, repacked
from ...tile.epilogue import EpilogueArgs, Result, load_operands, store_result
from ...tile.primitives import evaluate, length_of
from ...tile.programs import fused_epilogue, in_memory, loaded
from ...tile.reduction import summed_in_parts
from ...tile.tensor_core import (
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
from ...tile.tma import pointwise_terms, tma_geometry
from . import MATMUL
from .tma_matmul import launch_tma

_TF32_DEPTH = 8
"""The terms that one tensor-core instruction adds up."""


class Term(NamedTuple):
    """A product whose first factor is the one tensor in `a`, or else `prologue` of them all."""

    a: tuple[Tensor, ...]
    b: Tensor
    prologue: Code = NO_CODE
    skips_pixels: bool = False
    """It is a 1x1 convolution with a stride."""


class _Factor(NamedTuple):
    pointer: Tensor
    batch: Axes
    outer: Axes
    """A's rows, or B's columns."""
    step: int
    """The stride along K."""


class _Term(NamedTuple):
    a: tuple[_Factor, ...]
    b: _Factor
    k: int


class _Extent(NamedTuple):
    batches: int
    m: int
    n: int
    steps: int
    """Blocks of K for each program."""
    ragged: bool
    """A block may run past its term's K."""
    band: int


@triton.jit
def _start(factor: _Factor, batch: tl.tensor, outer: tl.tensor) -> tl.tensor:
    return factor.pointer + offsets(batch, factor.batch) + offsets(outer, factor.outer)


@triton.jit
def _prologue(
    prologue: "Code",
    term: _Term,
    batch: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    row_mask: tl.tensor,
) -> tl.tensor:
    tiles: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(term.a)):
        if len(term.a[i].outer) > 0:
            start, mask = _start(term.a[i], batch, rows), row_mask & (k < term.k)
        else:
            start, mask = term.a[i].pointer + offsets(batch, term.a[i].batch), k < term.k
        tiles = tiles + (tl.load(start + k * term.a[i].step, mask, other=0),)
    return tl.broadcast_to(evaluate(prologue, tiles), rows.shape[0], k.shape[1])


@triton.jit
def _matmul(
    prologue: "Code",
    terms: "tuple[_Term, ...]",
    epilogue: EpilogueArgs,
    extent: _Extent,
    arithmetic: Arithmetic,
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    mode: Mode,
) -> None:
    program = program_index(mode)
    col_tiles, row_tiles = (extent.n + tile.n - 1) // tile.n, (extent.m + tile.m - 1) // tile.m
    matrix = program // (col_tiles * row_tiles)
    row_tile, col_tile = tile_at(
        program % (col_tiles * row_tiles), row_tiles, col_tiles, extent.band
    )
    rows = row_tile * tile.m + tl.arange(0, tile.m)[:, None]
    cols = col_tile * tile.n + tl.arange(0, tile.n)[None, :]
    batch, split = matrix % extent.batches, matrix // extent.batches % tile.splits
    row_mask, col_mask = rows < extent.m, cols < extent.n
    out_rows = matrix * extent.m + rows

    prefetch(weights, 32 * tile.warps)
    await_inputs(mode)
    if tile.early:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    a_zero = load_zero(arithmetic.a_zero, terms[0].a[0].pointer, out_rows, cols, row_mask, col_mask)
    b_zero = load_zero(arithmetic.b_zero, terms[0].b.pointer, out_rows, cols, row_mask, col_mask)
    sums = zero_sums(arithmetic, tile.m, tile.n)
    for step in range(extent.steps):
        k = (split * extent.steps + step) * tile.k + tl.arange(0, tile.k)
        exists = k < terms[0].k if extent.ragged else tl.full((tile.k,), True, tl.int1)
        a_at = _start(terms[0].a[0], batch, rows) + k[None, :] * terms[0].a[0].step
        b_at = _start(terms[0].b, batch, cols) + k[:, None] * terms[0].b.step
        if len(terms) > 1:  # One loop runs through both terms, so its pipeline fills only once.
            beyond = split * extent.steps + step - (terms[0].k + tile.k - 1) // tile.k
            k = beyond * tile.k + tl.arange(0, tile.k)
            if extent.ragged:
                exists = tl.where(beyond < 0, exists, k < terms[1].k)
            a_next = _start(terms[1].a[0], batch, rows) + k[None, :] * terms[1].a[0].step
            b_next = _start(terms[1].b, batch, cols) + k[:, None] * terms[1].b.step
            a_at, b_at = tl.where(beyond < 0, a_at, a_next), tl.where(beyond < 0, b_at, b_next)
        if length_of(prologue) > 0:
            a_tile = tl.where(
                exists[None, :], _prologue(prologue, terms[0], batch, rows, k[None, :], row_mask), 0
            )
        else:
            a_tile = tl.load(a_at, row_mask & exists[None, :], other=a_zero)
        b_tile = tl.load(b_at, col_mask & exists[:, None], other=0)
        sums = multiply_add(sums, a_tile, b_tile, arithmetic)
    if tile.early:
        release_successor(mode)
    else:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    product = total(sums, a_zero, b_zero, extent.steps * tile.k, arithmetic)
    store_result(epilogue, (product,) + operands, out_rows, cols, row_mask & col_mask)


@register_op(MATMUL.name)
def matmul(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    *operands: Tensor,
    zero_points: Sequence[int | None] | None = None,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    b = in_memory(plan, loaded(prologues, plan.inputs, 1))
    a = in_memory(plan, loaded(prologues, plan.inputs, 0), dtype=b.dtype)
    dtype = result_dtype(a, b, epilogue)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    # A vector is a matrix with one row or column, which the result lacks.
    rows, cols = len(batch) if a.ndim > 1 else None, len(shape) - 1 if b.ndim > 1 else None
    as_matrices = (*range(len(batch)), rows, cols)
    a, b = a if a.ndim > 1 else a.view(None, 0), b if b.ndim > 1 else b.view(0, None)
    with fused_epilogue(plan, shape, epilogue, dtype) as result:
        a_zero, b_zero = (
            p and p.view(*as_matrices) for p in zero_points_of(plan, zero_points, shape)
        )
        launch_matmul(plan, [Term((a,), b)], result.view(*as_matrices), (a_zero, b_zero))


def launch_matmul(
    plan: Plan, terms: Sequence[Term], result: Result, zero_points: ZeroPoints
) -> None:
    """Add up one or two products of [..., M, K] by [..., K, N]. Only a lone one has a prologue."""
    *outer, n = result.output.shape
    a, b, prologue, _ = terms[0]
    # Batch axes along which B repeats are just more rows of A, which fills tiles better.
    b_batch = (1,) * (len(outer) + 1 - b.ndim) + b.shape[:-2]
    batch_axes = max((axis + 1 for axis, size in enumerate(b_batch) if size != 1), default=0)
    if prologue.instructions and math.prod(outer[1:]) >= 32 and any(map(_is_per_image, a)):
        batch_axes = 1  # A tile that stays within one image reads its gate as a vector.
    batches, m = math.prod(outer[:batch_axes]), math.prod(outer[batch_axes:])
    arithmetic = arithmetic_for(plan, a[0], b, zero_points, len(outer))
    k = sum(term.b.shape[-2] for term in terms)
    pairs = [(term.a[0], term.b) for term in terms]
    tma_terms = [] if prologue.instructions else pointwise_terms(pairs)
    product = Product(
        *(m, n, k, batches, b.dtype.itemsize),
        splittable=not arithmetic.integer,
        gathers=not all(map(_suits_tensor_cores, terms)),
        tma=tma_geometry(plan.device, tma_terms),
        a_loads=sum(_share_loaded(x, batch_axes) for x in a) / b.dtype.itemsize,
        instructions=result.instructions,
        full_operands=result.full_operands,
        slow_stores=result.output.dtype.itemsize > b.dtype.itemsize or known_multiple(n) % 8 != 0,
    )
    is_shallow = k < _TF32_DEPTH  # As of coordinates or positions, whose digits matter.
    if arithmetic.tf32 and len(terms) == 1 and (m == 1 or is_shallow or terms[0].skips_pixels):
        # cuBLAS and cuDNN keep these in fp32, and they leave the tensor cores time to spare.
        arithmetic, product = arithmetic._replace(tf32x3=True), replace(product, tf32x3=True)
    plan.flops += product.flops
    tiles = tile_candidates(product, plan)
    if prologue.instructions and not product.gathers:  # It may be quicker as a launch of its own.
        tiles = (*tiles, *(tile._replace(repack=True) for tile in tiles[:2]))
    tile = plan.choose(tiles)
    if tile.tma:
        launch_tma(plan, tma_terms, result, product, tile)
        return

    weights = tuple(region for term in terms for region in prefetch_of(plan, term.b))
    if tile.repack:
        terms = [_depth_innermost(plan, term) for term in terms]

    def factor(x: Tensor, outer_axes: slice, along: int) -> _Factor:
        batch = axes_of(x.shape[:batch_axes], x.strides[:batch_axes])
        inner = axes_of(x.shape[outer_axes], x.strides[outer_axes])
        return _Factor(x, batch, inner, x.strides[along])

    def addressed(term: Term) -> _Term:
        k = term.b.shape[-2]
        a = tuple(factor(x.broadcast_to((*outer, k)), slice(batch_axes, -1), -1) for x in term.a)
        b = factor(term.b.broadcast_to((*outer[:-1], k, n)), slice(-1, None), -2)
        return _Term(a, b, k)

    depths = [term.b.shape[-2] for term in terms]  # Repacking may have padded them.
    blocks = sum(ceil_div(depth, tile.k) for depth in depths)
    ragged = any(known_multiple(depth) % tile.k for depth in depths)
    ragged |= known_multiple(blocks) % tile.splits != 0
    steps = ceil_div(blocks, tile.splits)
    with summed_in_parts(plan, result, tile.splits) as part:
        launch(
            plan,
            _matmul,
            product.programs(tile),
            terms[0].prologue,
            tuple(map(addressed, terms)),
            part.epilogue_args(1 + len(outer)),
            _Extent(batches, m, noting_alignment(n), steps, ragged, product.band),
            arithmetic,
            weights,
            tile,
            backwards=k > n,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _share_loaded(x: Tensor, batch_axes: int) -> float:
    """In bytes for each element of A. A vector is read once for all of a tile's 16 or more rows."""
    is_vector = math.prod(x.shape[batch_axes:-1]) > 1 and not any(x.strides[batch_axes:-1])
    return x.dtype.itemsize / (16 if is_vector else 1)


def _is_per_image(x: Tensor) -> bool:
    return x.shape[0] > 1 and x.strides[0] != 0 and not any(x.strides[1:-1])


def _suits_tensor_cores(term: Term) -> bool:
    """Tensor cores can transpose an operand on the way in only if it is 16 bits wide."""

    def suits(factor: Tensor, depth_axis: int, outer_axis: int) -> bool:
        transposable = factor.dtype.itemsize == 2 and factor.loads_wide_along(outer_axis)
        return factor.loads_wide_along(depth_axis) or transposable

    return suits(max(term.a, key=lambda x: x.span), -1, -2) and suits(term.b, -2, -1)


def _depth_innermost(plan: Plan, term: Term) -> Term:
    """Copy whichever factors need it, and run any prologue. If K must be padded, that is both."""
    (a, *_), b, prologue, _ = term
    if prologue.instructions:
        a = computed(plan, prologue, term.a, range(a.ndim), b.dtype)
    if not b.loads_wide_along(-2):
        b = repacked(plan, b, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2), b.dtype)
    dtype = a.dtype if a.dtype.kind in "iu" else b.dtype
    if not a.loads_wide_along(-1) or (a.shape[-1], a.dtype) != (b.shape[-2], dtype):
        a = repacked(plan, a, range(a.ndim), dtype)
    return Term((a,), b)
