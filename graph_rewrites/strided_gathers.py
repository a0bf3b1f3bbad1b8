"""Recognise a Gather that copies its input in order, though its indices are computed at run time.

PyTorch exports `as_strided` as Reshape([-1]) and a Gather at a sum of Range * stride terms.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .dims import Dims, dims_of, product
from .no_ops import bypass
from .shape_arithmetic import listed_elements
from .values import RESHAPES, constant_of, is_op

_Strides = dict[int, int]
"""Says that each element is the sum of stride * position over the axes, counted from the end."""

_MAX_DEPTH = 10


def remove_strided_copy(node: ir.Node) -> bool:
    if not is_op(node, "Gather"):
        return False
    flat, indices = node.inputs
    flattening = flat.producer() if flat and len(dims_of(flat) or ()) == 1 else None
    source = flattening.inputs[0] if flattening and is_op(flattening, *RESHAPES) else None
    dims = dims_of(source)
    if source is None or dims is None or dims != dims_of(indices):
        return False
    contiguous = {axis: product(dims[len(dims) + axis + 1 :]) for axis in _long_axes(dims)}
    return _strides(indices, _MAX_DEPTH) == contiguous and bypass(node, source)


def _long_axes(dims: Dims) -> list[int]:
    return [axis for axis in range(-len(dims), 0) if dims[axis] != 1]


def _strides(value: ir.Value | None, depth: int) -> _Strides | None:
    dims = dims_of(value)
    if value is None or dims is None or depth == 0:
        return None
    if (array := constant_of(value)) is not None:
        return _constant_strides(array)
    if (node := value.producer()) is None:
        return None
    if is_op(node, "Range"):
        start, _, step = map(listed_elements, node.inputs)
        return {-1: 1} if start == [0] and step == [1] else None
    if not is_op(node, "Add", "Mul", *RESHAPES):
        return None

    first, before = _strides(node.inputs[0], depth - 1), dims_of(node.inputs[0])
    if first is None or before is None:
        return None
    if is_op(node, *RESHAPES):
        old, new = _long_axes(before), _long_axes(dims)
        moves_only_units = [before[axis] for axis in old] == [dims[axis] for axis in new]
        kept = zip(old, new, strict=False)
        return {to: first[at] for at, to in kept if at in first} if moves_only_units else None
    if is_op(node, "Mul"):
        factor = constant_of(node.inputs[1])
        if factor is None or factor.size != 1:
            return None
        return {axis: stride * factor.item() for axis, stride in first.items()}
    second, other = _strides(node.inputs[1], depth - 1), dims_of(node.inputs[1])
    if second is None or other is None or first.keys() & second.keys():
        return None
    # A dynamic axis that turned out to be 1 and was broadcast would repeat its positions.
    terms = ((first, before), (second, other))
    whole = all(own[axis] == dims[axis] for strides, own in terms for axis in strides)
    return first | second if whole else None


def _constant_strides(array: np.ndarray) -> _Strides | None:
    if not array.size:
        return None
    strides = {axis: int(array.take(1, axis).flat[0]) for axis in _long_axes(array.shape)}
    positions = np.indices(array.shape, sparse=True)
    expected = sum(stride * positions[axis] for axis, stride in strides.items())
    return strides if np.all(array == expected) else None
