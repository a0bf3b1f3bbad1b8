"""Nodes with several outputs, which share a launch and often their loads."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..graph.values import is_op
from ..nodes.movements import INVERTIBLE, RANGES
from .dataflow import Dataflow
from .groups import Group, grows

_MAX_RESULTS = 4
_REORDERINGS = set(INVERTIBLE) - set(RANGES)


def merged(flow: Dataflow, groups: Sequence[Group]) -> list[Group]:
    """Give a group that has no anchor to an earlier one, as a further result."""
    kept: list[Group] = []
    makers: dict[ir.Value, Group] = {}
    for group in groups:
        inputs = group.inputs(flow)
        hosts = [makers[x] for x in inputs if x in makers] + kept[-1:]
        host = next((each for each in hosts if _can_merge(flow, each, group, inputs)), group)
        if host is group:
            kept.append(group)
        else:
            host.results += group.results
            host.epilogue |= group.epilogue
        makers[group.results[0]] = host
    return kept


def _can_merge(flow: Dataflow, host: Group, group: Group, inputs: set[ir.Value]) -> bool:
    start = flow.position[host.results[0]]
    steps = len(host.epilogue | group.epilogue) + (len(host.anchor.steps) if host.anchor else 0)
    if group.anchor or steps > MAX_STEPS or len(host.results) == _MAX_RESULTS:
        return False
    if host.anchor and not host.anchor.op.takes_epilogue:
        return False
    if any(map(_is_only_measured, (*host.results, *group.results))):
        return False  # It will be dead once the steps have their own formulas for its sizes.
    movements = [flow.movements[value] for value in group.epilogue if value in flow.movements]
    needed = inputs | {measure.value for each in movements for measure in each.measures}
    if any(flow.position.get(x, -1) >= start and x not in host.results for x in needed):
        return False
    if read := inputs.intersection(host.results):  # It goes on from the host's registers.
        if movements:
            is_reordered = all(each.op in _REORDERINGS for each in movements)
            can_move = bool(host.anchor) and not host.is_gated
            return can_move and is_reordered and len(movements) == len(group.epilogue)
        return len(read) == 1 and not grows(*read, *group.results)
    return not host.anchor and not inputs.isdisjoint(host.inputs(flow))


def _is_only_measured(value: ir.Value) -> bool:
    return bool(value.uses()) and all(is_op(node, "Shape") for node in value.consumers())
