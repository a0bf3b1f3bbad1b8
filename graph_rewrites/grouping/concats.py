"""A Concat vanishes if its readers are products that take its pieces as ranges of K.

A planner may still prefer to join them, so a Concat is only given up where that costs no launch.
"""

from __future__ import annotations

import onnx_ir as ir

from ...ops.spec.traits import MAX_PIECES, Pieces
from ..graph.dims import dims_of, static
from ..nodes.anchor import Anchor
from .dataflow import Dataflow

_LONGEST_VIEW = 4


def joining_steps(x: ir.Value, flow: Dataflow) -> set[ir.Value]:
    """The Concat that gives `x` and the views that it reads, or none if it is to be a copy."""
    anchors, free = flow.anchors, flow.unclaimed
    if x not in free or flow.op_of(x) != "Concat" or x.is_graph_output():
        return set()
    readers = [anchors[use.node] for use in x.uses() if use.node in anchors and use.idx == 0]
    parts, axis = flow.sources[x], flow.movements[x].attributes["axis"]
    widths = static((dims_of(part) or ())[axis] for part in parts)
    if len(readers) < len(x.uses()) or not widths or len(parts) > MAX_PIECES:
        return set()

    steps, stored, unstored = {x}, [], 0
    for part in parts:
        is_own = len(flow.readers[part]) == 1
        for _ in range(_LONGEST_VIEW):
            if part in free and flow.is_free_view(part) and flow.op_of(part) != "Expand":
                steps.add(part)
                (part,) = flow.sources[part]
                is_own = is_own and all(each in steps for each in flow.readers[part])
        stored.append(part)
        unstored += part in free and (is_own or flow.is_view(part))
    # The model's own inputs and outputs, and what ONNX Runtime makes, keep their layout.
    is_ours = all(
        (part in flow.sources or part.producer() in anchors) and not part.is_graph_output()
        for part in stored
    )

    def is_taken(anchor: Anchor) -> bool:
        is_depth = axis == anchor.op.channel_axis % len(dims_of(x) or ())
        is_laid_out = anchor.operands[0].view is None and (
            is_ours or anchor.op.layout == "row-major"
        )
        return (
            is_depth
            and is_laid_out
            and anchor.op.takes_pieces(anchor.use, Pieces(widths, unstored))
        )

    return steps if all(map(is_taken, readers)) else set()
