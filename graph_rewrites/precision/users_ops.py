"""A user's op goes to fp16 where the nodes that it replaced would have.

Those nodes take its place while the region is found. The op is then narrowed as a whole or not at
all, so its kernel meets one float type. No overflow is trusted to pass through that kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Set

import onnx_ir as ir

from ...ops.planning.registry import users_op
from ..composites.collapse import collapse_composites
from ..graph.bodies import BODY, body_of, constant_value, copy_body
from ..graph.values import (
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    remove_node,
    unique_name,
    values_in,
)
from ..patterns.new_bodies import narrow_body
from ..patterns.replacing import REPLACED_NAMES
from ..patterns.trials import Typed, objection_of
from ..report import Report
from ..standard.simplify import simplify
from .magnitudes import misfit_of, peak_of
from .op_kinds import OBSERVERS, is_fp32
from .region import Region


def region_with_users_ops(model: ir.Model, named: Set[str], find: Callable[[], Region]) -> Region:
    """What `find` gives when it sees the replaced nodes. `named` has those to keep in fp32."""
    ops = [node for node in model.graph.all_nodes() if body_of(node)]
    bodies = {node.op_identifier() for node in ops}
    expansions = [_Expansion(model, node, named) for node in ops]
    region = find()
    for expansion in reversed(expansions):
        expansion.undo(region)
    for node in ops:
        if node in region.nodes:
            narrow_body(model, node)
    for unused in bodies and bodies - {node.op_identifier() for node in model.graph.all_nodes()}:
        del model.functions[unused]
    return region


class _Expansion:
    """A node's body in its place, as the passes before the conversion would have left it."""

    def __init__(self, model: ir.Model, node: ir.Node, named: Set[str]) -> None:
        assert node.graph is not None
        self.node, self.graph, self.inputs = node, node.graph, given_inputs(node)
        body = _collapsed_body(model, node)
        self.nodes, self.results = list(body), list(body.outputs)
        self.constants, values = list(body.initializers.values()), list(values_in(body))
        body.outputs.clear()
        body.initializers.clear()
        body.remove(self.nodes)
        for value in values:
            value.name = unique_name(self.graph, value.name or "")
        for formal, value in zip(body.inputs, self.inputs, strict=True):
            formal.replace_all_uses_with(value)
        for constant in self.constants:
            self.graph.register_initializer(constant)
        self.graph.insert_before(node, self.nodes)
        name = min(named & {node.name, *node.meta.get(REPLACED_NAMES, ())}, default=None)
        for inner in self.nodes:
            inner.name = name
        for output, result in zip(node.outputs, self.results, strict=True):
            result.name = output.name
            output.replace_all_uses_with(result, replace_graph_outputs=True)
        remove_node(node)

    def undo(self, region: Region) -> None:
        """The region then has the op, and none of the body's nodes."""
        node, obstacle = self.node, self._obstacle(region)
        if obstacle is None:
            region.nodes.add(node)
        elif any(map(is_fp32, self.inputs)):
            region.kept[node] = obstacle
        self.graph.insert_after(self.nodes[-1], node)
        for index, value in enumerate(self.inputs):
            node.replace_input_with(index, value)
        for output, result in zip(node.outputs, self.results, strict=True):
            result.replace_all_uses_with(output, replace_graph_outputs=True)
            for group in (region.activations, region.narrow):
                if result in group:
                    group.add(output)
        for inner in self.nodes:
            region.nodes.discard(inner)
            region.kept.pop(inner, None)
            remove_node(inner)
        discard_unread(*self.constants)

    def _obstacle(self, region: Region) -> str | None:
        if reason := next(filter(None, map(region.kept.get, self.nodes)), None):
            return reason
        if region.nodes.isdisjoint(self.nodes) and region.narrow.isdisjoint(self.results):
            return "the nodes that it replaced would have stayed in fp32"
        for value in filter(is_fp32, self.inputs):
            if misfit := misfit_of(peak_of(value)):
                return f"its input {value.name!r} is {misfit.value} for fp16"
            readers = {n for n in value.consumers() if n in self.nodes and not is_op(n, *OBSERVERS)}
            is_rounded = constant_of(value) is not None or readers <= region.nodes
            if not (is_rounded or region.may_round(value)):
                return f"its input {value.name!r} has to stay in fp32"
        for value in filter(is_fp32, self.results):
            if not (value.producer() in region.nodes or region.may_round(value)):
                return f"its output {value.name!r} has to stay in fp32"
        return self._objection()

    def _objection(self) -> str | None:
        if (op := users_op(self.node.op_type, self.node.domain)) is None:
            return "its op is not registered, so nothing shows that it takes fp16"
        inputs, outputs = (
            [Typed.of(value, ir.DataType.FLOAT16 if is_fp32(value) else None) for value in values]
            for values in (self.inputs, self.node.outputs)
        )
        attributes = {name: each.value for name, each in self.node.attributes.items()}
        return objection_of(op, attributes, inputs, outputs)


def _collapsed_body(model: ir.Model, node: ir.Node) -> ir.Graph:
    """In a model of its own, so that no norm or GELU is found across its edge."""
    formals, operands = [], []
    for index, value in enumerate(given_inputs(node)):
        formals.append(ir.Value(name=f"input{index}", type=value.type, shape=value.shape))
        tensor = None if constant_of(value) is None else value.const_value
        operands.append(formals[-1] if tensor is None else constant_value(f"weight{index}", tensor))
    nodes, results = copy_body(node.meta[BODY], operands, "body")
    read = dict.fromkeys(value for inner in nodes for value in given_inputs(inner))
    constants = [value for value in read if value.const_value is not None]
    imports = {"": model.opset_imports[""]}
    graph = ir.Graph(formals, results, nodes=nodes, initializers=constants, opset_imports=imports)
    alone = ir.Model(graph, ir_version=model.ir_version)
    for run_pass in (simplify, collapse_composites):
        run_pass(alone, Report())
    for index, result in enumerate(graph.outputs):
        if result.producer() is None:  # It has been folded, but a node must hold the op's place.
            graph.outputs[index] = ir.Value(name="result", type=result.type, shape=result.shape)
            graph.append(ir.node("Identity", [result], outputs=[graph.outputs[index]]))
    return graph
