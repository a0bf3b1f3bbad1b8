"""Plan FusedAttention: find its heads, broadcast its operands and choose its blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import Dynamic, ceil_div, known_multiple, rounded
from ...planning.tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from ...spec.code import NO_CODE, Code, Expr, assemble
from ...spec.node_format import MAX_HEAD_SIZE
from ...spec.program import ANCHOR, NO_STEPS, Program, input_name, is_monotone
from ...tile.addressing import axes_of, launch
from ...tile.programs import fused_epilogue
from ...tile.tensor_core import arithmetic_for
from . import ATTENTION
from .attention_kernel import Block, Formula, Matrices, Problem, attention_kernel, padded


@register_op(ATTENTION.name)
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
    future: Program = NO_STEPS,
    visible: Program = NO_STEPS,
    zero_nan_rows: bool = False,
    zero_masked_rows: bool = False,
    merge_heads: bool = False,
    epilogue: Program = NO_STEPS,
) -> None:
    """softmax(scores(q @ k.T)) @ v. `columns` says where a packed input has its heads."""
    if len(columns) != 3:
        raise ValueError("attribute 'columns' must have an entry for each of q, k and v")
    q, k, v = (_heads_of(x, span, head_size) for x, span in zip((q, k, v), columns, strict=True))
    _check_factors(q, k, v)
    if future and not (causal and is_monotone(future)):
        raise ValueError("attribute 'future' needs 'causal', and must be monotone in its anchor")
    sources = [x for each in (scores, future, visible) for x in operands_of(each, plan.inputs)]
    groups = _groups(q, k, v)
    shared = [(*x.shape[:1], 1) if groups > 1 else x.shape[:-2] for x in (k, v)]
    batch = broadcast_shapes(q.shape[:-2], *shared, *(x.shape[:-2] for x in sources))
    queries, keys, value_size = _count_queries(q, k, v, sources), *v.shape[-2:]
    if k.shape[-2] != keys:  # All columns repeat the first key, which is in no query's future.
        causal, future = False, NO_STEPS
    if merge_heads and len(batch) != 2:
        raise ValueError("attribute 'merge_heads' needs one batch axis and one of heads")

    def matrices(x: Tensor, shape: Shape) -> Matrices:
        if groups > 1 and (x is k or x is v):
            x = x.view(0, 1, None, 2, 3).broadcast_to(
                (batch[0], groups, batch[1] // groups, *shape)
            )
        else:
            x = x.broadcast_to((*batch, *shape))
        parts = (slice(-2), slice(-2, -1), slice(-1, None))
        return Matrices(x, *(axes_of(x.shape[part], x.strides[part]) for part in parts))

    def formula(program: Program) -> Formula:
        tiles = (matrices(x, (queries, keys)) for x in operands_of(program, plan.inputs))
        return Formula(_code_of(program) if program else NO_CODE, tuple(tiles))

    count = math.prod(batch)
    plan.flops += 2 * int(count * queries * keys * (q.shape[-1] + value_size))
    merged = (batch[0], queries, batch[1] * value_size) if merge_heads else None
    with fused_epilogue(plan, merged or (*batch, queries, value_size), epilogue) as result:
        if not result.output.size:
            return
        if merge_heads:
            result = result.map(lambda x: x.split(2, batch[1]).view(0, 2, 1, 3))
        loaded = [plan.inputs[index] for index in {*scores.inputs, *visible.inputs}]
        block = plan.choose(_block_candidates(plan, count, queries, k, v, loaded))
        code, scale = _without_scale(scores, q)
        problem = Problem(
            matrices(q, (queries, q.shape[-1])),
            matrices(k, (keys, k.shape[-1])),
            matrices(v, (keys, value_size)),
            formula(scores)._replace(code=code),
            future=formula(future),
            visible=formula(visible),
            queries=queries,
            keys=keys,
            edge=block.keys if causal else _edge(keys, block),
            scale=scale,
            head_size=int(q.shape[-1]),
            value_size=int(value_size),
            causal=causal,
            pace=int(q.shape[-2] == queries),
            future_reads_keys=any(ANCHOR in step.args for step in future.steps),
            zero_nan_rows=zero_nan_rows,
            zero_masked_rows=zero_masked_rows or keys == 0,
            arithmetic=arithmetic_for(plan, q, k),
        )
        # Scoring the future too must not cost the second program on each multiprocessor.
        is_narrow = max(q.shape[-1], value_size) * q.dtype.itemsize <= 128
        is_capped = bool(future) and block.warps == 8 and is_narrow and not sources
        launch(
            plan,
            attention_kernel,
            count * ceil_div(queries, block.queries),
            problem,
            result.epilogue_args(len(batch) + 1),
            block,
            num_warps=block.warps,
            num_stages=block.stages,
            maxnreg=128 if is_capped else None,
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
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1]:
        raise _mismatch(q, k, v)
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        raise ValueError(f"a head has at most {MAX_HEAD_SIZE} elements")


def _count_queries(q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor]) -> int:
    """The rows of the scores. An operand may broadcast a single query, or a single key."""
    product = q.shape[-2], k.shape[-2]
    queries, keys = broadcast_shapes(product, *(x.shape[-2:] for x in operands))
    if keys != v.shape[-2]:
        raise _mismatch(q, k, v)
    return queries


def _mismatch(*factors: Tensor) -> ValueError:
    shapes = ", ".join(str(list(x.shape)) for x in factors)
    return ValueError(f"q, k and v of shapes {shapes} cannot be multiplied")


def _groups(q: Tensor, k: Tensor, v: Tensor) -> int:
    """The heads of k and v if several query heads share each, or else 1."""
    if q.ndim == k.ndim == v.ndim == 4 and 1 < k.shape[1] == v.shape[1] < q.shape[1]:
        return k.shape[1] if q.shape[1] % k.shape[1] == 0 else 1
    return 1


def _code_of(program: Program) -> Code:
    """Never empty, which has a meaning of its own to the kernel."""
    names = [ANCHOR, *map(input_name, program.inputs)]
    values = {name: Expr("given") for name in names}
    given = list(values.values())
    for name, step in program.named_steps.items():
        if not step.is_elementwise or not values.keys() >= set(step.names):
            raise ValueError(
                f"{step.op} is not elementwise, or reads what is not defined before it"
            )
        values[name] = step.trace(values)
    return assemble(given, [Expr("copy", values[program.results[0]])])


def operands_of(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    if any(index >= len(inputs) for index in program.inputs):
        raise ValueError(f"the program reads input {program.inputs[-1]}, of {len(inputs)} inputs")
    return [inputs[index] for index in program.inputs]


def _without_scale(scores: Program, q: Tensor) -> tuple[Code, float]:
    """A lone scale can join the exponent's own in one multiply-add, for scores in fp16's range."""
    code = _code_of(scores)
    match code.instructions:
        case (("constant", scale), ("mul", 0, 1) | ("mul", 1, 0), ("copy", 2)) if (
            q.dtype == np.float16
        ):
            if 0 < float(scale) <= 1:
                return NO_CODE, float(scale)
    return code, 1.0


def _edge(keys: int, block: Block) -> int:
    if known_multiple(keys) % block.keys == 0:
        return 0
    return block.keys if isinstance(keys, Dynamic) else padded(keys % block.keys)


def _block_candidates(
    plan: Plan, count: int, queries: int, k: Tensor, v: Tensor, operands: Sequence[Tensor]
) -> list[Block]:
    """Short blocks of queries until there are enough of them to fill the GPU."""
    keys, width = rounded(v.shape[-2]), padded(k.shape[-1]) + padded(v.shape[-1])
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
