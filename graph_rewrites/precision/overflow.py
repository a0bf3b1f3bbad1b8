"""Make sure that an overflow shows.

A value that does not fit fp16 becomes infinite. Most ops pass that on, as an infinity or a NaN, but
a Relu, a Sigmoid or an ArgMax would turn it into a plausible number. So an activation function gets
`+ 0 * x`, which changes no finite result and costs its kernel one instruction. Where that cannot
carry the news any further, the activation is a witness: it is finite unless something overflowed.
"""

from __future__ import annotations

import math
from collections.abc import Set
from functools import reduce

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.operands import number_of, uncast
from ..graph.values import (
    FLOATS,
    add_constant,
    attribute_of,
    constant_of,
    given_inputs,
    is_op,
    unique_name,
)
from ..shapes.inference import TypedInserter
from ..standard.no_ops import remove_no_op
from .op_kinds import (
    BLENDS,
    CLAMPS,
    NORMS,
    OBSERVERS,
    REARRANGEMENTS,
    SELECTIONS,
    STATISTICS,
    is_product,
)

SMALL_WITNESS = "small_witness"
"""The key in `graph.meta` of an output that is the only witness, and small for each sample."""

_SMALL = 4096

_PASSING = (
    *(*REARRANGEMENTS, *SELECTIONS, *BLENDS, *NORMS, *STATISTICS),
    *("Cos", "Gelu", "HardSwish", "LeakyRelu", "Log", "LRN", "Mish", "PRelu", "Sin"),
    *("Softmax", "Softsign"),
)
_SATURATING = (
    *CLAMPS,
    *("Elu", "Erf", "Exp", "HardSigmoid", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
    "ThresholdedRelu",
)


def add_alarm(
    graph: ir.Graph, halves: Set[ir.Value], activations: Set[ir.Value], name: str
) -> None:
    """Add an output: an fp32 scalar that is finite unless one of `halves` has overflowed."""
    witnesses = _find_witnesses(graph, halves, activations)
    if len(witnesses) == 1 and _is_small_output(witnesses[0]):
        graph.meta[SMALL_WITNESS] = witnesses[0].name
    witnesses = witnesses or [add_constant(graph, "no_overflow", np.zeros(1, np.float32))]
    alarm = ir.val(name, ir.DataType.FLOAT, ir.Shape([]))
    graph.append(total := ir.node("Sum", [None] * len(witnesses), outputs=[alarm]))
    graph.outputs.append(alarm)
    op = TypedInserter(total)
    for index, value in enumerate(witnesses):
        if value.dtype != alarm.dtype:
            value = op.Cast(value, to=alarm.dtype)
        total.replace_input_with(index, op.ReduceSum(value, keepdims=0))
    remove_no_op(total)


def _is_small_output(value: ir.Value) -> bool:
    sizes = static(dims[1:]) if (dims := dims_of(value)) and len(dims) > 1 else None
    return value.is_graph_output() and sizes is not None and math.prod(sizes) <= _SMALL


def _find_witnesses(
    graph: ir.Graph, halves: Set[ir.Value], activations: Set[ir.Value]
) -> list[ir.Value]:
    """Few values, of which one shows any overflow once the activation functions pass it on.

    Only `activations` are known to be finite: a mask may hold infinities by design.
    """
    suspects = _descendants(graph, halves) & set(activations)
    shown: set[ir.Value] = set()
    witnesses: dict[ir.Value, ir.Value] = {}
    gated: dict[ir.Node, list[ir.Value]] = {}
    for value in (value for node in reversed(graph) for value in node.outputs):
        if _is_passed_on(value, shown):
            shown.add(value)
        elif value in suspects and (value in halves or _is_last_chance(value)):
            shown.add(value)
            if gate := next((node for node in _readers(value) if _is_gate(node, shown)), None):
                gated.setdefault(gate, []).append(value)
            else:
                witnesses[value] = value
    for gate, inputs in gated.items():
        result = reduce(_plus_zero_times, inputs, gate.outputs[0])
        if gate.outputs[0] in witnesses:
            witnesses[gate.outputs[0]] = result
    return list(witnesses.values())


def _descendants(graph: ir.Graph, values: Set[ir.Value]) -> set[ir.Value]:
    found = set(values)
    for node in graph:
        if not is_op(node, *OBSERVERS) and not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if value.dtype in FLOATS)
    return found


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_op(node, *OBSERVERS)]


def _is_passed_on(value: ir.Value, shown: Set[ir.Value]) -> bool:
    """By one reader that takes all of it, or else by every reader."""
    readers = _readers(value)
    passing = [node for node in readers if _passes(node, value) and _is_shown(node, shown)]
    if any(not is_op(node, *SELECTIONS) for node in passing):
        return True
    return 0 < len(passing) == len(readers) and not value.is_graph_output()


def _is_last_chance(value: ir.Value) -> bool:
    """Other values are left to their sources. A divisor's often show in its dividend."""
    absorbs = (not _passes(node, value) and not is_op(node, "Div") for node in _readers(value))
    return value.is_graph_output() or any(absorbs)


def _is_shown(node: ir.Node, shown: Set[ir.Value]) -> bool:
    return all(value in shown for value in node.outputs if value.uses() or value.is_graph_output())


def _passes(node: ir.Node, value: ir.Value) -> bool:
    if is_op(node, "Cast"):
        return node.outputs[0].dtype in FLOATS
    if is_op(node, "Pow"):
        return (number_of(given_inputs(node)[1]) or 0) > 0
    if is_op(node, "Div"):
        return node.inputs[0] is value
    if is_op(node, "Relu"):
        return _overflows_upwards(value)
    return is_product(node) or (is_op(node, *_PASSING) and node.op_type != "Reciprocal")


def _overflows_upwards(value: ir.Value, sums: int = 2) -> bool:
    """Whether an infinity in a product that makes this value gives some +inf or NaN here.

    A Relu lets those through. A -inf that arises here is right to become 0.
    """
    node = uncast(value).producer()
    if node is None:
        return True
    if is_op(node, "MaxPool"):
        node = uncast(given_inputs(node)[0]).producer()
        return is_op(node, "Relu")
    if is_op(node, "Add") and sums:
        return all(_overflows_upwards(term, sums - 1) for term in given_inputs(node))
    return is_op(node, "Relu") or _has_both_signs(node)


def _has_both_signs(layer: ir.Node) -> bool:
    """Whether each element of a layer's input meets a weight of either sign, or a zero."""
    weight = constant_of(layer.inputs[1]) if is_op(layer, "Conv", "Gemm", "MatMul") else None
    if weight is None or weight.ndim < 2 or not weight.size:
        return False
    bits = weight.view(f"i{weight.itemsize}")  # They have the same signs, and compare faster.
    if is_op(layer, "Conv"):
        groups = attribute_of(layer, "group", 1)
        bits, outputs = bits.reshape(groups, len(bits) // groups, -1), 1
    else:
        outputs = 0 if attribute_of(layer, "transB") else -1
    return bool((bits.min(outputs) <= 0).all() and (bits.max(outputs) >= 0).all())


def _is_gate(node: ir.Node, shown: Set[ir.Value]) -> bool:
    """Whether only this node's saturation keeps an overflow from showing."""
    return is_op(node, *_SATURATING) and node.outputs[0] in shown


def _plus_zero_times(result: ir.Value, x: ir.Value) -> ir.Value:
    """Put `result + 0 * x` in the place of `result`."""
    graph, node = result.graph, result.producer()
    assert graph is not None and node is not None and x.dtype is not None
    total = ir.Value(name=result.name, type=result.type, shape=result.shape)
    result.replace_all_uses_with(total, replace_graph_outputs=True)
    result.name = unique_name(graph, f"{result.name}_saturated")
    zero = add_constant(graph, "zero", np.zeros((), x.dtype.numpy()))
    news = ir.Value(name=unique_name(graph, f"{x.name}_zero"), type=x.type, shape=x.shape)
    steps = [
        ir.node("Mul", [x, zero], outputs=[news]),
        ir.node("Add", [result, news], outputs=[total]),
    ]
    graph.insert_after(node, steps)
    return total
