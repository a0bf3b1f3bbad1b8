"""Bring a measurement out of the subgraphs of a closed node, as a new result of that node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.scopes import Ports
from ..graph.values import add_constant, subgraphs_of, unique_name
from ..shapes.inference import TypedInserter


def export(node: ir.Node, values: Mapping[ir.Graph, ir.Value], combine: str) -> ir.Value:
    """`values` are fp32 tensors of one fixed shape. Zeros stand in where none is computed.

    Those of a loop's iterations are joined by the op `combine`, in a new state.
    """
    outer, like = node.graph, next(iter(values.values()))
    assert outer is not None and like.shape is not None
    zeros, position = np.zeros(like.shape.numpy(), np.float32), len(node.outputs)
    for graph in subgraphs_of(node):
        if node.op_type == "If":
            graph.outputs.append(values.get(graph) or add_constant(graph, "zeros", zeros))
            continue
        position, is_loop = len(Ports.of(node, graph).carried), node.op_type == "Loop"
        before = ir.Value(name=unique_name(graph, "so_far"), type=like.type, shape=like.shape)
        _insert_input(node, position + 2 * is_loop, add_constant(outer, "zeros", zeros))
        graph.inputs.insert(position + 2 * is_loop, before)
        with appending(graph) as op:
            graph.outputs.insert(position + is_loop, op(combine, before, like))
    result = _insert_output(node, position)
    result.name, result.type, result.shape = unique_name(outer, "measured"), like.type, like.shape
    return result


@contextmanager
def appending(graph: ir.Graph) -> Iterator[Builder]:
    """Write nodes at the end of a graph."""
    graph.append(end := ir.node("Identity", [], num_outputs=0))
    yield TypedInserter(end)
    graph.remove(end)


def _insert_input(node: ir.Node, position: int, value: ir.Value) -> None:
    inputs = (*node.inputs[:position], value, *node.inputs[position:])
    node.resize_inputs(len(inputs))
    for index, each in enumerate(inputs):
        node.replace_input_with(index, each)


def _insert_output(node: ir.Node, position: int) -> ir.Value:
    """A node can only grow at its end, so each later output hands its part to the next."""
    node.resize_outputs(len(node.outputs) + 1)
    for index in range(len(node.outputs) - 1, position, -1):
        old, new = node.outputs[index - 1 : index + 1]
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    return node.outputs[position]
