"""Close If, Loop and Scan over what they capture, as `graph.scopes` describes, and reopen them.

Left as they are: the subgraphs of other ops and of Scan before opset 9, with all that is in them.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.scopes import (
    CAPTURES,
    DEPTH,
    Ports,
    closed_nodes,
    depth_of,
    pass_constants,
    scopes_in,
    set_captures,
    whole_model,
)
from ..graph.values import (
    discard_unread,
    given_inputs,
    is_op,
    share_names,
    subgraphs_of,
    unique_name,
)
from ..report import Report
from ..shapes.control_flow import DECLARED_PORTS
from ..standard.names import make_names_unique
from ..standard.simplify import lift_constant
from .shared_weights import gather_constants

_WAS_CLOSED = "was_closed"
_SUBGRAPHS = {"If": {"then_branch", "else_branch"}, "Loop": {"body"}, "Scan": {"body"}}


@whole_model
def close_subgraphs(model: ir.Model, report: Report) -> None:
    """Names must be unique across all graphs. A capture keeps that of the value it stands for."""
    for node in filter(_can_close, model.graph):
        _close(node, model.graph)
        model.graph.meta[_WAS_CLOSED] = True


@whole_model
def reopen_subgraphs(model: ir.Model, report: Report) -> None:
    """Let subgraphs capture again, and store each of their weights once."""
    if not model.graph.meta.pop(_WAS_CLOSED, False):
        return
    graphs = list(scopes_in(model.graph))
    for graph in graphs:
        for node in closed_nodes(graph):
            _reopen(node)
    for graph in graphs:
        discard_unread(*graph.initializers.values())
    gather_constants(graphs)
    make_names_unique(model.graph)


def clone_of(model: ir.Model) -> ir.Model:
    """A copy with closed subgraphs, to which passes can be applied without affecting the model."""
    clone = model.clone()
    for graph, original in zip(scopes_in(clone.graph), scopes_in(model.graph), strict=True):
        graph.meta.clear()
        kept = original.meta.keys() & {_WAS_CLOSED, DEPTH, DECLARED_PORTS}
        graph.meta.update({key: original.meta[key] for key in kept})
        share_names(clone.graph, graph)
    return clone


def _can_close(node: ir.Node) -> bool:
    """ONNX Runtime is left to refuse a node that is not well formed."""
    names = {name for name, it in node.attributes.items() if it.type == ir.AttributeType.GRAPH}
    if not is_op(node, *_SUBGRAPHS) or names != _SUBGRAPHS[node.op_type]:
        return False
    assert node.graph is not None
    try:
        ports = [Ports.of(node, graph) for graph in subgraphs_of(node)]
    except ValueError:
        return False
    if node.op_type == "If":
        return len(given_inputs(node)) == len(node.inputs) == 1
    if node.op_type == "Scan":
        return bool(ports[0].scanned) and node.graph.opset_imports.get("", 0) >= 9
    (body,) = subgraphs_of(node)
    return min(len(node.inputs), len(body.inputs)) >= 2 and bool(body.outputs)


def _close(node: ir.Node, outer: ir.Graph) -> None:
    """Inner nodes first, so that what they capture from further out passes through each scope."""
    graphs = list(subgraphs_of(node))
    for graph in graphs:
        graph.opset_imports.update(outer.opset_imports)
        share_names(outer, graph)
        graph.meta[DEPTH] = depth_of(outer) + 1
        graph.meta[DECLARED_PORTS] = {v.name: v.shape for v in (*graph.inputs, *graph.outputs)}
        for inner in graph:
            if not lift_constant(inner) and _can_close(inner):
                _close(inner, graph)
    reads = [_outer_reads(graph) for graph in graphs]
    captures = list({value: None for each in reads for value in each})
    for graph, uses in zip(graphs, reads, strict=True):
        for value in captures:
            declared = value.shape if value.is_graph_input() else None
            graph.inputs.append(copy := ir.Value(name=value.name, type=value.type, shape=declared))
            for reader, index in uses.get(value, ()):
                reader.replace_input_with(index, copy)
    set_captures(node, captures)


def _outer_reads(graph: ir.Graph) -> dict[ir.Value, list[tuple[ir.Node, int]]]:
    inside = {graph, *graph.subgraphs()}
    reads: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value and value.graph not in inside:
                reads.setdefault(value, []).append((node, index))
    return reads


def _reopen(node: ir.Node) -> None:
    inputs = node.inputs
    pass_constants(node)
    for graph in subgraphs_of(node):
        ports = Ports.of(node, graph)
        _declare_ports(node, graph, ports)
        _compute_outputs(graph, {target for _, target in ports.captured})
        for source, target in reversed(ports.captured):
            target.replace_all_uses_with(source)
            graph.inputs.pop()
    set_captures(node, [])
    del node.attributes[CAPTURES]
    discard_unread(*inputs)


def _declare_ports(node: ir.Node, graph: ir.Graph, ports: Ports) -> None:
    """Proven shapes take the place of the declared ones, except where ONNX Runtime acts on those.

    It shapes a Loop's counter and condition by them, and its stacked results after no iterations.
    """
    declared = graph.meta[DECLARED_PORTS]
    is_loop = node.op_type == "Loop"
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None or (is_loop and value in graph.inputs[:2]):
            value.shape = declared.get(value.name)
    for value, _ in ports.results if is_loop else ():
        if (shape := declared.get(value.name)) and value.shape and len(shape) == len(value.shape):
            value.shape = ir.Shape(
                old if isinstance(old, int) and old >= 0 and not isinstance(new, int) else new
                for old, new in zip(shape, value.shape, strict=True)
            )


def _compute_outputs(graph: ir.Graph, captures: set[ir.Value]) -> None:
    """A subgraph may not return a value of an outer graph, which a constant may become.

    Nor may it return one twice: ONNX Runtime would leave one of the results unwritten.
    """
    returned = set()
    for index, value in enumerate(graph.outputs):
        if value in captures or value.is_initializer() or value in returned:
            name = unique_name(graph, f"{value.name}_result")
            graph.outputs[index] = copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
        returned.add(value)
