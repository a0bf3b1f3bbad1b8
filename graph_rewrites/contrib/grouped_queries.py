"""GroupQueryAttention, as standard nodes around a stand-in for attention with a cache.

No standard op does its work, and only fusion gives the stand-in a meaning. So this comes after
the passes that run the model or infer its shapes. What depends only on the step, such as lengths
and angles, is made once for all layers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..attention.cache_body import LENGTHS_SINCE
from ..attention.op_spelling import insert_attention
from ..attention.rotary import rotated
from ..attention.spelling import check_factors
from ..graph.dims import Dim, dims_of, product
from ..graph.layouts import HEADS_FIRST
from ..graph.values import constant_of, scalar_of
from ..nodes.stand_ins import insert_stand_in
from ..report import Refusal, require
from ..runtime.uploads import uploaded
from ..shapes.declared_shapes import declared_shape
from .speller import Results, Speller, fixed, shaped

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def group_query_attention(
    op: Speller,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_key: ir.Value | None,
    past_value: ir.Value | None,
    last_keys: ir.Value,
    total: ir.Value,
    cos: ir.Value | None = None,
    sin: ir.Value | None = None,
    positions: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    head_sink: ir.Value | None = None,
    k_scale: ir.Value | None = None,
    v_scale: ir.Value | None = None,
    q_gain: ir.Value | None = None,
    k_gain: ir.Value | None = None,
    query_lengths: ir.Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> Results:
    require(op.opset >= LENGTHS_SINCE, f"its spelling needs opset {LENGTHS_SINCE}")
    require(not head_sink and smooth_softmax != 1, "its softmax has a sink")
    is_quantized = k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}
    require(not is_quantized, "its cache is quantized")
    require(not sliding_window_cache, "its cache drops the keys that leave the window")
    require(not query_lengths, "its queries have lengths of their own")
    require(causal == 1, "it is not causal")
    require(local_window_size == -1 or local_window_size > 0, "its window is empty")
    require(0 < kv_num_heads <= num_heads and num_heads % kv_num_heads == 0, "its heads are uneven")

    counts = num_heads, kv_num_heads, kv_num_heads
    q, k, v = _heads(op, (query, key, value), counts)
    if q_gain or k_gain:
        epsilons = {own or qk_norm_epsilon for own in (q_norm_epsilon, k_norm_epsilon)}
        q, k = _normalised(op, q, k, (q_gain, k_gain), epsilons)
    q, k, v = (op.Transpose(x, perm=HEADS_FIRST) for x in (q, k, v))
    lengths = op.once(("lengths", last_keys), lambda: _lengths(op, last_keys))
    if do_rotary == 1:
        if cos is None or sin is None:
            raise Refusal("it has no tables to rotate by")
        is_fit = not positions or _are_as_long(op, query, positions)
        require(is_fit, "it may have more positions than tokens")
        at = positions or op.once(
            ("positions", lengths, shaped(q, "query", 4)[2]), lambda: _positions(op, lengths, q)
        )
        turned = 2 * fixed(shaped(cos, "table", 2)[1], "table")
        q, k = (rotated(op, x, [cos, sin], at, 0, turned, rotary_interleaved == 1) for x in (q, k))

    pasts = _pasts(op, past_key, past_value, k)
    capacity = _capacity(op, total, pasts[0])
    y, *presents = insert_attention(
        op,
        [q, k, v, score_bias and _padded(op, score_bias, pasts[0], capacity), *pasts],
        lengths,
        capacity,
        scale=scale,
        softcap=softcap,
        is_causal=1,
        left_window_size=max(local_window_size - 1, -1),
    )
    width = product(shaped(y, "result", 4)[1::2])
    return dict(
        enumerate([op.Reshape(op.Transpose(y, perm=HEADS_FIRST), [0, 0, width]), *presents])
    )


def _heads(op: Speller, given: Sequence[ir.Value | None], counts: Sequence[int]) -> list[ir.Value]:
    """The queries, keys and values as [batch, length, heads, size]."""
    parts = list(filter(None, given))
    widths = [fixed(shaped(x, "query, key or value", 3)[2], "heads") for x in parts]
    size = sum(widths) // sum(counts)
    wanted = [count * size for count in counts]
    require(widths in (wanted, [sum(wanted)]), "its inputs cannot be split into its heads")
    if len(parts) == 1:
        parts = list(op.node("Split", *parts, split=wanted, axis=2, results=3).outputs)
    q, k, v = parts
    require(_are_as_long(op, q, k, v), "its keys may be another layer's, with no new rows")
    check_factors(q, k, v, [size])
    return [op.Reshape(x, [0, 0, count, size]) for x, count in zip(parts, counts, strict=True)]


def _are_as_long(op: Speller, query: ir.Value, *others: ir.Value) -> bool:
    length = shaped(query, "query", 3)[1]
    return all(op.named_alike(length, shaped(x, "input", 2, 3)[1]) for x in others)


def _normalised(
    op: Speller, q: ir.Value, k: ir.Value, gains: Sequence[ir.Value | None], epsilons: set[float]
) -> Sequence[ir.Value]:
    """One RMSNorm serves the heads of both."""
    require(len(epsilons) == 1, "the norms of its queries and its keys differ in epsilon")
    rows = []
    for x, gain in zip((q, k), map(constant_of, gains), strict=True):
        *_, count, size = shaped(x, "query or key", 4)
        if gain is None or gain.shape != (size,):
            raise Refusal("the weights of its norms are not constant vectors of a head's size")
        rows.append(np.tile(gain, (int(count), 1)))
    both = op.Concat(q, k, axis=2)
    assert both.dtype is not None
    unit = insert_stand_in(
        op.before, "RMSNormalization", both, both.dtype, axes=[3], epsilon=min(epsilons)
    )
    scaled = op.Mul(unit, np.concatenate(rows))
    return op.node("Split", scaled, split=list(map(len, rows)), axis=2, results=2).outputs


def _lengths(op: Speller, last_keys: ir.Value) -> ir.Value:
    vector = last_keys if len(dims_of(last_keys) or ()) == 1 else op.Reshape(last_keys, [-1])
    return op.Add(vector, np.array(1, np.int32))


def _positions(op: Speller, lengths: ir.Value, q: ir.Value) -> ir.Value:
    """The new tokens end at the length, unless they are a first prompt with padding after it."""
    ends = op.Unsqueeze(op.Cast(lengths, to=_INT64), axes=[1])
    kept = op.Max(op.Sub(ends, uploaded(op, op.size(q, 2))), 0)
    return op.Add(kept, op.positions(q, 2))


def _pasts(
    op: Speller, past_key: ir.Value | None, past_value: ir.Value | None, k: ir.Value
) -> list[ir.Value]:
    """A missing past is one of no rows."""
    batch, heads, _, size = shaped(k, "key", 4)
    assert k.dtype is not None
    if past_key is None and past_value is None:
        zero = ir.tensor(np.zeros(1, k.dtype.numpy()))
        shape = op.Concat(op.size(k, 0), [heads, 0, size], axis=0)
        key = "no past", batch, heads, size, k.dtype
        return [op.once(key, lambda: op.ConstantOfShape(shape, value=zero))] * 2
    pasts = [x for x in (past_key, past_value) if x and len(shaped(x, "cache", 4))]
    require([x.dtype for x in pasts] == [k.dtype] * 2, "its caches are not both of its own type")
    return pasts


def _capacity(op: Speller, total: ir.Value, past: ir.Value) -> ir.Value:
    """An empty tensor whose first size is the total, which ONNX Runtime has on the host.

    A computed total grows with each step. The past's size takes its place as long as that is more,
    so that the layers see the same shapes throughout a generation.
    """
    rows = shaped(past, "cache", 4)[2]
    number = np.array(rows) if _cannot_grow(op.before, rows) else scalar_of(total)
    if number is not None:
        empty = np.zeros((max(number.item(), 0), 0), np.float32)
        return op.once(("capacity", empty.shape), lambda: op.constant(empty))

    def computed() -> ir.Value:
        # The total meets a size first, so ONNX Runtime leaves it on the host even if it is fed.
        most = op.Max(total, op.Cast(op.size(past, 2), to=_INT32))
        return op.ConstantOfShape(op.Concat(op.Cast(most, to=_INT64), [0], axis=0))

    require(len(dims_of(total) or ()) < 2, "its total length is not one number")
    return op.once(("capacity", total, op.declared(rows)), computed)


def _cannot_grow(node: ir.Node, rows: Dim) -> bool:
    """Whether the presents are declared with the past's fixed size. A longer row is then a stop."""
    shapes = [declared_shape(value) or () for value in node.outputs[1:3] if value.is_graph_output()]
    return isinstance(rows, int) and [list(shape)[2:3] for shape in shapes] == [[rows]] * 2


def _padded(op: Speller, bias: ir.Value, past: ir.Value, capacity: ir.Value) -> ir.Value:
    """It has a column for each key of the longest row, and the present may have more rows."""

    def padded() -> ir.Value:
        missing = op.Sub(op.Max(op.size(past, 2), op.size(capacity, 0)), op.size(bias, 3))
        return op.Pad(bias, op.Concat([0] * 7, missing, axis=0))

    shaped(bias, "bias", 4)
    return op.once(("bias", bias, capacity, op.declared(shaped(past, "cache", 4)[2])), padded)
