"""Choose the order in which each value's axes are stored.

A backward sweep learns what each value's readers would like, and a forward sweep decides. An order
passes through every step, also one that moves data, so a Transpose between two kernels is free.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ...ops.spec.node_format import View
from ..graph.dims import dims_of, rank_of
from ..graph.layouts import (
    Layout,
    channels_last,
    compose,
    follow,
    identity,
    inverse,
    is_identity,
    moves_data,
)
from ..graph.orders import Order
from ..graph.values import RESHAPES, is_op
from ..grouping.dataflow import Dataflow
from ..grouping.groups import Group


def choose_layouts(flow: Dataflow, groups: Sequence[Group]) -> dict[ir.Value, Layout]:
    """For the groups' results, and the constants that their steps read. Others stay as they are."""
    return _Chooser(flow, groups).run()


def _stored(value: ir.Value, layout: Layout) -> Order:
    return Order.of(layout, dims_of(value) or ())


def _row_major(value: ir.Value) -> Order:
    return _stored(value, identity(rank_of(value) or 0))


class _Chooser:
    def __init__(self, flow: Dataflow, groups: Sequence[Group]) -> None:
        self.flow, self.groups = flow, groups
        self.results = {value for group in groups for value in group.results}
        self.anchored = {group.spine[0]: group for group in groups if group.anchor}
        self.spines = {value for group in groups for value in group.spine}
        steps = (each for group in groups for each in (group.epilogue, *group.prologues.values()))
        self.steps = set[ir.Value]().union(
            *steps, *(g.narrowing.outputs for g in groups if g.narrowing)
        )
        self.ours = {*self.steps, *self.anchored}
        self.ours |= {n.outputs[0] for g in groups if g.anchor for n in g.anchor.earlier}
        self.orders: dict[ir.Value, Order] = {}
        """How each value is stored, or would be if it were."""
        self.wishes: dict[ir.Value, Order] = {}
        """The order in which a value would reach an anchor as that likes it."""

    def run(self) -> dict[ir.Value, Layout]:
        for group in self.anchored.values():
            if group.anchor and group.anchor.op.layout == "channels-last":
                for value in group.spine:
                    self._flow_into(value)
            for index, operand in enumerate(group.anchor.operands if group.anchor else ()):
                if group.anchor and index in group.anchor.op.row_major:
                    self.wishes[operand.value] = _row_major(operand.value)
        for value in reversed(self.flow.values):
            self._pass_wish(value)
        for group in self.groups:
            self._reorder_before_resize(group)
        layouts: dict[ir.Value, Layout] = {}
        for value in self.flow.values:
            self._flow_into(value)
            if value in self.results and value.shape is not None:
                layouts[value] = self._decide(value)
            if value in self.steps and value not in self.flow.movements and value in self.orders:
                frame = self.orders[value].layout
                for x in self.flow.sources[value]:
                    if x.is_initializer() and (rank := rank_of(x) or 0) <= len(frame):
                        layouts.setdefault(x, follow(identity(rank), frame))
            if value in layouts:
                self.orders[value] = _stored(value, layouts[value])
        return {value: layout for value, layout in layouts.items() if not is_identity(layout)}

    def _pass_wish(self, value: ir.Value) -> None:
        wish = self.orders.get(value) or (
            None if self._is_pinned(value) else self.wishes.get(value)
        )
        if not wish:
            return
        if value in self.anchored:
            frame = compose(self._output_view(value), wish.layout)
            for x, view in self._aligned_operands(value):
                self.wishes.setdefault(x, _stored(x, follow(view, frame)))
        for x in self.flow.sources[value] if value in self.steps else ():
            if order := self._across(value, x, wish, backwards=True):
                self.wishes.setdefault(x, order)

    def _reorder_before_resize(self, group: Group) -> None:
        """If a resized image must have the model's layout, its source is cheaper to reorder."""
        if all(self._is_rigid(y) and y not in self.wishes for y in group.results):
            for step in (step for step in group.epilogue if self.flow.op_of(step) == "Resize"):
                (x,) = self.flow.sources[step]
                self.wishes.setdefault(x, _row_major(x))

    def _flow_into(self, value: ir.Value) -> None:
        """Note the order in which a kernel would rather write this value."""
        if value.shape is None:
            return
        options: list[Order | None] = []
        if (group := self.anchored.get(value)) and group.anchor:
            view = self._output_view(value)
            if group.anchor.op.layout == "channels-last" and view:
                options = [_stored(value, follow(view, channels_last(len(view))))]
            elif group.anchor.op.layout == "as its inputs":
                moved = (pair for pair in self._aligned_operands(value) if self._is_moved(pair[0]))
                frames = (compose(seen, self.orders[x].layout) for x, seen in moved)
                options = [_stored(value, follow(view, frame)) for frame in frames]
        elif value in self.steps:
            sources = self.flow.sources[value]
            inside = [x for x in sources if x in self.spines and x not in self.results]
            if value in self.flow.movements:
                sources = sources if self.flow.op_of(value) == "Concat" else sources[:1]
            leading = inside or [x for x in sources if self._is_moved(x)] or sources[:1]
            options = [self._across(value, x, self._order_of(x), backwards=False) for x in leading]
        self.orders[value] = next(filter(None, options), _row_major(value))

    def _decide(self, value: ir.Value) -> Layout:
        assert value.shape is not None
        wish = None if self._is_pinned(value) else self.wishes.get(value)
        if not self._is_rigid(value):
            return (wish or self.orders[value]).layout
        is_wished = wish and moves_data(wish.layout, value.shape.dims)
        return wish.layout if wish and is_wished else identity(len(value.shape))

    def _across(
        self, step: ir.Value, source: ir.Value, order: Order, backwards: bool
    ) -> Order | None:
        """The order on the other side of a step that keeps the same elements innermost."""
        before, after = dims_of(source), dims_of(step)
        if before is None or after is None:
            return None
        op, there = self.flow.op_of(step), before if backwards else after
        if op == "Transpose":
            perm = self.flow.movements[step].attributes["perm"]
            return order.transposed(inverse(perm) if backwards else perm)
        if op == "Select":
            axis = self.flow.movements[step].attributes["axis"]
            thin = (*before[:axis], 1, *before[axis + 1 :])
            if backwards:
                return order.reshaped(thin).resized(before)
            return order.resized(thin).reshaped(after)
        if op in RESHAPES:
            return order.reshaped(there)
        if op == "GatherElements" and backwards and source is self.flow.sources[step][0]:
            return None  # Which of its elements are read together is up to the indices.
        is_grid = op == "GridSample" and source is not self.flow.sources[step][0]
        return order.resized(there) if len(before) == len(after) and not is_grid else None

    def _output_view(self, value: ir.Value) -> View:
        anchor = self.anchored[value].anchor
        kept, dropped = iter(range(rank_of(value) or 0)), anchor.dropped_axes if anchor else ()
        rank = (rank_of(value) or 0) + len(dropped)
        return tuple(None if axis in dropped else next(kept) for axis in range(rank))

    def _aligned_operands(self, value: ir.Value) -> Iterator[tuple[ir.Value, View]]:
        """Those whose axes all correspond to the axes of the anchor's result, with their views."""
        anchor, rank = self.anchored[value].anchor, len(self._output_view(value))
        assert anchor is not None
        for index, operand in enumerate(anchor.operands):
            if index not in anchor.op.own_axes and rank_of(operand.value) == rank:
                yield operand.value, operand.view or identity(rank)

    def _order_of(self, value: ir.Value) -> Order:
        return self.orders.get(value) or _row_major(value)

    def _is_moved(self, value: ir.Value) -> bool:
        return moves_data(self._order_of(value).layout, dims_of(value) or ())

    def _is_pinned(self, value: ir.Value) -> bool:
        """Whether it must be stored in the model's own layout."""
        return value.is_graph_output() or any(n.graph is not value.graph for n in value.consumers())

    def _is_rigid(self, value: ir.Value) -> bool:
        """Whether some reader needs it in the model's own layout."""
        if self._is_pinned(value):
            return True
        readers = [n for n in value.consumers() if not is_op(n, "Shape", "Size")]
        return any(
            n.outputs[0] not in self.flow.sources and n.outputs[0] not in self.ours for n in readers
        ) or any(step not in self.steps for step in filter(None, self.flow.readers[value]))
