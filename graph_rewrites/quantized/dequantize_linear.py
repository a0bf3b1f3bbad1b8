"""A DequantizeLinear of a constant matrix that is the weight of products, or a lookup's table.

Its scales may be for blocks, for channels or for the whole matrix. Left alone: one with any other
reader.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.layouts import permutation_of
from ..graph.values import (
    HALVES,
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    integers_of,
    is_op,
    supersede,
)
from ..nodes.anchors import anchor_for
from ..nodes.dequantizers import dequantized
from ..report import Refusal, Report, require
from ..shapes.host_sizes import size_makers, size_readers
from ..shapes.inference import TypedInserter, onnx_accepts
from .readers import as_factor, looked_up
from .repacking import data_of, from_integers

_FP32 = ir.DataType.FLOAT


class _Reader(NamedTuple):
    node: ir.Node
    is_transposed: bool
    """Whether it is given the matrix the other way round."""

    @property
    def best_axis(self) -> int:
        """That of the stored matrix along which it would like the blocks to run."""
        wants_rows = _takes_rows(self.node) or attribute_of(self.node, "transB", 0) != 0
        return int(wants_rows != self.is_transposed)


def absorb_dequantized_weights(model: ir.Model, report: Report) -> None:
    graph = model.graph
    nodes = [n for n in graph if is_op(n, "DequantizeLinear") and _has_constant_matrix(n)]
    on_host = {*size_readers(graph), *size_makers(graph)} if nodes else set()
    for node in nodes:
        try:
            readers = list(_readers_of(node.outputs[0]))
            require(on_host.isdisjoint(each.node for each in readers), "a reader computes on sizes")
            _absorb(node, readers)
            report.simplified["DequantizeLinear of a weight moved into its readers"] += 1
        except Refusal as refusal:
            report.leave_alone(node, refusal)


def _has_constant_matrix(node: ir.Node) -> bool:
    return (array := constant_of(input_of(node, 0))) is not None and array.ndim == 2


def _readers_of(matrix: ir.Value, is_transposed: bool = False) -> Iterator[_Reader]:
    require(not matrix.is_graph_output(), "its result is an output")
    for node, index in matrix.uses():
        if is_op(node, "Transpose"):
            swaps = permutation_of(node) == (1, 0)
            yield from _readers_of(node.outputs[0], is_transposed != swaps)
            continue
        if is_op(node, "Cast") and matrix.dtype == _FP32 and node.outputs[0].dtype in HALVES:
            yield from _readers_of(node.outputs[0], is_transposed)  # The scales are cast instead.
            continue
        is_weight = is_op(node, "Gemm", "MatMul") and index == 1
        is_table = _takes_rows(node) and index == 0 and dims_of(node.outputs[0]) is not None
        require(is_weight or is_table, "it is not only a weight of products, or a table of rows")
        if is_weight:
            anchor_for(node)
        yield _Reader(node, is_transposed)


def _takes_rows(node: ir.Node) -> bool:
    """A lookup of positions in order has become a Slice by now."""
    if is_op(node, "Slice"):
        return integers_of(node, "axes", 3) in ([0], [-2])
    return is_op(node, "Gather") and attribute_of(node, "axis", 0) in (0, -2)


def _absorb(node: ir.Node, readers: list[_Reader]) -> None:
    require(readers and onnx_accepts(node), "ONNX does not accept it")
    axis, block_size = _blocks_of(node, readers[0].best_axis)
    lookups = (reader for reader in readers if _takes_rows(reader.node))
    require(all(each.best_axis == axis for each in lookups), "it does not look up rows of blocks")
    (integers, scales), zero_points = given_inputs(node)[:2], input_of(node, 2)
    dtypes = (reader.node.outputs[0].dtype for reader in readers)
    forms = [from_integers(integers, scales, zero_points, axis, block_size, it) for it in dtypes]
    for (reader, is_transposed), (stored, packing) in zip(readers, forms, strict=True):
        op = TypedInserter(reader, origin=node.outputs[0])
        if _takes_rows(reader):
            supersede(reader, looked_up(op, stored, packing, reader.op_type, *reader.inputs[1:]))
        else:
            old, spell = reader.inputs[1], dequantized if axis != is_transposed else as_factor
            reader.replace_input_with(1, spell(op, stored, packing))
            discard_unread(old)


def _blocks_of(node: ir.Node, preferred_axis: int) -> tuple[int, int]:
    """The axis along which a scale serves several elements, and how many."""
    integers, scales = map(data_of, given_inputs(node)[:2])
    axis = attribute_of(node, "axis", 1)
    if scales.size == 1:
        return preferred_axis, integers.shape[preferred_axis]
    require(-2 <= axis < 2, "its axis is invalid")
    if (block_size := attribute_of(node, "block_size", 0)) > 0:
        return axis % 2, block_size
    return 1 - axis % 2, integers.shape[1 - axis % 2]
