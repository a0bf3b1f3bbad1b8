"""Store constants in the order in which the kernels read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from ...ops.spec.node_format import seen_through
from ..graph.arrays import transposed
from ..graph.dims import rank_of
from ..graph.layouts import (
    Layout,
    axis_last,
    compose,
    follow,
    identity,
    inverse,
    is_identity,
    moves_data,
)
from ..graph.scopes import scopes_in
from ..graph.values import constant_of
from ..nodes.description import Fusion, Fusions
from ..subgraphs.shared_weights import is_weight, twins_among


def repack_constants(graph: ir.Graph, fusions: Fusions, layouts: Mapping[ir.Value, Layout]) -> None:
    """A constant is repacked in place, for its first reader, and others see it through a view.

    `layouts` are those that steps would like. None is ever copied, so one that a standard node also
    reads stays as it is. Equal constants of several scopes count as one.
    """
    readers: dict[ir.Value, list[tuple[ir.Node, int]]] = defaultdict(list)
    for node in fusions:
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer():
                readers[value].append((node, index))
    constants = (value for scope in scopes_in(graph) for value in scope.initializers.values())
    for twins in twins_among(filter(_has_layouts, constants)):
        uses = [use for value in twins for use in readers[value]]
        if len(uses) < sum(len(value.uses()) + value.is_graph_output() for value in twins):
            continue
        node, index = uses[0]
        first = node.inputs[index]
        array = constant_of(first)
        assert first is not None and array is not None
        layout = _best_layout(fusions[node], index, array.shape, layouts.get(first))
        if is_identity(layout):
            continue
        packed = ir.tensor(transposed(array, inverse(layout)), name=first.name)
        for value in twins:
            value.const_value, value.shape = packed, ir.Shape(packed.shape.numpy())
        for node, index in uses:
            views = fusions[node].input_views
            views[index] = compose(views[index] or identity(array.ndim), layout)


def _has_layouts(value: ir.Value) -> bool:
    return is_weight(value) and bool(value.uses()) and (rank_of(value) or 0) > 1


def _best_layout(fusion: Fusion, index: int, shape: tuple[int, ...], wish: Layout | None) -> Layout:
    rank, has_prologue = len(shape), any(fusion.attributes.get("prologues", ())[index : index + 1])
    if index in fusion.op.own_axes and not has_prologue:
        view = fusion.input_views[index] or identity(rank)
        axis = fusion.op.innermost(index, seen_through(view, shape, 1), fusion.attributes)
        return identity(rank) if axis is None else follow(view, axis_last(axis, rank))
    return wish if wish and moves_data(wish, shape) else identity(rank)
