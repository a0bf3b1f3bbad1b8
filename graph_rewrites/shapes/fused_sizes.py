"""The sizes of an earlier rewrite's results, in a model with control flow.

The loader finds them through the nodes' bodies. If we knew less, a branch that cannot work with
them would lose its veil or be fused, and the model would no longer open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN
from ..graph.dims import dims_of
from ..graph.scopes import is_closed, is_inner
from ..graph.values import is_op

_KEY = "fused_body"


def note_fused_bodies(model: ir.Model) -> None:
    """For one scope."""
    if is_inner(model.graph) or any(map(is_closed, model.graph)):
        for node in (node for node in model.graph if node.domain == DOMAIN):
            body = model.functions.get(node.op_identifier())
            if body is not None and _fits(body, node):
                node.meta[_KEY] = body


def confirmed_sizes(
    node: ir.Node, infer_through: Callable[[ir.Function, ir.Node], None]
) -> dict[ir.Value, list[int | None]]:
    """Where the body gives those that are declared. Others are stale, or left open for a pin."""
    if _KEY not in node.meta:
        return {}
    declared = {output: (output.type, output.shape) for output in node.outputs}
    infer_through(node.meta[_KEY], node)
    sizes = {}
    for output, (kind, shape) in declared.items():
        derived, output.type, output.shape = dims_of(output), kind, shape
        if shape is not None and derived is not None and _fixed(shape) == _fixed(derived):
            sizes[output] = _fixed(derived)
    return sizes


def _fixed(dims: Iterable[object]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


def _fits(body: ir.Function, node: ir.Node) -> bool:
    """Whether it can be copied in the node's place, as those that we write can."""
    is_plain = all("value" in each.attributes for each in body if is_op(each, "Constant"))
    counts = [(len(each.inputs), len(each.outputs)) for each in (body, node)]
    return is_plain and counts[0] == counts[1]
