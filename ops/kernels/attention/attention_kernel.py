"""Attention in one pass: a running softmax over blocks of keys, so no score reaches memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import Lookup
from ...planning.tensor import Tensor
from ...spec.code import Code
from ...tile.addressing import (
    Axes,
    Mode,
    Operand,
    await_inputs,
    is_lookup,
    load_tile,
    look_up,
    offsets,
    program_index,
    release_successor,
    tile_at,
    widen,
)
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.primitives import evaluate, length_of
from ...tile.tensor_core import Arithmetic, float_dot

_Running = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]
"""For each query: its highest score so far, the sum of its weights, their sum of values, and 1 if
it has seen a visible key."""

_LOG2_E = tl.constexpr(1.4426950408889634)
_WEIGHTLESS = tl.constexpr(128.0)
"""A score this far below another has a weight of exactly 0 in fp32."""
_FEW = tl.constexpr(16)
"""The keys in a step of a rare path, which must not add to the kernel's registers."""
_BAND = tl.constexpr(16)
"""Under a causal mask the last rows have the most work. Those of this many matrices start first,
which gives each multiprocessor its share of long and short programs."""
_COARSE = tl.constexpr(2.0**27)
"""From here on floats are 16 apart. Below it, a rounded exponent still gives a weight in fp16."""
_SLACK = tl.constexpr(1.01)
"""Covers the rounding of a product, in TF32 too."""


class Matrices(NamedTuple):
    pointer: Tensor
    batch: Axes
    rows: Axes
    cols: Axes


class Formula(NamedTuple):
    code: Code
    operands: tuple[Matrices | Lookup, ...]


class Problem(NamedTuple):
    q: Matrices | Lookup
    k: Matrices | Lookup
    v: Matrices | Lookup
    """The `Lookup` of a factor gives its addresses."""
    scores: Formula
    future: Formula
    """The scores of the keys after a query, or -inf if it has no code. It is monotone."""
    visible: Formula
    """Without code, every key is."""
    queries: int
    keys: int
    edge: int
    """The size of the blocks of keys that need a mask, or 0 if none does."""
    scale: float
    """Of the products, if `scores` has no code."""
    head_size: int
    value_size: int
    causal: bool
    pace: int
    """How far each row's query is from the one before: 1, or 0 if a mask repeats a single one."""
    future_reads_keys: bool
    zero_nan_rows: bool
    zero_masked_rows: bool
    arithmetic: Arithmetic
    weighing: Arithmetic
    """For the second product, since the values may have a type of their own."""


class Block(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """A size that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())


_padded = triton.constexpr_function(padded)


@triton.constexpr_function
def _power_of_2_above(number: float) -> float:
    return 2.0 ** math.frexp(number)[1]


@triton.constexpr_function
def _rows_at_once(width: int, bits: int, warps: int) -> int:
    """As many as give each thread 64 bytes."""
    return warps * 32 * 512 // bits // width


@triton.jit
def _load_scores(
    source: "Any",
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tl.tensor:
    """As `load_tile`, from one of some `Matrices`, or through a `Lookup`."""
    if is_lookup(len(source)):
        values = look_up(source, (rows, cols, row_mask, col_mask, matrix))
        tile = values[len(values) - 1]
    else:
        one = Operand(source.pointer + offsets(matrix, source.batch), source.rows, source.cols)
        tile = load_tile(one, rows, cols, row_mask, col_mask)
    return tile


@triton.jit
def _addresses(source: "Any", matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    if is_lookup(len(source)):
        everywhere = tl.full((1, 1), True, tl.int1)
        values = look_up(source, (rows, cols, everywhere, everywhere, matrix))
        pointers = values[len(values) - 2] + tl.zeros_like(rows + cols)
    else:
        at = offsets(matrix, source.batch) + offsets(rows, source.rows) + offsets(cols, source.cols)
        pointers = source.pointer + at
    return pointers


@triton.jit
def _load_rows(
    source: "Matrices | Lookup",
    matrix: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whole rows, with zeros up to a size that tensor cores take."""
    cols = tl.arange(0, _padded(WIDTH))[None, :]
    return tl.load(_addresses(source, matrix, rows, cols), exists & (cols < WIDTH), other=0)


@triton.jit
def _apply(
    formula: Formula,
    products: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    row_mask: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    given: "tuple[tl.tensor, ...]" = (products,)
    for i in tl.static_range(len(formula.operands)):
        tile = _load_scores(
            formula.operands[i], matrix, rows, keys[None, :], row_mask, exists[None, :]
        )
        given = given + (tile,)
    return evaluate(formula.code, given)


@triton.jit
def _attend(
    p: Problem,
    running: "_Running",
    q: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    EDGE: tl.constexpr,
) -> "_Running":
    """Take in a block of keys. At an `EDGE`, some lie past the last or after their query."""
    peak, total, weighted, seen = running
    exists = keys < p.keys if EDGE else tl.full(keys.shape, True, tl.int1)
    k = _load_rows(p.k, matrix, keys[:, None], exists[:, None], p.head_size)
    v = _load_rows(p.v, matrix, keys[:, None], exists[:, None], p.value_size)
    products = float_dot(q, tl.trans(k), None, p.arithmetic)
    scores = _apply(p.scores, products, matrix, rows, keys, rows < p.queries, exists)
    counts = exists[None, :]
    if EDGE and p.causal:
        counts = counts & (keys[None, :] <= rows * p.pace)
    has_future: tl.constexpr = EDGE and length_of(p.future.code) > 0
    if has_future:
        future = _apply(p.future, products, matrix, rows, keys, rows < p.queries, exists)
        scores = tl.where(keys[None, :] <= rows * p.pace, scores * p.scale, future)
        scores = tl.where(exists[None, :], scores, float("-inf"))
    elif EDGE:
        scores = tl.where(counts, scores, float("-inf"))
    if length_of(p.visible.code) > 0:
        visible = _apply(p.visible, products, matrix, rows, keys, rows < p.queries, exists)
        seen = tl.maximum(seen, tl.max(tl.where(counts, visible, 0.0), 1, keep_dims=True))

    rate: tl.constexpr = _LOG2_E if has_future else p.scale * _LOG2_E
    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    if has_future or length_of(p.scores.code) > 0:
        weights = tl.exp2((scores - shift) * rate)  # Scaled first, the lowest float would overflow.
    else:
        # One multiply-add, whose result is off by the rounding of `shift * rate`. A power of 2 has
        # none, and serves as well where neighbouring floats are too far apart to share a weight.
        factor = tl.where(tl.abs(shift) < _COARSE / rate, rate, _power_of_2_above(rate))
        weights = tl.exp2(scores * factor - shift * factor)
    decay = tl.exp2((peak - shift) * rate)
    total = total * decay + tl.sum(weights, 1, keep_dims=True)
    return new_peak, total, float_dot(weights, v, weighted * decay, p.weighing), seen


@triton.jit
def _attend_edge(
    p: Problem,
    running: "_Running",
    q: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    STEP: tl.constexpr,
    mode: Mode,
) -> "_Running":
    for start in tl.range(first, last, STEP, num_stages=1):
        keys = widen(start + tl.arange(0, STEP), mode)
        running = _attend(p, running, q, matrix, rows, keys, True)
    return running


@triton.jit
def _nan_as_infinity(x: tl.tensor) -> tl.tensor:
    """For a maximum, which would pass over a NaN."""
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _largest_magnitude(
    source: "Matrices | Lookup",
    matrix: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    WIDTH: tl.constexpr,
    block: Block,
    mode: Mode,
) -> tl.tensor:
    """In these rows. Several loads are in flight at once, since little else hides their latency."""
    corner = tl.zeros((1, 1), tl.int32)
    stored: tl.constexpr = _addresses(source, matrix, corner, corner).dtype.element_ty
    ROWS: tl.constexpr = _rows_at_once(_padded(WIDTH), stored.primitive_bitwidth, block.warps)
    most = tl.zeros((ROWS, _padded(WIDTH)), tl.float16 if stored == tl.float16 else tl.float32)
    for start in tl.range(first, last, 2 * ROWS, num_stages=1):
        for part in tl.static_range(2):
            rows = widen(start + part * ROWS + tl.arange(0, ROWS), mode)[:, None]
            tile = _load_rows(source, matrix, rows, rows < last, WIDTH).to(most.dtype)
            most = tl.maximum(most, tl.abs(tile), propagate_nan=tl.PropagateNan.ALL)
    return tl.max(_nan_as_infinity(most.to(tl.float32)))


@triton.jit
def _ceiling(
    p: Problem,
    q: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    block: Block,
    mode: Mode,
) -> tl.tensor:
    """For each query, a bound on its scores for the keys from `first` on, which are all future.

    It is infinite if one of their values is not finite, since that spoils even a weight of 0.
    """
    ceiling = tl.full(rows.shape, float("-inf"), tl.float32)
    if length_of(p.future.code) > 0:
        reach = tl.zeros(rows.shape, tl.float32)
        if p.future_reads_keys:
            largest = _largest_magnitude(p.k, matrix, first, p.keys, p.head_size, block, mode)
            reach = tl.sum(tl.abs(q.to(tl.float32)), 1, keep_dims=True) * largest * _SLACK
        # Without operands one key stands for all.
        WIDTH: tl.constexpr = p.edge if len(p.future.operands) > 0 else 1
        for start in tl.range(first, p.keys if WIDTH > 1 else first + 1, WIDTH, num_stages=1):
            keys = widen(start + tl.arange(0, WIDTH), mode)
            exists = keys < p.keys
            for sign in tl.static_range(-1, 2, 2):
                end = _apply(p.future, sign * reach, matrix, rows, keys, rows < p.queries, exists)
                end = tl.where(exists[None, :], _nan_as_infinity(end), float("-inf"))
                ceiling = tl.maximum(ceiling, tl.max(end, 1, keep_dims=True))
    largest = _largest_magnitude(p.v, matrix, first, p.keys, p.value_size, block, mode)
    return tl.where(largest < float("inf"), ceiling, float("inf"))


@triton.jit
def _any(truths: tl.tensor) -> tl.tensor:
    return tl.max(truths.to(tl.int32)) > 0


@triton.jit
def _with_rows_zeroed(
    p: Problem, running: "_Running", matrix: tl.tensor, row_mask: tl.tensor, mode: Mode
) -> tl.tensor:
    """The weighted means. A model zeroes a row's weights, so a NaN among the values still shows."""
    _, total, weighted, seen = running
    is_zeroed = tl.zeros(total.shape, tl.int1)
    if p.zero_nan_rows or p.zero_masked_rows:
        is_zeroed = total == 0
    if length_of(p.visible.code) > 0:
        is_zeroed = is_zeroed | (seen == 0)
    output = weighted * tl.where(is_zeroed, 0.0, 1.0 / total)
    if p.zero_nan_rows or length_of(p.visible.code) > 0:
        # Weights that were NaN have left no trace of the values, so those are read again.
        is_lost = row_mask & (total != total)
        if not p.zero_nan_rows:
            is_lost = is_lost & (seen == 0)
        if _any(is_lost):
            zeros = tl.zeros((1, _padded(p.value_size)), tl.float32)
            for start in tl.range(0, p.keys, _FEW, num_stages=1):
                keys = widen(start + tl.arange(0, _FEW), mode)[:, None]
                v = _load_rows(p.v, matrix, keys, keys < p.keys, p.value_size)
                zeros += tl.sum(0.0 * v.to(tl.float32), 0, keep_dims=True)
            output = tl.where(is_lost, zeros, output)
    return output


@triton.jit
def attention_kernel(p: Problem, epilogue: EpilogueArgs, block: Block, mode: Mode) -> None:
    program = program_index(mode)
    row_tiles = (p.queries + block.queries - 1) // block.queries
    if p.causal:
        matrix, turn = tile_at(program, tl.num_programs(0) // row_tiles, row_tiles, _BAND)
        # Or else the loops compute their addresses anew.
        tl.assume((matrix >= 0) & (turn >= 0) & (turn < row_tiles))
    else:
        matrix, turn = program // row_tiles, program % row_tiles
    first = (row_tiles - 1 - turn) * block.queries
    rows = first + tl.arange(0, block.queries)[:, None]
    row_mask = rows < p.queries
    running = (
        tl.full((block.queries, 1), float("-inf"), tl.float32),
        tl.zeros((block.queries, 1), tl.float32),
        tl.zeros((block.queries, _padded(p.value_size)), tl.float32),
        tl.zeros((block.queries, 1), tl.float32),
    )

    await_inputs(mode)
    q = _load_rows(p.q, matrix, rows, row_mask, p.head_size)
    whole = (tl.minimum(p.keys, first * p.pace) if p.causal else p.keys) // block.keys * block.keys
    if p.causal:
        near = (tl.minimum(p.keys, first + block.queries) + p.edge - 1) // p.edge * p.edge
        ceiling = tl.full(rows.shape, float("-inf"), tl.float32)
        if near < p.keys:
            ceiling = _ceiling(p, q, matrix, rows, near, block, mode)
    for start in range(0, whole, block.keys):
        keys = widen(start + tl.arange(0, block.keys), mode)
        running = _attend(p, running, q, matrix, rows, keys, False)
    if p.causal:
        if length_of(p.future.code) > 0:  # Its scores are scaled, so from here on all are.
            running = (running[0] * p.scale, running[1], running[2], running[3])
        running = _attend_edge(p, running, q, matrix, rows, whole, near, p.edge, mode)
        # The keys that remain are skipped only if all their weights would be 0.
        last = near
        if near < p.keys:
            has_weight = (ceiling - running[0] >= -_WEIGHTLESS) | (ceiling == float("inf"))
            last = tl.where(_any(row_mask & has_weight), p.keys, near)
        running = _attend_edge(p, running, q, matrix, rows, near, last, _FEW, mode)
    elif p.edge > 0:
        running = _attend_edge(p, running, q, matrix, rows, whole, p.keys, p.edge, mode)
    release_successor(mode)

    output = _with_rows_zeroed(p, running, matrix, row_mask, mode)
    cols = tl.arange(0, _padded(p.value_size))[None, :]
    finish(epilogue, output, matrix * p.queries + rows, cols, row_mask, cols < p.value_size)
