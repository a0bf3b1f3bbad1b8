"""Choose the order in which each value's axes are stored.

A backward sweep learns what each value's readers would like, and a forward sweep decides. Custom
nodes read and write any layout through their views, and see through the model's Transposes, so a
copy is needed only where a standard node reads a value that is stored for a convolution.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...ops.kernels.rowwise import LAYOUT_CHANGE
from ...ops.spec.node_format import DOMAIN, View, stored_through
from ...ops.spec.program import input_name
from ..graph.builder import Inserter
from ..graph.dims import rank_of
from ..graph.values import (
    FLOATS,
    add_constant,
    constant_of,
    given_inputs,
    integers_of,
    is_op,
    replace_node,
    unique_name,
)
from ..graph.views import (
    Layout,
    chain,
    channels_last,
    compose,
    follow,
    identity,
    inverse,
    is_identity,
    moves_data,
    permutation_of,
)
from ..nodes.description import Fusion, Fusions, Operation
from .axis_rules import AxisRule, axis_rule


def assign_layouts(graph: ir.Graph, fusions: Fusions) -> None:
    """Update views, axis arguments and shapes. Transposes that are seen through become dead."""
    nodes = list(graph)
    rules = {node: rule for node in nodes if (rule := axis_rule(node))}
    demand = _Demand(graph, fusions, rules)
    storage = _Storage(graph, fusions)
    for node in nodes:
        if node in fusions:
            storage.place_custom(node, demand)
        elif (perm := permutation_of(node)) is not None:
            storage.see_through(node, perm)
        elif is_op(node, "Shape", "Size"):
            storage.measure(node)
        else:
            storage.place_standard(node, rules.get(node), demand)
    storage.permute_shapes()
    _remove_cancelled_transposes(nodes, demand.pinned)


def _remove_cancelled_transposes(nodes: list[ir.Node], pinned: set[ir.Value]) -> None:
    """A pinned result keeps its Transpose alive, unless the stored tensor can take its name."""
    for node in nodes:
        perm = permutation_of(node)
        if perm is not None and is_identity(perm) and node.outputs[0] in pinned:
            stored = given_inputs(node)[0]
            if stored.producer() is not None and stored not in pinned:
                pinned.add(stored)
                replace_node(node, stored)


def _output_view(node: ir.Node, fusion: Fusion) -> View:
    return fusion.output_view or identity(rank_of(node.outputs[0]) or 0)


def _aligned_inputs(node: ir.Node, fusion: Fusion) -> Iterator[tuple[ir.Value, View]]:
    """The inputs whose axes all correspond to those of the node's result, with their views."""
    rank = len(_output_view(node, fusion))
    for index, (value, view) in enumerate(zip(given_inputs(node), fusion.input_views, strict=True)):
        if index not in fusion.op.own_axes and rank_of(value) == rank:
            yield value, view or identity(rank)


class _Demand:
    """What the readers of each value ask of its layout."""

    def __init__(self, graph: ir.Graph, fusions: Fusions, rules: dict[ir.Node, AxisRule]) -> None:
        self.wishes: dict[ir.Value, Layout] = {}
        """The layout in which a value would reach a convolution channels-last."""
        self.rigid: set[ir.Value] = set()
        """Values that some reader needs in the model's own layout."""
        self.pinned = {
            value
            for node in graph
            for value in node.outputs
            if value.is_graph_output() or any(r.graph is not graph for r in value.consumers())
        }
        """Values that must be stored in the model's own layout."""
        for node in reversed(graph):
            if node in fusions:
                self._from_custom(node, fusions[node])
            elif (perm := permutation_of(node)) is not None:
                if wish := self.wishes.get(node.outputs[0]):
                    self.wishes.setdefault(given_inputs(node)[0], chain(inverse(perm), wish))
            elif not is_op(node, "Shape", "Size"):
                self._from_standard(node, rules.get(node))

    def wish_of(self, node: ir.Node) -> Layout | None:
        if not self.pinned.isdisjoint(node.outputs):
            return None
        return next((self.wishes[value] for value in node.outputs if value in self.wishes), None)

    def is_rigid(self, node: ir.Node) -> bool:
        return any(value in self.rigid or value in self.pinned for value in node.outputs)

    def _from_custom(self, node: ir.Node, fusion: Fusion) -> None:
        view = _output_view(node, fusion)
        if fusion.op.layout == "channels-last" and view:
            frame: View = channels_last(len(view))
        elif wish := self.wish_of(node):
            frame = compose(view, wish)
        else:
            return
        for value, seen in _aligned_inputs(node, fusion):
            self.wishes.setdefault(value, follow(seen, frame))

    def _from_standard(self, node: ir.Node, rule: AxisRule | None) -> None:
        wish = self.wish_of(node)
        passing = rule.tensors if rule and (wish or not self.is_rigid(node)) else ()
        for index, value in enumerate(node.inputs):
            if value is not None and index not in passing:
                self.rigid.add(value)
            elif value is not None and wish and rank_of(value) == len(wish):
                self.wishes.setdefault(value, wish)


class _Storage:
    """Where each value is stored. Shapes keep the model's own order until `permute_shapes`."""

    def __init__(self, graph: ir.Graph, fusions: Fusions) -> None:
        self.graph = graph
        self.fusions = fusions
        self.permuted: dict[ir.Value, Layout] = {}
        self.aliases: dict[ir.Value, tuple[ir.Value, Layout]] = {}
        """The results of Transposes, as views of what they transpose."""
        self.copies: dict[tuple[ir.Value, Layout], ir.Value] = {}

    def locate(self, value: ir.Value) -> tuple[ir.Value, Layout]:
        as_declared = identity(rank_of(value) or 0)
        return self.aliases.get(value) or (value, self.permuted.get(value, as_declared))

    def place_custom(self, node: ir.Node, demand: _Demand) -> None:
        fusion, output = self.fusions[node], node.outputs[0]
        if output.shape is not None:
            view = _output_view(node, fusion)
            layout = demand.wish_of(node)
            if not demand.is_rigid(node):
                layout = layout or follow(view, self._natural_frame(node, fusion))
            elif layout and not moves_data(layout, output.shape.dims):
                layout = None
            if layout and not is_identity(layout):
                self.permuted[output] = layout
                fusion.output_view = compose(view, layout)
        for index, value in enumerate(given_inputs(node)):
            stored, layout = self.locate(value)
            node.replace_input_with(index, stored)
            if not is_identity(layout):
                seen = fusion.input_views[index] or identity(len(layout))
                fusion.input_views[index] = compose(seen, layout)

    def _natural_frame(self, node: ir.Node, fusion: Fusion) -> View:
        """The order in which the node's kernel would rather write its result."""
        rank = len(_output_view(node, fusion))
        if fusion.op.layout == "channels-last":
            return channels_last(rank)
        if fusion.op.layout == "as its inputs":
            for value, view in _aligned_inputs(node, fusion):
                layout = self.locate(value)[1]
                if value.shape is not None and moves_data(layout, value.shape.dims):
                    return compose(view, layout)
        return identity(rank)

    def see_through(self, transpose: ir.Node, perm: Layout) -> None:
        """The node stays, reading the stored tensor, for any reader that needs its result."""
        stored, layout = self.locate(given_inputs(transpose)[0])
        output, layout = transpose.outputs[0], chain(perm, layout)
        if rank_of(output) == len(perm):
            self.aliases[output] = stored, layout
            self.copies.setdefault((stored, layout), output)
        if layout:
            transpose.replace_input_with(0, stored)
            transpose.attributes["perm"] = ir.AttrInt64s("perm", layout)

    def measure(self, node: ir.Node) -> None:
        """Shape and Size read the stored tensor, and Shape's result is put back in order."""
        stored, layout = self.locate(given_inputs(node)[0])
        node.replace_input_with(0, stored)
        if node.op_type == "Size" or is_identity(layout):
            return
        axes = layout[node.attributes.get_int("start") : node.attributes.get_int("end")]
        op = Inserter(node, origin=stored)
        replace_node(node, op.Gather(op.Shape(stored), axes))

    def place_standard(self, node: ir.Node, rule: AxisRule | None, demand: _Demand) -> None:
        layout = self._passing_layout(node, rule, demand) if rule else None
        for index, value in enumerate(node.inputs):
            if rule and layout and value is not None and index in rule.tensors:
                node.replace_input_with(index, self._read(value, layout, node))
            elif value is not None and index == 0 and self._reshapes_as_stored(node, value):
                node.replace_input_with(index, self.locate(value)[0])
            elif value is not None and (value in self.permuted or value in self.aliases):
                as_declared = identity(rank_of(value) or 0)
                node.replace_input_with(index, self._read(value, as_declared, node))
        if rule and layout:
            rule.apply(self.graph, node, layout)
            self.permuted.update(dict.fromkeys(node.outputs, layout))

    def _reshapes_as_stored(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether this is a reshape that cannot tell the stored tensor from the model's own."""
        layout = self.locate(value)[1]
        if is_op(node, "Flatten"):
            axis = node.attributes.get_int("axis", 1)
            is_blind = sorted(layout[:axis]) == list(identity(len(layout))[:axis])
        elif is_op(node, "Reshape"):
            is_blind = all(integers_of(node, "shape", 1) or [0])  # A zero copies a dim by position.
        else:
            return False
        return is_blind and value.shape is not None and not moves_data(layout, value.shape.dims)

    def _passing_layout(self, node: ir.Node, rule: AxisRule, demand: _Demand) -> Layout | None:
        """A standard node keeps the layout of an input, unless that would only add a copy."""
        tensors = [value for index in rule.tensors if (value := node.inputs[index])]
        if wish := demand.wish_of(node):
            is_at_hand = any(self.locate(value)[1] == wish for value in tensors)
            return wish if is_at_hand and not is_identity(wish) else None
        if demand.is_rigid(node):
            return None
        return next((self.permuted[value] for value in tensors if value in self.permuted), None)

    def _read(self, value: ir.Value, layout: Layout, reader: ir.Node) -> ir.Value:
        """The value stored in this layout, copied once if it has to be."""
        stored, present = self.locate(value)
        if present == layout:
            return stored
        if (array := constant_of(value)) is not None:
            array = array.reshape((1,) * (len(layout) - array.ndim) + array.shape)
            packed = np.ascontiguousarray(array.transpose(inverse(layout)))
            return add_constant(self.graph, f"{value.name}_permuted", packed)
        perm = chain(inverse(layout), present)
        if (stored, perm) not in self.copies:
            name = unique_name(self.graph, f"{value.name}_permuted")
            result = ir.Value(name=name, type=value.type, shape=_stored_shape(value, layout))
            if value.dtype in FLOATS:
                copy = ir.Node(DOMAIN, LAYOUT_CHANGE.name, [stored], outputs=[result])
                body = [Operation("copy", "Identity", (input_name(0),))]
                self.fusions[copy] = Fusion(LAYOUT_CHANGE, {}, body, [perm])
            else:
                copy = ir.node("Transpose", [stored], {"perm": perm}, outputs=[result])
            self.graph.insert_before(reader, copy)
            self.copies[stored, perm] = result
        return self.copies[stored, perm]

    def permute_shapes(self) -> None:
        for value, layout in self.permuted.items():
            value.shape = _stored_shape(value, layout)


def _stored_shape(value: ir.Value, layout: Layout) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape(stored_through(layout, value.shape.dims))
