"""Look at what a value is computed from, ignoring the float Casts that exporters put in between."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .rounding import rounded
from .values import FLOATS, HALVES, attribute_of, input_of, is_op, scalar_of

_REAL = (*FLOATS, ir.DataType.DOUBLE)


def uncast(value: ir.Value) -> ir.Value:
    """A trip through a narrower type is a rounding, and is not ignored."""
    dtype = value.dtype
    while (cast := value.producer()) and is_op(cast, "Cast") and value.dtype in _REAL:
        source = cast.inputs[0]
        if source is None or source.dtype not in _REAL:
            break
        if not (_holds(value.dtype, dtype) or _holds(value.dtype, source.dtype)):
            break
        value = source
    return value


def _holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    return wide in (narrow, ir.DataType.DOUBLE) or (wide == ir.DataType.FLOAT and narrow in HALVES)


def widened_from(value: ir.Value) -> ir.Value | None:
    """The half-precision value of which this one is a Cast to fp32."""
    cast = value.producer() if value.dtype == ir.DataType.FLOAT else None
    narrow = cast.inputs[0] if cast and is_op(cast, "Cast") else None
    return narrow if narrow and narrow.dtype in HALVES else None


def operands(value: ir.Value, *op_types: str) -> list[ir.Value]:
    """The inputs of the node that makes a value, or none if it is another op."""
    node = uncast(value).producer()
    return [v for v in node.inputs if v is not None] if node and is_op(node, *op_types) else []


def either_order(value: ir.Value, op_type: str) -> list[tuple[ir.Value, ir.Value]]:
    pair = operands(value, op_type)
    return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []


def number_of(value: ir.Value) -> float | None:
    """The one element of a constant, if it is finite."""
    if (array := scalar_of(value)) is None or array.dtype.kind in "OSUc":
        return None
    return number if np.isfinite(number := float(array.item())) else None


def clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Those of a Clip, if they are constant."""
    if not is_op(node, "Clip"):
        return None

    def bound(index: int, name: str, default: float) -> float | None:
        if (value := input_of(node, index)) is None:
            return attribute_of(node, name, default)
        return None if (array := scalar_of(value)) is None else float(array.item())

    low, high = bound(1, "min", -np.inf), bound(2, "max", np.inf)
    return None if low is None or high is None else (low, high)


def is_rounded(number: float | None, exact: float, dtype: ir.DataType | None) -> bool:
    """Whether a constant is what the type makes of the exact number."""
    if dtype is None or dtype not in FLOATS:
        return number == exact
    return number == float(rounded(np.array(exact), dtype.numpy()))


def base_of(value: ir.Value, exponent: float) -> ir.Value | None:
    """The x of Pow(x, exponent)."""
    pair = operands(value, "Pow")
    return pair[0] if len(pair) == 2 and number_of(pair[1]) == exponent else None
