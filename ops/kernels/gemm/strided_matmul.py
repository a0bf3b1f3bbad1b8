"""The product kernel whose threads load the blocks, through any strides and on any GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import known_multiple
from ...planning.plan import Plan
from ...planning.product import Gate, Product, Tile
from ...planning.sizes import ceil_div, likely_less, noting_alignment, surely_equal
from ...planning.tensor import Tensor
from ...spec.code import NO_CODE, Code
from ...tile.addressing import (
    Axes,
    Axis,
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
from ...tile.gates import halves, split_result
from ...tile.pieces import seams_of
from ...tile.primitives import evaluate, length_of
from ...tile.tensor_core import (
    Arithmetic,
    Prefetch,
    load_zero,
    multiply_add,
    prefetch,
    prefetch_of,
    total,
    zero_sums,
)
from ...tile.tma import as_matrix


class Term(NamedTuple):
    """A product whose first factor is `prologue` of the tensors in `a`, or has those as pieces."""

    a: tuple[Tensor, ...]
    b: Tensor
    prologue: Code = NO_CODE
    skips_pixels: bool = False
    """It is a 1x1 convolution with a stride."""

    @property
    def pieces(self) -> tuple[Tensor, ...]:
        return () if self.prologue.instructions else self.a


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
    seams: tuple[int, ...]
    """If `a` holds pieces, where each but the first starts."""


class _Extent(NamedTuple):
    batches: int
    m: int
    n: int
    steps: int
    """Blocks of K for each program."""
    ragged: bool
    """A block may run past its term's K."""
    band: int
    parts: int
    """The product's columns for each of the output's `n`: 2 with a gate."""


@triton.jit
def _start(factor: _Factor, batch: tl.tensor, outer: tl.tensor) -> tl.tensor:
    return factor.pointer + offsets(batch, factor.batch) + offsets(outer, factor.outer)


@triton.jit
def _in_pieces(term: _Term, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Addresses in matrices that lie side by side. A block may span several."""
    start, pitch = term.a[0].pointer + tl.zeros_like(k), term.a[0].outer[0].stride
    for i in tl.static_range(len(term.seams)):
        start = tl.where(k >= term.seams[i], term.a[i + 1].pointer - term.seams[i], start)
        pitch = tl.where(k >= term.seams[i], term.a[i + 1].outer[0].stride, pitch)
    return tl.multiple_of(start + k + rows * pitch, (1, 16))  # The choice hides their alignment.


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
    WIDTH: tl.constexpr = tile.n // extent.parts
    col_tiles, row_tiles = (extent.n + WIDTH - 1) // WIDTH, (extent.m + tile.m - 1) // tile.m
    matrix = program // (col_tiles * row_tiles)
    row_tile, col_tile = tile_at(
        program % (col_tiles * row_tiles), row_tiles, col_tiles, extent.band
    )
    rows = row_tile * tile.m + tl.arange(0, tile.m)[:, None]
    cols = col_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    batch, split = matrix % extent.batches, matrix // extent.batches % tile.splits
    row_mask, col_mask = rows < extent.m, cols < extent.n
    out_rows = matrix * extent.m + rows
    b_cols, b_mask = cols, col_mask
    if extent.parts == 2:
        lanes = tl.arange(0, tile.n)[None, :]
        b_cols = col_tile * WIDTH + lanes % WIDTH
        b_cols, b_mask = b_cols + lanes // WIDTH * extent.n, b_cols < extent.n

    prefetch(weights, tl.arange(0, 32 * tile.warps))
    await_inputs(mode)
    if tile.early:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    a_zero = load_zero(arithmetic.a_zero, terms[0].a[0].pointer, out_rows, cols, row_mask, col_mask)
    b_zero = load_zero(arithmetic.b_zero, terms[0].b.pointer, out_rows, cols, row_mask, col_mask)
    sums = zero_sums(arithmetic, tile.m, tile.n)
    for step in range(extent.steps):
        k = (split * extent.steps + step) * tile.k + tl.arange(0, tile.k)
        exists = k < terms[0].k if extent.ragged else tl.full((tile.k,), True, tl.int1)
        if len(terms[0].seams) > 0:
            a_at = _in_pieces(terms[0], rows, k[None, :])
        else:
            a_at = _start(terms[0].a[0], batch, rows) + k[None, :] * terms[0].a[0].step
        b_at = _start(terms[0].b, batch, b_cols) + k[:, None] * terms[0].b.step
        if len(terms) > 1:  # One loop runs through both terms, so its pipeline fills only once.
            beyond = split * extent.steps + step - (terms[0].k + tile.k - 1) // tile.k
            k = beyond * tile.k + tl.arange(0, tile.k)
            if extent.ragged:
                exists = tl.where(beyond < 0, exists, k < terms[1].k)
            a_next = _start(terms[1].a[0], batch, rows) + k[None, :] * terms[1].a[0].step
            b_next = _start(terms[1].b, batch, b_cols) + k[:, None] * terms[1].b.step
            a_at, b_at = tl.where(beyond < 0, a_at, a_next), tl.where(beyond < 0, b_at, b_next)
        if length_of(prologue) > 0:
            a_tile = tl.where(
                exists[None, :], _prologue(prologue, terms[0], batch, rows, k[None, :], row_mask), 0
            )
        else:
            a_tile = tl.load(a_at, row_mask & exists[None, :], other=a_zero)
        b_tile = tl.load(b_at, b_mask & exists[:, None], other=0)
        sums = multiply_add(sums, a_tile, b_tile, arithmetic)
    if tile.early:
        release_successor(mode)
    else:
        operands = load_operands(epilogue.operands, out_rows, cols, row_mask, col_mask)
    product = total(sums, a_zero, b_zero, extent.steps * tile.k, arithmetic)
    anchor = halves(product) if extent.parts == 2 else (product,)
    store_result(epilogue, anchor + operands, out_rows, cols, row_mask & col_mask)


def launch_strided(
    plan: Plan,
    terms: Sequence[Term],
    result: Result,
    product: Product,
    tile: Tile,
    arithmetic: Arithmetic,
    batch_axes: int,
) -> None:
    """The result's first `batch_axes` axes count its matrices."""
    outer = result.output.shape[:-1]
    weights = tuple(region for term in terms for region in prefetch_of(plan, term.b))
    if tile.repack:
        terms = [_depth_innermost(plan, term) for term in terms]

    def factor(x: Tensor, outer_axes: slice, along: int) -> _Factor:
        batch = axes_of(x.shape[:batch_axes], x.strides[:batch_axes])
        inner = axes_of(x.shape[outer_axes], x.strides[outer_axes])
        return _Factor(x, batch, inner, x.strides[along])

    def addressed(term: Term, gate: Gate | None) -> _Term:
        k = term.b.shape[-2]
        if seams := seams_of(term.pieces):
            matrices = filter(None, map(as_matrix, term.a))
            a = tuple(_Factor(x, (), (Axis(0, x.strides[0]),), 1) for x in matrices)
        else:
            a = tuple(
                factor(x.broadcast_to((*outer, k)), slice(batch_axes, -1), -1) for x in term.a
            )
        b = term.b.broadcast_to((*outer[:-1], k, product.n))
        b = gate.paired(b, len(outer)) if gate else b
        return _Term(a, factor(b, slice(len(outer), None), len(outer) - 1), k, seams)

    depths = [term.b.shape[-2] for term in terms]  # Repacking may have padded them.
    blocks = sum(ceil_div(depth, tile.k) for depth in depths)
    ragged = any(known_multiple(depth) % tile.k for depth in depths)
    ragged |= known_multiple(blocks) % tile.splits != 0
    steps = ceil_div(blocks, tile.splits)
    with split_result(plan, result, tile.splits) as part:
        n, parts = noting_alignment(part.output.shape[-1]), 2 if part.gate else 1
        launch(
            plan,
            _matmul,
            product.programs(tile),
            terms[0].prologue,
            tuple(addressed(term, part.gate) for term in terms),
            part.epilogue_args(1 + len(outer)),
            _Extent(product.count, product.m, n, steps, ragged, product.band, parts),
            arithmetic,
            weights,
            tile,
            backwards=likely_less(product.n, product.k),
            num_warps=tile.warps,
            num_stages=tile.stages,
            spread=True,
        )


def _depth_innermost(plan: Plan, term: Term) -> Term:
    """Copy whichever factors need it, and run any prologue. If K must be padded, that is both."""
    (a, *_), b, prologue, _ = term
    if prologue.instructions:
        a = computed(plan, prologue, term.a, range(a.ndim), b.dtype)
    if not b.loads_wide_along(-2):
        b = repacked(plan, b, (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2), b.dtype)
    if len(term.pieces) > 1:  # They are whole vectors already.
        return Term(term.a, b)
    dtype = a.dtype if a.dtype.kind in "iu" else b.dtype
    if not (a.loads_wide_along(-1) and surely_equal(a.shape[-1], b.shape[-2]) and a.dtype == dtype):
        a = repacked(plan, a, range(a.ndim), dtype)
    return Term((a,), b)
