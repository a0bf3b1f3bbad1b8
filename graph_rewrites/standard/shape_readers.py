"""Let Shape nodes read tensors that exist anyway.

A Shape on an activation is a second reader, which keeps that activation from being fused away. Its
dims are nearly always constants, dims of a graph input, or sums of those.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import Dim, Dims, alternatives, dims_of, rank_of
from ..graph.values import LAYERS, RESHAPES, attribute_of, given_inputs, is_op, replace_node
from ..report import Report
from ..shapes.arithmetic import Element, listed_elements, shape_window, vouch_for
from ..shapes.inference import TypedInserter

_INTEGER_MAX_SINCE = 12


def move_shape_readers(model: ir.Model, report: Report) -> None:
    """Rebuild each Shape of an intermediate from the first stored tensors with its dims."""
    sources = _SizeSources(model.graph)
    _rebuild_captured_sizes(model.graph, sources)
    for node in model.graph:
        for value in node.inputs if is_op(node, *LAYERS) and not _may_attend(node) else ():
            sources.offer(value)
        if is_op(node, *RESHAPES) and node.inputs[0] and node.inputs[0].is_graph_input():
            sources.offer(node.outputs[0])
        sources.offer_sum(*_sum_in(node))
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


def _may_attend(product: ir.Node) -> bool:
    """The factors of attention may never be stored."""
    are_heads = (x.producer() and (rank_of(x) or 0) > 2 for x in given_inputs(product))
    return product.op_type == "MatMul" and all(are_heads)


def _sum_in(node: ir.Node) -> list[Element]:
    """A size that the node makes by adding, and then the terms."""
    values = (*node.outputs, *node.inputs)
    if is_op(node, "Add"):
        sizes = [listed_elements(value) or [] for value in values]
        return [each[0] for each in sizes] if all(len(each) == 1 for each in sizes) else []
    shapes = [dims_of(value) or () for value in values] if is_op(node, "Concat") else [()]
    is_ranked = all(len(shape) == len(shapes[0]) > 1 for shape in shapes)
    return [shape[attribute_of(node, "axis")] for shape in shapes] if is_ranked else []


def _is_computed_on_device(value: ir.Value) -> bool:
    """An activation, or indices that may be needed for nothing but their shape."""
    node, is_float = value.producer(), value.dtype is not None and value.dtype.is_floating_point()
    is_grid = is_op(node, "Range") or len(dims_of(value) or ()) > 1
    return node is not None and (is_float or is_grid)


class _SizeSources:
    """For each dynamic dim, the first tensor that has it and that fusion cannot remove."""

    def __init__(self, graph: ir.Graph) -> None:
        self._opset = graph.opset_imports.get("", 0)
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}
        self._terms: dict[Dim, list[Dim]] = {}
        self._built: dict[Dim, ir.Value] = {}
        for value in graph.inputs:
            self.offer(value)

    def offer(self, value: ir.Value | None) -> None:
        for axis, dim in enumerate(dims_of(value) or ()):
            if value is not None and isinstance(dim, str):
                self._axes.setdefault(dim, (value, axis))

    def offer_sum(self, total: Element = None, *terms: Element) -> None:
        """So the size of a cache is known before the node that appends to it has run."""
        known = [term for term in terms if term is not None and self._has_term(term)]
        if isinstance(total, str) and total not in terms and len(known) == len(terms):
            self._terms.setdefault(total, known)

    def _has_term(self, dim: Dim) -> bool:
        if isinstance(dim, int) or dim in self._axes:
            return True
        return self._opset >= _INTEGER_MAX_SINCE and self._axes.keys() >= {*alternatives(dim)}

    def can_replace(self, source: ir.Value, dims: Dims) -> bool:
        return all(
            self._axes[dim][0] is not source if dim in self._axes else dim in self._terms
            for dim in dims
            if isinstance(dim, str)
        )

    def assemble(self, dims: Dims, before: ir.Node) -> ir.Value:
        """A new value that holds these dims."""
        op = TypedInserter(before)
        return op.Concat(*(self._size(op, dim) for dim in dims), axis=0)

    def _size(self, op: Inserter, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return op.constant(np.array([dim], np.int64))
        if dim not in self._built:
            self._built[dim] = self._measured(op, dim)
        return self._built[dim]

    def _measured(self, op: Inserter, dim: str) -> ir.Value:
        if dim in self._axes:
            value, axis = self._axes[dim]
            return op.Gather(op.Shape(value), [axis])
        if dim in self._terms:
            return reduce(op.Add, (self._size(op, term) for term in self._terms[dim]))
        # Sizes that broadcast are equal or 1.
        members = (self._size(op, member) for member in alternatives(dim))
        size = reduce(lambda a, b: op.Min(op.Max(a, b), op.Mul(a, b)), members)
        vouch_for(size, dim)
        return size
