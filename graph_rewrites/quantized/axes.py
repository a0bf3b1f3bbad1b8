"""Put the axis of a quantiser's scales last, where they broadcast as a step's arguments do.

The Transposes around it are views, and cost nothing.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import rank_of
from ..graph.layouts import axis_last, inverse
from ..graph.quantizers import is_quantizer, parameter_shape
from ..graph.values import given_inputs, replace_node
from ..nodes.quantizer_steps import is_supported
from ..nodes.reserved import reserved_nodes
from ..report import Report
from ..shapes.inference import TypedInserter
from .grids import applied


def scale_last_axes(model: ir.Model, report: Report) -> None:
    found = {
        node: len(shape)
        for node in filter(is_quantizer, model.graph)
        if is_supported(node) and len(shape := parameter_shape(node) or ()) > 1
    }
    reserved = reserved_nodes(model.graph) if found else {}
    for node, place in found.items():
        if node in reserved:
            continue
        x, op = given_inputs(node)[0], TypedInserter(node, origin=node.outputs[0])
        rank = rank_of(x) or 0
        perm = inverse(axis_last(rank - place, rank))
        node.attributes["axis"] = ir.AttrInt64("axis", rank - 1)
        result = applied(node, node, op.Transpose(x, perm=perm))
        replace_node(node, op.Transpose(result, perm=inverse(perm)))
