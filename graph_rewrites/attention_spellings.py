"""Recognise attention, as a Softmax between two products or as the Attention op."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..ops.node_format import MAX_HEAD_SIZE
from ..ops.program import MAX_STEPS
from .anchors import Refusal
from .description import FLOATS, given_inputs, standard_op
from .dims import Dims, broadcast, dims_of
from .elementwise import is_step
from .report import Report
from .scores import Term, Terms, apply
from .shape_inference import insert_inferred
from .stand_ins import is_stand_in
from .values import (
    add_constant,
    attribute_of,
    constant_of,
    input_of,
    is_op,
    is_read,
    replace_node,
    sole_reader,
)
from .views import HEADS_FIRST

_LONGEST_DETOUR = 5
"""The most nodes between a Softmax and a product, for it to be worth a line in the report."""
_UNDERSTOOD = {
    *("is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode"),
    *("scale", "softcap", "softmax_precision"),
}


@dataclass(frozen=True)
class Spelling:
    """What the model's own nodes compute, before anything around them is looked at."""

    members: list[ir.Node]
    q: ir.Value
    k: ir.Value
    v: ir.Value
    result: ir.Value
    dims: Dims
    """Of the scores."""
    scores: Callable[[Terms, Term], Term]
    """From the product to what the Softmax reads."""
    k_is_transposed: bool = False
    causal: bool = False
    zero_nan_rows: bool = False
    zero_masked_rows: bool = False
    """The Attention op's own rule, which needs a guard only while there is a mask."""


def resembles_attention(node: ir.Node) -> bool:
    if not is_op(node, "Softmax"):
        return is_op(node, "Attention")
    nodes = [node]
    for _ in range(_LONGEST_DETOUR):
        nodes = [reader for n in nodes for reader in n.outputs[0].consumers()][:_LONGEST_DETOUR]
        if any(is_op(reader, "MatMul", "Einsum") for reader in nodes):
            return True
    return False


def spelling_at(node: ir.Node) -> Spelling:
    """For a node that resembles attention. Raises Refusal."""
    spelling = _around_softmax(node) if node.op_type == "Softmax" else _from_op(node)
    factors = spelling.q, spelling.k, spelling.v
    _check_factors(*factors, [_dims(value)[-1] for value in factors[::2]])
    return spelling


def _dims(value: ir.Value | None) -> Dims:
    dims = dims_of(value)
    if dims is None or len(dims) < 2 or 0 in dims:
        raise Refusal("its queries, keys and values are not all known to be matrices")
    return dims


def _check_factors(q: ir.Value, k: ir.Value, v: ir.Value, head_sizes: list[int | str]) -> None:
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype:
        raise Refusal("its queries, keys and values are not all float32, float16 or bfloat16")
    if not all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in head_sizes):
        raise Refusal(f"its heads may be wider than {MAX_HEAD_SIZE}")


def _around_softmax(softmax: ir.Node) -> Spelling:
    assert softmax.graph is not None
    rank = len(_dims(softmax.inputs[0]))
    default_axis = -1 if softmax.graph.opset_imports[""] >= 13 else 1
    if attribute_of(softmax, "axis", default_axis) not in (-1, rank - 1):
        raise Refusal("it is not over the last axis")
    if softmax.outputs[0].dtype not in FLOATS:
        raise Refusal("it is not in float32, float16 or bfloat16")
    second, is_guarded = _weighted_sum(softmax)
    first, steps = _product_before(softmax)
    (q, k), v, product = given_inputs(first), given_inputs(second)[1], first.outputs[0]
    if constant_of(k) is not None and constant_of(v) is not None:
        raise Refusal("it stands between two layers with constant weights")
    _dims(k)
    _check_not_broadcast(_dims(product), _dims(softmax.inputs[0]))
    return Spelling(
        [first, *steps, softmax, second],
        *(q, k, v),
        result=second.outputs[0],
        dims=_dims(product),
        scores=lambda terms, start: terms.through(steps, product, start),
        k_is_transposed=True,
        zero_nan_rows=is_guarded,
    )


def _check_not_broadcast(product: Dims, scores: Dims) -> None:
    """The kernel lets an operand add to the batch, but not to the queries, keys or axes."""
    pairs = zip(product[-2:], scores[-2:], strict=True)
    if len(scores) > len(product) or any(ours == 1 != theirs for ours, theirs in pairs):
        raise Refusal("a mask or bias is larger than its scores")


def _weighted_sum(softmax: ir.Node) -> tuple[ir.Node, bool]:
    """The product that reads the probabilities, and whether NaNs are made zeros on the way."""
    value, is_guarded = softmax.outputs[0], False
    while True:
        reader = sole_reader(value)
        if guard := _nan_guard(value):
            value, is_guarded = guard.outputs[0], True
        elif reader is None:
            raise Refusal("its probabilities have another reader, or are an output")
        elif is_op(reader, "Cast") and reader.outputs[0].dtype in FLOATS:
            value = reader.outputs[0]
        elif is_op(reader, "MatMul") and reader.inputs[1] is not value:
            return reader, is_guarded
        else:
            raise Refusal(f"its probabilities go to a {reader.op_type}, not straight to the values")


def _nan_guard(value: ir.Value) -> ir.Node | None:
    """The Where of `Where(IsNaN(value), 0, value)`, if nothing else reads `value`."""
    readers = {standard_op(reader): reader for reader in value.consumers()}
    if readers.keys() != {"IsNaN", "Where"} or len(value.uses()) > 2 or value.is_graph_output():
        return None
    is_nan, where = readers["IsNaN"].outputs[0], readers["Where"]
    zero = constant_of(where.inputs[1])
    is_zero = zero is not None and not zero.any() and dims_of(where.outputs[0]) == dims_of(value)
    is_private = where.inputs[0] is is_nan and sole_reader(is_nan) is where
    return where if is_zero and is_private else None


def _product_before(softmax: ir.Node) -> tuple[ir.Node, list[ir.Node]]:
    """The product whose result only this Softmax uses, and the steps between, in order."""
    order: dict[ir.Node, None] = {}
    seen: set[ir.Node] = set()

    def visit(value: ir.Value) -> None:
        node = value.producer()
        if node is None or node in seen or is_stand_in(node) or len(seen) > MAX_STEPS:
            return
        seen.add(node)
        if is_op(node, "Reshape"):
            visit(given_inputs(node)[0])
        elif is_step(node):
            # Masks come from far away, so look first at the inputs that are as large as the result.
            inputs = given_inputs(node)
            for source in sorted(inputs, key=lambda v: -sum(d != 1 for d in dims_of(v) or ())):
                visit(source)
        if is_step(node) or is_op(node, "MatMul", "Reshape"):
            order[node] = None

    visit(given_inputs(softmax)[0])
    reason = "its input is not a product followed by elementwise nodes"
    for product in (node for node in order if node.op_type == "MatMul"):
        members = {product: None}
        for node in order:
            if node.op_type != "MatMul" and any(
                v.producer() in members for v in given_inputs(node)
            ):
                members[node] = None
        results = [node.outputs[0] for node in members]
        readers = {reader for value in results for reader in value.consumers()}
        if readers <= {*members, softmax} and not any(v.is_graph_output() for v in results):
            return product, list(members)[1:]
        reason = "its scores have another reader, or are an output"
    raise Refusal(reason)


def _op_factors(node: ir.Node) -> list[ir.Value]:
    if any(node.inputs[4:]) or any(map(is_read, node.outputs[1:3])):
        raise Refusal("it keeps a key/value cache")
    if any(map(is_read, node.outputs[3:])):
        raise Refusal("its scores are an output")
    for name in sorted(node.attributes.keys() - _UNDERSTOOD):
        raise Refusal(f"there is no kernel for attribute {name!r}")
    if len(factors := [value for value in node.inputs[:3] if value]) < 3:
        raise Refusal("an input is missing")
    return factors


def _from_op(node: ir.Node) -> Spelling:
    q, k, v = factors = _op_factors(node)
    if any(len(_dims(value)) != 4 for value in factors):
        _head_shapes(node)
        raise Refusal("its inputs differ in rank")
    _check_factors(q, k, v, [_dims(q)[-1]])
    heads, shared = _dims(q)[1], _dims(k)[1]
    divides = isinstance(heads, int) and isinstance(shared, int) and heads % shared == 0
    if shared != _dims(v)[1] or not (divides or heads == shared):
        raise Refusal("its numbers of heads are unknown, or do not fit each other")
    dims, mask = (*_dims(q)[:3], _dims(k)[2]), input_of(node, 3)
    if mask is not None:
        mask_dims = dims_of(mask)
        if not mask_dims or mask.dtype not in (ir.DataType.BOOL, q.dtype):
            raise Refusal("its mask has an unknown rank, or another type than bool or its own")
        if (
            isinstance(mask_dims[-1], int)
            and isinstance(dims[-1], int)
            and mask_dims[-1] < dims[-1]
        ):
            raise Refusal("its mask is shorter than its keys")
        _check_not_broadcast(dims, broadcast(dims, mask_dims))
    scale = attribute_of(node, "scale") or int(_dims(q)[-1]) ** -0.5
    cap = attribute_of(node, "softcap", 0.0)

    def scores(terms: Terms, start: Term) -> Term:
        term = apply("Mul", start, scale)
        if cap > 0:
            term = apply("Mul", apply("Tanh", apply("Div", term, cap)), cap)
        if mask is None or mask.dtype is None:
            return term
        given = terms.outside(mask)
        if mask.dtype == ir.DataType.BOOL:
            return apply("Where", given, term, -math.inf)
        # ONNX Runtime takes the lowest finite number to exclude a key, as -inf does.
        is_excluded = apply("LessOrEqual", given, float(ml_dtypes.finfo(mask.dtype.numpy()).min))
        return apply("Where", is_excluded, -math.inf, apply("Add", term, given))

    return Spelling(
        [node],
        *(q, k, v),
        result=node.outputs[0],
        dims=dims,
        scores=scores,
        causal=bool(attribute_of(node, "is_causal")),
        zero_masked_rows=True,
    )


def _head_shapes(node: ir.Node) -> list[tuple[int, int]]:
    """The number and size of the heads in each input of a 3-D Attention. Raises Refusal."""
    q, k, v = factors = _op_factors(node)
    shapes = []
    for value, name in zip(factors, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=True):
        dims, heads = _dims(value), attribute_of(node, name, 0)
        if len(dims) != 3 or not isinstance(dims[2], int) or heads < 1 or dims[2] % heads:
            raise Refusal("its inputs cannot be split into heads of a known size")
        shapes.append((heads, dims[2] // heads))
    _check_factors(q, k, v, [size for _, size in shapes])
    return shapes


def split_heads(model: ir.Model, report: Report) -> None:
    """Give a 3-D Attention the Reshapes and Transposes that every other spelling has."""
    for node in model.graph:
        if is_op(node, "Attention"):
            with suppress(Refusal):
                _split_heads(node, _head_shapes(node))


def _split_heads(node: ir.Node, shapes: list[tuple[int, int]]) -> None:
    def swapped(value: ir.Value) -> ir.Value:
        return insert_inferred(node, "Transpose", [value], perm=HEADS_FIRST)

    def regrouped(value: ir.Value, *trailing: int) -> ir.Value:
        assert node.graph is not None
        target = add_constant(node.graph, "shape", np.array([0, 0, *trailing], np.int64))
        return insert_inferred(node, "Reshape", [value, target])

    inputs = given_inputs(node)
    for index, shape in enumerate(shapes):
        inputs[index] = swapped(regrouped(inputs[index], *shape))
    kept = {name: a.value for name, a in node.attributes.items() if "num_heads" not in name}
    result = insert_inferred(node, "Attention", inputs, **kept)
    (result.producer() or node).name = node.name
    replace_node(node, regrouped(swapped(result), shapes[0][0] * shapes[2][1]))
