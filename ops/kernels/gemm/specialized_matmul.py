"""Large products and convolutions on Hopper, with a producer warp and consumer warpgroups.

A program stays on its multiprocessor, and loads its next tile while the last one is stored. Its
consumers either share each tile's rows, or take whole tiles in turn (ping-pong), so that one's
epilogue runs while the other multiplies.

A tile's rows are a few *lines*, each a box of TMA. Where a convolution's taps are neighbours along
an axis, the lines interleave along it. A line of the input then serves several of the output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...maps.mapped import with_item
from ...planning.dynamic import known_multiple
from ...planning.plan import Plan
from ...planning.product import LINE_ROWS, Gate, Product, Tile
from ...planning.sizes import VECTOR_BYTES, ceil_div, least, likely_less, noting_alignment
from ...planning.tensor import Shape, Tensor, TensorMap
from ...planning.window import Window
from ...tile.addressing import (
    Mode,
    await_inputs,
    in_order,
    launch,
    release_successor,
    tile_at,
    widen,
)
from ...tile.epilogue import EpilogueArgs, Result, load_operands, store_result
from ...tile.gates import halves
from ...tile.gluon import (
    PRODUCER_REGISTERS,
    Ring,
    await_filled,
    barriers,
    begin_filling,
    blocks,
    consumer_registers,
    launch_registers,
    new_ring,
    release,
    sums_layout,
)
from ...tile.pieces import seams_of
from ...tile.tensor_core import Prefetch, prefetch, prefetch_of
from ...tile.tma import Lines, TmaTerm, box_map, corner_of, lines_for, piece_with, rows_of

_Tiles = tuple[gl.tensor, ...]
_LINE = gl.constexpr(LINE_ROWS)
_SHORTEST_RUN = gl.constexpr(8)
"""Four threads have a pair of columns each."""
_LONG_EPILOGUE = 8
"""In instructions for each element."""


class _Term(NamedTuple):
    seams: tuple[int, ...]
    x: _Tiles
    w: _Tiles
    """Tensor maps: the input's for each of its pieces, and the weight's for each part of a gate."""
    windows: tuple[Window, ...]
    channels: int
    steps: int
    slides: bool


class _Extent(NamedTuple):
    positions: Shape
    n: int
    width: int
    """Of the output, for each tile."""
    row_tiles: int
    band: int
    steps: int
    lines: Lines
    run: int
    """Among so many columns, those that one thread sums are neighbours. `_filters` sees to it."""
    store_axis: int | None
    """As in `TmaGeometry`."""
    rolled: bool
    """The lines share one copy of a long epilogue, since a model's kernels start with cold code."""


class _Shared(NamedTuple):
    ring: Ring
    turns: Any
    """For ping-pong, a barrier for each consumer, which lets it start on its next tile."""
    x: Any
    w: Any
    """The blocks of all the ring's slots."""


@gluon.jit
def _tiles(extent: _Extent) -> gl.tensor:
    return extent.row_tiles * ((extent.n + extent.width - 1) // extent.width)


@gluon.jit
def _place(extent: _Extent, turn: gl.tensor, mode: Mode) -> "tuple[_Tiles, gl.tensor]":
    """The first position and the first column of a tile."""
    col_tiles = (extent.n + extent.width - 1) // extent.width
    index = in_order(turn, _tiles(extent), mode)
    row_tile, col_tile = tile_at(index, extent.row_tiles, col_tiles, extent.band)
    return corner_of(extent.positions, extent.lines.span, row_tile), col_tile * extent.width


@gluon.jit
def _load_step(
    term: _Term,
    extent: _Extent,
    shared: _Shared,
    corner: "_Tiles",
    left: gl.tensor,
    step: gl.tensor,
    use: gl.tensor,
) -> None:
    """Steps go through the channels, and then through the taps that do not share lines."""
    LINES: gl.constexpr = shared.x.shape[0] // shared.ring.filled.shape[0]
    DEPTH: gl.constexpr = shared.x.shape[2]
    ELEMENTS: gl.constexpr = (LINES * _LINE + extent.lines.taps * shared.w.shape[1]) * DEPTH
    lines, windows = extent.lines, term.windows
    taps = step * DEPTH // term.channels if term.slides else 0
    channel = step * DEPTH - taps * term.channels
    first: "_Tiles" = ()
    column, pitch, shared_pitch = channel, term.channels, 0
    for i in gl.static_range(len(corner) - 1, -1, -1):
        tap = 0
        if i == extent.lines.axis and extent.lines.taps > 1:
            shared_pitch = pitch
        else:
            tap, taps = taps % windows[i].taps, taps // windows[i].taps
        shift = tap * windows[i].dilation - windows[i].pad
        first = (corner[i] * windows[i].stride + shift,) + first
        column, pitch = column + tap * pitch, pitch * windows[i].taps

    piece, channel = piece_with(term.x, term.seams, channel)
    slot = begin_filling(shared.ring, use, ELEMENTS * shared.x.dtype.primitive_bitwidth // 8)
    filled = shared.ring.filled.index(slot)
    for line in range(LINES):
        at: "_Tiles" = ()
        for i in gl.static_range(len(corner)):
            gap = lines.gap * windows[i].stride if i == extent.lines.axis else 0
            at = at + (first[i] + line * gap,)
        block = shared.x.index(slot * LINES + line)
        tma.async_copy_global_to_shared(piece, at + (channel,), filled, block)
    for each in range(extent.lines.taps):
        k = column + each * shared_pitch
        start = (left // extent.run, 0, 0, 0, k) if extent.run > _SHORTEST_RUN else (left, k)
        for part in gl.static_range(len(term.w)):
            filters = shared.w.index(slot * extent.lines.taps + each)
            filters = filters.slice(part * extent.width, extent.width)
            tma.async_copy_global_to_shared(term.w[part], start, filled, filters)


@gluon.jit
def _produce(terms: "tuple[_Term, ...]", extent: _Extent, shared: _Shared, mode: Mode) -> None:
    use = 0
    for turn in range(gl.program_id(0), _tiles(extent), gl.num_programs(0)):
        corner, left = _place(extent, turn, mode)
        for i in gl.static_range(len(terms)):
            for step in range(terms[i].steps):
                _load_step(terms[i], extent, shared, corner, left, step, use)
                use += 1
    release_successor(mode)


@gluon.jit
def _sums(
    extent: _Extent, shared: _Shared, use: gl.tensor, tile: Tile, CONSUMER: gl.constexpr
) -> "_Tiles":
    """One for each of the consumer's lines."""
    SHARERS: gl.constexpr = 1 if tile.ping_pong else tile.consumers
    OWN: gl.constexpr = tile.m // _LINE // SHARERS
    LINES: gl.constexpr = shared.x.shape[0] // tile.stages
    running: "_Tiles" = ()
    for _ in gl.static_range(OWN):
        zeros = gl.zeros((_LINE, tile.n), gl.float32, sums_layout(tile.n, shared.x.dtype))
        running = running + (hopper.warpgroup_mma_init(zeros),)
    for step in range(extent.steps):
        slot = await_filled(shared.ring, use + step)
        for tap in gl.static_range(extent.lines.taps):
            w = shared.w.index(slot * extent.lines.taps + tap).permute((1, 0))
            updated: "_Tiles" = ()
            for line in gl.static_range(OWN):
                x = shared.x.index(slot * LINES + CONSUMER % SHARERS * OWN + line + tap)
                updated = updated + (hopper.warpgroup_mma(x, w, running[line], is_async=True),)
            running = updated
            if tap == 0:  # The step before is then done, and the tensor cores still have work.
                hopper.warpgroup_mma_wait(OWN, deps=running)
                release(shared.ring, use + step - 1, step > 0)
    if tile.ping_pong:
        mbarrier.arrive(shared.turns.index(1 - CONSUMER))
    sums = hopper.warpgroup_mma_wait(0, deps=running)
    release(shared.ring, use + extent.steps - 1, True)
    return (sums,) if OWN == 1 else sums


@gluon.constexpr_function
def _line_layout(cols: int, run: int) -> gl.DistributedLinearLayout:
    """Of a line's sums, once its columns are in their own order."""
    lanes = [[0, run // 4], [0, run // 2], [1, 0], [2, 0], [4, 0]]
    steps = [[0, 1 << bit] for bit in range(8) if 1 << bit < cols]
    registers = [*(step for step in steps if step not in lanes), [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, cols])


@gluon.constexpr_function
def _epilogue_layout(cols: int, run: int, store_axis: int | None) -> Any:
    """Short stores fill whole sectors only if a warp's threads lie along the contiguous axis."""
    if store_axis is None:
        return _line_layout(cols, run)
    if store_axis == 0:
        return gl.BlockedLayout([1, cols // 4], [32, 1], [1, 4], [0, 1])
    across = min(32, cols)
    return gl.BlockedLayout([across // 2, 1], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _anchor(extent: _Extent, sums: gl.tensor, LAYOUT: gl.constexpr) -> "_Tiles":
    """What the epilogue is given of a line. Without a `store_axis`, nothing leaves its thread."""
    STAYS: gl.constexpr = extent.store_axis is None
    parts = halves(sums) if sums.shape[1] > extent.width else (sums,)
    anchor: "_Tiles" = ()
    for i in gl.static_range(len(parts)):
        pairs = gl.reshape(parts[i], (_LINE, extent.width // extent.run, extent.run // 8, 4, 2))
        part = gl.reshape(gl.permute(pairs, (0, 1, 3, 2, 4)), (_LINE, extent.width))
        anchor = anchor + (gl.convert_layout(part, LAYOUT, assert_trivial=STAYS),)
    return anchor


@gluon.jit
def _store(
    extent: _Extent,
    epilogue: EpilogueArgs,
    sums: gl.tensor,
    corner: "_Tiles",
    left: gl.tensor,
    line: gl.tensor,
    mode: Mode,
) -> None:
    LAYOUT: gl.constexpr = _epilogue_layout(extent.width, extent.run, extent.store_axis)
    cols = widen(left, mode) + gl.arange(0, extent.width, gl.SliceLayout(0, LAYOUT))[None, :]
    inside = gl.arange(0, _LINE, gl.SliceLayout(1, LAYOUT))[:, None]
    rows, exists = rows_of(extent.positions, extent.lines, corner, line, inside, mode)
    operands = load_operands(epilogue.operands, rows, cols, exists, cols < extent.n)
    given = _anchor(extent, sums, LAYOUT) + operands
    store_result(epilogue, given, rows, cols, exists & (cols < extent.n))


@gluon.jit
def _consume(
    extent: _Extent,
    epilogue: EpilogueArgs,
    shared: _Shared,
    tile: Tile,
    mode: Mode,
    CONSUMER: gl.constexpr,
) -> None:
    TAKERS: gl.constexpr = tile.consumers if tile.ping_pong else 1
    OWN: gl.constexpr = tile.m // _LINE * TAKERS // tile.consumers
    FIRST: gl.constexpr = 0 if tile.ping_pong else CONSUMER * OWN
    count = CONSUMER % TAKERS
    first = gl.program_id(0) + CONSUMER % TAKERS * gl.num_programs(0)
    for turn in range(first, _tiles(extent), TAKERS * gl.num_programs(0)):
        corner, left = _place(extent, turn, mode)
        if tile.ping_pong:
            mbarrier.wait(shared.turns.index(CONSUMER), (count + 1) // 2 % 2 ^ 1)
        sums = _sums(extent, shared, count * extent.steps, tile, CONSUMER)
        count += TAKERS
        if extent.rolled:
            for turned in range(OWN):
                _store(extent, epilogue, sums[0], corner, left, FIRST + turned, mode)
                sums = sums[1:] + sums[OWN - 1 :]
        else:
            for line in gl.static_range(OWN):
                _store(extent, epilogue, sums[line], corner, left, FIRST + line, mode)


@gluon.jit
def _specialized_matmul(
    terms: "tuple[_Term, ...]",
    extent: _Extent,
    epilogue: EpilogueArgs,
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    mode: Mode,
) -> None:
    DTYPE: gl.constexpr = terms[0].w[0].dtype
    shared = _Shared(
        new_ring(tile.stages, 1 if tile.ping_pong else tile.consumers),
        barriers(2, 1),
        blocks(tile.stages * (tile.m // _LINE + extent.lines.taps - 1), _LINE, tile.k, DTYPE),
        blocks(tile.stages * extent.lines.taps, tile.n, tile.k, DTYPE),
    )
    prefetch(weights, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])))
    await_inputs(mode)
    REGISTERS: gl.constexpr = consumer_registers(tile.consumers)
    if tile.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (extent, epilogue, shared, tile, mode, gl.constexpr(0))),
                (_consume, (extent, epilogue, shared, tile, mode, gl.constexpr(1))),
                (_produce, (terms, extent, shared, mode)),
            ],
            [4, 1],
            [REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (extent, epilogue, shared, tile, mode, gl.constexpr(0))),
                (_consume, (extent, epilogue, shared, tile, mode, gl.constexpr(1))),
                (_consume, (extent, epilogue, shared, tile, mode, gl.constexpr(2))),
                (_produce, (terms, extent, shared, mode)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, PRODUCER_REGISTERS],
        )


def launch_specialized(
    plan: Plan, terms: Sequence[TmaTerm], result: Result, product: Product, tile: Tile
) -> None:
    """Add up the terms' products."""
    positions, n = terms[0].positions, result.output.shape[-1]
    lines, _ = lines_for(terms[0], tile.m // LINE_ROWS, tile.interleaved)
    width = tile.n // (2 if result.gate else 1)
    vector = VECTOR_BYTES // max(result.output.dtype.itemsize, 2)
    run = max(math.gcd(known_multiple(n), width, 4 * vector), _SHORTEST_RUN.value)
    mapped = tuple(_term(term, lines, tile, result.gate, run) for term in terms)
    row_tiles, steps = math.prod(map(ceil_div, positions, lines.span)), sum(t.steps for t in mapped)
    rolled = tile.m > LINE_ROWS and result.instructions >= _LONG_EPILOGUE and tile.ping_pong
    extent = _Extent(
        *(positions, noting_alignment(n), width, row_tiles, product.band, steps, lines),
        *(run, product.tma.store_axis if product.tma else None, rolled),
    )
    launch(
        plan,
        _specialized_matmul,
        least(row_tiles * ceil_div(n, width), plan.device.multiprocessors),
        mapped,
        extent,
        result.epilogue_args(result.output.ndim - 1),
        prefetch_of(plan, terms[0].w) if product.slides or not tile.ping_pong else (),
        tile,
        backwards=likely_less(product.n, sum(term.channels for term in mapped)),
        num_warps=4,
        maxnreg=launch_registers(tile.consumers),
    )


def _term(term: TmaTerm, lines: Lines, tile: Tile, gate: Gate | None, run: int) -> _Term:
    x, w, windows = term
    strides = tuple(window.stride for window in windows)
    strides = with_item(strides, lines.axis, strides[lines.axis] * lines.pace)
    parts = gate.parts(w, 0) if gate else [w]
    return _Term(
        seams_of(x),
        tuple(box_map(piece, lines.box, strides, tile.k, term.is_tf32) for piece in x),
        tuple(_filters(part, tile.n // len(parts), tile.k, term.is_tf32, run) for part in parts),
        windows,
        sum(piece.shape[-1] for piece in x),
        ceil_div(w.shape[-1], tile.k * lines.taps),
        term.taps > 1,
    )


def _filters(w: Tensor, width: int, depth: int, tf32: bool, run: int) -> TensorMap:
    """Tensor cores give a thread every fourth pair of columns, and TMA can make those neighbours.

    The thread then stores whole vectors, and needs no other thread's sums for that.
    """
    if run == _SHORTEST_RUN.value:
        return TensorMap(w, (width, depth), tf32)
    shape, steps = (w.shape[0] // run, run // 8, 4, 2), (run, 2, run // 4, 1)
    strides = (*(step * w.strides[0] for step in steps), 1)
    shuffled = replace(w, shape=(*shape, w.shape[1]), strides=strides)
    return box_map(shuffled, (width // run, *shape[1:]), [1] * 4, depth, tf32)
