"""Bounds on keys and values, without which attention may not skip a key that is masked.

A large product can outweigh its mask, and a value that is not finite spoils even a weight of 0.
"""

from __future__ import annotations

import numpy as np
import triton
import triton.language as tl

from ...maps.mapped import Lookup
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, round_up, rounded
from ...tile.addressing import Mode, await_inputs, launch, program_index, widen
from .batch import Batch
from .matrices import Matrices, addresses, load_elements, load_rows, padded_size
from .running_softmax import Problem

_MOST_PARTS = tl.constexpr(32)
_PART_KEYS = 128
_SLACK = tl.constexpr(1.01)
"""Covers the rounding of a product, in TF32 too."""

Bounds = tuple[tl.tensor, tl.tensor]
"""The largest magnitude in some keys, and in their values. A NaN counts as infinite."""


@triton.constexpr_function
def _rows_at_once(width: int, bits: int, warps: int) -> int:
    """As many as give each thread 64 bytes."""
    return warps * 32 * 512 // bits // width


@triton.jit
def nan_as_infinity(x: tl.tensor) -> tl.tensor:
    """For a maximum, which would pass over a NaN."""
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _largest_magnitude(
    source: "Matrices | Lookup",
    matrix: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
    mode: Mode,
) -> tl.tensor:
    """In these rows. Several loads are in flight at once, since little else hides their latency."""
    corner = tl.zeros((1, 1), tl.int32)
    stored: tl.constexpr = addresses(source, matrix, corner, corner).dtype.element_ty
    ROWS: tl.constexpr = _rows_at_once(padded_size(WIDTH), stored.primitive_bitwidth, WARPS)
    most = tl.zeros((ROWS, padded_size(WIDTH)), tl.float16 if stored == tl.float16 else tl.float32)
    for start in tl.range(first, last, 2 * ROWS, num_stages=1):
        for part in tl.static_range(2):
            rows = widen(start + part * ROWS + tl.arange(0, ROWS), mode)[:, None]
            tile = load_rows(source, matrix, rows, rows < last, WIDTH).to(most.dtype)
            most = tl.maximum(most, tl.abs(tile), propagate_nan=tl.PropagateNan.ALL)
    return 255.0 if stored.is_int() else tl.max(nan_as_infinity(most.to(tl.float32)))


@triton.jit
def bounds_of(
    p: Problem,
    matrix: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WARPS: tl.constexpr,
    mode: Mode,
) -> "Bounds":
    """Of these keys or, if there was a survey, of all."""
    if len(p.survey) > 0:
        parts, sides = tl.arange(0, _MOST_PARTS)[:, None], tl.arange(0, 2)[None, :]
        found = load_elements(p.survey[0], matrix, parts, sides, parts < p.parts, sides < 2)
        of_keys, of_values = tl.split(tl.max(found, 0))
    else:
        of_keys = _largest_magnitude(p.k, matrix, first, last, p.head_size, WARPS, mode)
        of_values = _largest_magnitude(p.v, matrix, first, last, p.value_size, WARPS, mode)
    return of_keys, of_values


@triton.jit
def reach_of(queries: tl.tensor, bounds: "Bounds") -> tl.tensor:
    """For each, a bound on its products with the keys."""
    return tl.sum(tl.abs(queries.to(tl.float32)), 1, keep_dims=True) * bounds[0] * _SLACK


@triton.jit
def _hides_keys(p: Problem, matrix: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = 512
    shortest, sides = p.history.keys + tl.zeros((), tl.int32), tl.arange(0, 2)[None, :]
    for start in range(0, p.queries, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        ranges = load_elements(p.ranges[0], matrix, rows, sides, rows < p.queries, sides < 2)
        least = tl.min(tl.where(rows < p.queries, ranges, p.history.keys))
        shortest = tl.minimum(shortest, least.to(tl.int32))
    return shortest < p.history.keys


@triton.jit
def _survey(p: Problem, found: Matrices, share: tl.tensor, mode: Mode) -> None:
    matrix, part = program_index(mode) // p.parts, program_index(mode) % p.parts
    first, last = part * share, tl.minimum((part + 1) * share, p.history.keys)
    await_inputs(mode)
    if len(p.ranges) > 0:  # Only a program that could skip keys asks for the result.
        last = tl.where(_hides_keys(p, matrix), last, first)
    of_keys, of_values = bounds_of(p, matrix, first, last, 4, mode)
    sides = tl.arange(0, 2)[None, :]
    at = addresses(found, matrix, part + tl.zeros((1, 1), tl.int32), sides)
    tl.store(at, tl.where(sides == 0, of_keys, of_values))


def surveyed(plan: Plan, batch: Batch, p: Problem) -> Problem:
    """With a launch that finds the bounds once, where each block of queries would have to."""
    parts = min(_MOST_PARTS.value, ceil_div(rounded(batch.keys), _PART_KEYS))
    found = plan.scratch((batch.matrices, parts, 2), np.float32)
    p, share = p._replace(parts=parts), round_up(ceil_div(batch.keys, parts), _PART_KEYS)
    launch(plan, _survey, batch.matrices * parts, p, Matrices.of(found), share, num_warps=4)
    return p._replace(survey=(Matrices.of(found),))
