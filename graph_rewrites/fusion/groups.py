"""Deciding which standard nodes become one custom node. All of fusion's safety is here.

Only the last node of a group has a result that is read outside it, and every other member leads
to that node. So the group can stand where its last node stood, and no cycle can form.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import onnx_ir as ir

from ...ops.spec.node_format import View
from ...ops.spec.program import MAX_STEPS
from ..graph.dims import dims_of, rank_of
from ..graph.values import FLOATS, RESHAPES, given_inputs, is_op, standard_op
from ..graph.views import (
    across_unit_reshape,
    broadcast_into,
    compose,
    identity,
    inverse,
    is_identity,
    permutation_of,
)
from ..nodes.anchor import Anchor
from ..nodes.elementwise import is_step, tensor_inputs
from ..report import Refusal, Report

_MAX_SIDE_STEPS = 8
"""A side computation on a broadcast operand is repeated for every element of the result."""

Frame = View | None
"""How the anchor's axes see a node's result. None while nothing has moved them."""


@dataclass
class Group:
    root: ir.Node
    """The anchor's node, or the last node of a group that has no anchor."""
    anchor: Anchor | None
    prologue: dict[ir.Node, Frame] = field(default_factory=dict)
    """The nodes before the anchor, in an order in which they can run."""
    epilogue: dict[ir.Node, Frame] = field(default_factory=dict)
    """The same for those after it. Transposes and reshapes among them only change the frame."""

    @property
    def last(self) -> ir.Node:
        return next(reversed(self.epilogue), self.root)

    @property
    def members(self) -> list[ir.Node]:
        earlier = self.anchor.earlier if self.anchor else {}
        return [*self.prologue, *earlier, self.root, *self.epilogue]


def find_groups(
    graph: ir.Graph, anchors: Mapping[ir.Node, Anchor], reserved: Set[ir.Node]
) -> list[Group]:
    """Disjoint groups, in the order of their last nodes. The graph must be sorted."""
    return _Grouper(graph, reserved).run(anchors)


class _Grouper:
    def __init__(self, graph: ir.Graph, reserved: Set[ir.Node]) -> None:
        self.nodes = list(graph)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.free = {node for node in self.nodes if node not in reserved}
        self.steps = {node for node in self.free if is_step(node)}
        # A graph output counts as a read that no group can absorb.
        self.reads = {
            value: len(value.uses()) + value.is_graph_output()
            for node in self.nodes
            for value in node.outputs
        }

    def run(self, anchors: Mapping[ir.Node, Anchor]) -> list[Group]:
        self.free.difference_update(anchors)
        # Epilogues go first: a step is cheapest on an accumulator that is already in registers.
        groups = [
            Group(node, a, epilogue=self.take_epilogue(node, a)) for node, a in anchors.items()
        ]
        for group in groups:
            assert group.anchor is not None
            room = min(_MAX_SIDE_STEPS, MAX_STEPS - len(group.anchor.steps) - len(group.epilogue))
            group.epilogue = self.with_feeders(group.epilogue, room)
            if group.anchor.takes_prologue:
                group.prologue = self.take_prologue(group.root)
            elif group.anchor.op.narrows_input:
                group.prologue = self.take_narrowing_cast(group.root)
        for node in reversed(self.nodes):
            if self.is_free_step(node):
                self.free.remove(node)
                epilogue = self.with_feeders({node: None}, MAX_STEPS - 1)
                if len(epilogue) > 1 or node.op_type not in ("Cast", "Identity"):
                    groups.append(Group(node, None, epilogue=epilogue))
        return sorted(groups, key=lambda group: self.position[group.last])

    def is_free_step(self, node: ir.Node | None) -> bool:
        return node in self.free and node in self.steps

    def take_epilogue(self, root: ir.Node, anchor: Anchor) -> dict[ir.Node, Frame]:
        """The most nodes after an anchor that leave a single value to be read outside them.

        Such a set is always a prefix of the anchor's descendants, taken in the graph's order.
        """
        frames: dict[ir.Value, Frame] = {}
        unread: dict[ir.Value, int] = {}
        waiting: list[int] = []
        members: list[ir.Node] = []
        best = 0
        node, frame = root, anchor.output_view
        while True:
            value = node.outputs[0]
            frames[value], unread[value] = frame, self.reads[value]
            if len(unread) == 1:
                best = len(members)
            readers = value.consumers()
            is_full = len(anchor.steps) + len(members) == MAX_STEPS
            if is_full or value.is_graph_output() or not self.free.issuperset(readers):
                break
            for reader in readers:
                heapq.heappush(waiting, self.position[reader])
            if not waiting:
                break
            node = self.nodes[heapq.heappop(waiting)]
            while waiting and waiting[0] == self.position[node]:
                heapq.heappop(waiting)
            can_join, frame = self.frame_in_epilogue(node, frames)
            if not can_join:
                break
            members.append(node)
            for source in given_inputs(node):
                if source in unread:
                    unread[source] -= 1
                    if not unread[source]:
                        del unread[source]
        self.free.difference_update(members[:best])
        return {member: frames[member.outputs[0]] for member in members[:best]}

    def frame_in_epilogue(
        self, node: ir.Node, frames: Mapping[ir.Value, Frame]
    ) -> tuple[bool, Frame]:
        """Whether a reader of the values in `frames` can join their epilogue, and in what frame."""
        inside = [value for value in given_inputs(node) if value in frames]
        frame = frames[inside[0]]
        if any(frames[value] != frame for value in inside):
            return False, None
        if node in self.steps:
            operands = [value for value in tensor_inputs(node) if value not in frames]
            return all(_fits(value, inside[0], frame) for value in operands), frame
        moved = _frame_across(node, frame) if inside == [node.inputs[0]] else None
        return moved is not None, None if moved is None or is_identity(moved) else moved

    def with_feeders(self, members: dict[ir.Node, Frame], room: int) -> dict[ir.Node, Frame]:
        """Add up to `room` steps that feed only these members, each before its first reader."""
        frames = dict(members)
        due = {node: self.position[node] for node in members}
        reads: dict[ir.Value, list[ir.Node]] = {}
        ready: list[tuple[int, ir.Value]] = []

        def visit(reader: ir.Node) -> None:
            for value in given_inputs(reader):
                reads.setdefault(value, []).append(reader)
                producer = value.producer()
                if self.is_free_step(producer) and len(reads[value]) == self.reads[value]:
                    assert producer is not None
                    heapq.heappush(ready, (-self.position[producer], value))

        for member in members:
            visit(member)
        while ready and len(frames) < len(members) + room:
            position, value = heapq.heappop(ready)
            node, readers = self.nodes[-position], reads[value]
            frame = frames[readers[0]]
            if any(frames[reader] != frame for reader in readers):
                continue
            if frame is not None and any(v.shape is None for v in tensor_inputs(node)):
                continue
            self.free.remove(node)
            frames[node], due[node] = frame, min(due[reader] for reader in readers)
            visit(node)
        return {n: frames[n] for n in sorted(frames, key=lambda n: (due[n], self.position[n]))}

    def take_prologue(self, root: ir.Node) -> dict[ir.Node, Frame]:
        """The steps that compute only the anchor's first input."""
        x = given_inputs(root)[0]
        last = x.producer()
        if last is None or not self.is_free_step(last) or self.reads[x] > 1:
            return {}
        self.free.remove(last)
        return self.with_feeders({last: None}, MAX_STEPS - 1)

    def take_narrowing_cast(self, root: ir.Node) -> dict[ir.Node, Frame]:
        """A Cast of the first input from float32, which the kernel does by itself."""
        x = given_inputs(root)[0]
        cast = x.producer()
        if cast is None or not self.is_free_step(cast) or cast.op_type != "Cast":
            return {}
        source = given_inputs(cast)[0]
        narrows = source.dtype == ir.DataType.FLOAT and x.dtype in FLOATS
        if not narrows or self.reads[x] > 1 or self.is_free_step(source.producer()):
            return {}
        self.free.remove(cast)
        return {cast: None}


def operand_view(value: ir.Value, frame: Frame) -> View | None:
    """How the anchor's axes see an operand of a step in this frame."""
    return None if frame is None else broadcast_into(frame, rank_of(value) or 0)


def _fits(operand: ir.Value, result: ir.Value, frame: Frame) -> bool:
    """False if the operand visibly broadcasts `result` to a larger shape, or needs a rank."""
    if operand.shape is None or result.shape is None:
        return frame is None
    if len(operand.shape) > len(result.shape):
        return False
    dims = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    return not any(ours == 1 and theirs != 1 for theirs, ours in dims)


def _frame_across(node: ir.Node, frame: Frame) -> View | None:
    """The frame after a node that only rearranges axes, or None if no view can express it."""
    source, result = given_inputs(node)[0], node.outputs[0]
    before, after = dims_of(source), dims_of(result)
    if before is None or after is None or result.dtype is None:
        return None
    view = identity(len(before)) if frame is None else frame
    if (perm := permutation_of(node)) is not None:
        return compose(view, inverse(perm))
    if is_op(node, *RESHAPES):
        return across_unit_reshape(view, before, after)
    return None


def without_bare_products(groups: list[Group], report: Report) -> list[Group]:
    """cuBLAS runs large plain matrix products with nothing to fuse faster than our kernels."""
    kept = []
    for group in groups:
        if _suits_cublas(group):
            report.leave_alone(group.root, Refusal("it is large and bare, so cuBLAS is faster"))
        else:
            kept.append(group)
    return kept


def _suits_cublas(group: Group) -> bool:
    """Seeing through a Transpose is a fusion too: it saves a copy."""
    anchor = group.anchor
    if anchor is None or anchor.steps or group.epilogue:
        return False
    sources = [standard_op(operand.value.producer()) for operand in anchor.operands]
    return "Transpose" not in sources and anchor.op.loses_to_cublas(anchor.use)
