"""What to know of a model's custom nodes before ONNX Runtime opens it."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..ep import Mode
from ..graph_rewrites.by_hand.new_nodes import ADDED
from ..ops.planning.registry import find_op, registered_ops
from ..ops.spec.node_format import CONFIG_ATTRIBUTE, DOMAIN

_READABLE_ATTRIBUTES = ("INT", "FLOAT", "STRING", "INTS", "FLOATS")


def is_rewritten(model: ir.Model) -> bool:
    """Neither a user's own op nor a node from `add_node` is a sign of that."""
    return any(
        node.domain == DOMAIN
        and node.op_type.startswith("Fused")
        and CONFIG_ATTRIBUTE in node.attributes
        and not node.overload.startswith(ADDED)
        for node in model.graph.all_nodes()
    )


def has_kernel(node: ir.Node) -> bool:
    return bool(node.domain) and (node.domain, node.op_type) in registered_ops()


def inline_bodies(model: ir.Model) -> bool:
    """Replace custom nodes by their bodies, and return whether there were any."""

    def is_body(function: ir.Function) -> bool:
        return function.domain == DOMAIN or (function.domain, function.name) in registered_ops()

    return InlinePass(is_body)(model).modified


def check_custom_nodes(model: ir.Model, mode: Mode) -> None:
    """Report what ORT would report obscurely or, for a misspelt attribute, not at all."""
    for node in model.graph.all_nodes():
        if not node.domain or node.op_identifier() in model.functions:
            continue
        if node.domain != DOMAIN and (node.domain, node.op_type) not in registered_ops():
            continue
        try:
            op = find_op(node.op_type, node.domain)
            if mode is Mode.BODIES:
                raise ValueError(
                    "it has no standard ONNX body, so it needs a GPU or TRITON_INTERPRET=1"
                )
            op.check_attribute_names(node.attributes.keys() - {CONFIG_ATTRIBUTE})
            for name, attribute in node.attributes.items():
                if attribute.type.name not in _READABLE_ATTRIBUTES:
                    raise ValueError(
                        f"attribute {name!r} is of type {attribute.type.name}, and a planner can "
                        f"be given only {', '.join(_READABLE_ATTRIBUTES)}"
                    )
            for output in node.outputs:
                if output.dtype is None:
                    raise ValueError(
                        f"its output {output.name!r} has no type: add a value_info for it"
                    )
        except ValueError as error:
            raise ValueError(f"{node.op_type} node {node.name or ''!r}: {error}") from None
