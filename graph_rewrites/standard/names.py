"""Free the passes from names, and keep the names that mean something to ONNX Runtime.

`SessionOptions.add_initializer` finds a weight by its name, and ops such as BeamSearch find the
inputs and outputs of their subgraphs by theirs.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.values import is_op, subgraphs_of, unique_name, values_in
from ..report import Report

_WEIGHT_NAMES = "weight_names"
"""The key in `model.meta` of all the original weights' names, and in a tensor's of its own."""

_BY_POSITION = ("If", "Loop", "Scan", "SequenceMap")


def separate_names(model: ir.Model, report: Report) -> None:
    """Make names unique across all subgraphs, so that values and nodes can move freely.

    Only a subgraph whose op may read it by name goes on sharing the names of its interface.
    """
    model.meta[_WEIGHT_NAMES] = set()
    for name, tensor in _weights(model):
        model.meta[_WEIGHT_NAMES].add(name)
        tensor.meta.setdefault(_WEIGHT_NAMES, set()).add(name)
    make_names_unique(model.graph)


def make_names_unique(main: ir.Graph) -> None:
    interfaces = [value for _, graph in _read_by_name(main) for value in _interface(graph)]
    fixed = {*_interface(main), *interfaces}
    taken = {value.name: value for value in (*interfaces, *main.initializers.values())}
    taken |= {value.name: value for value in _interface(main)}
    for graph in (main, *main.subgraphs()):
        for value in list(values_in(graph)):
            is_free = value not in fixed
            if value.name and is_free and taken.setdefault(value.name, value) is not value:
                value.name = unique_name(main, value.name)
    make_node_names_unique(main)


def make_node_names_unique(main: ir.Graph) -> None:
    taken: set[str | None] = set()
    for graph in (main, *main.subgraphs()):
        for node in graph:
            while node.name and node.name in taken:
                node.name = f"{node.name}_{len(taken)}"
            taken.add(node.name)


def settle_names(model: ir.Model, report: Report) -> None:
    """After all the passes, let no name stand for something other than it did before."""
    _rename_changed_weights(model)
    make_node_names_unique(model.graph)  # The parts of a contrib op have shared its name.
    for node, graph in list(_read_by_name(model.graph)):
        _unshadow_captures(model.graph, node, graph)


def _weights(model: ir.Model) -> Iterator[tuple[str | None, ir.TensorProtocol]]:
    """ONNX Runtime makes initializers of Constant nodes too."""
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                yield name, value.const_value
        for node in graph:
            if is_op(node, "Constant") and "value" in node.attributes:
                yield node.outputs[0].name, node.attributes["value"].value


def _rename_changed_weights(model: ir.Model) -> None:
    """Passes replace a tensor and never write to it, so only an unchanged one has its mark."""
    names = model.meta.pop(_WEIGHT_NAMES)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if name not in names or value.const_value is None:
                continue
            is_original = name in value.const_value.meta.get(_WEIGHT_NAMES, ())
            if not (is_original or value.is_graph_input() or value.is_graph_output()):
                value.name = unique_name(model.graph, f"{name}_rewritten")


def _read_by_name(main: ir.Graph) -> Iterator[tuple[ir.Node, ir.Graph]]:
    for node in main.all_nodes():
        if not is_op(node, *_BY_POSITION):
            yield from ((node, graph) for graph in subgraphs_of(node))


def _interface(graph: ir.Graph) -> tuple[ir.Value, ...]:
    return (*graph.inputs, *graph.outputs)


def _unshadow_captures(main: ir.Graph, owner: ir.Node, graph: ir.Graph) -> None:
    """A pass may have made the subgraph read an outer value whose name it uses itself."""
    names = {value.name for value in _interface(graph)}
    inside = {graph, *graph.subgraphs()}
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in names and value.graph not in inside:
                copy = Inserter(owner).Identity(value)
                copy.name = unique_name(main, f"{value.name}_outer")
                node.replace_input_with(index, copy)
