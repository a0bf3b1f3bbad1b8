"""Compute once what a model computes several times, such as the same mask in every layer."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ..graph.quantizers import is_quantizer
from ..graph.values import WEIGHTED, attribute_key, constant_of
from .constant_folding import NEVER_FOLDED
from .no_ops import bypass

_SMALL_CONSTANT = 16
"""Constants of up to this many elements are compared by value, since exporters repeat them."""


class RepeatRemover:
    """Replaces a node by an equal one that it was shown earlier."""

    def __init__(self) -> None:
        self._results: dict[Hashable, ir.Value] = {}

    def __call__(self, node: ir.Node) -> bool:
        if not _may_be_shared(node) or (attributes := attribute_key(node)) is None:
            return False
        key = node.op_type, tuple(map(_identity, node.inputs)), attributes
        earlier = self._results.get(key)
        if earlier is not None and earlier.graph is node.graph:
            return bypass(node, earlier)
        self._results[key] = node.outputs[0]
        return False


def _may_be_shared(node: ir.Node) -> bool:
    """Layers are not: each copy can absorb the nodes after it, which a shared one cannot."""
    return (
        node.domain == ""
        and (node.op_type not in (*NEVER_FOLDED, *WEIGHTED) or is_quantizer(node))
        and len(node.outputs) == 1
        and not node.outputs[0].is_graph_output()
    )


def _identity(value: ir.Value | None) -> Hashable:
    is_small = value and value.const_value is not None and value.const_value.size <= _SMALL_CONSTANT
    array = constant_of(value) if is_small else None
    if array is None or array.dtype.kind == "O":
        return value
    return array.dtype, array.shape, array.tobytes()
