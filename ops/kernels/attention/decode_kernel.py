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
from ...tile.addressing import Mode, await_inputs, program_index, release_successor, widen
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.tensor_core import prefetch_lines
from .cache import Updates, append_rows, carry_over
from .matrices import addresses, padded_size
from .running_softmax import (
    Problem,
    Queries,
    Running,
    attend,
    before_any_key,
    load_keys,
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
    stages: int


class Tile(NamedTuple):
    matrices: int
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
    p: Problem, matrix: tl.tensor, part: tl.tensor, split: Split, mode: Mode
) -> None:
    """A length that is not yet written costs only time."""
    span = span_of(p.history, matrix)
    first, last = _own_keys(p, span, part, split)
    last = tl.minimum(
        tl.minimum(last, first + _PREFETCHED_KEYS), span.past if p.history.cached else last
    )
    for start in tl.range(first, last, 32 * split.warps, num_stages=1):
        keys = widen(tl.minimum(start + tl.arange(0, 32 * split.warps), last - 1), mode)[:, None]
        prefetch_lines(addresses(p.k, matrix, keys, tl.zeros_like(keys)), p.head_size)
        prefetch_lines(addresses(p.v, matrix, keys, tl.zeros_like(keys)), p.value_size)


@triton.jit
def _attend_part(
    p: Problem, q: Queries, first: tl.tensor, last: tl.tensor, split: Split, mode: Mode
) -> "Running":
    own = tl.arange(0, split.warps)[:, None, None] * split.keys
    running = before_any_key(p, q.span, own + q.rows)
    tile = tl.broadcast_to(q.tile[None, :, :], split.warps, q.tile.shape[0], q.tile.shape[1])
    copies = Queries(tile, q.matrix, q.span, q.rows, q.horizon)
    for start in range(first, last, split.warps * split.keys):
        keys = widen(start + own + tl.arange(0, split.keys)[None, :, None], mode)
        k, v = load_keys(p, q.matrix, q.span, keys, keys < last)
        keys = widen(start + own + tl.arange(0, split.keys)[None, None, :], mode)
        running = attend(p, running, copies, k, v, keys, keys < last, True)
    return merged(p, running)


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
    if matrix < tile.matrices:
        if mode.overlap:
            _prefetch_keys(p, matrix, part, split, mode)
        await_inputs(mode)
        span = span_of(p.history, matrix)
        q = load_queries(p, matrix, span, rows, rows % tile.period * p.pace)
        first, last = _own_keys(p, span, part, split)
        if len(updates) > 0:
            # A program writes the new rows that it will read, and the first any that none will.
            fresh = tl.arange(0, tile.fresh)[:, None]
            is_own = (span.past + fresh >= first) & (span.past + fresh < last)
            is_unread = (span.past + fresh >= span.end) & (part == 0)
            append_rows(updates[0], p.history, matrix, span, fresh, is_own | is_unread)
            tl.debug_barrier()
        running = _attend_part(p, q, first, last, split, mode)
        if split.parts == 1:
            _finish(p, running, ending, matrix, span, rows, mode)
        else:
            at, exists = (matrix * p.queries + rows) * split.parts + part, rows < p.queries
            cols = tl.arange(0, padded_size(p.value_size))[None, :]
            tl.store(ending.peaks + at, running[0], exists)
            tl.store(ending.totals + at, running[1], exists)
            tl.store(ending.weighted + at * padded_size(p.value_size) + cols, running[2], exists)
            tl.store(ending.seen + at, running[3], exists)
    elif len(updates) > 0:
        carry_over(updates[0], p.history, program - tile.matrices * split.parts * row_tiles, mode)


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
    _finish(p, merged(p, running), epilogue, matrix, span_of(p.history, matrix), rows, mode)
