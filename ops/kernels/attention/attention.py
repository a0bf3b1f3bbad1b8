"""Plan FusedAttention: find each matrix's operands, and choose the blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...maps.mapped import Lookup, Mapped, Source, lookup, moved, with_item
from ...planning.dynamic import Dynamic, known_multiple, sample
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import ceil_div, likely_less, rounded
from ...planning.tensor import FLOATS, Tensor, broadcast_shapes, require_dtype
from ...spec.code import NO_CODE, Code
from ...spec.node_format import MAX_HEAD_SIZE
from ...spec.program import NO_STEPS, Program, is_monotone
from ...tile.addressing import axes_of, launch
from ...tile.programs import fused_epilogue, in_memory, loaded
from ...tile.tensor_core import arithmetic_for
from . import ATTENTION, FACTORS
from .attention_kernel import Block, Formula, Matrices, Problem, attention_kernel, padded
from .scoring import Scoring, regrouped, scoring_of

_ABSENT = Scoring(NO_CODE, (), (), ())


@register_op(ATTENTION.name)
def attention(
    plan: Plan,
    q: Source,
    k: Source,
    v: Source,
    *operands: Tensor,
    prologues: Sequence[Program] = (),
    scores: Program = NO_STEPS,
    causal: bool = False,
    future: Program = NO_STEPS,
    visible: Program = NO_STEPS,
    zero_nan_rows: bool = False,
    zero_masked_rows: bool = False,
    epilogue: Program = NO_STEPS,
) -> None:
    """softmax(scores(q @ k.T)) @ v."""
    if future and not (causal and is_monotone(future)):
        raise ValueError("attribute 'future' needs 'causal', and must be monotone in its anchor")
    inputs = [loaded(prologues, plan.inputs, index) for index in range(len(plan.inputs))]
    _check_factors(*inputs[:FACTORS])
    q, k, v = _with_shared_heads(*(_addressable(plan, x) for x in inputs[:FACTORS]))
    products = (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    past = scoring_of(scores, inputs, products)
    ahead, shown = (scoring_of(p, inputs, products) if p else _ABSENT for p in (future, visible))
    regrouping, *others = past.regroupings + ahead.regroupings + shown.regroupings or [()]
    if any(other != regrouping for other in others):
        raise ValueError("the programs reshape the products in more than one way")
    q, k = regrouped(q, regrouping), regrouped(k, regrouping)

    # An operand may broadcast a single query, or a single key.
    shapes = (*q.shape[:-1], 1), (*k.shape[:-2], 1, k.shape[-2]), (*v.shape[:-2], 1, 1)
    *batch, queries, keys = broadcast_shapes(*shapes, past.shape, ahead.shape, shown.shape)
    if keys != v.shape[-2]:
        raise _mismatch(q, k, v)
    if k.shape[-2] != keys:  # All columns repeat the first key, which is in no query's future.
        causal, ahead = False, _ABSENT

    def matrices(x: Source, rows: int, cols: int, addresses: bool = False) -> Matrices | Lookup:
        x = x.broadcast_to((*batch, rows, cols))
        if isinstance(x, Tensor):
            return _strided(x)
        return lookup(x, x.ndim - 1, to_store=addresses, batch_axes=x.ndim - 2)

    def factor(x: Source, rows: int) -> Matrices | Lookup:
        return matrices(x, rows, x.shape[-1], addresses=True)

    def formula(scoring: Scoring) -> Formula:
        return Formula(scoring.code, tuple(matrices(x, queries, keys) for x in scoring.operands))

    count, head_size, value_size = math.prod(batch), q.shape[-1], v.shape[-1]
    plan.flops += 2 * sample(count * queries * keys * (head_size + value_size))
    with fused_epilogue(plan, (*batch, queries, value_size), epilogue) as result:
        if not result.output.size:
            return
        operands_read = (*past.operands, *shown.operands)  # A set would fix their open sizes.
        tiles = [x for index, x in enumerate(operands_read) if x not in operands_read[:index]]
        block = plan.choose(_block_candidates(plan, count, queries, k, v, tiles))
        code, scale = _without_scale(past.code, q.dtype)
        problem = Problem(
            factor(q, queries),
            factor(k, keys),
            factor(v, keys),
            formula(past._replace(code=code)),
            future=formula(ahead),
            visible=formula(shown),
            queries=queries,
            keys=keys,
            edge=block.keys if causal else _edge(keys, block),
            scale=scale,
            head_size=int(head_size),
            value_size=int(value_size),
            causal=causal,
            pace=int(q.shape[-2] == queries),
            future_reads_keys=bool(ahead.regroupings),
            zero_nan_rows=zero_nan_rows,
            zero_masked_rows=zero_masked_rows or keys == 0,
            arithmetic=arithmetic_for(plan, q, k),
            weighing=arithmetic_for(plan, v, v),
        )
        # Scoring the future too must not cost the second program on each multiprocessor.
        is_narrow = max(x.shape[-1] * x.dtype.itemsize for x in (q, v)) <= 128
        is_capped = ahead is not _ABSENT and block.warps == 8 and is_narrow
        launch(
            plan,
            attention_kernel,
            count * ceil_div(queries, block.queries),
            problem,
            result.epilogue_args(len(batch) + 1),
            block,
            num_warps=block.warps,
            num_stages=block.stages,
            maxnreg=128 if is_capped and not (tiles or ahead.operands) else None,
        )


def _check_factors(q: Source, k: Source, v: Source) -> None:
    require_dtype("q", q, FLOATS)
    require_dtype("k", k, [q.dtype])
    require_dtype("v", v, FLOATS)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1]:
        raise _mismatch(q, k, v)
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        raise ValueError(f"a head has at most {MAX_HEAD_SIZE} elements")


def _mismatch(*factors: Source) -> ValueError:
    shapes = ", ".join(str(list(x.shape)) for x in factors)
    return ValueError(f"q, k and v of shapes {shapes} cannot be multiplied")


def _addressable(plan: Plan, x: Source) -> Source:
    """A row may lie anywhere. But it is loaded many times, so it must be stored in even steps."""
    if isinstance(x, Mapped) and x.is_rearranged and x.ndim - 1 not in x.irregular_axes:
        return x
    return in_memory(plan, x)


def _with_shared_heads(q: Source, k: Source, v: Source) -> tuple[Source, Source, Source]:
    """Repeat the heads of k and v, if each serves several query heads."""
    is_grouped = q.ndim == k.ndim == v.ndim == 4 and 1 < k.shape[1] == v.shape[1] < q.shape[1]
    if not is_grouped or q.shape[1] % k.shape[1]:
        return q, k, v
    heads, group = q.shape[1], q.shape[1] // k.shape[1]

    def repeated(x: Source) -> Source:
        return moved(x, with_item(x.shape, 1, heads), lambda at: with_item(at, 1, at[1] // group))

    return q, repeated(k), repeated(v)


def _strided(x: Tensor) -> Matrices:
    parts = (slice(-2), slice(-2, -1), slice(-1, None))
    return Matrices(x, *(axes_of(x.shape[part], x.strides[part]) for part in parts))


def _without_scale(code: Code, dtype: np.dtype) -> tuple[Code, float]:
    """A lone scale can join the exponent's own in one multiply-add, for scores in fp16's range."""
    match code.instructions:
        case (("constant", scale), ("mul", 0, 1) | ("mul", 1, 0), ("copy", 2)):
            if dtype == np.float16 and 0 < float(scale) <= 1:
                return NO_CODE, float(scale)
    return code, 1.0


def _edge(keys: int, block: Block) -> int:
    if known_multiple(keys) % block.keys == 0:
        return 0
    return block.keys if isinstance(keys, Dynamic) else padded(keys % block.keys)


def _block_candidates(
    plan: Plan, count: int, queries: int, k: Source, v: Source, operands: Sequence[Source]
) -> list[Block]:
    """Short blocks of queries until there are enough of them to fill the GPU."""
    keys, width = rounded(v.shape[-2]), padded(k.shape[-1]) + padded(v.shape[-1])
    crowded = [Block(128, 32, 4, 3), Block(128, 64, 8, 3), Block(128, 64, 4, 3)]
    sparse = [Block(64, 128, 4, 2), Block(64, 64, 4, 3), Block(16, 128, 4, 2), Block(64, 32, 4, 2)]
    if keys > 256 or width > 128:
        crowded, sparse = [crowded[1]], [sparse[1], sparse[0], sparse[3]]
    elif keys <= 64:
        sparse = sparse[1::2]
    if any(isinstance(x, Mapped) and x.ndim - 1 in x.irregular_axes for x in operands):
        # Each score has an address of its own, and its load is hidden only by other programs.
        crowded, sparse = [], [Block(64, 16, 4, 3), Block(64, 32, 4, 2), Block(16, 128, 4, 2)]
    fills = rounded(count) * ceil_div(rounded(queries), 128) >= 2 * plan.device.multiprocessors
    blocks = crowded + sparse if fills and likely_less(64, queries) else sparse + crowded
    itemsize = max(k.dtype.itemsize, v.dtype.itemsize)
    if itemsize == 4 and not plan.device.tf32:
        blocks = []
    loads = [t for x in operands for t in x.footprints]

    def fits(block: Block) -> bool:
        tiles = (x.dtype.itemsize * (block.queries if _has_rows(x) else 1) for x in loads)
        key_bytes = (width * itemsize + sum(tiles)) * (block.stages + itemsize // 4)
        query_bytes = width * itemsize
        return block.keys * key_bytes + block.queries * query_bytes < plan.device.shared_memory

    return [*filter(fits, [*blocks, Block(32, 32, 4, 2)]), Block(16, 16, 4, 1)]


def _has_rows(x: Tensor) -> bool:
    is_long = x.ndim > 1 and (isinstance(x.shape[-2], Dynamic) or x.shape[-2] > 1)
    return is_long and x.strides[-2] != 0
