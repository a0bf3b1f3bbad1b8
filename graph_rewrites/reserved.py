"""Nodes that we could fuse, but that ONNX Runtime must keep or handles better."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..ops.formulas import FORMULAS
from .anchors import Refusal, reduced_axes
from .description import given_inputs, standard_op
from .values import sole_reader
from .views import rank_of

_FIRST_SIZE_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), 1),
}
"""From this position on, an op's inputs are read on the host."""

_GENERATORS = ("ConstantOfShape", "Expand", "Range")
"""These turn sizes on the host into a tensor on the device."""

_LONGEST_DETOUR = 5
"""The most elementwise nodes on either side of a normalisation's reduction."""


def reserved_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each node that no custom node may absorb, with the reason."""
    finders = {
        "it computes sizes, which ONNX Runtime does on the CPU": _size_arithmetic,
        "it is part of a QuantizeLinear/DequantizeLinear pattern": _quantized,
        "it is part of a last-axis normalisation, which is left whole": _normalisations,
    }
    return {node: reason for reason, find in finders.items() for node in find(graph)}


def _size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """What is computed only from shapes, and small results that are only used as sizes."""
    from_shapes: set[ir.Node | None] = set()
    for node in graph:
        sources = [v.producer() for v in given_inputs(node) if v.const_value is None]
        is_derived = sources and from_shapes.issuperset(sources)
        op = standard_op(node)
        if op in ("Shape", "Size") or (is_derived and op not in _GENERATORS):
            from_shapes.add(node)

    for_sizes: set[ir.Node] = set()
    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        is_small = all(rank_of(v) in (0, 1) and not v.is_graph_output() for v in node.outputs)
        if (
            is_small
            and uses
            and all(reader in for_sizes or _is_size(reader, i) for reader, i in uses)
        ):
            for_sizes.add(node)
    return for_sizes.union(filter(None, from_shapes))


def _is_size(reader: ir.Node, index: int) -> bool:
    return index >= _FIRST_SIZE_INPUT.get(standard_op(reader), len(reader.inputs))


def _quantized(graph: ir.Graph) -> Iterator[ir.Node]:
    """Readers of dequantised values, with the activation before the next QuantizeLinear."""
    for node in graph:
        if any(standard_op(v.producer()) == "DequantizeLinear" for v in given_inputs(node)):
            yield node
            activation = sole_reader(node.outputs[0])
            if activation and standard_op(sole_reader(activation.outputs[0])) == "QuantizeLinear":
                yield activation


def _normalisations(graph: ir.Graph) -> Iterator[ir.Node]:
    """Decomposed LayerNorm, RMSNorm and Softmax: a reduction that is applied to its own source."""
    for node in graph:
        if not _reduces_last_axis(node):
            continue
        before = _feeding_chain(node)
        if node.op_type == "ReduceSum" and not (before and before[0].op_type == "Exp"):
            continue
        sources = [given_inputs(member)[0] for member in (node, *before)]
        after = _following_chain(node)
        for length, join in enumerate(after, start=1):
            met = [depth for depth, source in enumerate(sources) if source in join.inputs]
            if met and join.op_type in ("Sub", "Div", "Mul"):
                yield from (*before[: met[0]], node, *after[:length])
                for scaling in _following_chain(join):
                    if len(_computed_inputs(scaling)) > 1 or scaling.op_type not in _FINISHERS:
                        break
                    yield scaling
                break


_FINISHERS = ("Add", "Cast", "Exp", "Mul")


def _reduces_last_axis(node: ir.Node) -> bool:
    if standard_op(node) not in ("ReduceMax", "ReduceMean", "ReduceSum"):
        return False
    try:
        return [axis + 1 for axis in reduced_axes(node)] == [rank_of(given_inputs(node)[0])]
    except Refusal:
        return False


def _computed_inputs(node: ir.Node) -> set[ir.Value]:
    return {value for value in given_inputs(node) if not value.is_initializer()}


def _feeding_chain(node: ir.Node) -> list[ir.Node]:
    chain = [node]
    while len(chain) <= _LONGEST_DETOUR:
        producer = given_inputs(chain[-1])[0].producer()
        if producer is None or standard_op(producer) not in FORMULAS:
            break
        chain.append(producer)
    return chain[1:]


def _following_chain(node: ir.Node) -> list[ir.Node]:
    chain = [node]
    while len(chain) <= _LONGEST_DETOUR:
        reader = sole_reader(chain[-1].outputs[0])
        if reader is None or standard_op(reader) not in FORMULAS:
            break
        chain.append(reader)
    return chain[1:]
