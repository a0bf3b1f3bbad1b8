"""Divide by a QuantizeLinear's scale at rewrite time, where constants can take the factor.

    Quantize(x * a + b, s) = Quantize(x * (a / s) + b / s, 1)

That spares a division for each element. It moves results by the last bit of an fp32, as ONNX
Runtime's own integer kernels do. Only arithmetic on quantised values and their sums is changed.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.quantizers import FLOAT8S, is_quantize
from ..graph.values import (
    HALVES,
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    producer_of,
    sole_reader,
)
from ..report import Report
from .grids import Grid, applied, integers_behind, set_grid

_FP32 = ir.DataType.FLOAT
_SUMMED = (ir.DataType.INT32, *FLOAT8S)
_MAX_DEPTH = 8
_HOMOGENEOUS = ("Add", "Clip", "Max", "Min", "Relu", "Sub", "Sum")
"""Scaling all their inputs scales their result."""

_Edit = tuple[ir.Node, int]
"""An input to divide, which is a constant or the result of a DequantizeLinear."""


def fold_output_scales(model: ir.Model, report: Report) -> None:
    for node in filter(is_quantize, model.graph):
        grid = Grid.of(node)
        if grid is None or grid.scale.ndim or grid.scale == 1:
            continue
        x, scale = given_inputs(node)[0], float(grid.scale)
        is_own_half = x.dtype in HALVES and sole_reader(x) is node
        reader = (is_own_half and producer_of(x, "Cast")) or node
        edits = _edits(reader, 0)
        if not edits or not all(_can_divide(edit, scale) for edit in edits):
            continue
        for edit in edits:
            _divide(*edit, scale)
        node.replace_input_with(0, reader.inputs[0])
        set_grid(node, Grid(np.ones((), np.float32), grid.zero), _FP32)
        discard_unread(x)
        report.simplified["scale of a QuantizeLinear folded"] += 1


def _edits(reader: ir.Node, index: int, depth: int = 0) -> list[_Edit] | None:
    """Those that divide this input, and change nothing else."""
    x = reader.inputs[index]
    if x is None:
        return []
    if x.dtype != _FP32 or depth > _MAX_DEPTH:
        return None
    if constant_of(x) is not None or Grid.behind(x):
        return [(reader, index)]
    node = x.producer()
    if node is None or len(x.uses()) > 1 or x.is_graph_output():
        return None
    if is_op(node, "Mul"):
        widened = (i for i, y in enumerate(node.inputs) if _is_widened(y))
        return next(filter(None, (_edits(node, 1 - i, depth + 1) for i in widened)), None)
    if is_op(node, "LeakyRelu", "PRelu"):
        return _edits(node, 0, depth + 1)
    if not is_op(node, *_HOMOGENEOUS) or node.attributes:
        return None
    edits: list[_Edit] = []
    for position in range(len(node.inputs)):
        if (found := _edits(node, position, depth + 1)) is None:
            return None
        edits += found
    return edits


def _is_widened(x: ir.Value | None) -> bool:
    node = producer_of(x, "Cast", "Conv", "MatMul")
    return bool(Grid.behind(x) or (node and given_inputs(node)[0].dtype in _SUMMED))


def _numbers(reader: ir.Node, index: int) -> np.ndarray:
    grid = Grid.behind(x := reader.inputs[index])
    array = grid.scale if grid else constant_of(x)
    assert array is not None
    return array.astype(np.float64)


def _can_divide(edit: _Edit, scale: float) -> bool:
    sizes = abs(_numbers(*edit)) / scale
    return bool(((sizes == 0) | np.isinf(sizes) | ((sizes > 2.0**-100) & (sizes < 2.0**64))).all())


def _divide(reader: ir.Node, index: int, scale: float) -> None:
    old, quotient = reader.inputs[index], np.asarray(_numbers(reader, index) / scale, np.float32)
    assert old is not None
    if (dequantizer := old.producer()) and (grid := Grid.of(dequantizer)):
        new = applied(dequantizer, reader, integers_behind(old), Grid(quotient, grid.zero))
    else:
        new = Inserter(reader, origin=old).constant(quotient)
    reader.replace_input_with(index, new)
    discard_unread(old)
