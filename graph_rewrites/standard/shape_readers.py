"""Let Shape nodes read tensors that exist anyway.

A Shape on an activation is a second reader, which keeps that activation from being fused away. Its
dims are nearly always constants or dims of a graph input.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import Dim, Dims, dims_of, rank_of
from ..graph.values import RESHAPES, WEIGHTED, is_op, replace_node
from ..report import Report
from ..shapes.arithmetic import listed_elements, shape_window


def move_shape_readers(model: ir.Model, report: Report) -> None:
    """Rebuild each Shape of an intermediate from the first stored tensors with its dims."""
    sources = _SizeSources(model.graph)
    _rebuild_captured_sizes(model.graph, sources)
    for node in model.graph:
        for value in node.inputs if is_op(node, *WEIGHTED) else ():
            sources.offer(value)
        if is_op(node, *RESHAPES) and node.inputs[0] and node.inputs[0].is_graph_input():
            sources.offer(node.outputs[0])
        if not is_op(node, "Shape") or (source := node.inputs[0]) is None:
            continue
        dims = (dims_of(source) or ())[shape_window(node)]
        if _is_computed_on_device(source) and dims and sources.can_replace(source, dims):
            replace_node(node, sources.assemble(dims, node))
            report.simplified["Shape moved to an earlier tensor"] += 1


def _rebuild_captured_sizes(graph: ir.Graph, sources: _SizeSources) -> None:
    """Fusion needs a formula for a size, and ONNX Runtime would take a captured one to the GPU."""
    first = next(iter(graph), None)
    for value in (value for value in graph.inputs if not value.is_graph_output()):
        elements = listed_elements(value) if value.dtype == ir.DataType.INT64 else None
        dims = tuple(filter(None, elements or ())) if rank_of(value) in (0, 1) else ()
        if first and dims and list(dims) == elements and sources.can_replace(value, dims):
            sizes = sources.assemble(dims, first)
            value.replace_all_uses_with(sizes if rank_of(value) else Inserter(first).Squeeze(sizes))


def _is_computed_on_device(value: ir.Value) -> bool:
    """An activation, or a grid of indices that may be needed for nothing but its shape."""
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return value.producer() is not None and (is_float or len(dims_of(value) or ()) > 1)


class _SizeSources:
    """For each dynamic dim, the first tensor that has it and that fusion cannot remove."""

    def __init__(self, graph: ir.Graph) -> None:
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}
        self._built: dict[Dim, ir.Value] = {}
        for value in graph.inputs:
            self.offer(value)

    def offer(self, value: ir.Value | None) -> None:
        for axis, dim in enumerate(dims_of(value) or ()):
            if value is not None and isinstance(dim, str):
                self._axes.setdefault(dim, (value, axis))

    def can_replace(self, source: ir.Value, dims: Dims) -> bool:
        dynamic = [dim for dim in dims if isinstance(dim, str)]
        return all(dim in self._axes and self._axes[dim][0] is not source for dim in dynamic)

    def assemble(self, dims: Dims, before: ir.Node) -> ir.Value:
        """A new value that holds these dims."""
        op = Inserter(before)
        for dim in dims:
            if isinstance(dim, str) and dim not in self._built:
                value, axis = self._axes[dim]
                self._built[dim] = op.Gather(op.Shape(value), [axis])
        return op.Concat(*(self._built[d] if isinstance(d, str) else [d] for d in dims), axis=0)
