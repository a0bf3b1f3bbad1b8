"""Make sure that an overflow shows.

A value that does not fit fp16 becomes infinite. Most ops pass that on, as an infinity or a NaN, but
a Relu, a Sigmoid or an ArgMax would turn it into a plausible number. So an activation function gets
`+ 0 * x`, which changes no finite result and costs its kernel one instruction. Where that cannot
carry the news any further, the activation is a witness: it is finite unless something overflowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from functools import reduce

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.dims import dims_of, static
from ..graph.scopes import closed_nodes
from ..graph.values import (
    FLOATS,
    add_constant,
    descendants,
    given_inputs,
    is_op,
    is_read,
    subgraphs_of,
    successor_of,
    unique_name,
    values_in,
)
from ..shapes.inference import TypedInserter
from ..standard.no_ops import remove_no_op
from ..subgraphs.exports import appending, export
from .appended_keys import appended_keys
from .op_kinds import CLAMPS, OBSERVERS, SELECTIONS
from .propagation import passes_on

SHOWS_OVERFLOW = "shows_overflow"
"""Set in the `meta` of attention's guard against NaN, if it may zero only rows that are masked."""

SMALL_WITNESS = "small_witness"
"""The key in `graph.meta` of an output that is the only witness, and small for each sample."""

_SMALL = 4096

_SATURATING = (
    *CLAMPS,
    *("Elu", "Erf", "Exp", "HardSigmoid", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
    *("ThresholdedRelu", "Where"),
)


Guards = Callable[[ir.Graph], Sequence[ir.Node]]
"""Finds the nodes that fusion can make zero a masked row and no other NaN."""


def add_alarm(
    graph: ir.Graph, halves: Set[ir.Value], activations: Set[ir.Value], guards_in: Guards, name: str
) -> None:
    """Add an output: an fp32 scalar that is finite unless one of `halves` has overflowed."""
    witnesses = _witnesses_in(graph, halves, activations, guards_in)
    if len(witnesses) == 1 and _is_small_output(witnesses[0]):
        graph.meta[SMALL_WITNESS] = witnesses[0].name
    witnesses = witnesses or [add_constant(graph, "no_overflow", np.zeros(1, np.float32))]
    alarm = ir.val(name, ir.DataType.FLOAT, ir.Shape([]))
    graph.append(total := ir.node("Sum", [None] * len(witnesses), outputs=[alarm]))
    graph.outputs.append(alarm)
    op = TypedInserter(total)
    for index, value in enumerate(witnesses):
        total.replace_input_with(index, _sum_of(op, value))
    remove_no_op(total)


def _witnesses_in(
    graph: ir.Graph, halves: Set[ir.Value], activations: Set[ir.Value], guards_in: Guards
) -> list[ir.Value]:
    """Each scope watches its own values, and a node with subgraphs gives their alarms as one."""
    alarms = []
    for node in closed_nodes(graph):
        inner = {}
        for scope in subgraphs_of(node):
            if witnesses := _witnesses_in(scope, halves, activations, guards_in):
                with appending(scope) as op:
                    inner[scope] = reduce(op.Add, [_sum_of(op, value) for value in witnesses])
                if node.op_type == "Loop":
                    _stop_on_alarm(scope, inner[scope])
        alarms += [export(node, inner, "Add")] if inner else []
    tainted = descendants(graph, filter(halves.__contains__, values_in(graph)))
    for guard in (guard for guard in guards_in(graph) if guard.inputs[0] in tainted):
        guard.meta[SHOWS_OVERFLOW] = True
        tainted.discard(given_inputs(guard)[0])
    witnesses = _Witnesses(tainted).find(graph, halves, activations)
    for key in [key for key in appended_keys(graph) if key in tainted]:
        _plus_zero_times(key, key)  # A NaN shows in any score.
    return witnesses + alarms


def _sum_of(op: Builder, value: ir.Value) -> ir.Value:
    if value.dtype != ir.DataType.FLOAT:
        value = op.Cast(value, to=ir.DataType.FLOAT)
    if dims_of(value) != ():
        value = op.ReduceSum(value, keepdims=0)
        value.shape = ir.Shape([])  # ONNX infers none from an unknown rank.
    return value


def _stop_on_alarm(body: ir.Graph, alarm: ir.Value) -> None:
    """A loop that waits for a token, or the like, may never see it after an overflow."""
    condition = body.outputs[0]
    floats = (value for value in values_in(body) if value.dtype in FLOATS)
    states = (value for value in body.inputs[2:] if value.dtype == ir.DataType.BOOL)
    if condition in descendants(body, (*floats, *states)):
        with appending(body) as op:
            body.outputs[0] = op.And(condition, op.Less(op.Abs(alarm), math.inf))


def _is_small_output(value: ir.Value) -> bool:
    sizes = static(dims[1:]) if (dims := dims_of(value)) and len(dims) > 1 else None
    return value.is_graph_output() and sizes is not None and math.prod(sizes) <= _SMALL


class _Witnesses:
    def __init__(self, tainted: Set[ir.Value]) -> None:
        self.tainted = tainted
        self.shown: set[ir.Value] = set()
        """If one of these is not finite, neither is some witness."""

    def find(
        self, graph: ir.Graph, halves: Set[ir.Value], activations: Set[ir.Value]
    ) -> list[ir.Value]:
        """Few values, of which one shows any overflow once the activation functions pass it on.

        Only `activations` are known to be finite: a mask may hold infinities by design.
        """
        witnesses: dict[ir.Value, ir.Value] = {}
        gated: dict[ir.Node, list[ir.Value]] = {}
        for value in (value for node in reversed(graph) for value in node.outputs):
            is_suspect = value in self.tainted and value in activations
            if self.is_passed_on(value):
                self.shown.add(value)
            elif is_suspect and (value in halves or self.is_last_chance(value)):
                self.shown.add(value)
                if gate := next(filter(self.is_gate, _readers(value)), None):
                    gated.setdefault(gate, []).append(value)
                else:
                    witnesses[value] = value
        for gate, inputs in gated.items():
            result = reduce(_plus_zero_times, inputs, gate.outputs[0])
            if gate.outputs[0] in witnesses:
                witnesses[gate.outputs[0]] = result
        return list(witnesses.values())

    def is_passed_on(self, value: ir.Value) -> bool:
        """By one reader that takes all of it, or else by every reader."""
        readers = _readers(value)
        passing = [n for n in readers if self.is_shown(n) and passes_on(n, value, self.tainted)]
        if any(not is_op(node, *SELECTIONS) for node in passing):
            return True
        return 0 < len(passing) == len(readers) and not value.is_graph_output()

    def is_last_chance(self, value: ir.Value) -> bool:
        """Other values are left to their sources. A divisor's often show in its dividend."""
        readers = (node for node in _readers(value) if not is_op(node, "Div"))
        passing = (passes_on(node, value, self.tainted) for node in readers)
        return value.is_graph_output() or not all(passing)

    def is_shown(self, node: ir.Node) -> bool:
        if is_op(node, "DynamicQuantizeLinear"):  # Any overflow shows in its scale.
            return node.outputs[1] in self.shown
        return all(value in self.shown for value in node.outputs if is_read(value))

    def is_gate(self, node: ir.Node) -> bool:
        """Whether only this node's saturation keeps an overflow from showing."""
        return is_op(node, *_SATURATING) and self.is_shown(node)


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_op(node, *OBSERVERS)]


def _plus_zero_times(result: ir.Value, x: ir.Value) -> ir.Value:
    """Put `result + 0 * x` in the place of `result`."""
    graph, node = result.graph, result.producer()
    assert graph is not None and node is not None and x.dtype is not None
    total = successor_of(result, "saturated")
    zero = add_constant(graph, "zero", np.zeros((), x.dtype.numpy()))
    news = ir.Value(name=unique_name(graph, f"{x.name}_zero"), type=x.type, shape=x.shape)
    steps = [
        ir.node("Mul", [x, zero], outputs=[news]),
        ir.node("Add", [result, news], outputs=[total]),
    ]
    graph.insert_after(node, steps)
    return total
