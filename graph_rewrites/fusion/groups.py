"""Deciding which standard nodes become one custom node.

A planner can run any program, at worst with one more launch, so most rules here are about speed.
Two keep the graph valid. Only a group's results are read outside it, apart from views, which each
reader repeats. And all its inputs come before its first result, so it can stand there.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..graph.values import FLOATS, RESHAPES, given_inputs, is_op
from ..nodes.anchor import Anchor
from ..nodes.movements import INVERTIBLE, REPEATING
from .concats import joining_steps
from .dataflow import Dataflow
from .gated_units import is_gate

_MAX_SIDE_STEPS = 8
"""A side computation on a broadcast operand is repeated for every element of the result."""

_MAX_READS, _MAX_READS_BY_ANCHOR = 16, 2
"""At how many places a tensor may be read for one element. An anchor has few registers to spare."""

_MAX_RESULTS = 4
_RANGES = ("Slice", "Split")
_REORDERINGS = set(INVERTIBLE) - set(_RANGES)

Path = tuple[object, ...]
"""The movements between a value and a group's result. Each path takes a load of its own."""


@dataclass(eq=False)
class Group:
    results: list[ir.Value]
    root: ir.Node | None = None
    anchor: Anchor | None = None
    spine: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """The anchor's result and what follows from it, each with the last value that moved it."""
    epilogue: set[ir.Value] = field(default_factory=set)
    """All steps after the anchor, and those that feed them."""
    prologues: dict[int, set[ir.Value]] = field(default_factory=dict)
    """The steps before each of the anchor's operands."""
    narrowing: ir.Node | None = None
    """A Cast of the first operand that the kernel does by itself."""
    is_gated: bool = False
    """Its results have half the anchor's columns, and its kernel cannot move them."""

    def operand(self, index: int) -> ir.Value:
        assert self.anchor is not None
        if index == 0 and self.narrowing:
            return given_inputs(self.narrowing)[0]
        return self.anchor.operands[index].value

    def inputs(self, flow: Dataflow) -> set[ir.Value]:
        """The tensors that it reads."""
        found = {x for value in self.epilogue for x in flow.sources[value]}
        found -= {*self.epilogue, *self.spine}
        for index in range(len(self.anchor.operands) if self.anchor else 0):
            steps = self.prologues.get(index, set())
            found |= {self.operand(index), *(x for v in steps for x in flow.sources[v])} - steps
        return found


def find_groups(flow: Dataflow, anchors: Mapping[ir.Node, Anchor]) -> list[Group]:
    """In the order of their first results."""
    return _Grouper(flow).run(anchors)


class _Grouper:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.free = set(flow.sources)
        self.awaited: set[ir.Value] = set()
        """The views that cost their readers nothing, and so are left to them."""

    def run(self, anchors: Mapping[ir.Node, Anchor]) -> list[Group]:
        self.note_awaited({root for root, anchor in anchors.items() if anchor.op.takes_any_view})
        # Epilogues go first: a step is cheapest on an accumulator that is already in registers.
        groups = [self.follow(node, anchor) for node, anchor in anchors.items()]
        for group in groups:
            self.feed(group, anchors)
        absorbed = {node for root, anchor in anchors.items() for node in (root, *anchor.earlier)}
        stored = {x for group in groups for x in group.inputs(self.flow)}
        for value in reversed(self.flow.values):
            others = (use.node for use in value.uses() if use.node not in absorbed)
            is_stored = value.is_graph_output() or any(
                n.outputs[0] not in self.flow.sources for n in others
            )
            if value not in self.free or not (is_stored or value in stored):
                continue
            group = Group([value], epilogue=self.with_feeders([value], most_reads=_MAX_READS))
            if all(self.flow.op_of(step) in (*RESHAPES, "Identity") for step in group.epilogue):
                # ONNX Runtime does these for nothing.
                stored.update(given_inputs(cast(ir.Node, value.producer())))
            else:
                groups.append(group)
                stored |= group.inputs(self.flow)
        return self.merged(sorted(groups, key=lambda group: self.flow.position[group.results[0]]))

    def note_awaited(self, roots: set[ir.Node]) -> None:
        def awaits(node: ir.Node) -> bool:
            return node in roots or is_op(node, "Shape") or self.awaited.issuperset(node.outputs)

        for value in filter(self.flow.is_view_or_repeat, reversed(self.flow.values)):
            if not value.is_graph_output() and all(map(awaits, value.consumers())):
                self.awaited.add(value)

    def follow(self, root: ir.Node, anchor: Anchor) -> Group:
        """Take the most steps after an anchor that leave a single value to be read outside them.

        Such a set is always a prefix of the anchor's descendants, taken in the graph's order.
        """
        flow, value = self.flow, root.outputs[0]
        spine, unread, waiting, best = {value: value}, {}, list[int](), 1
        gate: set[ir.Value] = set()  # The frames of a gate's two parts, once they have met.
        is_storable = True
        while True:
            unread[value] = len(flow.readers[value])
            # A reader takes a range for nothing, where a kernel would need masks to store it.
            is_range = flow.op_of(value) in _RANGES and not value.is_graph_output()
            if len(unread) == 1 and is_storable and not is_range:
                best = len(spine)
            is_full = len(anchor.steps) + len(spine) > MAX_STEPS
            if is_full or any(x not in self.free or x in self.awaited for x in flow.readers[value]):
                break
            for reader in filter(None, flow.readers[value]):
                heapq.heappush(waiting, flow.position[reader])
            while waiting and flow.values[waiting[0]] in spine:
                heapq.heappop(waiting)
            if not waiting or not (
                frames := self.frames_of(value := flow.values[waiting[0]], spine)
            ):
                break
            if len(frames) == 2 and not gate and is_gate(anchor, root.outputs[0], value):
                gate, is_storable = set(frames), True
            if not gate.issuperset(frames) and (gate or len(frames) > 1):
                break
            if movement := flow.movements.get(value):  # Only a gate undoes a Select, or a step.
                is_storable &= movement.op in INVERTIBLE and "steps" not in movement.attributes
            spine[value] = frames[0]
            for source in filter(unread.__contains__, flow.sources[value]):
                unread[source] -= 1
                if not unread[source]:
                    del unread[source]
        first, *steps = spine = dict(list(spine.items())[:best])
        self.free.difference_update(steps)
        is_gated = bool(gate) and gate <= spine.keys()
        return Group([[first, *steps][-1]], root, anchor, spine, set(steps), is_gated=is_gated)

    def frames_of(self, value: ir.Value, spine: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
        """The values that last moved the anchor's result on its ways to this step, if it may."""
        sources = self.flow.sources[value]
        if movement := self.flow.movements.get(value):
            return [value] if movement.op in (*INVERTIBLE, "Select") else []
        inside = [x for x in sources if x in spine]
        if any(_grows(inside[0], x) for x in sources):
            return []
        return list(dict.fromkeys(spine[x] for x in inside))

    def feed(self, group: Group, anchors: Mapping[ir.Node, Anchor]) -> None:
        assert group.anchor is not None
        anchor = group.anchor
        group.epilogue = self.with_feeders(group.epilogue, _MAX_SIDE_STEPS)
        for index in anchor.loaded_operands:
            x, steps = group.operand(index), set[ir.Value]()
            taps = self.flow.movements[x].taps if x in self.flow.movements else 1
            is_own = x in self.free and len(self.flow.readers[x]) == 1
            is_own = is_own and taps <= _MAX_READS_BY_ANCHOR
            if index == 0 and (joining := joining_steps(x, self.flow, anchors, self.free)):
                steps = joining
            elif is_own and index in anchor.read_once:
                steps = self.with_feeders([x], _MAX_SIDE_STEPS)
            elif anchor.op.takes_any_view:
                steps = self.all_views_before(x)
            elif is_own and index == 0 and anchor.takes_prologue:
                steps = self.with_feeders([x])
                is_strided = all(
                    v not in self.flow.movements or self.flow.is_view(v) for v in steps
                )
                steps = steps if is_strided or anchor.op.takes_maps else set()
            elif is_own and index == 0 and anchor.op.narrows_input and self.is_narrowing(x):
                group.narrowing, x = x.producer(), self.flow.sources[x][0]
                is_own = len(self.flow.readers[x]) == 1
            if steps := steps or self.views_before(x, is_own):
                group.prologues[index] = steps

    def is_narrowing(self, x: ir.Value) -> bool:
        """Whether it is a Cast from float32 that no other step would share a launch with."""
        if self.flow.op_of(x) != "Cast":
            return False
        source = self.flow.sources[x][0]
        is_alone = source not in self.free or self.flow.is_view(source)
        narrows = source.dtype == ir.DataType.FLOAT and x.dtype in FLOATS
        return narrows and is_alone

    def views_before(self, x: ir.Value, is_own: bool) -> set[ir.Value]:
        steps: set[ir.Value] = set()
        while x in self.free and len(steps) < MAX_STEPS:
            if not (self.flow.is_view(x) if is_own else self.flow.is_free_view(x)):
                break
            steps.add(x)
            (x,) = self.flow.sources[x]
            is_own = is_own and len(self.flow.readers[x]) == 1
        # Behind them may be a copy, which can put its result in any order at no cost.
        return steps if not (is_own and x in self.free) else set()

    def all_views_before(self, x: ir.Value) -> set[ir.Value]:
        steps: set[ir.Value] = set()
        while x in self.free and len(steps) < MAX_STEPS:
            if x.is_graph_output() or not self.flow.is_view_or_repeat(x):
                break
            steps.add(x)
            (x,) = self.flow.sources[x]
        return steps

    def with_feeders(
        self,
        members: Iterable[ir.Value],
        room: int = MAX_STEPS,
        most_reads: int = _MAX_READS_BY_ANCHOR,
    ) -> set[ir.Value]:
        """Add the views that these steps read, and the steps that feed nothing else.

        `room` is how many of the latter, though never more than a program holds.
        """
        flow, steps = self.flow, set(members)
        own = set(steps)
        paths: dict[ir.Value, set[Path]] = {value: {()} for value in steps}
        repeated: set[ir.Value] = set()
        waiting: list[int] = []

        def visit(reader: ir.Value) -> None:
            movement = flow.movements.get(reader)
            for index, source in enumerate(flow.sources[reader]):
                if source in self.free and source not in steps:
                    heapq.heappush(waiting, -flow.position[source])
                    ways = range(movement.taps if movement and index == 0 else 1)
                    longer = {(*p, reader, index, n) for p in paths[reader] for n in ways}
                    paths.setdefault(source, set()).update(longer if movement else paths[reader])
                    if reader in repeated or (movement and movement.op in REPEATING and index == 0):
                        repeated.add(source)

        for member in own:
            visit(member)
        while waiting and len(steps) < MAX_STEPS:
            value = flow.values[-heapq.heappop(waiting)]
            if value in steps:
                continue
            movement, is_own = flow.movements.get(value), own.issuperset(flow.readers[value])
            if len(paths[value]) * (movement.taps if movement else 1) > most_reads:
                continue
            if not flow.is_view(value):
                is_cheap = value not in repeated or flow.op_of(value) == "Cast" or movement
                if not (is_own and is_cheap and room > 0):
                    continue
                room -= 1
            elif not (is_own or flow.is_free_view(value)):
                continue
            steps.add(value)
            own.update([value] * is_own)
            visit(value)
        return steps

    def merged(self, groups: Sequence[Group]) -> list[Group]:
        """Give a group that has no anchor to an earlier one, as a further result."""
        flow, kept = self.flow, list[Group]()
        makers: dict[ir.Value, Group] = {}
        for group in groups:
            inputs = group.inputs(flow)
            hosts = [makers[x] for x in inputs if x in makers] + kept[-1:]
            host = next((each for each in hosts if self.can_merge(each, group, inputs)), group)
            if host is group:
                kept.append(group)
            else:
                host.results += group.results
                host.epilogue |= group.epilogue
            makers[group.results[0]] = host
        return kept

    def can_merge(self, host: Group, group: Group, inputs: set[ir.Value]) -> bool:
        flow, start = self.flow, self.flow.position[host.results[0]]
        steps = len(host.epilogue | group.epilogue) + (len(host.anchor.steps) if host.anchor else 0)
        if group.anchor or steps > MAX_STEPS or len(host.results) == _MAX_RESULTS:
            return False
        if any(
            all(is_op(n, "Shape") for n in y.consumers()) and y.uses()
            for y in (*host.results, *group.results)
        ):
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
            return len(read) == 1 and not _grows(*read, *group.results)
        return not host.anchor and not inputs.isdisjoint(host.inputs(flow))


def _grows(result: ir.Value, operand: ir.Value) -> bool:
    """Whether the operand visibly broadcasts `result` to a larger shape."""
    if operand.shape is None or result.shape is None:
        return False
    dims = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    return len(operand.shape) > len(result.shape) or any(
        ours == 1 != theirs for theirs, ours in dims
    )
