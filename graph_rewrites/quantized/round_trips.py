"""Find a QuantizeLinear that gives back the integers which were dequantised for it.

As a rule it has their scale, or a factor in between has changed the values and the scale alike.
Nothing is assumed: each integer is tried.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import given_inputs, producer_of, scalar_of
from .grids import Grid, integers_behind

_ARITHMETIC = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}
_MAX_STEPS = 4


def restored_by(grid: Grid, x: ir.Value) -> ir.Value | None:
    """The tensor that quantising `x` to this grid would repeat."""
    steps: list[ir.Node] = []
    while (node := producer_of(x, *_ARITHMETIC)) and len(steps) < _MAX_STEPS:
        tensors = [each for each in given_inputs(node) if scalar_of(each) is None]
        if len(tensors) != 1 or dims_of(x) is None or dims_of(tensors[0]) != dims_of(x):
            return None
        steps.insert(0, node)
        x = tensors[0]
    source = Grid.behind(x)
    if not source or source.zero.dtype != grid.zero.dtype or grid.scale.ndim or x.dtype is None:
        return None
    integers = np.arange(grid.limits[0], grid.limits[1] + 1)
    values = source.dequantized(integers, x.dtype.numpy())
    with np.errstate(all="ignore"):
        for node in steps:
            args = (values if (c := scalar_of(v)) is None else c.ravel() for v in node.inputs)
            values = _ARITHMETIC[node.op_type](*args)
    return integers_behind(x) if np.array_equal(grid.quantized(values), integers) else None
