"""Which values ONNX Runtime keeps on the host, because they are sizes or come from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ..graph.dims import rank_of
from ..graph.scopes import is_inner
from ..graph.values import given_inputs, is_op, standard_op

_FIRST_ON_HOST = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("CumSum", "Dropout", "Expand", "OneHot", "Pad", "Reshape", "Resize"), 1),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze"), 1),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax"), 1),
    **dict.fromkeys(("ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"), 1),
    "Upsample": 1,
}
"""From this position on, an op's inputs are read on the host."""

_SMALL_CONSTANT = 100
"""The most elements in a constant that does not hold its reader on the device."""


def host_values(nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The values that ONNX Runtime keeps on the host because they come from a Shape."""
    on_host: set[ir.Value] = set()
    for node in nodes:
        op, inputs = standard_op(node), given_inputs(node)
        is_held = op == "Expand" and not all(map(_is_movable, inputs[1:]))  # By a computed size.
        follows = _reads(node, on_host) and all(v in on_host or _is_movable(v) for v in inputs)
        if (follows and not is_held) or op in ("SequenceLength", "Shape", "Size"):
            on_host.update(node.outputs)
    return on_host


def size_readers(graph: ir.Graph) -> Iterator[ir.Node]:
    """The readers of values on the host.

    ONNX Runtime moves such a reader to the CPU unless another input holds it on the device, and
    fusing could take that input away.
    """
    on_host = host_values(graph)
    return (node for node in graph if _reads(node, on_host))


def size_makers(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Nodes whose scalars and vectors are only used as sizes."""
    found: set[ir.Node] = set()
    for node in reversed(nodes):
        uses = [use for value in node.outputs for use in value.uses()]
        is_small = all(rank_of(v) in (0, 1) and not _is_returned(v) for v in node.outputs)
        if is_small and all(use.node in found or is_read_on_host(*use) for use in uses):
            found.add(node)
    return found


def is_empty_fill(node: ir.Node) -> bool:
    """Such a tensor carries a size from the host to a custom node, with no launch and no copy."""
    return is_op(node, "ConstantOfShape") and 0 in (node.outputs[0].shape or ())


def _is_returned(value: ir.Value) -> bool:
    return value.is_graph_output() and not (is_inner(value.graph) and _may_steer(value))


def _may_steer(value: ir.Value | None) -> bool:
    """Integers and flags that enter or leave a subgraph may be sizes, counts or conditions."""
    dtype = value.dtype if value and rank_of(value) in (0, 1) else None
    return dtype in (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def _reads(node: ir.Node, values: set[ir.Value]) -> bool:
    """Whether one of them is the node's data, as opposed to its sizes."""
    return any(v in values and not is_read_on_host(node, i) for i, v in enumerate(node.inputs))


def _is_movable(value: ir.Value) -> bool:
    is_small = value.const_value is not None and value.const_value.size <= _SMALL_CONSTANT
    return is_small or value.is_graph_input()


def is_read_on_host(reader: ir.Node, index: int) -> bool:
    """Whether this input holds sizes, axes or the like, and not the node's data."""
    if is_op(reader, "If", "Loop", "Scan"):
        return _may_steer(reader.inputs[index])
    return index >= _FIRST_ON_HOST.get(standard_op(reader), len(reader.inputs))
