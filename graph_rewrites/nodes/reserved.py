"""Nodes that we could fuse, but that ONNX Runtime must keep or handles better."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..graph.dims import rank_of
from ..graph.values import given_inputs, is_op, next_node, standard_op
from ..report import Refusal
from ..shapes.host_sizes import size_makers, size_readers
from .reduction_anchors import reduced_axes
from .stand_ins import is_stand_in

_FINISHERS = ("Add", "Cast", "Exp", "Mul")
"""What may follow the step that applies a normalisation's statistic."""

_LONGEST_DETOUR = 5
"""The most elementwise nodes on either side of a normalisation's reduction."""


def reserved_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each node that no custom node may absorb, with the reason."""
    reason = "it is part of a last-axis normalisation that has no kernel, and is left whole"
    found = unfusable_nodes(graph) | dict.fromkeys(_normalisations(graph), reason)
    return {node: reason for node, reason in found.items() if not is_stand_in(node)}


def unfusable_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Those that must stay standard nodes, whatever kernels there are."""
    finders = {
        "it reads a size, which ONNX Runtime keeps on the CPU": size_readers,
        "it computes a size, which ONNX Runtime needs on the CPU": size_makers,
        "it is part of a QuantizeLinear/DequantizeLinear pattern": _quantized,
    }
    return {node: reason for reason, find in finders.items() for node in find(graph)}


def _quantized(graph: ir.Graph) -> Iterator[ir.Node]:
    """Readers of dequantised values, with the activation before the next QuantizeLinear."""
    for node in graph:
        if any(is_op(v.producer(), "DequantizeLinear") for v in given_inputs(node)):
            yield node
            if (activation := next_node(node)) and next_node(activation, "QuantizeLinear"):
                yield activation


def _normalisations(graph: ir.Graph) -> Iterator[ir.Node]:
    """A reduction applied to its own source: a spelled-out Softmax, or an unfused norm."""
    for node in graph:
        if not _reduces_last_axis(node):
            continue
        before = _chain(node, lambda each: given_inputs(each)[0].producer())
        if node.op_type == "ReduceSum" and not (before and before[0].op_type == "Exp"):
            continue
        sources = [given_inputs(member)[0] for member in (node, *before)]
        after = _chain(node, next_node)
        for length, join in enumerate(after, start=1):
            met = [depth for depth, source in enumerate(sources) if source in join.inputs]
            if met and join.op_type in ("Sub", "Div", "Mul"):
                yield from (*before[: met[0]], node, *after[:length])
                for scaling in _chain(join, next_node):
                    if len(_computed_inputs(scaling)) > 1 or scaling.op_type not in _FINISHERS:
                        break
                    yield scaling
                break


def _reduces_last_axis(node: ir.Node) -> bool:
    if not is_op(node, "ReduceMax", "ReduceMean", "ReduceSum"):
        return False
    try:
        return reduced_axes(node) == [(rank_of(given_inputs(node)[0]) or 0) - 1]
    except Refusal:
        return False


def _computed_inputs(node: ir.Node) -> set[ir.Value]:
    return {value for value in given_inputs(node) if not value.is_initializer()}


def _chain(node: ir.Node, step: Callable[[ir.Node], ir.Node | None]) -> list[ir.Node]:
    """The elementwise nodes that these steps lead to."""
    chain = [node]
    while len(chain) <= _LONGEST_DETOUR and (it := step(chain[-1])) and standard_op(it) in FORMULAS:
        chain.append(it)
    return chain[1:]
