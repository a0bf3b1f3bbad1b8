"""Plan FusedAttention: check its inputs, keep its cache, and choose the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...maps.mapped import Mapped, Source
from ...planning.dynamic import sample
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import BYTES, FLOATS, Tensor, require_dtype
from ...spec.code import NO_CODE, Code
from ...spec.node_format import MAX_HEAD_SIZE
from ...spec.program import NO_STEPS, Program, is_monotone
from ...tile.programs import fused_epilogue, in_memory, loaded
from ...tile.tensor_core import Arithmetic, arithmetic_for
from . import ATTENTION, FACTORS
from .batch import Batch, mismatch
from .blocking import launch_blocks, launch_weighing
from .cache import Cache, launch_update
from .decoding import launch_decode, suits_decoding
from .running_softmax import Problem
from .scoring import ABSENT
from .spans import History

_WIDEST_WINDOW = 2**30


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
    weights: Program = NO_STEPS,
    zeros: Sequence[int] = (0, 0, 0),
    zero_nan_rows: bool = False,
    zero_masked_rows: bool = False,
    cache: Sequence[int] = (),
    lengths: int | None = None,
    capacity: int | None = None,
    window: int = 0,
    epilogue: Program = NO_STEPS,
) -> None:
    """weights(softmax(scores(q @ k.T))) @ v."""
    has_history = bool(cache) or lengths is not None
    if future and not (causal and is_monotone(future)):
        raise ValueError("attribute 'future' needs 'causal', and must be monotone in its anchor")
    if future and (has_history or window):
        raise ValueError("attribute 'future' rules out 'cache', 'lengths' and 'window'")
    if window < 0 or (window and not causal):
        raise ValueError("attribute 'window' needs 'causal', and cannot be negative")
    if weights and (causal or visible or has_history):
        raise ValueError("attribute 'weights' rules out 'causal', 'visible', 'cache' and 'lengths'")
    inputs = [loaded(prologues, plan.inputs, index) for index in range(len(plan.inputs))]
    kept = _cache(plan, inputs, cache, lengths, capacity)
    batch = Batch.of(*_factors(plan, inputs, kept), inputs, (scores, future, visible, weights))
    _check_zeros(zeros, batch.q, batch.k, batch.v)
    if has_history or window:
        _check_heads(batch)
    if batch.k.shape[-2] != batch.keys:  # All repeat the first key, which is in no query's future.
        causal, batch = False, replace(batch, future=ABSENT)
    counts = None if lengths is None else in_memory(plan, _input(inputs, lengths, "lengths"))
    fresh = kept.added if kept else batch.q.shape[-2] * has_history
    if lengths is not None:
        if fresh != batch.q.shape[-2]:
            raise ValueError(f"{batch.q.shape[-2]} queries cannot bring {fresh} new keys")
        plan.typical[lengths] = (sample(fresh) + sample(batch.keys)) // 2
    is_decoding = (has_history or not causal) and suits_decoding(plan, batch, fresh)

    def history(leading: Sequence[int]) -> History:
        return History.of(batch.keys, fresh, kept.held if kept else None, counts, leading)

    head_size, value_size = batch.q.shape[-1], batch.v.shape[-1]
    plan.flops += 2 * sample(batch.matrices * batch.queries * batch.keys * (head_size + value_size))
    with fused_epilogue(plan, (*batch.shape, batch.queries, value_size), epilogue) as result:
        updates, batch = None, replace(batch, packed=batch.group if is_decoding else 1)
        if kept:
            read = {index for p in (*prologues, scores, visible, epilogue) for index in p.inputs}
            updates, (k, v) = kept.declare(plan, read)
            batch = replace(batch, k=k, v=v)
            if not (is_decoding and result.output.size):  # That kernel updates the cache by itself.
                launch_update(plan, updates, history(k.shape[:2]))
        if not result.output.size:
            return
        code, scale = _without_scale(batch.scores.code, batch.k.dtype)
        # TF32 would flip some of a dynamic quantiser's roundings, and each layer multiplies those.
        needs_digits = epilogue.quantized_result is not None and not is_decoding
        problem = Problem(
            batch.by_query(batch.q, head_size, addressed=not kept),
            batch.by_key(batch.k),
            batch.by_key(batch.v),
            tuple(zeros),
            batch.formula(batch.scores._replace(code=code)),
            future=batch.formula(batch.future),
            visible=batch.formula(batch.visible),
            weights=batch.formula(batch.weights),
            queries=batch.packed * batch.queries,
            history=history(batch.leading),
            scale=scale,
            head_size=int(head_size),
            value_size=int(value_size),
            causal=causal,
            window=min(window, _WIDEST_WINDOW),
            pace=int(batch.q.shape[-2] == batch.queries),
            weighs_future=causal and not (has_history or window),
            future_reads_keys=bool(batch.future.regroupings),
            zero_nan_rows=zero_nan_rows,
            zero_masked_rows=zero_masked_rows or batch.keys == 0,
            arithmetic=_arithmetic(plan, batch.k, needs_digits),
            weighing=_arithmetic(plan, batch.v, needs_digits),
            computes_q=bool(kept),
        )
        ending = result.epilogue_args(len(batch.shape) + 1)
        if is_decoding:
            launch_decode(plan, batch, problem, updates, ending)
        elif weights:
            launch_weighing(plan, batch, problem, ending)
        else:
            is_plain = is_monotone(scores) and not (causal or has_history or visible.reads_anchor)
            launch_blocks(plan, batch, problem, ending, may_skip=is_plain)


def _input(inputs: Sequence[Source], index: int, attribute: str) -> Source:
    if not FACTORS <= index < len(inputs):
        raise ValueError(
            f"attribute {attribute!r} must name an input after q, k and v, not {index}"
        )
    return inputs[index]


def _cache(
    plan: Plan,
    inputs: Sequence[Source],
    cache: Sequence[int],
    lengths: int | None,
    capacity: int | None,
) -> Cache | None:
    if len(cache) not in (0, 2) or (capacity is not None) != (bool(cache) and lengths is not None):
        raise ValueError(
            "attribute 'cache' names two inputs, and with 'lengths' it needs 'capacity'"
        )
    if not cache:
        return None
    pasts = [in_memory(plan, _input(inputs, index, "cache")) for index in cache]
    sizes = () if capacity is None else _input(inputs, capacity, "capacity").shape[:1] or (0,)
    return Cache.checked(pasts, inputs[1:FACTORS], *sizes)


def _factors(
    plan: Plan, inputs: Sequence[Source], kept: Cache | None
) -> tuple[Source, Source, Source]:
    q, k, v = (inputs[0], *kept.unstored_presents) if kept else inputs[:FACTORS]
    require_dtype("q", q, FLOATS if kept else (*FLOATS, *BYTES))
    require_dtype("k", k, FLOATS if kept else BYTES if q.dtype in BYTES else [q.dtype])
    require_dtype("v", v, FLOATS if kept else (*FLOATS, *BYTES))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1]:
        raise mismatch(q, k, v)
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        raise ValueError(f"a head has at most {MAX_HEAD_SIZE} elements")
    return q if kept else _addressable(plan, q), _addressable(plan, k), _addressable(plan, v)


def _check_zeros(zeros: Sequence[int], *factors: Source) -> None:
    if len(zeros) != FACTORS:
        raise ValueError("attribute 'zeros' has an integer for each of q, k and v")
    for zero, x in zip(zeros, factors, strict=True):
        if zero and not (
            x.dtype in BYTES and np.iinfo(x.dtype).min <= zero <= np.iinfo(x.dtype).max
        ):
            raise ValueError(f"a factor of type {x.dtype} cannot have the zero {zero}")


def _arithmetic(plan: Plan, factor: Source, needs_digits: bool) -> Arithmetic:
    """Kernels make fp16 of bytes. That costs no more than correcting an integer product would."""
    loaded = replace(factor, dtype=np.dtype(np.float16)) if factor.dtype in BYTES else factor
    arithmetic = arithmetic_for(plan, loaded, loaded)
    return arithmetic._replace(tf32x3=arithmetic.tf32 and needs_digits)


def _check_heads(batch: Batch) -> None:
    """Each head has its own rows of k and v, or shares them with its group, and nothing repeats."""
    q, k, v = batch.q, batch.k, batch.v
    heads = [(x.shape[0], x.shape[1] * batch.group, x.shape[2]) for x in (k, v) if x.ndim == 4]
    is_regrouped = any(any(each.regroupings) for each in (batch.scores, batch.visible))
    if is_regrouped or q.shape[:-2] != batch.shape or heads != [(*batch.shape, batch.keys)] * 2:
        raise mismatch(q, k, v)


def _addressable(plan: Plan, x: Source) -> Source:
    """A row may lie anywhere. But it is loaded many times, so it must be stored in even steps."""
    if isinstance(x, Mapped) and x.is_rearranged and x.ndim - 1 not in x.irregular_axes:
        return x
    return in_memory(plan, x)


def _without_scale(code: Code, dtype: np.dtype) -> tuple[Code, float]:
    """A lone scale can join the exponent's own in one multiply-add, for scores in fp16's range."""
    match code.instructions:
        case (("constant", scale), ("mul", 0, 1) | ("mul", 1, 0), ("copy", 2)):
            if dtype in (np.float16, *BYTES) and 0 < float(scale) <= 1:
                return NO_CODE, float(scale)
    return code, 1.0
