"""Let a QuantizeLinear take in a factor that keeps it from passing the moves before it.

    Quantize(move(x) * c, s) = Quantize(move(x), s / c)

Attention scales its queries and keys so, once their heads are split. It moves results by the last
bit of an fp32. Left alone: half precision, in which the product is rounded by more.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import either_order, number_of
from ..graph.quantizers import is_quantize
from ..graph.values import discard_unread, given_inputs, producer_of, sole_reader
from ..report import Report
from .grids import Grid, set_grid
from .integer_moves import moves_bytes

_FP32 = ir.DataType.FLOAT


def fold_input_factors(model: ir.Model, report: Report) -> None:
    for node in filter(is_quantize, model.graph):
        grid = Grid.of(node)
        if not grid or not (scaling := producer_of(scaled := given_inputs(node)[0], "Div", "Mul")):
            continue
        divides = scaling.op_type == "Div"
        for x, other in either_order(scaled, scaling.op_type)[: 1 if divides else 2]:
            number, is_own = number_of(other) or 0, sole_reader(scaled) is node
            is_moved = moves_bytes(x.producer()) and dims_of(x) == dims_of(scaled)
            if not (is_own and is_moved and x.dtype == scaled.dtype == _FP32 and number > 0):
                continue
            scale = grid.scale.astype(np.float64) * (number if divides else 1 / number)
            if ((scale > 2.0**-64) & (scale < 2.0**64)).all():
                node.replace_input_with(0, x)
                set_grid(node, replace(grid, scale=np.asarray(scale, np.float32)))
                discard_unread(scaled)
                report.simplified["factor folded into a QuantizeLinear"] += 1
