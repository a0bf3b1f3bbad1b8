"""Make one node of each norm, softmax and GELU that a model spells out, for fusion to take."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.layouts import axis_last, inverse
from ..graph.values import FLOATS, HALVES, is_op, next_node, supersede
from ..nodes.description import OLDEST_OPSET
from ..nodes.reserved import unfusable_nodes
from ..nodes.stand_ins import insert_stand_in
from ..report import Report
from ..shapes.inference import TypedInserter
from .gelus import Gelu, gelu_around
from .normalisations import Normalisation, insert_normalisation, normalisation_at, ungrouped
from .softmaxes import Softmax, softmax_at


def collapse_composites(model: ir.Model, report: Report) -> None:
    """Only fusion can remove the stand-ins. A part that something else reads is kept for it."""
    graph = model.graph
    if graph.opset_imports.get("", 0) < OLDEST_OPSET:
        return
    unfusable = unfusable_nodes(graph).keys()
    for node in graph:
        found = normalisation_at(node) or softmax_at(node) or gelu_around(node)
        if found is None:
            continue
        readers = (reader for reader in found.x.consumers() if not is_op(reader, "Shape", "Size"))
        if not unfusable.isdisjoint((node, *readers)):
            continue
        if isinstance(found, Gelu):
            _collapse_gelu(found)
        elif isinstance(found, Softmax):
            _collapse_softmax(found, node)
        else:
            _collapse_normalisation(found, node)


def _collapse_gelu(gelu: Gelu) -> None:
    x, last, dtype = gelu.x, gelu.last, gelu.last.outputs[0].dtype
    if x.dtype in FLOATS and dtype is not None and dtype in FLOATS:
        supersede(last, insert_stand_in(last, "Gelu", x, dtype, approximate=gelu.approximate))


def _collapse_normalisation(norm: Normalisation, last: ir.Node) -> None:
    """It takes the Casts to a wider type and back, so that its neighbours store half precision."""
    name, (norm, last) = last.name, ungrouped(norm, last)
    if (cast := next_node(last, "Cast")) and cast.outputs[0].dtype in HALVES:
        last = cast
    dtype = last.outputs[0].dtype
    if norm.x.dtype in FLOATS and dtype is not None and dtype in FLOATS:
        supersede(last, insert_normalisation(last, norm, dtype, name))


def _collapse_softmax(softmax: Softmax, last: ir.Node) -> None:
    """It becomes the standard op, in which attention is found. That takes a single axis."""
    x, dtype, op = softmax.x, last.outputs[0].dtype, TypedInserter(last)
    if len(softmax.axes) > 1 or x.dtype not in FLOATS or dtype not in (x.dtype, ir.DataType.FLOAT):
        return
    [axis], rank = softmax.axes, len(dims_of(x) or ())
    if x.dtype != dtype:
        x = op.Cast(x, to=dtype)
    layout = axis_last(axis, rank)
    if is_moved := op.opset < 13 and axis < rank - 1:  # That op takes the axes after `axis` too.
        x, axis = op.Transpose(x, perm=inverse(layout)), rank - 1
    node = op.node(softmax.op_type, x, axis=axis)
    node.name, result = last.name, node.outputs[0]
    supersede(last, op.Transpose(result, perm=layout) if is_moved else result)
