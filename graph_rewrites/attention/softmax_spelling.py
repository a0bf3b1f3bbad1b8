"""Attention spelled as a Softmax between two products."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import ANCHOR, MAX_STEPS
from ..graph.dims import dims_of
from ..graph.quantized import is_layer_weight
from ..graph.values import (
    FLOATS,
    RESHAPES,
    attribute_of,
    constant_of,
    given_inputs,
    input_of,
    is_op,
    next_node,
    scalar_of,
    sole_reader,
    standard_op,
)
from ..nodes.elementwise import is_spelled_step, tensor_inputs
from ..report import Refusal, require
from .scores import Term, Terms, apply
from .spelling import PRODUCTS, Spelling, matrix_dims


class _Run(NamedTuple):
    """Steps on the probabilities. Only the last one's result is read by other nodes."""

    start: ir.Value
    members: list[ir.Node]


def around_softmax(softmax: ir.Node) -> Spelling:
    assert softmax.graph is not None
    rank = len(matrix_dims(softmax.inputs[0]))
    axis = attribute_of(softmax, "axis", -1 if softmax.graph.opset_imports[""] >= 13 else 1)
    require(axis in (-1, rank - 1), "it is not over the last axis")
    require(softmax.outputs[0].dtype in FLOATS, "it is not in float32, float16 or bfloat16")
    second, guard, reshapes, weighing = _weighted_sum(softmax)
    first, steps = _product_before(softmax)
    (q, k), v, product = given_inputs(first)[:2], given_inputs(second)[1], first.outputs[0]
    if is_layer_weight(k) and is_layer_weight(v):
        raise Refusal("it stands between two layers with constant weights")
    matrix_dims(k)
    (q_zero, k_zero), (weight_zero, v_zero) = map(_zeros_of, (first, second))
    last = second if is_op(second, "MatMul") else _widening_after(second)

    def weights(terms: Terms) -> Term:
        terms, term = replace(terms, dims=matrix_dims(second.inputs[0])), cast(Term, ANCHOR)
        for start, members in weighing:
            term = terms.through(members, start, term)
        return term if last is second else apply("DequantizeLinear", term, 1.0, weight_zero)

    weighers = (node for _, members in weighing for node in members)
    return Spelling(
        [first, *steps, softmax, *reshapes, *weighers, *dict.fromkeys((second, last))],
        *(q, k, v),
        result=last.outputs[0],
        dims=matrix_dims(product),
        weight_rank=len(matrix_dims(second.inputs[0])),
        scores=lambda terms, start: terms.through([*steps, *reshapes], product, start),
        weights=weights if weighing else None,
        zeros=(q_zero, k_zero, v_zero),
        k_is_transposed=True,
        guard=guard,
    )


def _zeros_of(product: ir.Node) -> list[int]:
    points = [input_of(product, index) for index in (2, 3)]
    arrays = [scalar_of(point) if point else np.zeros((), int) for point in points]
    zeros = [array.item() for array in arrays if array is not None]
    require(len(zeros) == 2, "a zero point of its products is not one constant")
    return zeros


def _widening_after(product: ir.Node) -> ir.Node:
    widening = next_node(product, "Cast")
    if widening is None or widening.outputs[0].dtype not in FLOATS:
        raise Refusal("its result is read as integers")
    return widening


def _weighted_sum(softmax: ir.Node) -> tuple[ir.Node, ir.Node | None, list[ir.Node], list[_Run]]:
    """The product that reads the probabilities, and the guard, Reshapes and steps on their way."""
    value, guard, reshapes, runs = softmax.outputs[0], None, [], list[_Run]()
    while True:
        reader = sole_reader(value)
        if not runs and (where := _nan_guard(value)):
            value, guard = where.outputs[0], where
        elif reader and is_op(reader, "Cast") and not runs and reader.outputs[0].dtype in FLOATS:
            value = reader.outputs[0]
        elif reader and is_op(reader, *RESHAPES):
            require(not any(map(_has_operands, runs)), "its weighted probabilities are reshaped")
            value = reader.outputs[0]
            reshapes.append(reader)
        elif reader and is_op(reader, *PRODUCTS) and value not in reader.inputs[1:]:
            return reader, guard, reshapes, runs
        elif members := _steps_after(value):
            runs.append(_Run(value, members))
            value = members[-1].outputs[0]
        elif reader is None:
            raise Refusal("its probabilities have another reader, or are an output")
        else:
            raise Refusal(f"its probabilities go to a {reader.op_type}, not straight to the values")


def _steps_after(start: ir.Value) -> list[ir.Node]:
    """The fewest that leave one value of the same shape to be read, in order. There may be none."""
    found, waiting = dict[ir.Node, None](), list(start.consumers())
    while waiting and len(found) < MAX_STEPS:
        node = waiting.pop()
        if node not in found and is_spelled_step(node):
            found[node] = None
            waiting += node.outputs[0].consumers()
    members, unread = list[ir.Node](), {start}
    while ready := [n for n in found if not any(x.producer() in found for x in given_inputs(n))]:
        members.append(node := ready[0])
        del found[node]
        unread = {x for x in unread if x.is_graph_output() or set(x.consumers()) - set(members)}
        if not unread:
            return members if dims_of(node.outputs[0]) == dims_of(start) else []
        unread.add(node.outputs[0])
    return []


def _has_operands(run: _Run) -> bool:
    inside = {run.start, *(node.outputs[0] for node in run.members)}
    return not all(inside.issuperset(tensor_inputs(node)) for node in run.members)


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
        if node is None or node in seen or len(seen) > MAX_STEPS:
            return
        seen.add(node)
        if is_op(node, *RESHAPES):
            visit(given_inputs(node)[0])
        elif is_spelled_step(node):
            # Masks come from far away, so look first at the inputs that are as large as the result.
            inputs = given_inputs(node)
            for source in sorted(inputs, key=lambda v: -sum(d != 1 for d in dims_of(v) or ())):
                visit(source)
        if is_spelled_step(node) or is_op(node, *PRODUCTS, *RESHAPES):
            order[node] = None

    visit(given_inputs(softmax)[0])
    reason = "its input is not a product followed by elementwise nodes"
    for product in (node for node in order if node.op_type in PRODUCTS):
        members = {product: None}
        for node in order:
            follows = any(value.producer() in members for value in given_inputs(node))
            if follows and node.op_type not in PRODUCTS:
                members[node] = None
        results = [node.outputs[0] for node in members]
        readers = {reader for value in results for reader in value.consumers()}
        if readers <= {*members, softmax} and not any(v.is_graph_output() for v in results):
            return product, list(members)[1:]
        reason = "its scores have another reader, or are an output"
    raise Refusal(reason)
