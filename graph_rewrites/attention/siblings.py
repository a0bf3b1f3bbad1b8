"""Merge the projections of one input, such as attention's Q, K and V, into one product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import filterfalse

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.operands import widened_from
from ..graph.quantized import is_layer_weight
from ..graph.values import (
    add_constant,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    sole_reader,
)
from ..nodes.description import OLDEST_OPSET
from ..nodes.elementwise import is_step
from ..nodes.movements import moves_data
from ..nodes.reserved import unfusable_nodes
from ..nodes.stand_ins import is_stand_in
from ..report import Report
from ..shapes.inference import TypedInserter
from ..standard.reshapes import is_plain_gemm
from .factors import origin_of
from .fuse import fusable_spellings
from .matrices import Matrix, joined

_WORTH_A_SPLIT = 3
"""Fewer products than this take no more launches than their merger and its Split."""


@dataclass(frozen=True)
class Projection:
    node: ir.Node
    weight: Matrix
    bias: ir.Value | None
    result: ir.Value

    @property
    def addend(self) -> np.ndarray:
        if (array := constant_of(self.bias)) is not None:
            return array
        assert self.result.dtype is not None
        return np.zeros(self.weight.columns, self.result.dtype.numpy())


def merge_siblings(model: ir.Model, report: Report) -> None:
    """One MatMul, one bias and a Split, which attention reads through and so removes.

    Left apart: products with an epilogue to fuse, and those whose weight would be needed twice.
    """
    graph = model.graph
    if not (families := sibling_projections(graph)):
        return
    reserved = unfusable_nodes(graph)
    attentions = fusable_spellings(graph, reserved)
    factors = [x for each in attentions for x in (each.q, each.k, each.v)]
    in_place = {*map(origin_of, factors), *filterfalse(_has_epilogue, _ingredients(factors))}
    fusable = ([p for p in family if p.node not in reserved] for family in families)
    merge_families(graph, (_worth_merging(family, in_place) for family in fusable), report)


def sibling_projections(graph: ir.Graph) -> list[list[Projection]]:
    """For each value that several products with constant weights of one kind read, those."""
    by_input: dict[Hashable, list[Projection]] = defaultdict(list)
    for node in graph:
        if projection := _projection(node):
            by_input[node.inputs[0], projection.weight.kind].append(projection)
    families = [family for family in by_input.values() if len(family) > 1]
    return families if families and graph.opset_imports[""] >= OLDEST_OPSET else []


def merge_families(graph: ir.Graph, families: Iterable[list[Projection]], report: Report) -> None:
    """Layers that share all their weights also share the merged ones."""
    by_weights: dict[Hashable, list[list[Projection]]] = defaultdict(list)
    for family in filter(None, families):
        by_weights[tuple((p.weight, p.bias) for p in family)].append(family)
    parts: dict[ir.Value, ir.Value] = {}
    for layers in by_weights.values():
        if all(len(p.weight.stored[0].uses()) == len(layers) for p in layers[0]):
            weight, bias = _merged_constants(graph, layers[0])
            for family in layers:
                parts |= _merge(family, weight, bias)
                report.simplified["product merged with its siblings"] += len(family)
    _supersede_all(graph, parts)


def _projection(node: ir.Node) -> Projection | None:
    weight = Matrix.of(node) if is_op(node, "MatMul", "Gemm") and is_plain_gemm(node) else None
    if weight is None or not (dims := dims_of(result := node.outputs[0])):
        return None
    bias = input_of(node, 2)

    def is_bias(value: ir.Value) -> bool:
        return constant_of(value) is not None and dims_of(value) == dims[-1:]

    add = None if bias else sole_reader(result)
    if add and is_op(add, "Add") and (bias := next(filter(is_bias, given_inputs(add)), None)):
        result = add.outputs[0]
    return Projection(node, weight, bias, result) if bias is None or is_bias(bias) else None


def _ingredients(factors: list[ir.Value]) -> set[ir.Value]:
    """What they are made of by a rotation or a norm of each head, whose loads take any view."""
    found, waiting = set(factors), list(factors)
    while waiting:
        node = waiting.pop().producer()
        if node and (is_step(node) or moves_data(node) or is_stand_in(node)):
            waiting += (new := set(given_inputs(node)) - found)
            found |= new
    return found


def _worth_merging(family: list[Projection], in_place: set[ir.Value]) -> list[Projection]:
    attended = [projection for projection in family if projection.result in in_place]
    if len(attended) >= _WORTH_A_SPLIT:
        return attended
    bare = [p for p in family if p.result in in_place or not _has_epilogue(p.result)]
    if len(bare) >= _WORTH_A_SPLIT:
        return bare
    return attended if len(attended) > 1 else []


def _has_epilogue(value: ir.Value) -> bool:
    """Not a Cast to fp32, which any reader does as it loads."""
    steps = (is_step(node) and not widened_from(node.outputs[0]) for node in value.consumers())
    return not value.is_graph_output() and all(steps)


def _merged_constants(graph: ir.Graph, family: list[Projection]) -> tuple[Matrix, ir.Value | None]:
    weight = joined(graph, [projection.weight for projection in family])
    if not any(projection.bias for projection in family):
        return weight, None
    addends = np.concatenate([projection.addend for projection in family])
    return weight, add_constant(graph, f"{weight.stored[0].name}_bias", addends)


def _merge(
    family: list[Projection], weight: Matrix, bias: ir.Value | None
) -> dict[ir.Value, ir.Value]:
    """The part of the merged product that equals each projection's result."""
    first = family[0].node
    op = TypedInserter(first)
    merged = op.MatMul(given_inputs(first)[0], weight.factor(op))
    (merged.producer() or first).name = first.name
    biased = op.Add(merged, bias) if bias else merged
    widths = [projection.weight.columns for projection in family]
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
    inputs = [value for node in nodes for value in given_inputs(node) if is_layer_weight(value)]
    graph.remove(nodes, safe=True)
    discard_unread(*inputs)
