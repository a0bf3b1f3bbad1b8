"""DynamicQuantizeLinear as an anchor. A stand-in for it may read any floats, and may give int8."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...ops.kernels.rowwise import DYNAMIC_QUANTIZE
from ..graph.builder import Builder
from ..graph.dims import rank_of
from ..graph.values import FLOATS
from ..report import require
from .anchor import Anchor, anchor_on

_FP32 = ir.DataType.FLOAT


@dataclass(frozen=True)
class DynamicQuantization:
    """What a body runs."""

    is_narrow: bool
    is_signed: bool

    def write(self, op: Builder, *inputs: ir.Value) -> list[ir.Value]:
        x = op.Cast(*inputs, to=_FP32) if self.is_narrow else inputs[0]
        q, scale, zero = op.node("DynamicQuantizeLinear", x, results=3).outputs
        return [self._stored(op, q), scale, self._stored(op, zero)]

    def _stored(self, op: Builder, unsigned: ir.Value) -> ir.Value:
        if not self.is_signed:
            return unsigned
        lowered = op.Sub(op.Cast(unsigned, to=ir.DataType.INT32), np.array(128, np.int32))
        return op.Cast(lowered, to=ir.DataType.INT8)


def dynamic_quantize(node: ir.Node) -> Anchor:
    anchor = anchor_on(DYNAMIC_QUANTIZE, node, 1, FLOATS)
    x = anchor.operands[0].value
    require(len(node.outputs) == 3 and all(y.name for y in node.outputs), "it lacks an output")
    require(rank_of(x) is not None, "its rank is unknown")
    is_signed = node.outputs[0].dtype == ir.DataType.INT8
    anchor.spelling = DynamicQuantization(x.dtype != _FP32, is_signed)
    return anchor
