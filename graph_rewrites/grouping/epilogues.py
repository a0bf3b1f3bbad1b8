"""How far an anchor's kernel follows its result."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..nodes.anchor import Anchor
from ..nodes.movements import INVERTIBLE, RANGES
from .dataflow import Dataflow
from .gated_units import is_gate
from .groups import Group, grows


def follow(flow: Dataflow, root: ir.Node, anchor: Anchor) -> Group:
    """Claim the most steps after an anchor that leave a single value to be read outside them.

    Such a set is always a prefix of the anchor's descendants, taken in the graph's order.
    """
    spine, length = _Spine(flow, anchor, root.outputs[0]), 1
    # The node will stand at its first result, which must be before the readers of its presents.
    readers = (node for present in root.outputs[1:] for node in present.consumers())
    end = min((flow.position[node.outputs[0]] for node in readers), default=len(flow.values))
    for value in _descendants(flow, root.outputs[0]) if anchor.op.takes_epilogue else ():
        if flow.position[value] >= end or not spine.extend(value):
            break
        if spine.may_end_at(value):
            length = len(spine.frames)
    _, *steps = values = list(spine.frames)[:length]
    flow.unclaimed.difference_update(steps)
    is_gated = bool(spine.gate) and spine.gate.issubset(values)
    group = Group(values[-1:], root, anchor, values, set(steps), is_gated=is_gated)
    flow.position |= dict.fromkeys(group.presents, flow.position[values[-1]])
    return group


def _descendants(flow: Dataflow, value: ir.Value) -> Iterator[ir.Value]:
    """In the graph's order, up to the first that has a reader which no epilogue can take."""
    waiting, seen = list[int](), set[ir.Value]()
    while all(x in flow.unclaimed and x not in flow.awaited for x in flow.readers[value]):
        for reader in set(filter(None, flow.readers[value])) - seen:
            seen.add(reader)
            heapq.heappush(waiting, flow.position[reader])
        if not waiting:
            return
        yield (value := flow.values[heapq.heappop(waiting)])


class _Spine:
    def __init__(self, flow: Dataflow, anchor: Anchor, start: ir.Value) -> None:
        self.flow, self.anchor, self.start = flow, anchor, start
        self.frames = {start: start}
        """Its values, each with the last one that moved the anchor's result."""
        self.unread = {start: len(flow.readers[start])}
        """For those that have readers outside it, how many."""
        self.gate: set[ir.Value] = set()
        """The frames of a gate's two parts, once they have met."""
        self.is_storable = True

    def may_end_at(self, value: ir.Value) -> bool:
        # A reader takes a range for nothing, where a kernel would need masks to store it.
        is_range = self.flow.op_of(value) in RANGES and not value.is_graph_output()
        is_wasteful = is_range or self.flow.is_left_to_readers(value)
        return len(self.unread) == 1 and self.is_storable and not is_wasteful

    def extend(self, step: ir.Value) -> bool:
        """False if a kernel cannot follow the anchor's result to this step."""
        frames = self._frames_of(step)
        if len(frames) == 2 and not self.gate and is_gate(self.anchor, self.start, step):
            self.gate, self.is_storable = set(frames), True
        fits = self.gate.issuperset(frames) if self.gate else len(frames) == 1
        if not (frames and fits) or len(self.anchor.steps) + len(self.frames) > MAX_STEPS:
            return False
        if movement := self.flow.movements.get(step):  # Only a gate undoes a Select, or a stride.
            self.is_storable &= movement.op in INVERTIBLE and "steps" not in movement.attributes
        self.frames[step] = frames[0]
        for source in filter(self.unread.__contains__, self.flow.sources[step]):
            self.unread[source] -= 1
            if not self.unread[source]:
                del self.unread[source]
        self.unread[step] = len(self.flow.readers[step])
        return True

    def _frames_of(self, step: ir.Value) -> list[ir.Value]:
        """One for each way by which the result arrives, or none if the step would repeat it."""
        if movement := self.flow.movements.get(step):
            return [step] if movement.op in (*INVERTIBLE, "Select") else []
        sources = self.flow.sources[step]
        inside = [x for x in sources if x in self.frames]
        if any(grows(inside[0], x) for x in sources):
            return []
        return list(dict.fromkeys(self.frames[x] for x in inside))
