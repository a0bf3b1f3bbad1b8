"""Recognise integer tensors that count positions, however a model builds them from Ranges."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.dims import Dim, Dims, dims_of, is_negative, long_axes, product
from ..graph.values import RESHAPES, constant_of, is_op
from ..shapes.arithmetic import listed_elements, slices_of

Strides = dict[int, Dim]
"""Says that each element is the sum of stride * position over these axes, counted from the end.

No stride is negative, and along the other axes the elements repeat.
"""

COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


_MAX_DEPTH = 12


def strides_of(value: ir.Value | None, depth: int = _MAX_DEPTH) -> Strides | None:
    dims = dims_of(value)
    if value is None or dims is None or depth == 0:
        return None
    if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return None
    if (array := constant_of(value)) is not None:
        return constant_strides(array)
    if (node := value.producer()) is None:
        return None
    if is_op(node, "Range"):
        start, _, step = map(listed_elements, node.inputs)
        return dict.fromkeys(long_axes(dims), 1) if start == [0] and step == [1] else None
    if is_op(node, *RESHAPES):
        return _reshaped(node.inputs[0], dims, depth - 1)
    if is_op(node, "Slice"):
        return _sliced(node, dims, depth - 1)
    if is_op(node, "Expand"):
        return _broadcast(node.inputs[0], dims, depth - 1)
    if is_op(node, "Mul"):
        return _scaled(node, depth - 1)
    if is_op(node, "Add"):
        first, second = (_broadcast(term, dims, depth - 1) for term in node.inputs)
        if first is not None and second is not None and not first.keys() & second.keys():
            return first | second
    return None


def constant_strides(array: np.ndarray) -> Strides | None:
    if not array.size:
        return None
    strides = {axis: int(array.take(1, axis).flat[0]) for axis in long_axes(array.shape)}
    positions = np.indices(array.shape, sparse=True)
    expected = sum(stride * positions[axis] for axis, stride in strides.items())
    if min(strides.values(), default=0) < 0 or not np.all(array == expected):
        return None
    return {axis: stride for axis, stride in strides.items() if stride}


def _reshaped(source: ir.Value | None, dims: Dims, depth: int) -> Strides | None:
    strides, before = strides_of(source, depth), dims_of(source) or ()
    old, new = long_axes(before), long_axes(dims)
    if strides is None or [before[axis] for axis in old] != [dims[axis] for axis in new]:
        return None
    return {to: strides[at] for at, to in zip(old, new, strict=True) if at in strides}


def _sliced(node: ir.Node, dims: Dims, depth: int) -> Strides | None:
    strides, cuts = strides_of(node.inputs[0], depth), slices_of(node)
    if strides is None or cuts is None or any(cut[::2] != (0, 1) for cut in cuts.values()):
        return None
    return {axis: stride for axis, stride in strides.items() if dims[axis] != 1}


def _broadcast(source: ir.Value | None, dims: Dims, depth: int) -> Strides | None:
    """A dynamic axis that turned out to be 1 and was broadcast would repeat its positions."""
    strides, own = strides_of(source, depth), dims_of(source) or ()
    return strides if strides is None or all(own[a] == dims[a] for a in strides) else None


def _scaled(node: ir.Node, depth: int) -> Strides | None:
    for source, other in (node.inputs, node.inputs[::-1]):
        factor, *rest = listed_elements(other) or [None]
        if factor and not rest and not is_negative(factor):
            strides = strides_of(source, depth)
            return strides and {axis: product((s, factor)) for axis, s in strides.items()}
    return None
