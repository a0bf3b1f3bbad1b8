"""The kernel that runs a program with no anchor. Any op may launch it, to copy or to finish."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..maps.mapped import Mapped, Source
from ..planning.dynamic import known_multiple
from ..planning.plan import Plan
from ..planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    least,
    likely_less,
    next_power_of_2,
    noting_alignment,
    round_up,
    rounded,
    rounded_to_power,
    surely_equal,
    surely_less,
)
from ..planning.tensor import FLOATS, Tensor
from ..spec.code import NO_CODE, Code
from .addressing import Axis, Mode, Operand, await_inputs, axes_of, launch, program_index, strided
from .epilogue import EpilogueArgs, Result, load_operands, store_result

_WIDEST_TILE = 64
"""Of a tile with several rows. It spans a cache line, and stays nearly square."""

_MOST_LOADS, _MOST_LOADS_COMPUTED = 6, 4
"""Each lane of a Concat pays for the addresses and arithmetic of all its pieces, up to so many."""
_FEWEST_PIECES = 3
"""From here on it is quicker for a program to pick one piece, where that is enough."""


class _Extent(NamedTuple):
    rows: int
    cols: int
    cols_read: int
    """Operands read as zero from here on."""


class _Piece(NamedTuple):
    pointer: Tensor
    pitch: int
    first: int
    """Its first column in the result."""


class _Job(NamedTuple):
    epilogue: EpilogueArgs
    extent: _Extent
    tile_rows: int
    tile_cols: int
    pieces: tuple[_Piece, ...] = ()
    """If any, they are the first operand, and no tile spans two of them."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent.rows, self.tile_rows) * ceil_div(
            self.extent.cols, self.tile_cols
        )


class Block(NamedTuple):
    elements: int
    warps: int


@triton.jit
def _piece_at(pieces: "tuple[_Piece, ...]", left: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The pitch of the piece that has this column, and where its column 0 would be."""
    pitch, origin = pieces[0].pitch, pieces[0].pointer
    for i in tl.static_range(1, len(pieces)):
        pitch = tl.where(left >= pieces[i].first, pieces[i].pitch, pitch)
        origin = tl.where(left >= pieces[i].first, pieces[i].pointer - pieces[i].first, origin)
    return pitch, origin


@triton.jit
def _run_tile(job: _Job, tile: tl.tensor, mode: Mode) -> None:
    col_tiles = (job.extent.cols + job.tile_cols - 1) // job.tile_cols
    rows = tile // col_tiles * job.tile_rows + tl.arange(0, job.tile_rows)[:, None]
    left = tile % col_tiles * job.tile_cols
    cols = left + tl.arange(0, job.tile_cols)[None, :]
    row_mask, read = rows < job.extent.rows, cols < job.extent.cols_read
    if len(job.pieces) > 0:
        pitch, origin = _piece_at(job.pieces, left)
    await_inputs(mode)
    operands = load_operands(job.epilogue.operands, rows, cols, row_mask, read)
    if len(job.pieces) > 0:
        operands = (tl.load(origin + rows * pitch + cols, row_mask & read, other=0),) + operands
    store_result(job.epilogue, operands, rows, cols, row_mask & (cols < job.extent.cols))


@triton.jit
def _elementwise(jobs: "tuple[_Job, ...]", counts: "tuple[int, ...]", mode: Mode) -> None:
    """Each job takes the next of `counts` programs. A lone one needs no count."""
    tile = program_index(mode)
    if len(jobs) == 1:
        _run_tile(jobs[0], tile, mode)
    for i in tl.static_range(len(counts)):
        if (tile >= 0) & (tile < counts[i]):
            _run_tile(jobs[i], tile, mode)
        tile -= counts[i]


def computed(
    plan: Plan, prologue: Code, sources: Sequence[Source], order: Sequence[int], dtype: np.dtype
) -> Tensor:
    """Run a prologue as a launch of its own, into scratch memory with its axes in `order`."""
    stored = plan.scratch([sources[0].shape[axis] for axis in order], dtype)
    tensor = stored.view(*map(order.index, range(stored.ndim)))
    launch_elementwise(plan, bind([tensor], prologue, sources))
    return tensor


def repacked(plan: Plan, tensor: Tensor, order: Sequence[int], dtype: np.dtype) -> Tensor:
    """A copy with its axes stored in `order`. Floats get zeros up to a whole innermost vector."""
    source = tensor.view(*order)
    width = source.shape[-1]
    if dtype in FLOATS:
        vector = VECTOR_BYTES // dtype.itemsize
        width = round_up(width, min(vector, 4) if surely_less(width, 5) else vector)
    packed = plan.scratch((*source.shape[:-1], width), dtype)
    result = Result(packed, NO_CODE, (source,))
    if surely_equal(width, source.shape[-1]):
        launch_elementwise(plan, result)
    else:
        # The columns are spelt out, since a source with none would be broadcast over the padding.
        rows = axes_of(source.shape[:-1], source.strides[:-1])
        operand = Operand(source, rows, (Axis(0, source.strides[-1]),))
        epilogue = result.epilogue_args(source.ndim - 1)._replace(operands=(operand,))
        extent = _Extent(noting_alignment(math.prod(source.shape[:-1])), width, source.shape[-1])
        block = block_candidates(packed)[0]
        _launch(plan, [_Job(epilogue, extent, *_square_tile(extent, block))], block)
    return packed.view(*(order.index(axis) for axis in range(tensor.ndim)))


def block_candidates(output: Source) -> list[Block]:
    """Blocks for a flat kernel. One vector for each thread is enough to saturate memory."""
    vector = VECTOR_BYTES // output.dtype.itemsize
    blocks = [Block(128 * vector, 4), Block(256 * vector, 4), Block(512 * vector, 8)]
    return [*blocks, Block(256 * vector, 8), Block(64 * vector, 2), Block(256, 4)]


def launch_elementwise(plan: Plan, *results: Result, tuned: bool = False) -> None:
    blocks = block_candidates(results[0].output)
    block = plan.choose(blocks) if tuned else blocks[0]
    ordered = (result.view(*result.output.memory_order) for result in results)
    _launch(plan, [job for result in ordered for job in _jobs(result, block)], block)


def _jobs(result: Result, block: Block) -> list[_Job]:
    if not (pieces := _side_by_side(result)):
        return [_job(part, block) for part in _parts(result)]
    *outer, width = result.output.shape
    cols = math.gcd(_WIDEST_TILE, *(known_multiple(piece.first) for piece in pieces))
    epilogue = replace(result, operands=result.operands[1:]).epilogue_args(len(outer))
    extent = _Extent(math.prod(outer), width, width)
    # Picking a piece costs as much as moving a vector, so each thread moves two.
    return [_Job(epilogue, extent, 2 * block.elements // cols, cols, pieces)]


def _side_by_side(result: Result) -> tuple[_Piece, ...]:
    """The first operand, if it is a Concat of many matrices whose seams fall between tiles."""
    x = result.operands[0] if result.operands else None
    if not isinstance(x, Mapped) or x.is_computed or x.loads < _FEWEST_PIECES or x.ndim < 2:
        return ()
    pieces = []
    for first, last in x.ranges(x.ndim - 1):
        piece = x.narrow(x.ndim - 1, first, last)
        if not isinstance(piece, Tensor) or known_multiple(first) % (_WIDEST_TILE // 4):
            return ()
        _, rows, _ = strided(piece, x.ndim - 1)
        if len(rows) != 1 or not piece.loads_wide_along(-1):
            return ()
        pieces.append(_Piece(piece, rows[0].stride, first))
    return tuple(pieces)


def _parts(result: Result) -> list[Result]:
    """Cut a costly Concat into runs of a few pieces, each with programs of its own."""
    for x in (x for x in result.operands if isinstance(x, Mapped)):
        runs = ceil_div(x.loads, _MOST_LOADS_COMPUTED if x.is_computed else _MOST_LOADS)
        for axis in range(x.ndim) if runs > 1 else ():
            starts = [start for start, _ in x.ranges(axis)]
            edges = [*starts[:: ceil_div(len(starts), runs)], x.shape[axis]]
            parts = [result.narrow(axis, *bounds) for bounds in itertools.pairwise(edges)]
            if all(part.loads < result.loads for part in parts):
                return parts
    return [result]


def _job(result: Result, block: Block) -> _Job:
    """Walk the output along its axes, in square tiles if a large operand runs another way.

    An index map's irregular axes become the rows, so its arithmetic is done once for each.
    """
    shape, last = result.output.shape, result.output.ndim - 1
    maps = [x for x in result.operands if isinstance(x, Mapped)]
    plain = [x for x in result.operands if isinstance(x, Tensor)]
    tensors = [x for x in plain if not likely_less(x.span, x.size)]
    tensors += [x for each in maps for x in each.footprints if not likely_less(4 * x.span, x.size)]
    innermost = (x.memory_order[-1] for x in tensors if not surely_less(x.size, 2))
    row_axes = next((axis + 1 for axis in innermost if axis != last), 0)
    is_square = row_axes > 0
    if not is_square:
        row_axes = max((min(axis + 1, last) for x in maps for axis in x.irregular_axes), default=0)
    rows, cols = (
        noting_alignment(math.prod(side)) for side in (shape[:row_axes], shape[row_axes:])
    )
    extent = _Extent(rows, cols, cols)
    tile = _square_tile(extent, block) if is_square else _fitted_tile(extent, block)
    return _Job(result.epilogue_args(row_axes), extent, *tile)


def _square_tile(extent: _Extent, block: Block) -> tuple[int, int]:
    if surely_less(extent.rows, 2):
        return 1, block.elements
    cols = rounded_to_power(least(extent.cols, _WIDEST_TILE))
    return 2 * block.elements // cols, cols


def _fitted_tile(extent: _Extent, block: Block) -> tuple[int, int]:
    """The widest tile that leaves few lanes idle at the end of a row."""
    if surely_less(extent.rows, 2):
        return 1, block.elements
    cols, length = rounded_to_power(least(extent.cols, _WIDEST_TILE)), rounded(extent.cols)
    while cols > _WIDEST_TILE // 4 and 4 * round_up(length, cols) > 5 * length:
        cols //= 2
    rows = rounded_to_power(least(extent.rows, block.elements))
    cols = max(cols, min(next_power_of_2(length), block.elements // rows))
    return block.elements // cols, cols


def _launch(plan: Plan, jobs: Sequence[_Job], block: Block) -> None:
    jobs = [job for job in jobs if job.tiles]
    counts = tuple(job.tiles for job in jobs)
    several = counts if len(jobs) > 1 else ()
    launch(plan, _elementwise, sum(counts), tuple(jobs), several, num_warps=block.warps)


def bind(outputs: Sequence[Source], code: Code, operands: Sequence[Source]) -> Result:
    first, *others = outputs
    return Result(first, code, tuple(x.broadcast_to(first.shape) for x in operands), tuple(others))
