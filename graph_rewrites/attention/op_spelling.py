"""Attention spelled as the Attention op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import ml_dtypes
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import Dim, dims_of, static, symbol, total
from ..graph.layouts import HEADS_FIRST
from ..graph.values import (
    attribute_of,
    given_inputs,
    input_of,
    is_op,
    is_read,
    replace_node,
    take_place_of,
)
from ..nodes.stand_ins import is_stand_in, mark_stand_in
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter
from .scores import Term, Terms, apply
from .spelling import Cache, Spelling, check_factors, matrix_dims

_UNDERSTOOD = {
    *("is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode"),
    *("scale", "softcap", "softmax_precision", "left_window_size", "right_window_size"),
}
_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS, _CAPACITY = range(3, 8)


def insert_attention(
    op: Inserter,
    inputs: Sequence[ir.Value | None],
    lengths: ir.Value,
    capacity: ir.Value,
    **attributes: float,
) -> Sequence[ir.Value]:
    """A stand-in for the 4-D op, which has both a cache and lengths, as FusedAttention may.

    Its mask is a plain bias. Raises Refusal, and the node is then dead.
    """
    node = Inserter(op.before).node(
        "Attention", *inputs, lengths, capacity, results=3, **attributes
    )
    node.name = op.before.name
    mark_stand_in(node)
    for output, like in zip(node.outputs, given_inputs(node), strict=False):
        dims = list(matrix_dims(like))
        if output is not node.outputs[0]:
            dims[2] = symbol(node.outputs[1].name, 2)
        output.type, output.shape = like.type, ir.Shape(dims)
    from_op(node)
    return node.outputs


def from_op(node: ir.Node) -> Spelling:
    q, k, v = factors = _op_factors(node)
    if any(len(matrix_dims(value)) != 4 for value in factors):
        _head_shapes(node)  # Raises the reason that `split_heads` left it in 3-D.
        raise Refusal("its inputs differ in rank")
    check_factors(q, k, v, [matrix_dims(q)[-1]])
    heads, shared = matrix_dims(q)[1], matrix_dims(k)[1]
    counts = static((heads, shared))
    group = counts[0] // counts[1] if counts and counts[0] % counts[1] == 0 else 0
    if shared != matrix_dims(v)[1] or not (group or heads == shared):
        raise Refusal("its numbers of heads are unknown, or do not fit each other")
    cache, lengths, mask = _cache_of(node), input_of(node, _LENGTHS), input_of(node, _MASK)
    dims = (*matrix_dims(q)[:3], _count_of_keys(node, k, cache))
    if mask is not None:
        mask_dims = dims_of(mask)
        if not mask_dims or mask.dtype not in (ir.DataType.BOOL, q.dtype):
            raise Refusal("its mask has an unknown rank, or another type than bool or its own")
        if (widths := static((mask_dims[-1], dims[-1]))) and widths[0] < widths[1]:
            raise Refusal("its mask is shorter than its keys")
        if lengths and not cache and mask_dims[-1] != dims[-1]:
            raise Refusal("its mask may end with its lengths, before its keys do")
        require(len(mask_dims) <= len(dims), "its mask has more axes than its scores")
    scale = attribute_of(node, "scale") or int(matrix_dims(q)[-1]) ** -0.5
    cap = attribute_of(node, "softcap", 0.0)
    is_causal = bool(attribute_of(node, "is_causal"))

    def scores(terms: Terms, start: Term) -> Term:
        term = apply("Mul", start, scale)
        if cap > 0:
            term = apply("Mul", apply("Tanh", apply("Div", term, cap)), cap)
        if is_causal and terms.side == "upper":
            return apply("Add", term, -math.inf)
        if mask is None:
            return term
        given = terms.outside(mask)
        is_boolean = mask.dtype == ir.DataType.BOOL
        return apply("Add", term, apply("Where", given, 0.0, -math.inf) if is_boolean else given)

    def visible(terms: Terms) -> Term:
        if mask is None or mask.dtype is None or is_stand_in(node):
            return 1.0
        given = terms.outside(mask)
        if mask.dtype == ir.DataType.BOOL:
            return given
        # ONNX Runtime takes the lowest finite number to hide a key, as -inf does.
        lowest = float(ml_dtypes.finfo(mask.dtype.numpy()).min)
        return apply("Not", apply("LessOrEqual", given, lowest))

    return Spelling(
        [node],
        *(q, k, v),
        result=node.outputs[0],
        dims=dims,
        weight_rank=len(dims),
        shared_heads=tuple(head // group for head in range(int(heads))) if group > 1 else (),
        scores=scores,
        causal=is_causal,
        visible=visible,
        cache=cache,
        lengths=lengths,
        window=_window_of(node),
        zeroes_blind_rows=bool(lengths and not cache),
    )


def _window_of(node: ir.Node) -> int:
    """How many keys a query sees, its own among them, or 0 for all."""
    behind, ahead = (attribute_of(node, f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(behind, ahead) >= -1, "its window is invalid")
    if max(behind, ahead) >= 0:
        require(attribute_of(node, "is_causal"), "it has a window, and is not causal")
        queries, keys = (matrix_dims(x)[2] for x in node.inputs[:2])
        is_aligned = queries == keys or input_of(node, _LENGTHS)
        require(is_aligned, "it has a window, and its queries may outnumber its keys")
    return behind + 1


def _cache_of(node: ir.Node) -> Cache | None:
    pasts = [x for x in node.inputs[_PAST_KEY : _PAST_VALUE + 1] if x]
    presents = [x if x.name else None for x in node.outputs[1:3]]
    if not pasts:
        require(not any(map(is_read, node.outputs[1:3])), "it starts a cache, and has no past")
        return None
    require(len(pasts) == 2, "it has past keys or past values, but not both")
    require(is_stand_in(node) or not input_of(node, _LENGTHS), "it has both a past and lengths")
    for past, new in zip(pasts, given_inputs(node)[1:], strict=False):
        fits = len(dims_of(past) or ()) == 4 and past.dtype == new.dtype
        require(fits, "its past is not known to have the rank and the type of its keys and values")
    return Cache(pasts, (*presents, None, None)[:2], input_of(node, _CAPACITY))


def _count_of_keys(node: ir.Node, k: ir.Value, cache: Cache | None) -> Dim:
    if cache is None:
        return matrix_dims(k)[2]
    if cache.capacity:
        return matrix_dims(node.outputs[1])[2]
    return total([(dims_of(x) or ())[2] for x in (cache.pasts[0], k)])


def _op_factors(node: ir.Node) -> list[ir.Value]:
    require(not any(map(is_read, node.outputs[3:])), "its scores are an output")
    if unknown := node.attributes.keys() - _UNDERSTOOD:
        raise Refusal(f"there is no kernel for attribute {min(unknown)!r}")
    if len(factors := [value for value in node.inputs[:3] if value]) < 3:
        raise Refusal("an input is missing")
    return factors


def _head_shapes(node: ir.Node) -> list[tuple[int, int]]:
    """The number and size of the heads in each input of a 3-D Attention. Raises Refusal."""
    q, k, v = factors = _op_factors(node)
    shapes = []
    for value, name in zip(factors, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=True):
        dims, heads = matrix_dims(value), attribute_of(node, name, 0)
        if len(dims) != 3 or not isinstance(dims[2], int) or heads < 1 or dims[2] % heads:
            raise Refusal("its inputs cannot be split into heads of a known size")
        shapes.append((heads, dims[2] // heads))
    check_factors(q, k, v, [size for _, size in shapes])
    return shapes


def split_heads(model: ir.Model, report: Report) -> None:
    """Give a 3-D Attention the Reshapes and Transposes that every other spelling has."""
    for node in model.graph:
        if is_op(node, "Attention"):
            with suppress(Refusal):
                node = _split_heads(node, _head_shapes(node))
            _copy_first_presents(node)


def _copy_first_presents(node: ir.Node) -> None:
    """With no past, they are the keys and the values."""
    factors = node.inputs[1:3]
    if any(node.inputs[_PAST_KEY:]) or any(len(dims_of(x) or ()) != 4 for x in factors):
        return
    for present, new in zip(node.outputs[1:3], factors, strict=False):
        if is_read(present):
            take_place_of(present, Inserter(node).Identity(new))
            present.name = ""


def _split_heads(node: ir.Node, shapes: list[tuple[int, int]]) -> ir.Node:
    op, inputs = TypedInserter(node), list(node.inputs)
    for index, shape in enumerate(shapes):
        inputs[index] = op.Transpose(op.Reshape(inputs[index], [0, 0, *shape]), perm=HEADS_FIRST)
    kept = {name: a for name, a in node.attributes.items() if "num_heads" not in name}
    has_presents = any(value.name for value in node.outputs[1:3])
    split = op.node("Attention", *inputs, results=3 if has_presents else 1, **kept)
    split.name, (result, *presents) = node.name, split.outputs
    width = shapes[0][0] * shapes[2][1]
    merged = op.Reshape(op.Transpose(result, perm=HEADS_FIRST), [0, 0, width])
    for old, new in zip(node.outputs[1:], presents, strict=False):
        if old.name:
            take_place_of(old, new)
    replace_node(node, merged)
    return split
