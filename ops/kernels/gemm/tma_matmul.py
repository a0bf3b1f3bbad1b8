"""Matrix products and convolutions on Hopper, where TMA moves the blocks.

Triton's blocks are powers of 2, which seldom divide a product evenly among the multiprocessors.
So a tile may be two panels side by side, such as 128 and 64 columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.plan import Plan
from ...planning.product import Gate, Product, Tile
from ...planning.sizes import ceil_div, least, likely_less, noting_alignment, round_up
from ...planning.tensor import BYTES, FLOATS, Shape, Tensor, TensorMap
from ...planning.window import Window
from ...tile.addressing import (
    Mode,
    await_inputs,
    in_order,
    launch,
    load_tile,
    release_successor,
    tile_at,
    widen,
)
from ...tile.epilogue import EpilogueArgs, Result, load_operands, store_result, tally
from ...tile.gates import halves, split_result
from ...tile.pieces import seams_of
from ...tile.primitives import run
from ...tile.tensor_core import (
    Arithmetic,
    Prefetch,
    Sums,
    multiply_add,
    prefetch,
    prefetch_of,
    total,
    zero_sums,
)
from ...tile.tma import (
    Lines,
    TmaTerm,
    as_matrix,
    block_of,
    box_for,
    box_map,
    corner_of,
    piece_with,
    rows_of,
)
from ...tile.zero_points import Correction, first_sums
from .specialized_matmul import launch_specialized

_Tiles = tuple[tl.tensor, ...]


class _Term(NamedTuple):
    x: _Tiles
    w: _Tiles
    """Tensor maps: the input's for each of its pieces, and the weight's for each panel."""
    seams: tuple[int, ...]
    windows: tuple[Window, ...]
    channels: int
    depth: int
    slides: bool
    """It has several taps, and each is whole blocks."""


class _Extent(NamedTuple):
    positions: tuple[int, ...]
    lines: Lines
    m: int
    n: int
    row_tiles: int
    band: int
    share: int
    """Of the depth, for each split."""
    parts: int
    """The product's columns for each of the output's `n`: 2 with a gate."""


@triton.jit
def _step(
    term: _Term,
    corner: "_Tiles",
    left: tl.tensor,
    k: tl.tensor,
    sums: "tuple[Sums, ...]",
    arithmetic: Arithmetic,
    tile: Tile,
    PARTS: tl.constexpr,
) -> "tuple[Sums, ...]":
    tap = k // term.channels if term.slides else 0
    piece, channel = piece_with(term.x, term.seams, k - tap * term.channels)
    at: "_Tiles" = (channel,)
    for i in tl.static_range(len(corner) - 1, -1, -1):
        shift = tap % term.windows[i].taps * term.windows[i].dilation - term.windows[i].pad
        at, tap = (corner[i] * term.windows[i].stride + shift,) + at, tap // term.windows[i].taps
    x = tl.reshape(piece.load(at), tile.m, tile.k)
    weights: "_Tiles" = ()
    for i in tl.static_range(len(sums)):
        start = left + i * (sums[0][0].shape[1] // PARTS)
        if PARTS == 1:
            weights = weights + (term.w[i].load([start, k]),)
        else:
            weights = weights + (
                tl.reshape(term.w[i].load([0, start, k]), sums[i][0].shape[1], tile.k),
            )
    updated: "tuple[Sums, ...]" = ()
    for i in tl.static_range(len(sums)):
        updated = updated + (multiply_add(sums[i], x, tl.trans(weights[i]), arithmetic),)
    return updated


@triton.jit
def _tile(
    index: tl.tensor,
    terms: "tuple[_Term, ...]",
    out: "_Tiles",
    epilogue: EpilogueArgs,
    extent: _Extent,
    arithmetic: Arithmetic,
    corrections: "tuple[Correction, ...]",
    tile: Tile,
    panels: "tuple[int, ...]",
    mode: Mode,
) -> None:
    split, index = index % tile.splits, index // tile.splits
    WIDTH: tl.constexpr = tile.n // extent.parts
    col_tiles = (extent.n + WIDTH - 1) // WIDTH
    row_tile, col_tile = tile_at(index, extent.row_tiles, col_tiles, extent.band)
    corner, left = corner_of(extent.positions, extent.lines.span, row_tile), col_tile * WIDTH
    inside = tl.arange(0, tile.m)[:, None]
    rows, row_mask = rows_of(extent.positions, extent.lines, corner, 0, inside, mode)
    rows += widen(split, mode) * extent.m
    running: "tuple[Sums, ...]" = ()
    early: "tuple[_Tiles, ...]" = ()
    for i in tl.static_range(len(panels)):
        panel = zero_sums(arithmetic, tile.m, panels[i])
        if len(corrections) > 0:
            filters = left + i * panels[0] + tl.arange(0, panels[i])[None, :]
            panel = first_sums(panel, corrections[0], rows, filters, split == 0)
        running = running + (panel,)
        if tile.early:
            start = left + i * (panels[0] // extent.parts)
            cols = widen(start + tl.arange(0, panels[i] // extent.parts)[None, :], mode)
            operands = load_operands(epilogue.operands, rows, cols, row_mask, cols < extent.n)
            early = early + (operands,)

    for i in tl.static_range(len(terms)):
        first, last = 0, terms[i].depth
        if tile.splits > 1:
            first, last = split * extent.share, tl.minimum((split + 1) * extent.share, last)
        for k in range(first, last, tile.k):
            running = _step(terms[i], corner, left, k, running, arithmetic, tile, extent.parts)

    if not tile.resident:
        release_successor(mode)
    sums: "_Tiles" = ()
    for i in tl.static_range(len(panels)):
        cols = widen(left + i * panels[0] + tl.arange(0, panels[i])[None, :], mode)
        product = running[i][0]
        if arithmetic.b_offset:
            b_zero = load_tile(arithmetic.b_zero[0], rows, cols, row_mask, cols < extent.n)
            product = total(running[i], tl.zeros_like(b_zero), b_zero, 0, arithmetic)
        sums = sums + (product,)
    if tile.resident and extent.parts == 1:
        # The next tile's blocks are already in shared memory, which leaves room for half a store.
        sums = halves(sums[0])
    for i in tl.static_range(len(sums)):
        anchor = halves(sums[i]) if extent.parts == 2 else (sums[i],)
        start = left + i * (sums[0].shape[1] // extent.parts)
        cols = widen(start, mode) + tl.arange(0, anchor[0].shape[1])[None, :]
        if tile.early:
            operands = early[i]
        else:
            operands = load_operands(epilogue.operands, rows, cols, row_mask, cols < extent.n)
        if len(out) > 0:
            values = run(epilogue.code, anchor + operands)
            stored = values[-1].to(out[i].dtype)
            stored = tl.reshape(stored, block_of(extent.lines.box, cols.shape[1]))
            out[i].store(corner + (start,), stored)
            tally(epilogue, values, row_mask & (cols < extent.n))
        else:
            store_result(epilogue, anchor + operands, rows, cols, row_mask & (cols < extent.n))


@triton.jit
def _tma_matmul(
    terms: "tuple[_Term, ...]",
    out: "_Tiles",
    epilogue: EpilogueArgs,
    extent: _Extent,
    arithmetic: Arithmetic,
    corrections: "tuple[Correction, ...]",
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    panels: "tuple[int, ...]",
    mode: Mode,
) -> None:
    prefetch(weights, tl.arange(0, 32 * tile.warps))
    await_inputs(mode)
    WIDTH: tl.constexpr = tile.n // extent.parts
    tiles = extent.row_tiles * ((extent.n + WIDTH - 1) // WIDTH) * tile.splits
    if tile.resident:
        for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            index = in_order(turn, tiles, mode)
            _tile(index, terms, out, epilogue, extent, arithmetic, corrections, tile, panels, mode)
    else:
        index = in_order(tl.program_id(0), tiles, mode)
        _tile(index, terms, out, epilogue, extent, arithmetic, corrections, tile, panels, mode)


def launch_tma(
    plan: Plan,
    terms: Sequence[TmaTerm],
    result: Result,
    product: Product,
    tile: Tile,
    arithmetic: Arithmetic,
    corrections: tuple[Correction, ...] = (),
) -> None:
    """Add up the terms' products. Only a lone one may be split."""
    if tile.consumers:
        launch_specialized(plan, terms, result, product, tile)
        return
    positions = terms[0].positions
    box, _ = box_for(positions, tile.m)
    row_tiles = math.prod(map(ceil_div, positions, box))
    programs = row_tiles * ceil_div(product.n, tile.n) * tile.splits
    share = round_up(ceil_div(terms[0].w.shape[-1], tile.splits), tile.k)
    # Large tiles keep TMA and DRAM busy from the start, and small ones wait for both.
    is_small = tile.m * tile.n < 8192
    constants = [each.w for each in terms if is_small or product.slides]
    constants += [each.sums for each in corrections]
    with split_result(plan, result, tile.splits) as part:
        mapped = tuple(_term(term, box, tile, part.gate) for term in terms)
        n, parts = noting_alignment(part.output.shape[-1]), 2 if part.gate else 1
        launch(
            plan,
            _tma_matmul,
            least(programs, tile.resident * plan.device.multiprocessors or programs),
            mapped,
            () if is_small or tile.splits > 1 else _stores(result, box, tile),
            part.epilogue_args(result.output.ndim),
            _Extent(
                positions, Lines(box, box), product.m, n, row_tiles, product.band, share, parts
            ),
            arithmetic._replace(rounds=(False, False)),
            corrections,
            tuple(region for each in constants for region in prefetch_of(plan, each)),
            tile,
            tile.panels,
            backwards=likely_less(product.n, sum(term.channels for term in mapped)),
            num_warps=tile.warps,
            num_stages=tile.stages,
            spread=True,
        )


def _stores(result: Result, box: Shape, tile: Tile) -> tuple[TensorMap, ...]:
    """A map for each piece in which a tile is stored, if TMA can write the output."""
    if not isinstance(output := result.output, Tensor) or result.more_outputs:
        return ()
    rows = as_matrix(output) if len(box) == 1 else output
    # Triton takes a box of bytes through shared memory twice, and one byte at a time.
    if not (rows and rows.dtype in (*FLOATS, *BYTES * (len(box) == 1)) and TensorMap.suits(rows)):
        return ()
    if result.gate:
        widths = tuple(width // 2 for width in tile.panels)
    else:
        widths = (tile.n // 2,) * 2 if tile.resident else tile.panels
    return tuple(box_map(rows, box, [1] * len(box), width) for width in widths)


def _term(term: TmaTerm, box: Shape, tile: Tile, gate: Gate | None) -> _Term:
    (x, w, windows), tf32 = term, term.is_tf32
    steps = [window.stride for window in windows]

    def filters(width: int) -> TensorMap:
        if gate:  # One box gathers the filters of both parts, for a product of the full width.
            return box_map(gate.paired(w, 0), (2, width // 2), (1, 1), tile.k, tf32)
        return TensorMap(w, (width, tile.k), tf32)

    return _Term(
        tuple(box_map(piece, box, steps, tile.k, tf32) for piece in x),
        tuple(map(filters, tile.panels)),
        seams_of(x),
        windows,
        sum(piece.shape[-1] for piece in x),
        w.shape[-1],
        term.taps > 1,
    )
