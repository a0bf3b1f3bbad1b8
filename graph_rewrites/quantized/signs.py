"""Store uint8 tensors as int8, which tensor cores multiply fastest, by moving them down by 128.

Left alone: those that anything but quantisers and moves makes or reads, such as a model's inputs.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..graph.quantizers import is_quantize
from ..graph.values import is_op
from ..report import Report
from .grids import Grid, as_signed, set_grid
from .integer_moves import data_of, fill_of, moves_bytes, results_of, set_fill

_UINT8 = ir.DataType.UINT8


def store_signed(model: ir.Model, report: Report) -> None:
    seen: set[ir.Value] = set()
    for node in filter(is_quantize, model.graph):
        if node.outputs[0].dtype == _UINT8 and node.outputs[0] not in seen:
            values, nodes = _linked_to(node.outputs[0])
            seen.update(values)
            if all(map(_is_private, values)) and all(map(_can_move_down, nodes)):
                _move_down(values, nodes)
                report.simplified["uint8 tensor stored as int8"] += len(values)


def _linked_to(start: ir.Value) -> tuple[list[ir.Value], list[ir.Node]]:
    """The tensors that moves join to this one, and the nodes that make or read their elements."""
    values, known, nodes = [start], {start}, dict[ir.Node, None]()
    for value in values:
        for node in _neighbours(value):
            if node not in nodes and moves_bytes(node):
                fresh = dict.fromkeys(x for x in data_of(node) + results_of(node) if x not in known)
                values += fresh
                known.update(fresh)
            nodes[node] = None
    return values, list(nodes)


def _neighbours(value: ir.Value) -> Iterator[ir.Node]:
    if node := value.producer():
        yield node
    yield from (node for node in value.consumers() if not is_op(node, "Shape", "Size"))


def _is_private(value: ir.Value) -> bool:
    """Also from the quantisers, as their zero point."""
    is_data = all(index == 0 or is_op(node, "Concat") for node, index in value.uses())
    return is_data and value.producer() is not None and not value.is_graph_output()


def _can_move_down(node: ir.Node) -> bool:
    return moves_bytes(node) or Grid.of(node) is not None


def _move_down(values: list[ir.Value], nodes: list[ir.Node]) -> None:
    for node in nodes:
        if grid := Grid.of(node):
            set_grid(node, grid.signed())
        elif (fill := fill_of(node)) is not None:
            set_fill(node, as_signed(fill) if fill.size else fill)
    for value in values:
        value.type = ir.TensorType(ir.DataType.INT8)
