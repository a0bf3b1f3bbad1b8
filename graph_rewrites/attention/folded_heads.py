"""Broadcast a matrix for each head, where a model tiles it to match heads folded into the batch.

Relative attention multiplies its queries and keys by such tables. Strides can express neither the
Tile nor the folding, so each would be a copy.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import dims_of, product, static
from ..graph.layouts import permutation_of
from ..graph.values import RESHAPES, given_inputs, is_op, producer_of, supersede
from ..report import Report
from ..shapes.inference import TypedInserter

_ALLOWS_ZERO = 14
"""The first opset in which a Reshape can be given a size of 0."""


def unfold_heads(model: ir.Model, report: Report) -> None:
    """MatMul(Reshape(x), Tile(w)) becomes Reshape(MatMul(x, w)), also with a transposed Tile."""
    if model.graph.opset_imports.get("", 0) < _ALLOWS_ZERO:
        return
    for node in model.graph:
        if is_op(node, "MatMul") and _unfold(node):
            report.simplified["Tile before a product turned into a broadcast"] += 1


def _unfold(node: ir.Node) -> bool:
    folded, tiled = node.inputs
    transpose = producer_of(tiled, "Transpose")
    is_turned = transpose is not None and permutation_of(transpose) == (0, 2, 1)
    tile = producer_of(transpose.inputs[0] if transpose and is_turned else tiled, "Tile")
    if tile is None or (fold := producer_of(folded, *RESHAPES)) is None:
        return False
    x, table = given_inputs(fold)[0], given_inputs(tile)[0]
    apart, each = dims_of(x) or (), static(dims_of(table)) or ()
    if len(apart) != 4 or len(each) != 3 or apart[1] != each[0]:
        return False
    matrices = product(apart[:2])
    if dims_of(folded) != (matrices, *apart[2:]):
        return False
    if dims_of(tile.outputs[0]) != (matrices, *each[1:]):
        return False

    op = TypedInserter(node)
    table = op.Transpose(table, perm=[0, 2, 1]) if is_turned else table
    result = op.MatMul(x, table)
    (result.producer() or node).name = node.name
    rows = op.Mul(op.Gather(op.Shape(x), [0, 2]), [each[0], 1])
    target = op.Concat(rows, [each[1 if is_turned else 2]], axis=0)
    supersede(node, op.Reshape(result, target, allowzero=1))
    return True
