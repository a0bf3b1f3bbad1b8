"""Give dynamically quantised products the form that tensor cores take: int8, with no zero points.

The activation's zero point, which only a run finds, leaves the product where its share is that
times a constant. A padded convolution keeps it, and so does a product of two activations.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.builder import Shared
from ..graph.dims import dims_of, rank_of
from ..graph.operands import widened_from
from ..graph.quantizers import BYTES
from ..graph.values import (
    INTEGER_PRODUCTS,
    RESHAPES,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    may_be_nonzero,
    producer_of,
    sole_reader,
    successor_of,
    supersede,
)
from ..nodes.anchors import anchor_for
from ..nodes.reserved import reserved_nodes
from ..nodes.stand_ins import is_stand_in, mark_stand_in
from ..nodes.window_anchors import is_padded
from ..report import Refusal, Report
from ..shapes.inference import TypedInserter, onnx_accepts
from .grids import as_signed


def settle_dynamic_products(model: ir.Model, report: Report) -> None:
    """Shortly before fusion, since it leaves stand-ins."""
    graph, shared = model.graph, Shared()
    quantizers = [node for node in graph if is_op(node, "DynamicQuantizeLinear")]
    if not quantizers:
        return
    reserved = reserved_nodes(graph)

    def fuses(node: ir.Node) -> bool:
        try:
            return node not in reserved and onnx_accepts(node) and bool(anchor_for(node))
        except Refusal:
            return False

    products = [node for node in graph if is_op(node, *INTEGER_PRODUCTS) and fuses(node)]
    signed, ours = set[ir.Value | None](), set(products)
    for node in filter(fuses, quantizers):
        mark_stand_in(node)
        (x,), (q, _, zero) = given_inputs(node), node.outputs
        node.replace_input_with(0, widened_from(x) or x)
        discard_unread(x)
        if _are_only_multiplied(q, zero, ours):
            q.type = zero.type = ir.TensorType(ir.DataType.INT8)
            signed.add(q)
    for node in products:
        if node.inputs[0] in signed and constant_of(node.inputs[1]) is not None:
            _settle(node, TypedInserter(node, node.outputs[0], shared))
    for node in filter(is_stand_in, quantizers):
        _move_before_flattening(node)


def _move_before_flattening(quantizer: ir.Node) -> None:
    """A Reshape into rows would keep it from the node that makes them, and is free in a product."""
    (x,), q = given_inputs(quantizer), quantizer.outputs[0]
    reshape = producer_of(x, *RESHAPES)
    if reshape is None or sole_reader(x) is not quantizer:
        return
    source = given_inputs(reshape)[0]
    before, after = dims_of(source) or (), dims_of(x) or ()
    if len(before) > len(after) == 2 and before[-1] == after[-1]:
        rows = successor_of(q, "whole")
        q.shape = source.shape
        inputs, attributes = (q, *reshape.inputs[1:]), dict(reshape.attributes)
        quantizer.append(ir.node(reshape.op_type, inputs, attributes, outputs=[rows]))
        quantizer.replace_input_with(0, source)
        discard_unread(x)


def _are_only_multiplied(q: ir.Value, zero: ir.Value, products: set[ir.Node]) -> bool:
    """Whether only their difference matters, so that both may be 128 lower."""
    factors = {(node, index) for node, index in q.uses() if not is_op(node, "Shape", "Size")}
    points = {(node, index - 2) for node, index in zero.uses()}
    is_inner = not (q.is_graph_output() or zero.is_graph_output())
    return is_inner and factors == points and all(node in products for node, _ in factors)


def _settle(node: ir.Node, op: TypedInserter) -> None:
    q, weight, zero = given_inputs(node)[:3]
    attributes, weight_zero = dict(node.attributes), input_of(node, 3)
    is_matmul = node.op_type == "MatMulInteger"
    if weight_zero and (constant_of(weight_zero) is None or (rank_of(weight_zero) or 0) > 1):
        return
    if (is_matmul and rank_of(weight) != 2) or weight.dtype not in BYTES:
        return
    if weight.dtype == ir.DataType.UINT8:
        weight_zero = _signed(op, weight_zero or op.constant(np.zeros((), np.uint8)))
        weight = _signed(op, weight)
    point = weight_zero if may_be_nonzero(weight_zero) else None
    if not is_matmul and is_padded(node):
        supersede(node, _named_as(node, op(node.op_type, q, weight, zero, point, **attributes)))
        return
    product = _named_as(node, op(node.op_type, q, weight, None, point, **attributes))
    sums = op.constant(_sums(weight, point, is_matmul))
    supersede(node, op.Sub(product, op.Mul(op.Cast(zero, to=ir.DataType.INT32), sums)))


def _named_as(node: ir.Node, result: ir.Value) -> ir.Value:
    (result.producer() or node).name, result.shape = node.name, node.outputs[0].shape
    return result


def _signed(op: TypedInserter, unsigned: ir.Value) -> ir.Value:
    array = constant_of(unsigned)
    assert array is not None
    return op.once(unsigned, lambda: op.constant(as_signed(array)))


def _sums(weight: ir.Value, point: ir.Value | None, is_matmul: bool) -> np.ndarray:
    """Of each column or filter less its zero point, shaped to broadcast against the product."""
    array, zero = constant_of(weight), constant_of(point) if point else np.zeros(())
    assert array is not None and zero is not None
    filters = array.T if is_matmul else array
    sums = filters.sum(tuple(range(1, array.ndim)), np.int32)
    sums -= zero.astype(np.int32) * np.int32(np.prod(filters.shape[1:]))
    return sums.reshape(-1, *[1] * (array.ndim - 2))
