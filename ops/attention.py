"""Attention in one pass: a running softmax over blocks of keys, so no score reaches memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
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
    program_index,
    release_successor,
    widen,
)
from .elementwise import fused_tail, operands_of
from .epilogue import NO_CODE, Code, Epilogue, evaluate, finish, length_of
from .node_format import MAX_HEAD_SIZE
from .plan import Plan
from .program import NO_STEPS, Program
from .registry import register_op
from .sizes import Dynamic, ceil_div, known_multiple, rounded
from .tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from .tensor_core import Arithmetic, arithmetic_for, float_dot

_Running = tuple[tl.tensor, tl.tensor, tl.tensor]
"""For each query: its highest score so far, the sum of its weights, and their sum of values."""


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
    edge: int
    """The size of the blocks of keys that need a mask, or 0 if none does."""
    rate: float
    """Turns scores into powers of 2."""
    head_size: int
    value_size: int
    causal: bool
    zero_nan_rows: bool
    zero_masked_rows: bool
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
def _attend(
    p: _Problem,
    running: "_Running",
    q: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    EDGE: tl.constexpr,
) -> "_Running":
    """Take in a block of keys. At an `EDGE`, some lie past the last or after their query."""
    peak, total, weighted = running
    exists = keys < p.keys if EDGE else tl.full(keys.shape, True, tl.int1)
    k = _load_rows(p.k, matrix, keys[:, None], exists[:, None], p.head_size)
    v = _load_rows(p.v, matrix, keys[:, None], exists[:, None], p.value_size)
    given: "tuple[tl.tensor, ...]" = (float_dot(q, tl.trans(k), None, p.arithmetic),)
    for i in tl.static_range(len(p.operands)):
        tile = _load(p.operands[i], matrix, rows, keys[None, :], rows < p.queries, exists[None, :])
        given = given + (tile,)
    scores = evaluate(p.scores, given)
    if EDGE:
        counts = exists[None, :] & (keys[None, :] <= rows) if p.causal else exists[None, :]
        scores = tl.where(counts, scores, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    if length_of(p.scores) > 0:  # A mask of the lowest float would overflow if it were scaled.
        weights = tl.exp2((scores - shift) * p.rate)
    else:
        weights = tl.exp2(scores * p.rate - shift * p.rate)
    decay = tl.exp2((peak - shift) * p.rate)
    total = total * decay + tl.sum(weights, 1, keep_dims=True)
    return new_peak, total, float_dot(weights, v, weighted * decay, p.arithmetic)


@triton.jit
def _attention(p: _Problem, epilogue: Epilogue, block: Block, mode: Mode) -> None:
    program = program_index(mode)
    row_tiles = (p.queries + block.queries - 1) // block.queries
    # Under a causal mask the last rows have the most work, so they start first.
    matrix, first = program // row_tiles, (row_tiles - 1 - program % row_tiles) * block.queries
    rows = first + tl.arange(0, block.queries)[:, None]
    row_mask = rows < p.queries
    running = (
        tl.full((block.queries, 1), float("-inf"), tl.float32),
        tl.zeros((block.queries, 1), tl.float32),
        tl.zeros((block.queries, _padded(p.value_size)), tl.float32),
    )

    await_inputs(mode)
    q = _load_rows(p.q, matrix, rows, row_mask, p.head_size)
    whole = (tl.minimum(p.keys, first) if p.causal else p.keys) // block.keys * block.keys
    for start in range(0, whole, block.keys):
        keys = widen(start + tl.arange(0, block.keys), mode)
        running = _attend(p, running, q, matrix, rows, keys, False)
    if p.edge > 0:
        last = tl.minimum(p.keys, first + block.queries) if p.causal else p.keys
        for start in tl.range(whole, last, p.edge, num_stages=1):
            keys = widen(start + tl.arange(0, p.edge), mode)
            running = _attend(p, running, q, matrix, rows, keys, True)
    _, total, weighted = running
    release_successor(mode)

    output = weighted * (1.0 / total)
    if p.zero_nan_rows:
        output = tl.where(total > 0, output, 0.0)
    elif p.zero_masked_rows:
        output = tl.where(total == 0, 0.0, output)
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
    zero_masked_rows: bool = False,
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
        block = plan.choose(_block_candidates(plan, count, queries, k, v, sources))
        code, scale = _without_scale(scores, q)
        problem = _Problem(
            *(matrices(q, q.shape[-2:]), matrices(k, k.shape[-2:]), matrices(v, v.shape[-2:])),
            code,
            tuple(matrices(x, (queries, keys)) for x in sources),
            queries,
            keys,
            block.keys if causal else _edge(keys, block),
            scale * math.log2(math.e),
            int(q.shape[-1]),
            int(value_size),
            causal,
            zero_nan_rows,
            zero_masked_rows or keys == 0,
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


def _without_scale(scores: Program, q: Tensor) -> tuple[Code, float]:
    """A lone scale can join the exponent's own in one multiply-add, for scores in fp16's range."""
    code = Code(scores.lower(anchored=True) or (("copy", 0),))
    match code.instructions:
        case (("constant", scale), ("mul", 0, 1) | ("mul", 1, 0)) if q.dtype == np.float16:
            if 0 < float(scale) <= 1:
                return NO_CODE, float(scale)
    return code, 1.0


def _edge(keys: int, block: Block) -> int:
    if known_multiple(keys) % block.keys == 0:
        return 0
    return block.keys if isinstance(keys, Dynamic) else _padded(keys % block.keys)


def _block_candidates(
    plan: Plan, count: int, queries: int, k: Tensor, v: Tensor, operands: Sequence[Tensor]
) -> list[Block]:
    """Short blocks of queries until there are enough of them to fill the GPU."""
    keys, width = rounded(k.shape[-2]), _padded(k.shape[-1]) + _padded(v.shape[-1])
    crowded = [Block(128, 32, 4, 3), Block(128, 64, 8, 3), Block(128, 64, 4, 3)]
    sparse = [Block(64, 128, 4, 2), Block(64, 64, 4, 3), Block(16, 128, 4, 2), Block(64, 32, 4, 2)]
    if keys > 256 or width > 128:
        crowded, sparse = [crowded[1]], [sparse[1], sparse[0], sparse[3]]
    elif keys <= 64:
        sparse = sparse[1::2]
    fills = rounded(count) * ceil_div(rounded(queries), 128) >= 2 * plan.device.multiprocessors
    blocks = crowded + sparse if fills and queries > 64 else sparse + crowded
    if k.dtype.itemsize == 4 and not plan.device.tf32:
        blocks = []

    def fits(block: Block) -> bool:
        tiles = (x.dtype.itemsize * (block.queries if _has_rows(x) else 1) for x in operands)
        key_bytes = (width * k.dtype.itemsize + sum(tiles)) * (block.stages + k.dtype.itemsize // 4)
        query_bytes = width * k.dtype.itemsize
        return block.keys * key_bytes + block.queries * query_bytes < plan.device.shared_memory

    return [*filter(fits, [*blocks, Block(32, 32, 4, 2)]), Block(16, 16, 4, 1)]


def _has_rows(x: Tensor) -> bool:
    return x.ndim > 1 and (isinstance(x.shape[-2], Dynamic) or x.shape[-2] > 1)
