"""Nodes that we could fuse, but that ONNX Runtime must keep or handles better."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..ops.formulas import FORMULAS
from .anchors import Refusal, reduced_axes
from .description import given_inputs, standard_op
from .stand_ins import is_stand_in
from .values import sole_reader
from .views import rank_of

_FIRST_SIZE_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), 1),
}
"""From this position on, an op's inputs are read on the host."""

_SMALL_CONSTANT = 100
"""The most elements in a constant that does not hold its reader on the device."""

_FINISHERS = ("Add", "Cast", "Exp", "Mul")
"""What may follow the step that applies a normalisation's statistic."""

_LONGEST_DETOUR = 5
"""The most elementwise nodes on either side of a normalisation's reduction."""


def reserved_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each node that no custom node may absorb, with the reason."""
    reason = "it is part of a last-axis normalisation that has no kernel, and is left whole"
    found = unfusable_nodes(graph) | dict.fromkeys(_normalisations(graph), reason)
    return {node: reason for node, reason in found.items() if not is_stand_in(node)}


def unfusable_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Those that must stay standard nodes, whatever kernels there are."""
    finders = {
        "it reads a size, which ONNX Runtime keeps on the CPU": _from_shapes,
        "it computes a size, which ONNX Runtime needs on the CPU": _for_sizes,
        "it is part of a QuantizeLinear/DequantizeLinear pattern": _quantized,
    }
    return {node: reason for reason, find in finders.items() for node in find(graph)}


def host_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that ONNX Runtime keeps on the host because they come from a Shape."""
    on_host: set[ir.Value] = set()
    for node in graph:
        op, inputs = standard_op(node), given_inputs(node)
        is_held = op == "Expand" and not all(map(_is_movable, inputs[1:]))  # By a computed size.
        follows = _reads(node, on_host) and all(v in on_host or _is_movable(v) for v in inputs)
        if (follows and not is_held) or op in ("SequenceLength", "Shape", "Size"):
            on_host.update(node.outputs)
    return on_host


def _from_shapes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The readers of values on the host.

    ONNX Runtime moves such a reader to the CPU unless another input holds it on the device, and
    fusing could take that input away.
    """
    on_host = host_values(graph)
    return (node for node in graph if _reads(node, on_host))


def _reads(node: ir.Node, values: set[ir.Value]) -> bool:
    """Whether one of them is the node's data, as opposed to its sizes."""
    return any(v in values and not _is_size(node, i) for i, v in enumerate(node.inputs))


def _is_movable(value: ir.Value) -> bool:
    is_small = value.const_value is not None and value.const_value.size <= _SMALL_CONSTANT
    return is_small or value.is_graph_input()


def _for_sizes(graph: ir.Graph) -> set[ir.Node]:
    """Nodes whose scalars and vectors are only used as sizes."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        is_small = all(rank_of(v) in (0, 1) and not v.is_graph_output() for v in node.outputs)
        if is_small and all(reader in found or _is_size(reader, index) for reader, index in uses):
            found.add(node)
    return found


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
    """A reduction applied to its own source: a spelled-out Softmax, or an unfused norm."""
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


def _reduces_last_axis(node: ir.Node) -> bool:
    if standard_op(node) not in ("ReduceMax", "ReduceMean", "ReduceSum"):
        return False
    try:
        return reduced_axes(node) == [(rank_of(given_inputs(node)[0]) or 0) - 1]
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
