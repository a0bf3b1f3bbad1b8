"""Attention spelled as a Softmax between two products."""

from __future__ import annotations

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..graph.dims import dims_of
from ..graph.quantized import is_layer_weight
from ..graph.values import (
    FLOATS,
    RESHAPES,
    attribute_of,
    constant_of,
    given_inputs,
    is_op,
    sole_reader,
    standard_op,
)
from ..nodes.elementwise import is_step
from ..nodes.stand_ins import is_stand_in
from ..report import Refusal, require
from .spelling import Spelling, matrix_dims


def around_softmax(softmax: ir.Node) -> Spelling:
    assert softmax.graph is not None
    rank = len(matrix_dims(softmax.inputs[0]))
    axis = attribute_of(softmax, "axis", -1 if softmax.graph.opset_imports[""] >= 13 else 1)
    require(axis in (-1, rank - 1), "it is not over the last axis")
    require(softmax.outputs[0].dtype in FLOATS, "it is not in float32, float16 or bfloat16")
    second, guard, reshapes = _weighted_sum(softmax)
    first, steps = _product_before(softmax)
    (q, k), v, product = given_inputs(first), given_inputs(second)[1], first.outputs[0]
    if is_layer_weight(k) and is_layer_weight(v):
        raise Refusal("it stands between two layers with constant weights")
    matrix_dims(k)
    return Spelling(
        [first, *steps, softmax, *reshapes, second],
        *(q, k, v),
        result=second.outputs[0],
        dims=matrix_dims(product),
        weight_rank=len(matrix_dims(second.inputs[0])),
        scores=lambda terms, start: terms.through([*steps, *reshapes], product, start),
        k_is_transposed=True,
        guard=guard,
    )


def _weighted_sum(softmax: ir.Node) -> tuple[ir.Node, ir.Node | None, list[ir.Node]]:
    """The product that reads the probabilities, and the NaN guard and Reshapes on their way."""
    value, guard, reshapes = softmax.outputs[0], None, []
    while True:
        reader = sole_reader(value)
        if where := _nan_guard(value):
            value, guard = where.outputs[0], where
        elif reader is None:
            raise Refusal("its probabilities have another reader, or are an output")
        elif is_op(reader, "Cast") and reader.outputs[0].dtype in FLOATS:
            value = reader.outputs[0]
        elif is_op(reader, *RESHAPES):
            value = reader.outputs[0]
            reshapes.append(reader)
        elif is_op(reader, "MatMul") and reader.inputs[1] is not value:
            return reader, guard, reshapes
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
        if is_op(node, *RESHAPES):
            visit(given_inputs(node)[0])
        elif is_step(node):
            # Masks come from far away, so look first at the inputs that are as large as the result.
            inputs = given_inputs(node)
            for source in sorted(inputs, key=lambda v: -sum(d != 1 for d in dims_of(v) or ())):
                visit(source)
        if is_step(node) or is_op(node, "MatMul", *RESHAPES):
            order[node] = None

    visit(given_inputs(softmax)[0])
    reason = "its input is not a product followed by elementwise nodes"
    for product in (node for node in order if node.op_type == "MatMul"):
        members = {product: None}
        for node in order:
            follows = any(value.producer() in members for value in given_inputs(node))
            if follows and node.op_type != "MatMul":
                members[node] = None
        results = [node.outputs[0] for node in members]
        readers = {reader for value in results for reader in value.consumers()}
        if readers <= {*members, softmax} and not any(v.is_graph_output() for v in results):
            return product, list(members)[1:]
        reason = "its scores have another reader, or are an output"
    raise Refusal(reason)
