"""Keep the shapes that a file declares away from the passes, and give them back at the end.

ONNX Runtime checks only the rank and the static dims of graph inputs. Any other declared shape may
be stale, and two input dims with the same name may differ.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN
from ..graph.dims import dims_of, symbol
from ..graph.scopes import is_inner
from ..graph.values import values_in
from ..report import Report
from .fused_sizes import note_fused_bodies
from .inference import schema_of

_KEY = "declared_shapes"


class _Declared(NamedTuple):
    nodes: list[ir.Node]
    shapes: dict[str | None, ir.Shape | None]
    interface: set[str | None]
    """The main graph's inputs and outputs, whose shapes we may not choose."""


def set_declared_shapes_aside(model: ir.Model, report: Report) -> None:
    """Give each dynamic input dim a name of its own, and each constant its true shape."""
    graph = model.graph
    interface = () if is_inner(graph) else (*graph.inputs, *graph.outputs)
    graph.meta[_KEY] = _Declared(
        nodes=list(graph),
        shapes={value.name: value.shape for value in values_in(graph)},
        interface={value.name for value in interface},
    )

    note_fused_bodies(model)
    names: set[str] = set()
    for value in graph.inputs:
        if (declared := dims_of(value)) is None:
            continue
        dims = list(declared)
        for axis, dim in enumerate(declared):
            if isinstance(dim, str) and dim.isidentifier() and dim not in names:
                names.add(dim)
            elif isinstance(dim, str) or dim < 0:
                dims[axis] = symbol(value.name, axis)
        value.shape = ir.Shape(dims)
    for value in graph.initializers.values():
        if value.const_value is not None and not value.is_graph_input():
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())


def declared_names(model: ir.Model) -> dict[str, str]:
    """What the file calls each dynamic dim of an input. Dims that should be equal share a name."""
    shapes = model.graph.meta[_KEY].shapes
    return {
        dim: declared.value
        for value in model.graph.inputs
        for dim, declared in zip(dims_of(value) or (), shapes.get(value.name) or (), strict=False)
        if isinstance(dim, str) and isinstance(declared, ir.SymbolicDim) and declared.value
    }


def declared_shape(value: ir.Value) -> ir.Shape | None:
    """What the file says, which may be stale."""
    assert value.graph is not None
    return value.graph.meta[_KEY].shapes.get(value.name)


def restore_declared_shapes(model: ir.Model, report: Report) -> None:
    """Inputs, outputs and the results of unknown ops look as they did, unless that was wrong.

    So does every value of a model that was already rewritten and has kept all its nodes.
    """
    nodes, shapes, kept = model.graph.meta.pop(_KEY)
    foreign = (node for node in nodes if node.graph is model.graph and schema_of(node) is None)
    kept |= {value.name for node in foreign for value in node.outputs}
    is_rewritten = any(node.domain == DOMAIN for node in model.graph.all_nodes())
    is_settled = is_rewritten and nodes == list(model.graph)
    for value in values_in(model.graph):
        shape = shapes.get(value.name) if is_settled or value.name in kept else None
        if shape is not None and not _contradicts(shape, value.shape):
            value.shape = shape


def _contradicts(declared: ir.Shape, derived: ir.Shape | None) -> bool:
    return derived is not None and (
        len(declared) != len(derived)
        or any(
            isinstance(left, int) and isinstance(right, int) and 0 <= left != right
            for left, right in zip(declared, derived, strict=True)
        )
    )
