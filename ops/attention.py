"""Attention in one pass: a running softmax over blocks of keys, so no score reaches memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import (
    Axes,
    Mode,
    Operand,
    await_inputs,
    axes_of,
    launch,
    load_tile,
    offsets,
    release_successor,
    widen,
)
from .elementwise import fused_tail, operands_of
from .epilogue import Code, Epilogue, evaluate, finish
from .node_format import MAX_HEAD_SIZE
from .plan import Plan
from .program import NO_STEPS, Program
from .registry import register_op
from .sizes import ceil_div, known_multiple
from .tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from .tensor_core import Arithmetic, arithmetic_for, float_dot


class _Matrices(NamedTuple):
    pointer: Tensor
    batch: Axes
    rows: Axes
    cols: Axes


class _Problem(NamedTuple):
    q: _Matrices
    k: _Matrices
    v: _Matrices
    scores: Code
    operands: tuple[_Matrices, ...]
    queries: int
    keys: int
    ragged: bool
    """The last block may run past the last key."""
    head_size: int
    value_size: int
    causal: bool
    zero_nan_rows: bool
    arithmetic: Arithmetic


class Block(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


@triton.constexpr_function
def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _load(
    source: _Matrices,
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tl.tensor:
    one = Operand(source.pointer + offsets(matrix, source.batch), source.rows, source.cols)
    return load_tile(one, rows, cols, row_mask, col_mask)


@triton.jit
def _load_rows(
    source: _Matrices, matrix: tl.tensor, rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Whole rows, with zeros up to a size that tensor cores take."""
    cols = tl.arange(0, _padded(WIDTH))[None, :]
    at = offsets(matrix, source.batch) + offsets(rows, source.rows) + offsets(cols, source.cols)
    return tl.load(source.pointer + at, exists & (cols < WIDTH), other=0)


@triton.jit
def _attention(p: _Problem, epilogue: Epilogue, block: Block, mode: Mode) -> None:
    program = widen(tl.program_id(0), mode)
    row_tiles = (p.queries + block.queries - 1) // block.queries
    # Under a causal mask the last rows have the most work, so they start first.
    matrix, first = program // row_tiles, (row_tiles - 1 - program % row_tiles) * block.queries
    rows = first + tl.arange(0, block.queries)[:, None]
    row_mask = rows < p.queries
    peak = tl.full((block.queries, 1), float("-inf"), tl.float32)
    total = tl.zeros((block.queries, 1), tl.float32)
    weighted = tl.zeros((block.queries, _padded(p.value_size)), tl.float32)

    await_inputs(mode)
    q = _load_rows(p.q, matrix, rows, row_mask, p.head_size)
    last = tl.minimum(p.keys, first + block.queries) if p.causal else p.keys
    for start in range(0, last, block.keys):
        keys = widen(start + tl.arange(0, block.keys), mode)
        exists = keys < p.keys if p.ragged else tl.full((block.keys,), True, tl.int1)
        k = _load_rows(p.k, matrix, keys[:, None], exists[:, None], p.head_size)
        v = _load_rows(p.v, matrix, keys[:, None], exists[:, None], p.value_size)
        given: "tuple[tl.tensor, ...]" = (float_dot(q, tl.trans(k), None, p.arithmetic),)
        for i in tl.static_range(len(p.operands)):
            tile = _load(p.operands[i], matrix, rows, keys[None, :], row_mask, exists[None, :])
            given = given + (tile,)
        counts = exists[None, :] & (keys[None, :] <= rows) if p.causal else exists[None, :]
        scores = tl.where(counts, evaluate(p.scores, given), float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        # Subtracting before scaling keeps a mask of the lowest float from overflowing.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights = tl.exp2((scores - shift) * 1.4426950408889634)
        decay = tl.exp2((peak - shift) * 1.4426950408889634)
        peak, total = new_peak, total * decay + tl.sum(weights, 1, keep_dims=True)
        weighted = float_dot(weights, v, weighted * decay, p.arithmetic)
    release_successor(mode)

    output = weighted * (1.0 / total)
    if p.zero_nan_rows:
        output = tl.where(total > 0, output, 0.0)
    cols = tl.arange(0, _padded(p.value_size))[None, :]
    finish(epilogue, output, matrix * p.queries + rows, cols, row_mask, cols < p.value_size)


@register_op("FusedAttention")
def attention(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *operands: Tensor,
    columns: Sequence[Sequence[int] | None] = (None, None, None),
    head_size: int = 0,
    scores: Program = NO_STEPS,
    causal: bool = False,
    zero_nan_rows: bool = False,
    merge_heads: bool = False,
    tail: Program = NO_STEPS,
) -> None:
    """softmax(scores(q @ k.T)) @ v. `columns` says where a packed input has its heads."""
    if len(columns) != 3:
        raise ValueError("attribute 'columns' must have an entry for each of q, k and v")
    q, k, v = (_heads_of(x, span, head_size) for x, span in zip((q, k, v), columns, strict=True))
    _check_factors(q, k, v)
    sources = operands_of(scores, plan.inputs)
    groups = _groups(q, k, v)
    shared = [(*x.shape[:1], 1) if groups > 1 else x.shape[:-2] for x in (k, v)]
    batch = broadcast_shapes(q.shape[:-2], *shared, *(x.shape[:-2] for x in sources))
    queries, keys, value_size = q.shape[-2], *v.shape[-2:]
    if merge_heads and len(batch) != 2:
        raise ValueError("attribute 'merge_heads' needs one batch axis and one of heads")

    def matrices(x: Tensor, shape: Shape) -> _Matrices:
        if groups > 1 and (x is k or x is v):
            x = x.view(0, 1, None, 2, 3).broadcast_to(
                (batch[0], groups, batch[1] // groups, *shape)
            )
        else:
            x = x.broadcast_to((*batch, *shape))
        parts = (slice(-2), slice(-2, -1), slice(-1, None))
        return _Matrices(x, *(axes_of(x.shape[part], x.strides[part]) for part in parts))

    count = math.prod(batch)
    plan.flops += 2 * int(count * queries * keys * (q.shape[-1] + value_size))
    merged = (batch[0], queries, batch[1] * value_size) if merge_heads else None
    with fused_tail(plan, merged or (*batch, queries, value_size), tail) as result:
        if not result.output.size:
            return
        if merge_heads:
            result = result.map(lambda x: x.split(2, batch[1]).view(0, 2, 1, 3))
        block = plan.choose(_block_candidates(plan, count, queries, k, v))
        problem = _Problem(
            *(matrices(x, x.shape[-2:]) for x in (q, k, v)),
            Code(scores.lower(anchored=True)),
            tuple(matrices(x, (queries, keys)) for x in sources),
            queries,
            keys,
            known_multiple(keys) % block.keys != 0,
            int(q.shape[-1]),
            int(value_size),
            causal,
            zero_nan_rows or keys == 0,
            arithmetic_for(plan, q, k),
        )
        launch(
            plan,
            _attention,
            count * ceil_div(queries, block.queries),
            problem,
            result.epilogue(len(batch) + 1),
            block,
            num_warps=block.warps,
            num_stages=block.stages,
        )


def _heads_of(x: Tensor, span: Sequence[int] | None, head_size: int) -> Tensor:
    """These columns of [batch, sequence, width], as [batch, heads, sequence, head_size]."""
    if span is None:
        return x
    start, stop = span if len(span) == 2 else (0, 0)
    fits = x.ndim == 3 and 0 <= start < stop <= x.shape[2]
    if not fits or head_size < 1 or (stop - start) % head_size:
        raise ValueError(
            f"attribute 'columns' has {list(span)}, which is not whole heads of 'head_size' "
            f"{head_size} in an input of shape {list(x.shape)}"
        )
    return x.narrow(2, start, stop).split(2, (stop - start) // head_size).view(0, 2, 1, 3)


def _check_factors(q: Tensor, k: Tensor, v: Tensor) -> None:
    require_dtype("q", q, FLOATS)
    require_dtype("k", k, [q.dtype])
    require_dtype("v", v, [q.dtype])
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v of shapes {shapes} cannot be multiplied")
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        raise ValueError(f"a head has at most {MAX_HEAD_SIZE} elements")


def _groups(q: Tensor, k: Tensor, v: Tensor) -> int:
    """The heads of k and v if several query heads share each, or else 1."""
    if q.ndim == k.ndim == v.ndim == 4 and 1 < k.shape[1] == v.shape[1] < q.shape[1]:
        return k.shape[1] if q.shape[1] % k.shape[1] == 0 else 1
    return 1


def _block_candidates(plan: Plan, count: int, queries: int, k: Tensor, v: Tensor) -> list[Block]:
    """Short blocks of queries until there are enough of them to fill the GPU."""
    blocks = [
        Block(64, 64, 4, 2),
        Block(64, 128, 4, 2),
        Block(64, 32, 4, 3),
        Block(128, 64, 8, 3),
        Block(128, 64, 4, 3),
        Block(128, 128, 8, 2),
        Block(32, 128, 2, 2),
        Block(16, 128, 4, 2),
        Block(32, 32, 4, 2),
        Block(16, 16, 4, 1),
    ]
    row_bytes = (_padded(k.shape[-1]) + _padded(v.shape[-1])) * k.dtype.itemsize
    if k.dtype.itemsize == 4 and not plan.device.tf32:
        blocks = blocks[-2:]

    def fits(block: Block) -> bool:
        rows = block.keys * (block.stages + (k.dtype.itemsize == 4)) + block.queries
        return rows * row_bytes < 0.8 * plan.device.shared_memory

    return [block for block in blocks if fits(block)]
