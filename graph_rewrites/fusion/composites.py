"""Make one node of each normalisation and GELU that a model spells out, for fusion to take."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...ops.spec.node_format import MAX_NORMALISED
from ..graph.dims import dims_of, static
from ..graph.layouts import inverse
from ..graph.operands import widened_from
from ..graph.values import FLOATS, HALVES, next_node, supersede
from ..nodes.description import OLDEST_OPSET
from ..nodes.reserved import unfusable_nodes
from ..nodes.stand_ins import insert_stand_in
from ..report import Report
from ..shapes.inference import TypedInserter
from .gelus import Gelu, gelu_around
from .normalisations import Normalisation, normalisation_at


def collapse_composites(model: ir.Model, report: Report) -> None:
    """Only fusion can remove the stand-ins. A part that something else reads is kept for it."""
    graph = model.graph
    if graph.opset_imports.get("", 0) < OLDEST_OPSET:
        return
    unfusable = unfusable_nodes(graph).keys()
    for node in graph:
        found = normalisation_at(node) or gelu_around(node)
        if found is None or not unfusable.isdisjoint((node, *found.x.consumers())):
            continue
        if isinstance(found, Gelu):
            _collapse_gelu(found)
        elif _has_kernel(found):
            _collapse_normalisation(found, node)


def _collapse_gelu(gelu: Gelu) -> None:
    x, last, dtype = gelu.x, gelu.last, gelu.last.outputs[0].dtype
    if x.dtype in FLOATS and dtype is not None and dtype in FLOATS:
        supersede(last, insert_stand_in(last, "Gelu", x, dtype, approximate=gelu.approximate))


def _has_kernel(norm: Normalisation) -> bool:
    """Rows must be short, and close together in the layout that the tensor is likely to have."""
    dims = dims_of(norm.x) or ()
    sizes = static(dims[axis] for axis in norm.axes)
    is_trailing = norm.axes == list(range(norm.axes[0], len(dims)))
    is_planar = len(dims) == 4 and norm.axes == [2, 3]
    is_dense = (is_trailing and not is_planar) or norm.axes == [1]
    return is_dense and sizes is not None and math.prod(sizes) <= MAX_NORMALISED


def _collapse_normalisation(norm: Normalisation, last: ir.Node) -> None:
    """It takes the Casts to a wider type and back, so that its neighbours store half precision."""
    x, name, cast = widened_from(norm.x) or norm.x, last.name, next_node(last, "Cast")
    if cast and cast.outputs[0].dtype in HALVES:
        last = cast
    dtype, rank = last.outputs[0].dtype, len(dims_of(x) or ())
    if x.dtype not in FLOATS or dtype is None or dtype not in FLOATS:
        return

    perm = [axis for axis in range(rank) if axis not in norm.axes] + norm.axes
    if is_moved := perm != sorted(perm):  # Both Transposes become views.
        x = TypedInserter(last).Transpose(x, perm=perm)
    op_type = "LayerNormalization" if norm.centred else "RMSNormalization"
    result = insert_stand_in(last, op_type, x, dtype, axis=-len(norm.axes), epsilon=norm.epsilon)
    if stand_in := result.producer():
        stand_in.name = name
    if is_moved:
        result = TypedInserter(last).Transpose(result, perm=inverse(perm))
    supersede(last, result)
