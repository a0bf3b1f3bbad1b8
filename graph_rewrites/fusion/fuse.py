"""Replace anchors and the steps around them with custom nodes, and choose their layouts."""

from __future__ import annotations

import onnx_ir as ir

from ...ops.kernels.attention import ATTENTION
from ...ops.spec.node_format import DOMAIN
from ..attention.fuse import attention_anchors
from ..graph.layouts import Layout
from ..graph.scopes import as_model, scopes_in, whole_model
from ..graph.values import given_inputs, unique_name
from ..grouping.dataflow import Dataflow
from ..grouping.groups import Group
from ..grouping.norms import join_norms
from ..grouping.partition import partition
from ..grouping.shortcuts import join_shortcuts
from ..nodes.anchor import Anchor
from ..nodes.anchors import anchor_for, is_anchor
from ..nodes.description import OLDEST_OPSET, Fusions
from ..nodes.emit import emit
from ..nodes.labels import attention_label, label
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, Report
from ..runtime.disputed_shapes import disputes_guarded
from ..standard.canonical_form import remove_dead_code
from .layout import choose_layouts
from .quantizers import join_quantizers
from .storage import store_in_layouts
from .weights import repack_constants
from .writer import describe

_COPY = "layout change"


@whole_model
def fuse(model: ir.Model, report: Report) -> None:
    """Rewrite each scope in place. It must be sorted, with types and shapes inferred.

    Its inputs, its outputs and the values that subgraphs capture keep their names and layouts.
    Scopes agree on the layout of a weight that they share.
    """
    fusions: Fusions = {}
    layouts: dict[ir.Value, Layout] = {}
    for graph in scopes_in(model.graph):
        with disputes_guarded(scope := as_model(model, graph), report):
            fused, wished = _fuse(scope, report)
        fusions |= fused
        layouts |= wished
    if fusions:
        repack_constants(model.graph, fusions, layouts)
        emit(model, fusions)


def _fuse(model: ir.Model, report: Report) -> tuple[Fusions, dict[ir.Value, Layout]]:
    graph = model.graph
    reserved = _reserved(graph)
    if anchors := attention_anchors(graph, reserved, report):
        reserved = _reserved(graph)
    anchors |= _find_anchors(graph, reserved, report)
    join_shortcuts(anchors, reserved)
    flow = Dataflow(graph, anchors, reserved, report)
    groups = partition(flow)
    if not groups:
        return {}, {}
    layouts = choose_layouts(flow, groups)
    groups = join_norms(flow, groups, layouts)
    fusions: Fusions = {}
    labels, successors = {}, dict[ir.Value, ir.Value]()
    for group in groups:
        node = _add_node(group, flow, fusions)
        labels[node] = label(_anchor_type(group), fusions[node].attributes, given_inputs(node))
        successors.update(zip((*group.results, *group.presents), node.outputs, strict=True))
    for norm in (group.norm.group for group in groups if group.norm):
        norm.results[0].replace_all_uses_with(norm.operand(0))  # Only its shape is still read.
    for old, new in successors.items():
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = unique_name(graph, f"{old.name}_unfused")
    remove_dead_code(model, report)
    live: Fusions = {node: fusions[node] for node in graph if node in fusions}
    store_in_layouts(graph, live, {successors[v]: layouts[v] for v in layouts if v in successors})
    for host in join_quantizers(live):
        labels[host] = f"{labels.get(host, _COPY)} + DynamicQuantizeLinear"
    report.fused.update(labels.get(node, _COPY) for node in live)
    return live, layouts


def _reserved(graph: ir.Graph) -> dict[ir.Node, str]:
    if graph.opset_imports.get("", 0) < OLDEST_OPSET:
        return dict.fromkeys(graph, f"the model's opset is older than {OLDEST_OPSET}")
    return reserved_nodes(graph)


def _find_anchors(
    graph: ir.Graph, reserved: dict[ir.Node, str], report: Report
) -> dict[ir.Node, Anchor]:
    anchors = {}
    for node in graph:
        if is_anchor(node):
            try:
                if node in reserved:
                    raise Refusal(reserved[node])
                anchors[node] = anchor_for(node)
            except Refusal as refusal:
                report.leave_alone(node, refusal)
    return anchors


def _add_node(group: Group, flow: Dataflow, fusions: Fusions) -> ir.Node:
    """Put a custom node where the group's first result is made. Nothing reads it yet."""
    inputs, fusion = describe(group, flow)
    outputs = [
        ir.Value(
            name=old.name,
            type=old.type,
            shape=old.shape,
            doc_string=old.doc_string,
            metadata_props=dict(old.metadata_props),
        )
        for old in (*group.results, *group.presents)
    ]
    last = group.results[0].producer()
    assert last is not None
    node = ir.Node(
        DOMAIN, fusion.op.name, inputs, outputs=outputs, name=(group.root or last).name or None
    )
    last.prepend(node)  # So the groups that start at one Split keep their order.
    fusions[node] = fusion
    return node


def _anchor_type(group: Group) -> str | None:
    if group.anchor and group.anchor.op is ATTENTION:
        return attention_label(group.anchor.attributes)
    if group.anchor and "shortcut" in group.anchor.attributes:
        return "Conv + shortcut"
    return group.root.op_type if group.root else None
