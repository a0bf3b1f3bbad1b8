"""Merge the projections of one input, such as attention's Q, K and V, into one product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.values import (
    FLOATS,
    add_constant,
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    sole_reader,
)
from ..nodes.description import OLDEST_OPSET
from ..nodes.elementwise import is_step
from ..nodes.reserved import unfusable_nodes
from ..report import Report
from ..shapes.inference import TypedInserter
from ..standard.reshapes import is_plain_gemm
from .factors import origin_of
from .fuse import fusable_spellings

_WORTH_A_SPLIT = 3
"""Fewer products than this take no more launches than their merger and its Split."""


@dataclass(frozen=True)
class Projection:
    node: ir.Node
    weight: ir.Value
    bias: ir.Value | None
    result: ir.Value

    @property
    def matrix(self) -> np.ndarray:
        """As [K, N]."""
        array = constant_of(self.weight)
        assert array is not None
        return array.T if attribute_of(self.node, "transB") else array

    @property
    def addend(self) -> np.ndarray:
        array = constant_of(self.bias)
        return np.zeros(self.matrix.shape[1], self.matrix.dtype) if array is None else array


def merge_siblings(model: ir.Model, report: Report) -> None:
    """One MatMul, one bias and a Split, which attention reads through and so removes.

    Left apart: products with an epilogue to fuse, and those whose weight would be needed twice.
    """
    graph = model.graph
    if not (families := sibling_projections(graph)):
        return
    reserved = unfusable_nodes(graph)
    attentions = fusable_spellings(graph, reserved)
    in_place = {origin_of(x) for each in attentions for x in (each.q, each.k, each.v)}
    fusable = ([p for p in family if p.node not in reserved] for family in families)
    merge_families(graph, (_worth_merging(family, in_place) for family in fusable), report)


def sibling_projections(graph: ir.Graph) -> list[list[Projection]]:
    """For each value that several products with constant weights read, those."""
    by_input: dict[ir.Value, list[Projection]] = defaultdict(list)
    for node in graph:
        if projection := _projection(node):
            by_input[given_inputs(node)[0]].append(projection)
    families = [family for family in by_input.values() if len(family) > 1]
    return families if families and graph.opset_imports[""] >= OLDEST_OPSET else []


def merge_families(graph: ir.Graph, families: Iterable[list[Projection]], report: Report) -> None:
    """Layers that share all their weights also share the merged ones."""
    by_weights: dict[tuple[object, ...], list[list[Projection]]] = defaultdict(list)
    for family in filter(None, families):
        key = tuple((p.weight, p.bias, attribute_of(p.node, "transB", 0)) for p in family)
        by_weights[key].append(family)
    parts: dict[ir.Value, ir.Value] = {}
    for layers in by_weights.values():
        if all(len(p.weight.uses()) == len(layers) for p in layers[0]):
            weight, bias = _merged_constants(graph, layers[0])
            for family in layers:
                parts |= _merge(family, weight, bias)
                report.simplified["product merged with its siblings"] += len(family)
    _supersede_all(graph, parts)


def _projection(node: ir.Node) -> Projection | None:
    weight = input_of(node, 1) if is_op(node, "MatMul", "Gemm") else None
    if weight is None or (array := constant_of(weight)) is None or weight.is_graph_output():
        return None
    result, bias = node.outputs[0], input_of(node, 2)
    if not (is_plain_gemm(node) and array.ndim == 2 and array.size and weight.dtype in FLOATS):
        return None
    if not (dims := dims_of(result)):
        return None

    def is_bias(value: ir.Value) -> bool:
        return constant_of(value) is not None and dims_of(value) == dims[-1:]

    add = None if bias else sole_reader(result)
    if add and is_op(add, "Add") and (bias := next(filter(is_bias, given_inputs(add)), None)):
        result = add.outputs[0]
    return Projection(node, weight, bias, result) if bias is None or is_bias(bias) else None


def _worth_merging(family: list[Projection], in_place: set[ir.Value]) -> list[Projection]:
    if len({projection.matrix.shape[0] for projection in family}) > 1:
        return []
    attended = [projection for projection in family if projection.result in in_place]
    if len(attended) >= _WORTH_A_SPLIT:
        return attended
    bare = [p for p in family if p.result in in_place or not _has_epilogue(p.result)]
    if len(bare) >= _WORTH_A_SPLIT:
        return bare
    return attended if len(attended) > 1 else []


def _has_epilogue(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(map(is_step, value.consumers()))


def _merged_constants(
    graph: ir.Graph, family: list[Projection]
) -> tuple[ir.Value, ir.Value | None]:
    name = f"{family[0].weight.name}_merged"
    weight = add_constant(graph, name, np.concatenate([p.matrix for p in family], axis=1))
    if not any(projection.bias for projection in family):
        return weight, None
    return weight, add_constant(graph, f"{name}_bias", np.concatenate([p.addend for p in family]))


def _merge(
    family: list[Projection], weight: ir.Value, bias: ir.Value | None
) -> dict[ir.Value, ir.Value]:
    """The part of the merged product that equals each projection's result."""
    first = family[0].node
    op = TypedInserter(first)
    merged = op.MatMul(given_inputs(first)[0], weight)
    (merged.producer() or first).name = first.name
    biased = op.Add(merged, bias) if bias else merged
    widths = [projection.matrix.shape[1] for projection in family]
    axis = len(dims_of(family[0].result) or ()) - 1
    parts = (
        Inserter(first).node("Split", biased, split=widths, axis=axis, results=len(family)).outputs
    )
    return {projection.result: part for projection, part in zip(family, parts, strict=True)}


def _supersede_all(graph: ir.Graph, parts: dict[ir.Value, ir.Value]) -> None:
    """In one step, since `onnx_ir` scans the graph's outputs for each replacement or removal."""
    for index, output in enumerate(list(graph.outputs)):
        if output in parts:
            graph.outputs[index] = parts[output]
    for result, part in parts.items():
        part.name, part.type, part.shape = result.name, result.type, result.shape
        result.replace_all_uses_with(part)
    nodes = {node for result in parts if (node := result.producer())}
    # A bias was added to a product that nothing else reads.
    added = (v.producer() for node in nodes if is_op(node, "Add") for v in given_inputs(node))
    nodes |= {node for node in added if node}
    inputs = [value for node in nodes for value in given_inputs(node) if value.is_initializer()]
    graph.remove(nodes, safe=True)
    discard_unread(*inputs)
