"""What attention's kernels share: a running softmax over blocks of keys, which stores no score.

A tile's last two axes are its rows and its columns. There may be one before them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import Lookup
from ...spec.code import Code
from ...tile.addressing import Mode, widen
from ...tile.primitives import evaluate, length_of
from ...tile.tensor_core import Arithmetic, float_dot, sum_in_threads
from .matrices import (
    Matrices,
    addresses,
    compute_rows,
    load_elements,
    load_factor,
    load_rows,
    padded_size,
)
from .spans import History, Span

Running = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]
"""For each query: its highest score so far, the sum of its weights, their sum of values, and 1 if
it has seen a visible key."""

FEW_KEYS = tl.constexpr(16)
"""The keys in a step of a rare path, which must not add to the kernel's registers."""
WEIGHTLESS = tl.constexpr(128.0)
"""A score this far below another has a weight of exactly 0 in fp32."""
LOG2_E = tl.constexpr(1.4426950408889634)
_COARSE = tl.constexpr(2.0**27)
"""From here on floats are 16 apart. Below it, a rounded exponent still gives a weight in fp16."""


class Formula(NamedTuple):
    code: Code
    operands: tuple[Matrices | Lookup, ...]


class Problem(NamedTuple):
    q: Matrices | Lookup
    k: Matrices | Lookup
    v: Matrices | Lookup
    """The `Lookup` of a factor gives its addresses, unless the kernel computes that factor."""
    zeros: tuple[int, ...]
    """For each factor, the byte that stands for 0, if it is made of bytes."""
    scores: Formula
    future: Formula
    """The scores of the keys after a query, or -inf if it has no code. It is monotone."""
    visible: Formula
    """Without code, every key is."""
    weights: Formula
    queries: int
    """The rows of a matrix, which may be those of several heads."""
    history: History
    scale: float
    """Of the products, if `scores` has no code."""
    head_size: int
    value_size: int
    causal: bool
    window: int
    pace: int
    """How far each row's query is from the one before: 1, or 0 if a mask repeats a single one."""
    weighs_future: bool
    """A key after a query may still matter: by its score, or by a value that is not finite."""
    future_reads_keys: bool
    zero_nan_rows: bool
    zero_masked_rows: bool
    arithmetic: Arithmetic
    weighing: Arithmetic
    """For the second product, since the values may have a type of their own."""
    computes_q: bool
    ranges: tuple[Matrices | Lookup, ...] = ()
    """What `mask_ranges` gives, if anything."""
    survey: tuple[Matrices, ...] = ()
    parts: int = 0
    """If the keys were surveyed, the bounds of so many parts of each matrix."""
    edge: int = 0
    """The size of the blocks of keys that need a mask, or 0 if none does."""


class Queries(NamedTuple):
    tile: tl.tensor
    matrix: tl.tensor
    span: Span
    rows: tl.tensor
    horizon: tl.tensor
    """For each, the last key that is not in its future."""


@triton.constexpr_function
def _power_of_2_above(number: float) -> float:
    return 2.0 ** math.frexp(number)[1]


@triton.jit
def any_of(truths: tl.tensor) -> tl.tensor:
    return tl.max(truths.to(tl.int32)) > 0


@triton.jit
def load_queries(
    p: Problem, matrix: tl.tensor, span: Span, rows: tl.tensor, positions: tl.tensor
) -> Queries:
    """A position counts from the first of the queries' own keys."""
    if p.computes_q:
        tile = compute_rows(p.q, matrix, rows, rows < p.queries, p.head_size)
        tile = tile.to(addresses(p.k, matrix, rows, rows).dtype.element_ty)
    else:
        tile = load_factor(p.q, p.zeros[0], matrix, rows, rows < p.queries, p.head_size)
    horizon = positions + span.past
    if p.window > 0:  # A query of padding sees what the last real one sees.
        horizon = tl.minimum(horizon, span.end - 1)
    return Queries(tile, matrix, span, rows, horizon)


@triton.jit
def formula_at(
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
        given = given + (load_elements(formula.operands[i], matrix, rows, keys, row_mask, exists),)
    return evaluate(formula.code, given)


@triton.jit
def scores_by(
    formula: Formula,
    p: Problem,
    products: tl.tensor,
    q: Queries,
    keys: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    return formula_at(formula, products, q.matrix, q.rows, keys, q.rows < p.queries, exists)


@triton.jit
def before_any_key(p: Problem, span: Span, rows: tl.tensor) -> "Running":
    zeros = tl.zeros(rows.shape, tl.float32)
    weighted = zeros + tl.zeros((1, padded_size(p.value_size)), tl.float32)
    return zeros - float("inf"), zeros, tl.where(span.fits, weighted, float("nan")), zeros


@triton.jit
def attend(
    p: Problem,
    running: "Running",
    q: Queries,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    exists: tl.tensor,
    EDGE: tl.constexpr,
) -> "Running":
    """Take in a block of keys. At an `EDGE`, some do not exist, or their query cannot see them."""
    peak, total, weighted, seen = running
    transposed = tl.trans(k) if len(k.shape) == 2 else tl.permute(k, (0, 2, 1))
    products = float_dot(q.tile, transposed, None, p.arithmetic)
    scores = scores_by(p.scores, p, products, q, keys, exists)
    counts = exists
    if EDGE and p.causal:
        counts = counts & (keys <= q.horizon)
    if EDGE and p.window > 0:
        counts = counts & (keys > q.horizon - p.window)
    has_future: tl.constexpr = EDGE and length_of(p.future.code) > 0
    if has_future:
        future = scores_by(p.future, p, products, q, keys, exists)
        scores = tl.where(keys <= q.horizon, scores * p.scale, future)
        scores = tl.where(exists, scores, float("-inf"))
    elif EDGE:
        scores = tl.where(counts, scores, float("-inf"))
    if length_of(p.visible.code) > 0:
        visible = scores_by(p.visible, p, products, q, keys, exists)
        seen = tl.maximum(seen, tl.max(tl.where(counts, visible, 0.0), -1, keep_dims=True))

    rate: tl.constexpr = LOG2_E if has_future else p.scale * LOG2_E
    new_peak = tl.maximum(peak, tl.max(scores, -1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    if has_future or length_of(p.scores.code) > 0:
        weights = tl.exp2((scores - shift) * rate)  # Scaled first, the lowest float would overflow.
    else:
        # One multiply-add, whose result is off by the rounding of `shift * rate`. A power of 2 has
        # none, and serves as well where neighbouring floats are too far apart to share a weight.
        factor = tl.where(tl.abs(shift) < _COARSE / rate, rate, _power_of_2_above(rate))
        weights = tl.exp2(scores * factor - shift * factor)
    decay = tl.exp2((peak - shift) * rate)
    total = total * decay + tl.sum(weights, -1, keep_dims=True)
    return new_peak, total, float_dot(weights, v, weighted * decay, p.weighing), seen


@triton.jit
def merged(p: Problem, parts: "Running", BY_WARP: tl.constexpr) -> "Running":
    """Along the first axis, whose parts have seen different keys."""
    peaks, totals, weighted, seen = parts
    peak = tl.max(peaks, 0)
    decay = tl.exp2((peaks - tl.where(peak == float("-inf"), 0.0, peak)) * (p.scale * LOG2_E))
    sums = sum_in_threads(weighted * decay) if BY_WARP else tl.sum(weighted * decay, 0)
    return peak, tl.sum(totals * decay, 0), sums, tl.max(seen, 0)


@triton.jit
def weighted_means(
    p: Problem, running: "Running", matrix: tl.tensor, span: Span, row_mask: tl.tensor, mode: Mode
) -> tl.tensor:
    """A model zeroes a row's weights, so a NaN among the values still shows."""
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
        if any_of(is_lost):
            zeros = tl.zeros((1, padded_size(p.value_size)), tl.float32)
            for start in tl.range(0, span.end, FEW_KEYS, num_stages=1):
                keys = widen(start + tl.arange(0, FEW_KEYS), mode)[:, None]
                v = load_rows(p.v, matrix, keys, keys < span.end, p.value_size)
                zeros += tl.sum(0.0 * v.to(tl.float32), 0, keep_dims=True)
            output = tl.where(is_lost, zeros, output)
    return output
