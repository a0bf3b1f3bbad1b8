"""The two ways in which a quantised matrix is read, neither of which stores it expanded."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.quantized import Packing
from ..nodes.dequantizers import dequantized


def as_factor(op: Builder, stored: Sequence[ir.Value], packing: Packing) -> ir.Value:
    """As [K, N], for one product, whose prologue it becomes."""
    return op.Transpose(dequantized(op, stored, packing), perm=[1, 0])


def looked_up(
    op: Builder, stored: Sequence[ir.Value], packing: Packing, op_type: str, *rows: ir.Value | None
) -> ir.Value:
    """A Gather or a Slice of rows. It comes first, so only they are ever dequantised.

    An index out of range finds a scale of 0.
    """
    return dequantized(op, [op(op_type, each, *rows) for each in stored], packing)
