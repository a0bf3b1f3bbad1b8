"""Share a graph's steps out among its anchors, and group those that are left."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ..graph.values import RESHAPES, given_inputs
from .dataflow import Dataflow
from .epilogues import follow
from .feeders import MAX_READS, feed, with_feeders
from .groups import Group
from .merging import merged


def partition(flow: Dataflow) -> list[Group]:
    """In the order of their first results."""
    # Epilogues go first: a step is cheapest on an accumulator that is already in registers.
    groups = [follow(flow, root, anchor) for root, anchor in flow.anchors.items()]
    for group in groups:
        feed(flow, group)
    groups += _without_anchors(flow, groups)
    return merged(flow, sorted(groups, key=lambda group: flow.position[group.results[0]]))


def _without_anchors(flow: Dataflow, anchored: Sequence[Group]) -> list[Group]:
    """A group for each remaining step whose result must be stored, from the last to the first."""
    absorbed = {node for root, anchor in flow.anchors.items() for node in (root, *anchor.earlier)}
    stored = {x for group in anchored for x in group.inputs(flow)}

    def is_standard(node: ir.Node) -> bool:
        return node not in absorbed and node.outputs[0] not in flow.sources

    groups = []
    for value in filter(flow.unclaimed.__contains__, reversed(flow.values)):
        if value in stored or value.is_graph_output() or any(map(is_standard, value.consumers())):
            steps = with_feeders(flow, [value], most_reads=MAX_READS, recounts=True)
            group = Group([value], epilogue=steps)
            copies_nothing = all(flow.op_of(x) in (*RESHAPES, "Identity") for x in group.epilogue)
            if copies_nothing and (node := value.producer()):  # Nor does ONNX Runtime.
                stored.update(given_inputs(node))
            else:
                groups.append(group)
                stored |= group.inputs(flow)
    return groups
