"""Attention as a Softmax between two products, and rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..attention.rotary import rotated
from ..attention.spelling import check_factors
from ..graph.dims import dims_of, product, total
from ..graph.layouts import HEADS_FIRST
from ..graph.values import is_read
from ..report import Refusal, require
from . import masks
from .speller import Results, Speller, fixed, shaped

_SHARED = "its cache shares a buffer, with a length that ONNX Runtime reads on the host"
_MODERATE = 1e30
"""A mask that adds no more than this leaves a key far above the lowest number."""


def attention(
    op: Speller,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    past: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    past_length: ir.Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Results:
    require(past_length is None, _SHARED)
    shaped(weight, "weight", 2)
    packed = op.biased(op.product("MatMul", x, weight), bias)
    return of_projections(op, packed, mask, past, score_bias, num_heads=num_heads, **options)


def of_projections(
    op: Speller,
    packed: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    score_bias: ir.Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: float,
) -> Results:
    """The queries, keys and values lie side by side in `packed`."""
    require(not past_present_share_buffer, _SHARED)
    require(not do_rotary, "it rotates its own queries and keys")
    width = fixed(shaped(packed, "input", 3)[2], "weight")
    widths = list(qkv_hidden_sizes) or [width // 3] * 3
    require(len(widths) == 3 and sum(widths) == width, "its weight has no three parts")
    parts = op.node("Split", packed, split=widths, axis=2, results=3).outputs
    q, k, v = (_heads(op, part, num_heads) for part in parts)
    if past is None and not any(map(is_read, op.before.outputs[1:])):
        return _attend(op, q, k, v, mask, score_bias, None, **options)

    require(widths[1] == widths[2], "it has a cache, and its keys and values differ in size")
    heads = (op.Unsqueeze(op.Transpose(x, perm=HEADS_FIRST), axes=[0]) for x in (k, v))
    present = op.Concat(*heads, axis=0)
    if past:
        shaped(present := op.Concat(past, present, axis=3), "past", 5)
        k, v = (op.Transpose(op.Gather(present, part), perm=HEADS_FIRST) for part in (0, 1))
    return {0: _attend(op, q, k, v, mask, score_bias, past, **options), 1: present}


def multi_head_attention(
    op: Speller,
    query: ir.Value,
    key: ir.Value | None = None,
    value: ir.Value | None = None,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    score_bias: ir.Value | None = None,
    past_key: ir.Value | None = None,
    past_value: ir.Value | None = None,
    *shared: ir.Value | None,
    num_heads: int,
    **options: float,
) -> Results:
    require(not any(shared), _SHARED)
    require(not bias or (key and value), "it adds a bias to packed inputs")
    if key and value:
        q, k, v = _separate_heads(op, query, key, value, bias, num_heads)
    elif key:
        q, (k, v) = _heads(op, query, num_heads), _unpacked(op, key, num_heads, 2)
    else:
        q, k, v = _unpacked(op, query, num_heads, 3)
    if not (key and value and len(shaped(key, "key", 3, 4)) == 3):
        require(not (past_key or past_value), "it has a past, and its keys are packed or split")
        return _attend(op, q, k, v, mask, score_bias, None, **options)

    require(bool(past_key) == bool(past_value), "it has past keys or past values, but not both")
    presents = [op.Transpose(x, perm=HEADS_FIRST) for x in (k, v)]
    if past_key:
        pairs = zip((past_key, past_value), presents, strict=True)
        presents = [op.Concat(*pair, axis=2) for pair in pairs]
        k, v = (op.Transpose(x, perm=HEADS_FIRST) for x in presents)
    y = _attend(op, q, k, v, mask, score_bias, past_key, **options)
    return dict(enumerate([y, *presents]))


def _separate_heads(
    op: Speller, q: ir.Value, k: ir.Value, v: ir.Value, bias: ir.Value | None, count: int
) -> list[ir.Value]:
    """Keys and values that come as heads have their bias already."""
    is_split = len(shaped(k, "key", 3, 4)) == 4
    heads, start = [], 0
    for x in (q,) if is_split else (q, k, v):
        end = start + fixed(shaped(x, "query, key or value", 3)[2], "heads")
        part = bias and op.Slice(bias, starts=[start], ends=[end])
        heads.append(_heads(op, op.biased(x, part), count))
        start = end
    for x in (k, v) if is_split else ():
        require(shaped(x, "value", 4)[1] == count, "its heads are not known to be num_heads")
        heads.append(op.Transpose(x, perm=HEADS_FIRST))
    return heads


def _heads(op: Speller, x: ir.Value, count: int) -> ir.Value:
    width = fixed(shaped(x, "input", 3)[2], "heads")
    require(count > 0 and width % count == 0, "its input cannot be split into its heads")
    return op.Reshape(x, [0, 0, count, width // count])


def _unpacked(op: Speller, x: ir.Value, count: int, parts: int) -> list[ir.Value]:
    fits = shaped(x, "packed input", 5)[2:4] == (count, parts)
    require(fits, "its packed input is not known to fit its heads")
    return [op.Gather(x, index, axis=3) for index in range(parts)]


def _attend(
    op: Speller,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    score_bias: ir.Value | None,
    past: ir.Value | None,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: float = 0,
) -> ir.Value:
    """From [batch, length, heads, size]. Scores are in fp32, which has room for any mask.

    The keys and values start with those of the `past`.
    """
    q_dims, k_dims, v_dims = (shaped(x, "query, key or value", 4) for x in (q, k, v))
    check_factors(q, k, v, [q_dims[3], k_dims[3], v_dims[3]])
    term = mask and masks.padding(op, mask, k, mask_filter_value)
    if unidirectional == 1:
        cached = shaped(past, "past", 4, 5)[-2] if past else 0
        if total((cached, q_dims[1])) != k_dims[1]:  # The providers then differ on the diagonal.
            raise Refusal("it is causal, and its queries are not known to be as many as its keys")
        is_outweighed = score_bias or (mask and not abs(mask_filter_value) < _MODERATE)
        term = masks.causal(op, term, q, past, bool(is_outweighed))

    queries, keys = op.Transpose(q, perm=HEADS_FIRST), op.Transpose(k, perm=[0, 2, 3, 1])
    scores = op.Mul(op.MatMul(op.wide(queries), op.wide(keys)), scale or int(q_dims[3]) ** -0.5)
    scores = op.biased(op.biased(scores, score_bias and op.wide(score_bias)), term)
    y = op.MatMul(op.like(op.Softmax(scores, axis=3), v), op.Transpose(v, perm=HEADS_FIRST))
    return op.Reshape(op.Transpose(y, perm=HEADS_FIRST), [0, 0, product(v_dims[2:])])


def rotary_embedding(
    op: Speller,
    x: ir.Value,
    positions: ir.Value,
    cos: ir.Value,
    sin: ir.Value,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> ir.Value:
    require(not is_packed_batching, "its batch is ragged")
    require(scale == 1, "it has a scale")
    require(op.opset >= 10, "its spelling needs opset 10")
    dims = shaped(x, "input", 3, 4)
    if not num_heads and not rotary_embedding_dim:
        num_heads = fixed(dims[-1], "heads") // (2 * fixed(shaped(cos, "table", 2)[1], "table"))
    if len(dims_of(positions) or ()) < 2:  # That of the first token.
        positions = op.Unsqueeze(op.Add(op.positions(x, len(dims) - 2), positions), axes=[0])
    return rotated(op, x, [cos, sin], positions, num_heads, rotary_embedding_dim, interleaved == 1)
