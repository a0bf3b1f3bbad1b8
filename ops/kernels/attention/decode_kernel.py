"""Attention for a few queries, as in a step of a decoder, whose time goes into reading the keys.

The heads that share keys are rows of one matrix. Each warp has its own keys and its own running
softmax, so none waits for another until the end. Many keys are also split among programs, whose
results a second launch merges.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...planning.tensor import Tensor
from ...tile.addressing import Mode, await_inputs, offsets, program_index, release_successor, widen
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.tensor_core import prefetch_lines
from .cache import Updates, append_rows, carry_over, is_apart
from .key_fragments import (
    as_keys,
    as_values,
    from_value_order,
    in_key_order,
    key_places,
    value_places,
)
from .matrices import Matrices, addresses, padded_size
from .running_softmax import (
    Problem,
    Queries,
    Running,
    attend,
    before_any_key,
    load_queries,
    merged,
    weighted_means,
)
from .spans import Span, span_of

_PREFETCHED_KEYS = tl.constexpr(1024)


class Split(NamedTuple):
    parts: int
    """The programs that share a matrix's keys."""
    keys: int
    """Those of one warp in one step."""
    warps: int


class Tile(NamedTuple):
    rows: int
    period: int
    """The rows of one head."""
    fresh: int
    """A power of 2 that has room for the new keys."""


class Partials(NamedTuple):
    """The fields of `Running`, for each row and part."""

    peaks: Tensor
    totals: Tensor
    weighted: Tensor
    seen: Tensor
    room: int
    """A power of 2 that has room for the parts."""


@triton.jit
def _own_keys(p: Problem, span: Span, part: tl.tensor, split: Split) -> tuple[tl.tensor, tl.tensor]:
    first = tl.maximum(tl.minimum(span.past + 1, span.end) - p.window, 0) if p.window > 0 else 0
    STEP: tl.constexpr = split.warps * split.keys
    share = (span.end - first + split.parts * STEP - 1) // (split.parts * STEP) * STEP
    return first + part * share, tl.minimum(first + (part + 1) * share, span.end)


@triton.jit
def _prefetch_keys(
    p: Problem,
    k: Matrices,
    v: Matrices,
    matrix: tl.tensor,
    part: tl.tensor,
    split: Split,
    mode: Mode,
) -> None:
    """A length that is not yet written costs only time."""
    span = span_of(p.history, matrix, True)
    first, last = _own_keys(p, span, part, split)
    last = tl.minimum(
        last, tl.minimum(first + _PREFETCHED_KEYS, span.past if p.history.cached else last)
    )
    for start in tl.range(first, last, 32 * split.warps, num_stages=1):
        keys = widen(tl.minimum(start + tl.arange(0, 32 * split.warps), last - 1), mode)[:, None]
        prefetch_lines(addresses(k, matrix, keys, tl.zeros_like(keys)), p.head_size)
        prefetch_lines(addresses(v, matrix, keys, tl.zeros_like(keys)), p.value_size)


@triton.jit
def _update_part(
    p: Problem, updates: Updates, q: Queries, part: tl.tensor, tile: Tile, split: Split, mode: Mode
) -> None:
    """A program writes the rows of the present that it will read, and its share of the others."""
    first, last = _own_keys(p, q.span, part, split)
    fresh = tl.arange(0, tile.fresh)[:, None]
    at = q.span.past + fresh
    wanted = (at >= first) & (at < last) | (at >= q.span.end) & (part == 0)
    append_rows(updates, p.history, q.matrix, q.span, fresh, wanted)
    if is_apart(updates, p.history):
        ROWS: tl.constexpr = split.warps * split.keys // 2
        oldest = _own_keys(p, q.span, tl.zeros_like(part), split)[0]
        for start in tl.range(0, p.history.keys, ROWS, num_stages=1):
            is_spare = (start < oldest) | (start + ROWS > q.span.end)
            is_dealt = is_spare & (start // ROWS % split.parts == part)
            if is_dealt | (start < last) & (start + ROWS > first):
                rows = widen(start + tl.arange(0, ROWS), mode)[:, None]
                carry_over(updates, p.history, q.matrix, q.span, rows)
    tl.debug_barrier()


@triton.jit
def _row_at(x: Matrices, matrix: tl.tensor, row: tl.tensor, mode: Mode) -> tl.tensor:
    return x.pointer + offsets(matrix, x.batch) + offsets(widen(row, mode), x.rows)


@triton.jit
def _load_flat(
    x: Matrices,
    corner: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    mode: Mode,
) -> tl.tensor:
    at = offsets(widen(rows, mode), x.rows) + offsets(widen(cols, mode), x.cols)
    return tl.load(corner + at, (rows < count) & (cols < WIDTH), 0, volatile=True)


@triton.jit
def _attend_part(p: "Any", q: Queries, part: tl.tensor, split: Split, mode: Mode) -> "Running":
    """`p` is a `Problem` whose keys and values are `Matrices`."""
    first, last = _own_keys(p, q.span, part, split)
    own = tl.arange(0, split.warps)[:, None, None] * split.keys
    running = before_any_key(p, q.span, own + q.rows)
    tile = in_key_order(q.tile)[None, :, :]
    tile = tl.broadcast_to(tile, split.warps, q.tile.shape[0], q.tile.shape[1])
    copies = Queries(tile, q.matrix, q.span, q.rows, q.horizon)
    K_TYPE: tl.constexpr = p.k.pointer.dtype.element_ty
    V_TYPE: tl.constexpr = p.v.pointer.dtype.element_ty
    k_rows, k_cols = key_places(split.warps, split.keys, padded_size(p.head_size), K_TYPE)
    v_rows, v_cols = value_places(split.warps, split.keys, padded_size(p.value_size), V_TYPE)
    k_corner = _row_at(p.k, q.matrix, first, mode)
    v_corner = _row_at(p.v, q.matrix, first, mode)
    STEP: tl.constexpr = split.warps * split.keys
    for start in tl.range(first, last, STEP, num_stages=1):
        # These keep their order. Or ptxas would ask for the values only once it had the scores.
        v = _load_flat(p.v, v_corner, v_rows, v_cols, last - start, p.value_size, mode)
        k = _load_flat(p.k, k_corner, k_rows, k_cols, last - start, p.head_size, mode)
        k_corner += offsets(widen(tl.full((), STEP, tl.int32), mode), p.k.rows)
        v_corner += offsets(widen(tl.full((), STEP, tl.int32), mode), p.v.rows)
        keys = widen(start + own + tl.arange(0, split.keys)[None, None, :], mode)
        k_tile, v_tile = as_keys(k, split.warps, split.keys), as_values(v, split.warps, split.keys)
        running = attend(p, running, copies, k_tile, v_tile, keys, keys < last, True)
    peak, total, weighted, seen = merged(p, running, True)
    return peak, total, from_value_order(weighted, V_TYPE), seen


@triton.jit
def _finish(
    p: Problem,
    running: "Running",
    epilogue: EpilogueArgs,
    matrix: tl.tensor,
    span: Span,
    rows: tl.tensor,
    mode: Mode,
) -> None:
    output = weighted_means(p, running, matrix, span, rows < p.queries, mode)
    cols = tl.arange(0, padded_size(p.value_size))[None, :]
    finish(epilogue, output, matrix * p.queries + rows, cols, rows < p.queries, cols < p.value_size)


@triton.jit
def decode_kernel(
    p: Problem,
    updates: "tuple[Updates, ...]",
    ending: "Any",
    tile: Tile,
    split: Split,
    mode: Mode,
) -> None:
    """`ending` is the `EpilogueArgs`, or with several parts the `Partials`."""
    release_successor(mode)
    program, row_tiles = program_index(mode), (p.queries + tile.rows - 1) // tile.rows
    matrix, part = program // (split.parts * row_tiles), program % split.parts
    rows = program // split.parts % row_tiles * tile.rows + tl.arange(0, tile.rows)[:, None]
    if mode.overlap and len(updates) > 0:
        _prefetch_keys(p, updates[0].k.past, updates[0].v.past, matrix, part, split, mode)
    elif mode.overlap:
        _prefetch_keys(p, p.k, p.v, matrix, part, split, mode)

    await_inputs(mode)
    q = load_queries(p, matrix, span_of(p.history, matrix), rows, rows % tile.period * p.pace)
    if len(updates) > 0:
        _update_part(p, updates[0], q, part, tile, split, mode)
    running = _attend_part(p, q, part, split, mode)
    if split.parts == 1:
        _finish(p, running, ending, matrix, q.span, rows, mode)
    else:
        at, exists = (matrix * p.queries + rows) * split.parts + part, rows < p.queries
        cols = tl.arange(0, padded_size(p.value_size))[None, :]
        tl.store(ending.peaks + at, running[0], exists)
        tl.store(ending.totals + at, running[1], exists)
        tl.store(ending.weighted + at * padded_size(p.value_size) + cols, running[2], exists)
        tl.store(ending.seen + at, running[3], exists)


@triton.jit
def merge_kernel(
    p: Problem, partials: Partials, epilogue: EpilogueArgs, split: Split, mode: Mode
) -> None:
    release_successor(mode)
    row = program_index(mode)
    parts = tl.arange(0, partials.room)[:, None, None]
    at, exists = row * split.parts + parts, parts < split.parts
    cols = tl.arange(0, padded_size(p.value_size))[None, None, :]
    await_inputs(mode)
    running = (
        tl.load(partials.peaks + at, exists, float("-inf")),
        tl.load(partials.totals + at, exists, 0.0),
        tl.load(partials.weighted + at * padded_size(p.value_size) + cols, exists, 0.0),
        tl.load(partials.seen + at, exists, 0.0),
    )
    matrix, rows = row // p.queries, row % p.queries + tl.zeros((1, 1), tl.int32)
    _finish(p, merged(p, running, False), epilogue, matrix, span_of(p.history, matrix), rows, mode)
