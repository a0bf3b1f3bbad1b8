"""An Einsum that is one matrix product becomes a MatMul, which fuses, also into attention.

The Transposes around it become views. Left alone: ellipses, diagonals, an implicit output, and
any product that would need its axes reshaped.
"""

from __future__ import annotations

import re

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import FLOATS, attribute_of, given_inputs, is_op
from ..shapes.inference import TypedInserter
from .no_ops import bypass

_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


def replace_einsum(node: ir.Node) -> bool:
    if not is_op(node, "Einsum") or len(factors := given_inputs(node)) != 2:
        return False
    equation = _EQUATION.fullmatch(attribute_of(node, "equation", "").replace(" ", ""))
    if equation is None or (orders := _product_orders(*equation.groups())) is None:
        return False
    left, right, result = equation.groups()
    left_order, right_order, result_order = orders
    a, b = factors
    a_dims, b_dims = dims_of(a) or (), dims_of(b) or ()
    if (len(a_dims), len(b_dims)) != (len(left), len(right)) or a.dtype not in FLOATS:
        return False
    summed = left_order[-1]
    if a_dims[left.index(summed)] != b_dims[right.index(summed)]:
        return False  # Einsum would broadcast a size of 1 here, and MatMul would fail.

    op = TypedInserter(node)

    def reordered(value: ir.Value, labels: str, wanted: str) -> ir.Value:
        perm = [labels.index(label) for label in wanted]
        return value if labels == wanted else op.Transpose(value, perm=perm)

    product = op.MatMul(reordered(a, left, left_order), reordered(b, right, right_order))
    (product.producer() or node).name = node.name
    return bypass(node, reordered(product, result_order, result))


def _product_orders(left: str, right: str, result: str) -> tuple[str, str, str] | None:
    """The labels of the factors and of the result, in the order in which MatMul has them."""
    if any(len(set(labels)) < len(labels) for labels in (left, right, result)):
        return None
    batch = "".join(label for label in result if label in left and label in right)
    rows = "".join(label for label in result if label in left and label not in right)
    columns = "".join(label for label in result if label in right and label not in left)
    summed = "".join(label for label in left if label in right and label not in result)
    orders = batch + rows + summed, batch + summed + columns, batch + rows + columns
    is_complete = [*map(len, orders)] == [len(left), len(right), len(result)]
    # MatMul takes further axes of rows for a batch, which only a plain matrix can share.
    rows_fit = len(rows) == 1 or (len(rows) > 1 and not batch)
    return orders if is_complete and rows_fit and len(columns) == len(summed) == 1 else None
