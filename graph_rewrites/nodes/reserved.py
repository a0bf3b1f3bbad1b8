"""Nodes that we could fuse, but that ONNX Runtime must keep."""

from __future__ import annotations

import onnx_ir as ir

from ..shapes.host_sizes import is_empty_fill, size_makers, size_readers
from .description import OLDEST_OPSET
from .stand_ins import is_stand_in


def reserved_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each node that no custom node may absorb, with the reason."""
    if graph.opset_imports.get("", 0) < OLDEST_OPSET:
        return dict.fromkeys(graph, f"the model's opset is older than {OLDEST_OPSET}")
    return {node: why for node, why in unfusable_nodes(graph).items() if not is_stand_in(node)}


def unfusable_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Those that must stay standard nodes, whatever kernels there are."""
    finders = {
        "it reads a size, which ONNX Runtime keeps on the CPU": size_readers,
        "it computes a size, which ONNX Runtime needs on the CPU": size_makers,
        "it makes an empty tensor, which takes no launch": lambda graph: filter(
            is_empty_fill, graph
        ),
    }
    return {node: reason for reason, find in finders.items() for node in find(graph)}
