"""Gated units, such as SwiGLU, whose every output is made from two columns of one product."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..attention.siblings import Projection, merge_families, sibling_projections
from ..graph.dims import dims_of
from ..graph.values import constant_of, given_inputs
from ..nodes.anchor import Anchor
from ..nodes.elementwise import is_step
from ..nodes.reserved import unfusable_nodes
from ..report import Report


def merge_gates(model: ir.Model, report: Report) -> None:
    """Two projections of one input that only go into one elementwise result become one product.

    Left apart: integer ones, those of different shapes, and any whose weight is needed twice.
    """
    pairs: dict[tuple[object, ...], list[Projection]] = defaultdict(list)
    for index, family in enumerate(sibling_projections(model.graph)):
        for projection in family:
            if not projection.weight.is_integer and (meeting := _meeting(projection.result)):
                pairs[meeting, index, projection.weight.columns].append(projection)
    if found := [(key[0], pair) for key, pair in pairs.items() if len(pair) == 2]:
        reserved = unfusable_nodes(model.graph)
        free = (p for at, p in found if not any(n in reserved for n in (at, p[0].node, p[1].node)))
        merge_families(model.graph, free, report)


def _meeting(start: ir.Value) -> ir.Node | None:
    """The one step at which a value, or what is computed from it alone, meets another tensor."""
    known, waiting, exits = {start}, [start], set[ir.Node]()
    while waiting:
        value = waiting.pop()
        if value.is_graph_output() or 2 * len(known) > MAX_STEPS:
            return None
        for node in value.consumers():
            if node.graph is not start.graph or not is_step(node):
                return None
            if not all(x in known or constant_of(x) is not None for x in given_inputs(node)):
                exits.add(node)
            elif node.outputs[0] not in known:
                exits.discard(node)
                known.add(node.outputs[0])
                waiting.append(node.outputs[0])
    return exits.pop() if len(exits) == 1 else None


def is_gate(anchor: Anchor, product: ir.Value, step: ir.Value) -> bool:
    """Whether a step that reads two parts of a product has its rows, and half its columns."""
    whole, half = list(dims_of(product) or ()), dims_of(step)
    if len(whole) < 2 or half is None or not anchor.op.takes_gate(anchor.use):
        return False
    if not isinstance(columns := whole[anchor.op.channel_axis], int) or columns % 2:
        return False
    whole[anchor.op.channel_axis] = columns // 2
    return [dim for dim in whole if dim != 1] == [dim for dim in half if dim != 1]
