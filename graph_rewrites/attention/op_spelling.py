"""Attention spelled as the Attention op."""

from __future__ import annotations

import math
from contextlib import suppress

import ml_dtypes
import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.layouts import HEADS_FIRST
from ..graph.values import (
    attribute_of,
    given_inputs,
    input_of,
    is_op,
    is_read,
    replace_node,
)
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter
from .scores import Term, Terms, apply
from .spelling import Spelling, check_factors, matrix_dims

_UNDERSTOOD = {
    *("is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode"),
    *("scale", "softcap", "softmax_precision"),
}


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
    dims, mask = (*matrix_dims(q)[:3], matrix_dims(k)[2]), input_of(node, 3)
    if mask is not None:
        mask_dims = dims_of(mask)
        if not mask_dims or mask.dtype not in (ir.DataType.BOOL, q.dtype):
            raise Refusal("its mask has an unknown rank, or another type than bool or its own")
        if (lengths := static((mask_dims[-1], dims[-1]))) and lengths[0] < lengths[1]:
            raise Refusal("its mask is shorter than its keys")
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
        if mask is None or mask.dtype is None:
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
    )


def _op_factors(node: ir.Node) -> list[ir.Value]:
    if any(node.inputs[4:]) or any(map(is_read, node.outputs[1:3])):
        raise Refusal("it keeps a key/value cache")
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
                _split_heads(node, _head_shapes(node))


def _split_heads(node: ir.Node, shapes: list[tuple[int, int]]) -> None:
    op, inputs = TypedInserter(node), given_inputs(node)
    for index, shape in enumerate(shapes):
        inputs[index] = op.Transpose(op.Reshape(inputs[index], [0, 0, *shape]), perm=HEADS_FIRST)
    kept = {name: a for name, a in node.attributes.items() if "num_heads" not in name}
    result = op.Attention(*inputs, **kept)
    (result.producer() or node).name = node.name
    width = shapes[0][0] * shapes[2][1]
    replace_node(node, op.Reshape(op.Transpose(result, perm=HEADS_FIRST), [0, 0, width]))
