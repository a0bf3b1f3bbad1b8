"""Replace anchors and elementwise nodes with custom nodes, in a channels-last layout."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import onnx_ir as ir

from ...ops.kernels.rowwise import ELEMENTWISE, LAYOUT_CHANGE
from ...ops.spec.formulas import FORMULAS
from ...ops.spec.node_format import DOMAIN, View
from ...ops.spec.program import Program, Step, input_name, step_name
from ..attention.fuse import fuse_attention
from ..graph.values import given_inputs
from ..nodes.anchor import Anchor
from ..nodes.anchors import anchor_for, is_anchor
from ..nodes.description import OLDEST_OPSET, Fusion, Fusions, Operand, Operation
from ..nodes.elementwise import translate
from ..nodes.emit import emit
from ..nodes.labels import label
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, Report, require
from ..runtime.disputed_shapes import disputes_guarded
from ..standard.canonical_form import remove_dead_code
from ..standard.reshapes import merge_reshapes
from .groups import Frame, Group, find_groups, operand_view, without_bare_products
from .layout import assign_layouts
from .shortcuts import join_shortcuts
from .weights import repack_constants


def fuse(model: ir.Model, report: Report) -> None:
    """Rewrite the main graph in place. It must be sorted, with types and shapes inferred.

    Its inputs, its outputs and the values that subgraphs capture keep their names and layouts.
    """
    with disputes_guarded(model, report):
        _fuse(model, report)


def _fuse(model: ir.Model, report: Report) -> None:
    graph = model.graph
    reserved = _reserved(graph)
    if fusions := fuse_attention(graph, reserved, report):
        merge_reshapes(model, report)  # What is left of a mask may have lost readers.
        reserved = _reserved(graph)
    anchors = _find_anchors(graph, reserved, report)
    join_shortcuts(anchors, reserved)
    groups = without_bare_products(find_groups(graph, anchors, reserved.keys()), report)
    if not groups and not fusions:
        return
    # Last first, so that the values which a group reads have not been replaced yet.
    fusions.update(_replace(graph, group, report) for group in reversed(groups))
    graph.remove({node for group in groups for node in group.members}, safe=True)
    assign_layouts(graph, fusions)
    remove_dead_code(model, report)
    live: Fusions = {node: fusions[node] for node in graph if node in fusions}
    repack_constants(live)
    emit(model, live)
    if changes := sum(node.op_type == LAYOUT_CHANGE.name for node in live):
        report.fused["layout change"] += changes


def _reserved(graph: ir.Graph) -> dict[ir.Node, str]:
    if graph.opset_imports.get("", 0) < OLDEST_OPSET:
        return dict.fromkeys(graph, f"the model's opset is older than {OLDEST_OPSET}")
    return reserved_nodes(graph)


def _find_anchors(
    graph: ir.Graph, reserved: dict[ir.Node, str], report: Report
) -> dict[ir.Node, Anchor]:
    anchors = {}
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if is_anchor(node):
            try:
                require(node.graph is graph, "it is inside a subgraph")
                if node in reserved:
                    raise Refusal(reserved[node])
                anchors[node] = anchor_for(node)
            except Refusal as refusal:
                report.leave_alone(node, refusal)
    return anchors


class _Writer:
    """Collects a custom node's inputs and body while its programs are written."""

    def __init__(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.body: list[Operation] = []
        self.names: dict[ir.Value, str] = {}

    def program(
        self, members: dict[ir.Node, Frame], steps: list[Step], vacant: Iterable[int] = ()
    ) -> Program:
        """The values that it reads fill the `vacant` inputs first, and then new ones."""
        inputs: dict[tuple[ir.Value, View | None], str] = {}
        positions = itertools.chain(vacant, itertools.count(len(self.operands)))

        def name_of(value: ir.Value) -> str:
            if value in self.names:
                return self.names[value]
            key = value, operand_view(value, frame)
            if key not in inputs:
                position = next(positions)
                inputs[key] = input_name(position)
                self.operands[position : position + 1] = [Operand(*key)]
            return inputs[key]

        for node, frame in members.items():  # noqa: B007 (name_of reads the frame)
            if node.op_type in FORMULAS:
                operation, step = translate(node, step_name(len(steps)), name_of)
                steps = [*steps, step]
                self.body.append(operation)
                self.names[node.outputs[0]] = operation.result
            else:
                self.names[node.outputs[0]] = self.names[given_inputs(node)[0]]
        return Program(tuple(steps))


def _describe(group: Group) -> tuple[list[ir.Value], Fusion]:
    anchor = group.anchor
    writer = _Writer([])
    op, attributes, steps, output_view = ELEMENTWISE, {}, [], None
    if anchor:
        op = anchor.op
        attributes, steps, output_view = anchor.attributes, anchor.steps, anchor.output_view
        writer.operands += anchor.operands
        if group.prologue and anchor.takes_prologue:
            attributes["prologue"] = writer.program(group.prologue, [], vacant=[0])
            anchor.args[0] = writer.body[-1].result
        else:
            for cast in group.prologue:
                writer.operands[0] = Operand(given_inputs(cast)[0])
                writer.body.append(translate(cast, input_name(0), lambda _: input_name(0))[0])
        writer.body += [*anchor.earlier.values(), anchor.operation(group.root)]
        writer.names = {group.root.outputs[0]: anchor.result}
    if epilogue := writer.program(group.epilogue, steps):
        attributes["epilogue"] = epilogue
    views = [operand.view for operand in writer.operands]
    output_view = group.epilogue.get(group.last, output_view)
    fusion = Fusion(op, attributes, writer.body, views, output_view)
    return [operand.value for operand in writer.operands], fusion


def _replace(graph: ir.Graph, group: Group, report: Report) -> tuple[ir.Node, Fusion]:
    """Put a custom node after the group, and move the group's readers to it."""
    inputs, fusion = _describe(group)
    anchor_type = group.root.op_type if group.anchor else None
    if "shortcut" in fusion.attributes:
        anchor_type = "Conv + shortcut"
    report.fused[label(anchor_type, fusion.attributes, inputs)] += 1
    old = group.last.outputs[0]
    new = ir.Value(name=old.name, type=old.type, shape=old.shape, doc_string=old.doc_string)
    new.metadata_props.update(old.metadata_props)
    node = ir.Node(DOMAIN, fusion.op.name, inputs, outputs=[new], name=group.root.name or None)
    graph.insert_after(group.last, node)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return node, fusion
