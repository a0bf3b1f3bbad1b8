"""Name every node that ONNX Runtime still has to run, with the reason."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from ...ops.planning.registry import users_op
from ...ops.spec.node_format import DOMAIN
from ...ops.spec.typed_steps import ELEMENTWISE_OPS
from ..contents.intended_rounding import rounds_on_purpose
from ..graph.dims import rank_of
from ..graph.scopes import is_inner
from ..graph.values import RESHAPES, given_inputs, is_op, subgraphs_of
from ..nodes.anchors import is_anchor
from ..nodes.elementwise import is_step
from ..nodes.movements import moves_data
from ..nodes.reserved import reserved_nodes
from ..report import LeftAlone, Report
from ..shapes.host_sizes import host_values, is_empty_fill, size_makers

_FREE = (*RESHAPES, "Constant", "Identity", "Shape", "Size")


def report_leftovers(model: ir.Model, report: Report) -> None:
    """Last of all, since a node that one pass refuses may still be taken by another."""
    graph, nodes = model.graph, list(model.graph.all_nodes())
    scopes = (graph, *filter(is_inner, graph.subgraphs()))
    reserved = {node: why for scope in scopes for node, why in reserved_nodes(scope).items()}
    on_sizes = set(_arithmetic_on_sizes(nodes))
    for node in nodes:
        is_custom = node.domain == DOMAIN or users_op(node.op_type, node.domain)
        if not (is_custom or is_op(node, *_FREE) or is_empty_fill(node) or node in on_sizes):
            entry = report.refusals.get(node) or LeftAlone.of(node, _reason(node, graph, reserved))
            report.left_alone.append(entry)
    for node, entry in report.refusals.items():
        if node.graph is None and is_op(node, "Softmax"):
            report.unfused_attention.append(entry)
    report.refusals.clear()


def _arithmetic_on_sizes(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Not a node that makes a size from a whole tensor, nor one that applies a size to an input."""
    on_host, makers = host_values(nodes), size_makers(nodes)
    for node in nodes:
        large = [value for value in given_inputs(node) if rank_of(value) not in (0, 1)]
        is_on_host = on_host.issuperset(node.outputs) and not any(v.is_graph_input() for v in large)
        if is_on_host or (node in makers and not large):
            yield node


def _reason(node: ir.Node, main: ir.Graph, reserved: Mapping[ir.Node, str]) -> str:
    """For a node that no pass has refused."""
    if node.graph is not main and not is_inner(node.graph):
        return "it is inside a subgraph of another op than If, Loop and Scan"
    if any(map(is_inner, subgraphs_of(node))):
        return "it only runs its subgraphs, which are rewritten"
    if node.domain:
        return f"it is an op of the domain {node.domain}"
    if not (node.op_type in ELEMENTWISE_OPS or moves_data(node) or is_anchor(node)):
        return "there is no kernel for this op"
    if node in reserved:
        return reserved[node]
    if node.op_type in ELEMENTWISE_OPS and not is_step(node):
        return _why_no_step(node)
    return "it is not part of any fused node"


def _why_no_step(node: ir.Node) -> str:
    if rounds_on_purpose(node):
        return "its constant is so large that it rounds the result"
    dtypes = [value.dtype for value in (*given_inputs(node), *node.outputs)]
    if None in dtypes:
        return "its element type is unknown"
    names = dict.fromkeys(str(dtype.numpy()) for dtype in dtypes if dtype is not None)
    return f"there is no kernel for this use of it, with {' and '.join(names)}"
