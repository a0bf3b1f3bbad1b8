"""Store values in their layouts. Custom nodes see them through views, and others get a copy."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ...ops.kernels.rowwise import ELEMENTWISE
from ...ops.spec.node_format import DOMAIN, stored_through
from ...ops.spec.program import RETURN, Program, Step, input_name
from ..graph.builder import Inserter
from ..graph.layouts import Layout, compose, identity
from ..graph.values import is_op, replace_node, unique_name
from ..nodes.description import Fusion, Fusions, Operation


def store_in_layouts(graph: ir.Graph, fusions: Fusions, layouts: Mapping[ir.Value, Layout]) -> None:
    """Each is an output of a custom node and not of the graph, and no subgraph reads it."""
    for node in list(graph):
        for index, value in enumerate(node.outputs):
            if value in layouts:
                fusions[node].output_views[index] = layouts[value]
                _redirect_readers(node, value, layouts[value], fusions)


def _redirect_readers(writer: ir.Node, value: ir.Value, layout: Layout, fusions: Fusions) -> None:
    assert value.shape is not None and value.graph is not None
    graph, shape, copy = value.graph, value.shape, None
    value.shape = ir.Shape(stored_through(layout, shape.dims))
    for reader, index in list(value.uses()):
        if reader in fusions:
            views = fusions[reader].input_views
            views[index] = compose(views[index] or identity(len(layout)), layout)
        elif is_op(reader, "Shape"):
            axes = layout[reader.attributes.get_int("start") : reader.attributes.get_int("end")]
            op = Inserter(reader, origin=value)
            replace_node(reader, op.Gather(op.Shape(value), axes))
        elif not is_op(reader, "Size"):
            if copy is None:
                copy = ir.Value(
                    name=unique_name(graph, f"{value.name}_permuted"), type=value.type, shape=shape
                )
                node = ir.Node(DOMAIN, ELEMENTWISE.name, [value], outputs=[copy])
                writer.append(node)
                fusions[node] = _copy(layout)
            reader.replace_input_with(index, copy)


def _copy(layout: Layout) -> Fusion:
    program = Program((Step(RETURN, (input_name(0),)),))
    body = [Operation("copy", "Identity", (input_name(0),))]
    return Fusion(ELEMENTWISE, {"epilogue": program}, [*body], [layout], [None], ["copy"])
