"""Three ways to normalise rows, whose elements may lie in memory in any way.

A program holds short rows in registers, and reads long ones twice. If those are too few to fill the
GPU, one launch measures parts of them, and a second merges the parts and writes the result.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.tensor import Tensor
from ...spec.code import Code
from ...tile.addressing import Mode, await_inputs, program_index
from ...tile.epilogue import EpilogueArgs, ProgramArgs, finish, load_operands
from ...tile.primitives import evaluate
from .statistics import centre_of_nothing, merged, normalised, of_whole_rows, updated


class Extent(NamedTuple):
    rows: int
    cols: int
    pooled: int
    """How many neighbouring rows share their statistics."""
    samples: int
    """The elements in so many rows."""
    epsilon: float
    factor: Code
    """From the variance to what scales the deviations, if that is not its inverse root."""


class Tile(NamedTuple):
    rows: int
    used_rows: int
    """Whole pools."""
    cols: int
    chunks: int
    """How many tiles, side by side, a program loads at once."""


class Sweep(NamedTuple):
    """The programs that share a row take its chunks by turns, so they walk memory in order."""

    parts: int
    steps: int


class Partials(NamedTuple):
    """The statistics of each part, as [pools, capacity]."""

    centres: Tensor
    spreads: Tensor
    capacity: int


class _Rows(NamedTuple):
    """A program's own."""

    index: tl.tensor
    mask: tl.tensor


@triton.jit
def _rows_at(index: tl.tensor, extent: Extent, tile: Tile) -> _Rows:
    lanes = tl.arange(0, tile.rows)[:, None]
    rows = index * tile.used_rows + lanes
    mask = rows < extent.rows
    if tile.used_rows < tile.rows:
        mask &= lanes < tile.used_rows
    return _Rows(rows, mask)


@triton.jit
def normalise_held(
    prologue: ProgramArgs,
    epilogue: EpilogueArgs,
    extent: Extent,
    tile: Tile,
    mode: Mode,
    KIND: tl.constexpr,
) -> None:
    rows, row_mask = _rows_at(program_index(mode), extent, tile)
    # Full-size columns load the scale and bias in the tile's own layout, with no conversion.
    first = tl.arange(0, tile.cols)[None, :] + tl.zeros_like(rows)
    chunks: "tuple[tl.tensor, ...]" = ()
    masks: "tuple[tl.tensor, ...]" = ()
    await_inputs(mode)
    for i in tl.static_range(tile.chunks):
        cols = first + i * tile.cols
        masks = masks + (cols < extent.cols,)
        operands = load_operands(prologue.operands, rows, cols, row_mask, masks[i])
        chunks = chunks + (evaluate(prologue.code, operands),)
    deviations, spread = of_whole_rows(chunks, masks, extent.samples, KIND, extent.pooled)
    for i in tl.static_range(tile.chunks):
        result = normalised(
            deviations[i], spread, extent.samples, extent.epsilon, extent.factor, KIND
        )
        finish(epilogue, result, rows, first + i * tile.cols, row_mask, masks[i])


@triton.jit
def _place(extent: Extent, tile: Tile, mode: Mode) -> tuple[_Rows, tl.tensor]:
    """This program's rows, and its part of them."""
    index, row_tiles = program_index(mode), (extent.rows + tile.used_rows - 1) // tile.used_rows
    return _rows_at(index % row_tiles, extent, tile), index // row_tiles


@triton.jit
def _cols_from_end(turn: tl.tensor, chunk: tl.constexpr, extent: Extent, tile: Tile) -> tl.tensor:
    """Those before the row's start are negative."""
    first = extent.cols - (turn * tile.chunks + chunk + 1) * tile.cols
    return first + tl.arange(0, tile.cols)[None, :]


@triton.jit
def _load_from_end(
    prologue: ProgramArgs, rows: _Rows, turn: tl.tensor, extent: Extent, tile: Tile
) -> tuple[tuple[tl.tensor, ...], ...]:
    chunks: "tuple[tuple[tl.tensor, ...], ...]" = ()
    for i in tl.static_range(tile.chunks):
        cols = _cols_from_end(turn, i, extent, tile)
        chunks = chunks + (
            load_operands(prologue.operands, rows.index, cols, rows.mask, cols >= 0),
        )
    return chunks


@triton.jit
def _measure(
    prologue: ProgramArgs,
    rows: _Rows,
    part: tl.tensor,
    extent: Extent,
    tile: Tile,
    sweep: Sweep,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A part's centre and spread.

    It goes backwards, from what the kernel before left in the L2 cache to where `_apply` starts.
    Both load a step ahead, since a multiprocessor has no other program to run while this one waits.
    """
    centres = tl.full((tile.rows, tile.cols), centre_of_nothing(KIND), tl.float32)
    spreads = tl.zeros_like(centres)
    ahead = _load_from_end(prologue, rows, part, extent, tile)
    for step in range(sweep.steps):
        turn = step * sweep.parts + part
        chunks: "tuple[tl.tensor, ...]" = ()
        masks: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(tile.chunks):
            chunks = chunks + (evaluate(prologue.code, ahead[i]),)
            masks = masks + (_cols_from_end(turn, i, extent, tile) >= 0,)
        ahead = _load_from_end(prologue, rows, turn + sweep.parts, extent, tile)
        centres, spreads = updated(centres, spreads, chunks, masks, step * tile.chunks, KIND)
    cols = _share(extent.cols, part, sweep.parts, tile.chunks * tile.cols)
    samples = ((cols + tl.arange(0, tile.cols)[None, :]) // tile.cols).to(tl.float32)
    return merged(centres, spreads, samples, cols * extent.pooled, KIND, extent.pooled)


@triton.jit
def _share(cols: tl.tensor, part: tl.tensor, parts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """How many of the columns a part gets, if the parts take `WIDTH` at a time."""
    last_round = cols % (parts * WIDTH) - part * WIDTH
    return cols // (parts * WIDTH) * WIDTH + tl.minimum(tl.maximum(last_round, 0), WIDTH)


@triton.jit
def _cols_at(turn: tl.tensor, extent: Extent, tile: Tile) -> tl.tensor:
    """Turns past the row's end stay close to it, or they could overflow."""
    width: tl.constexpr = tile.chunks * tile.cols
    return tl.minimum(turn, extent.cols // width + 1) * width + tl.arange(0, width)[None, :]


@triton.jit
def _load_at(
    prologue: ProgramArgs, rows: _Rows, turn: tl.tensor, extent: Extent, tile: Tile
) -> tuple[tl.tensor, ...]:
    cols = _cols_at(turn, extent, tile)
    return load_operands(prologue.operands, rows.index, cols, rows.mask, cols < extent.cols)


@triton.jit
def _apply(
    prologue: ProgramArgs,
    epilogue: EpilogueArgs,
    ahead: "tuple[tl.tensor, ...]",
    centre: tl.tensor,
    spread: tl.tensor,
    rows: _Rows,
    part: tl.tensor,
    extent: Extent,
    tile: Tile,
    sweep: Sweep,
    KIND: tl.constexpr,
) -> None:
    """`ahead` has the operands of the first step."""
    for step in range(sweep.steps):
        turn = step * sweep.parts + part
        deviations, cols = evaluate(prologue.code, ahead) - centre, _cols_at(turn, extent, tile)
        ahead = _load_at(prologue, rows, turn + sweep.parts, extent, tile)
        result = normalised(deviations, spread, extent.samples, extent.epsilon, extent.factor, KIND)
        finish(epilogue, result, rows.index, cols, rows.mask, cols < extent.cols)


@triton.jit
def normalise_streamed(
    prologue: ProgramArgs,
    epilogue: EpilogueArgs,
    extent: Extent,
    tile: Tile,
    sweep: Sweep,
    mode: Mode,
    KIND: tl.constexpr,
) -> None:
    rows, part = _place(extent, tile, mode)
    await_inputs(mode)
    centre, spread = _measure(prologue, rows, part, extent, tile, sweep, KIND)
    first = _load_at(prologue, rows, part, extent, tile)
    _apply(prologue, epilogue, first, centre, spread, rows, part, extent, tile, sweep, KIND)


@triton.jit
def measure_parts(
    prologue: ProgramArgs,
    partials: Partials,
    extent: Extent,
    tile: Tile,
    sweep: Sweep,
    mode: Mode,
    KIND: tl.constexpr,
) -> None:
    rows, part = _place(extent, tile, mode)
    await_inputs(mode)
    centre, spread = _measure(prologue, rows, part, extent, tile, sweep, KIND)
    at = rows.index // extent.pooled * partials.capacity + part
    leads_pool = rows.mask & (rows.index % extent.pooled == 0)
    tl.store(partials.centres + at, centre, leads_pool)
    tl.store(partials.spreads + at, spread, leads_pool)


@triton.jit
def normalise_parts(
    prologue: ProgramArgs,
    epilogue: EpilogueArgs,
    partials: Partials,
    extent: Extent,
    tile: Tile,
    sweep: Sweep,
    mode: Mode,
    KIND: tl.constexpr,
) -> None:
    rows, part = _place(extent, tile, mode)
    parts = tl.arange(0, partials.capacity)[None, :]
    at, is_written = rows.index // extent.pooled * partials.capacity + parts, parts < sweep.parts
    cols = _share(extent.cols, parts, sweep.parts, tile.chunks * tile.cols)
    samples = tl.where(is_written, cols * extent.pooled, 0).to(tl.float32)
    await_inputs(mode)
    # Selecting afterwards keeps the loads wide.
    centres = tl.load(partials.centres + at, rows.mask, other=0)
    spreads = tl.load(partials.spreads + at, rows.mask, other=0)
    first = _load_at(prologue, rows, part, extent, tile)
    centres = tl.where(is_written, centres, centre_of_nothing(KIND))
    spreads = tl.where(is_written, spreads, 0.0)
    centre, spread = merged(centres, spreads, samples, extent.samples, KIND, 1)
    _apply(prologue, epilogue, first, centre, spread, rows, part, extent, tile, sweep, KIND)
