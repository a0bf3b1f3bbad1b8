"""Give the presents of a key/value cache to the node that attends to them."""

from __future__ import annotations

from collections.abc import Container, Iterable

import onnx_ir as ir

from ..graph.dims import dims_of, symbol
from ..graph.values import take_place_of, unique_name
from .spelling import Cache


def take_over_presents(root: ir.Node, cache: Cache) -> None:
    """They are its outputs after the first, whether or not the model reads them."""
    assert root.graph is not None
    for output, past, present in zip(root.outputs[1:], cache.pasts, cache.presents, strict=True):
        if present:
            take_place_of(present, output)
        else:
            output.name, output.type = unique_name(root.graph, "present"), past.type
        if output.shape is None:
            batch, heads, _, size = dims_of(past) or ()
            output.shape = ir.Shape((batch, heads, symbol(output.name, 2), size))


def postpone_readers(presents: Iterable[ir.Value]) -> None:
    """Move all that depends on them to the graph's end, behind the attention and its epilogue."""
    if later := dependents(presents):
        graph = next(iter(later)).graph
        assert graph is not None
        graph.extend([node for node in graph if node in later])  # This moves them.


def dependents(values: Iterable[ir.Value], stops: Container[ir.Node] = ()) -> set[ir.Node]:
    """The nodes that are computed from these values, on paths that avoid the `stops`."""
    found, waiting = set[ir.Node](), list(values)
    while waiting:
        for node in waiting.pop().consumers():
            if node not in found and node not in stops:
                found.add(node)
                waiting += node.outputs
    return found
