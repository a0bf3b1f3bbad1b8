"""Recognise the key/value caches that a caller keeps from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import attribute_of, given_inputs, is_op


def is_append(node: ir.Node) -> bool:
    """Whether it joins two tensors of heads along their rows, and one end is the caller's."""
    if not is_op(node, "Concat") or len(parts := given_inputs(node)) != 2:
        return False
    present = node.outputs[0]
    is_kept = parts[0].is_graph_input() or present.is_graph_output()
    return (
        is_kept
        and all(map(_has_heads, (*parts, present)))
        and attribute_of(node, "axis") in (2, -2)
    )


def caches_in(graph: ir.Graph) -> Iterator[ir.Value]:
    """The presents, and the fed heads beside them, such as those of an encoder."""
    presents = [node.outputs[0] for node in graph if is_append(node)]
    if presents or any(is_op(node, "Attention") and any(node.inputs[4:]) for node in graph):
        yield from presents
        yield from filter(_has_heads, graph.inputs)


def _has_heads(value: ir.Value) -> bool:
    return len(dims_of(value) or ()) == 4
