"""Merge the projections of one input, such as attention's Q, K and V, into one product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

import onnx_ir as ir

from ..graph.builder import Inserter, Shared
from ..graph.dims import dims_of
from ..graph.operands import widened_from
from ..graph.origins import note_parts
from ..graph.quantized import is_layer_weight
from ..graph.quantizers import BYTES, is_dequantize, is_quantize
from ..graph.values import (
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    scalar_of,
)
from ..nodes.description import OLDEST_OPSET
from ..nodes.elementwise import is_step
from ..nodes.movements import moves_data
from ..nodes.reserved import unfusable_nodes
from ..nodes.stand_ins import is_stand_in
from ..report import Report
from ..shapes.inference import TypedInserter
from ..standard.reshapes import is_plain_gemm
from .column_steps import ColumnStep, is_column_constant, joined_step, nodes_of
from .factors import origin_of
from .fuse import fusable_spellings
from .matrices import Matrix, joined

_WORTH_A_SPLIT = 3
"""Fewer products than this take no more launches than their merger and its Split."""

_MOST_STEPS = 16


@dataclass(frozen=True)
class Projection:
    node: ir.Node
    weight: Matrix
    steps: tuple[ColumnStep | None, ...] = ()
    """Its siblings have steps of the same forms, except that a bias may be missing."""

    @property
    def result(self) -> ir.Value:
        return [self.node, *(step.node for step in self.steps if step and step.node)][-1].outputs[0]

    def followed_by(self, step: ColumnStep | None) -> Projection:
        return replace(self, steps=(*self.steps, step))


def merge_siblings(model: ir.Model, report: Report) -> None:
    """One product, its bias or scales, and a Split, which attention reads through and so removes.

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
    for node in graph if graph.opset_imports.get("", 0) >= OLDEST_OPSET else ():
        if projection := _projection(node):
            by_input[node.inputs[0], _zero_key(node), projection.weight.kind].append(projection)
    families = (family for family in by_input.values() if len(family) > 1)
    return [_scaled(each) if each[0].weight.is_integer else each for each in families]


def merge_families(graph: ir.Graph, families: Iterable[list[Projection]], report: Report) -> None:
    """Layers that share all their weights also share the merged ones."""
    by_weights: dict[Hashable, list[list[Projection]]] = defaultdict(list)
    for family in filter(None, families):
        by_weights[tuple(p.weight for p in family)].append(family)
    parts: dict[Projection, ir.Value] = {}
    shared = Shared()
    for layers in by_weights.values():
        if all(len(p.weight.stored[0].uses()) == len(layers) for p in layers[0]):
            weight = joined(graph, [projection.weight for projection in layers[0]])
            for family in layers:
                parts |= zip(family, _merge(family, weight, shared), strict=True)
                report.simplified["product merged with its siblings"] += len(family)
    _supersede_all(graph, parts)


def _projection(node: ir.Node) -> Projection | None:
    """A float product with its bias, or a bare integer one."""
    is_float = is_op(node, "MatMul", "Gemm") and is_plain_gemm(node)
    weight = Matrix.of(node) if is_float or is_op(node, "MatMulInteger") else None
    if weight is None or not dims_of(result := node.outputs[0]):
        return None
    if weight.is_integer:
        return None if is_float else Projection(node, weight)
    if bias := input_of(node, 2):
        step = ColumnStep("Add", (None, bias))
        return Projection(node, weight, (step,)) if is_column_constant(bias, result) else None
    return Projection(node, weight, (_if_bias(ColumnStep.after(result)),))


def _zero_of(product: ir.Node) -> ir.Value | None:
    return input_of(product, 2) if is_op(product, "MatMulInteger") else None


def _zero_key(product: ir.Node) -> Hashable:
    array = scalar_of(zero := _zero_of(product))
    return zero if array is None else array.item()


def _if_bias(step: ColumnStep | None) -> ColumnStep | None:
    return step if step and step.is_bias else None


def _scaled(family: list[Projection]) -> list[Projection]:
    """Integer products, with the steps that all of them take. Bytes are dequantised as loaded."""
    ending, is_quantized = family, False
    for _ in range(_MOST_STEPS):
        steps = [ColumnStep.after(projection.result) for projection in family]
        if any(biases := list(map(_if_bias, steps))):
            steps = biases
        elif not all(steps) or len({step.form for step in filter(None, steps)}) > 1:
            break
        family = list(map(Projection.followed_by, family, steps))
        node = next(nodes_of(steps))
        ending = ending if is_quantized and is_dequantize(node) else family
        is_quantized = is_quantize(node)
    return ending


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
    """Not a Cast to fp32 or a DequantizeLinear, which any reader does as it loads."""

    def is_loading(node: ir.Node) -> bool:
        return bool(widened_from(node.outputs[0])) or (is_dequantize(node) and value.dtype in BYTES)

    steps = (is_step(node) and not is_loading(node) for node in value.consumers())
    return not value.is_graph_output() and all(steps)


def _merge(family: list[Projection], weight: Matrix, shared: Shared) -> Sequence[ir.Value]:
    """The part of the merged product that equals each projection's result."""
    first, widths = family[0].node, [projection.weight.columns for projection in family]
    merged = weight.product(TypedInserter(first), given_inputs(first)[0], _zero_of(first))
    (merged.producer() or first).name = first.name
    op = Inserter(first, merged, shared)
    for steps in filter(any, zip(*(projection.steps for projection in family), strict=True)):
        merged = joined_step(op, merged, steps, widths)
    note_parts(merged, [projection.result for projection in family], widths)
    axis = len(dims_of(family[0].result) or ()) - 1
    return op.node("Split", merged, split=widths, axis=axis, results=len(family)).outputs


def _supersede_all(graph: ir.Graph, merged: dict[Projection, ir.Value]) -> None:
    """In one step, since `onnx_ir` scans the graph's outputs for each replacement or removal."""
    parts = {projection.result: part for projection, part in merged.items()}
    for index, output in enumerate(list(graph.outputs)):
        if output in parts:
            graph.outputs[index] = parts[output]
    for result, part in parts.items():
        part.name, part.type, part.shape = result.name, result.type, result.shape
        result.replace_all_uses_with(part)
    nodes = {node for each in merged for node in (each.node, *nodes_of(each.steps))}
    inputs = [value for node in nodes for value in given_inputs(node) if is_layer_weight(value)]
    graph.remove(nodes, safe=True)
    discard_unread(*inputs)
