"""Attention whose weights go through a program, and so must be normalised before they are used.

A few keys' scores stay in registers until their sum is known. Those of more are computed twice.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...tile.addressing import Mode, await_inputs, program_index, release_successor, widen
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.tensor_core import float_dot
from .attention_kernel import Block
from .matrices import load_factor, padded_size
from .running_softmax import LOG2_E, Problem, Queries, load_queries, scores_by
from .spans import span_of


@triton.jit
def _keys_from(
    p: Problem, start: tl.tensor, COUNT: tl.constexpr, EDGE: tl.constexpr, mode: Mode
) -> tuple[tl.tensor, tl.tensor]:
    """With whether each exists."""
    keys = widen(start + tl.arange(0, COUNT), mode)
    return keys, keys < p.history.keys if EDGE else tl.full(keys.shape, True, tl.int1)


@triton.jit
def _values(p: Problem, q: Queries, keys: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return load_factor(p.v, p.zeros[2], q.matrix, keys[:, None], exists[:, None], p.value_size)


@triton.jit
def _scores(p: Problem, q: Queries, keys: tl.tensor, exists: tl.tensor) -> tl.tensor:
    k = load_factor(p.k, p.zeros[1], q.matrix, keys[:, None], exists[:, None], p.head_size)
    products = float_dot(q.tile, tl.trans(k), None, p.arithmetic)
    scores = scores_by(p.scores, p, products, q, keys[None, :], exists[None, :])
    return tl.where(exists[None, :], scores, tl.full(products.shape, float("-inf"), tl.float32))


@triton.jit
def _powers(p: Problem, scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - tl.where(peak == float("-inf"), 0.0, peak)) * (p.scale * LOG2_E))


@triton.jit
def _weights(
    p: Problem, q: Queries, powers: tl.tensor, total: tl.tensor, keys: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    shares = powers * tl.where(p.zero_masked_rows & (total == 0), 0.0, tl.div_rn(1.0, total))
    if p.zero_nan_rows:
        shares = tl.where(total > 0, shares, 0.0)
    weights = scores_by(p.weights, p, shares, q, keys[None, :], exists[None, :])
    return tl.where(exists[None, :], weights, tl.zeros_like(shares))


@triton.jit
def _in_one_pass(p: Problem, q: Queries, held: "tuple[int, ...]", mode: Mode) -> tl.tensor:
    """`held` are the bounds of some blocks that have room for all keys."""
    BLOCKS: tl.constexpr = len(held) - 1
    peak = tl.full(q.rows.shape, float("-inf"), tl.float32)
    blocks: "tuple[tuple[tl.tensor, ...], ...]" = ()
    for i in tl.static_range(BLOCKS):
        keys, exists = _keys_from(p, held[i], held[i + 1] - held[i], True, mode)
        v = _values(p, q, keys, exists)
        scores = _scores(p, q, keys, exists)
        peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        blocks = blocks + ((scores, v, keys, exists),)
    total = tl.zeros_like(peak)
    powers: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(BLOCKS):
        powers = powers + (_powers(p, blocks[i][0], peak),)
        total += tl.sum(powers[i], 1, keep_dims=True)
    output = tl.zeros((q.rows.shape[0], padded_size(p.value_size)), tl.float32)
    for i in tl.static_range(BLOCKS):
        _, v, keys, exists = blocks[i]
        output = float_dot(_weights(p, q, powers[i], total, keys, exists), v, output, p.weighing)
    return output


@triton.jit
def _in_two_passes(p: Problem, q: Queries, STEP: tl.constexpr, mode: Mode) -> tl.tensor:
    peak = tl.full(q.rows.shape, float("-inf"), tl.float32)
    total = tl.zeros_like(peak)
    for start in range(0, p.history.keys, STEP):
        keys, exists = _keys_from(p, start, STEP, p.edge > 0, mode)
        scores = _scores(p, q, keys, exists)
        earlier, peak = peak, tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        total *= _powers(p, earlier, peak)
        total += tl.sum(_powers(p, scores, peak), 1, keep_dims=True)
    output = tl.zeros((q.rows.shape[0], padded_size(p.value_size)), tl.float32)
    for start in range(0, p.history.keys, STEP):
        keys, exists = _keys_from(p, start, STEP, p.edge > 0, mode)
        v = _values(p, q, keys, exists)
        powers = _powers(p, _scores(p, q, keys, exists), peak)
        output = float_dot(_weights(p, q, powers, total, keys, exists), v, output, p.weighing)
    return output


@triton.jit
def weighing_kernel(
    p: Problem, epilogue: EpilogueArgs, block: Block, held: "tuple[int, ...]", mode: Mode
) -> None:
    program, row_tiles = program_index(mode), (p.queries + block.queries - 1) // block.queries
    matrix = program // row_tiles
    rows = program % row_tiles * block.queries + tl.arange(0, block.queries)[:, None]

    await_inputs(mode)
    q = load_queries(p, matrix, span_of(p.history, matrix), rows, rows)
    if len(held) > 0:
        output = _in_one_pass(p, q, held, mode)
    else:
        output = _in_two_passes(p, q, block.keys, mode)
    release_successor(mode)

    cols = tl.arange(0, padded_size(p.value_size))[None, :]
    finish(epilogue, output, matrix * p.queries + rows, cols, rows < p.queries, cols < p.value_size)
