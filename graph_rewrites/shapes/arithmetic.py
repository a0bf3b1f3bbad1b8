"""Follow the small integer tensors that a model computes from shapes, element by element.

An element is an int, a symbolic dim, or None when nothing is known about it. So the channel count
in `Shape(x)` is a constant even though the batch size next to it is not.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ..graph.dims import Dim, dims_of, is_negative, product, quotient, static, total
from ..graph.values import RESHAPES, attribute_of, constant_of, input_of

Element = Dim | None

_MAX_ELEMENTS = 64
_KEY, _VOUCHED = "elements", "vouched_elements"
_RANGES: dict[ir.DataType | None, range] = {
    ir.DataType.BOOL: range(2),
    ir.DataType.INT32: range(-(2**31), 2**31),
    ir.DataType.INT64: range(-(2**63), 2**63),
}


def elements_of(value: ir.Value | None) -> np.ndarray | None:
    """What is known of a small integer or boolean tensor, as an array of objects."""
    shape = static(dims_of(value))
    if value is None or shape is None or value.dtype not in _RANGES:
        return None
    if math.prod(shape) > _MAX_ELEMENTS:
        return None
    if (array := constant_of(value)) is not None:
        return array.astype(np.int64).astype(object)
    known = value.meta.get(_KEY)
    return np.full(shape, None) if known is None else known


def listed_elements(value: ir.Value | None) -> list[Element] | None:
    elements = elements_of(value)
    return None if elements is None else elements.ravel().tolist()


def share_elements(source: ir.Value, copy: ir.Value) -> None:
    copy.meta[_KEY] = source.meta.get(_KEY)


def vouch_for(vector: ir.Value, dim: Dim) -> None:
    """Note the one element of a value for whose op there is no rule."""
    vector.meta[_KEY] = vector.meta[_VOUCHED] = np.array([dim], object)


def track_elements(node: ir.Node) -> None:
    """Record the elements of a node's output, whose type and shape are already inferred."""
    output = node.outputs[0]
    output.meta[_KEY] = output.meta.get(_VOUCHED)
    rule = _RULES.get(node.op_type) if node.domain == "" else None
    if rule is None or (unknown := elements_of(output)) is None:
        return
    # Unknown operands surface as TypeError. Bad indices are left for the runtime to report.
    with suppress(TypeError, ValueError, IndexError):
        elements = np.array(rule(node), object).reshape(unknown.shape)
        if all(e in _RANGES[output.dtype] for e in elements.flat if isinstance(e, int)):
            output.meta[_KEY] = elements


def slices_of(node: ir.Node) -> dict[int, tuple[Element, Element, Element]] | None:
    """The start, end and step of a Slice, for each axis that it cuts."""
    dims = dims_of(node.inputs[0])
    starts, ends, axes, steps = (
        listed_elements(value) if (value := input_of(node, index)) else attribute_of(node, name)
        for index, name in enumerate(("starts", "ends", "axes", "steps"), start=1)
    )
    if not dims or starts is None or ends is None:
        return None
    known_axes = static(axes if axes or input_of(node, 3) else range(len(starts)))
    steps = steps or [None if input_of(node, 4) else 1] * len(starts)
    if known_axes is None or not len(starts) == len(ends) == len(known_axes) == len(steps):
        return None
    bounds = zip(starts, ends, steps, strict=True)
    return dict(zip((axis % len(dims) for axis in known_axes), bounds, strict=True))


def shape_window(node: ir.Node) -> slice:
    """The axes that a Shape node reports."""
    return slice(attribute_of(node, "start"), attribute_of(node, "end"))


def _known(result: object) -> np.ndarray:
    if result is None:
        raise TypeError("the operand is not tracked")
    return np.asarray(result, object)


def _operands(node: ir.Node) -> list[np.ndarray]:
    return [_known(elements_of(value)) for value in node.inputs]


def _gather(node: ir.Node) -> np.ndarray:
    data, indices = _operands(node)
    return np.take(data, indices.astype(np.int64), attribute_of(node, "axis", 0))


def _slice(node: ir.Node) -> np.ndarray:
    data, cuts = _known(elements_of(node.inputs[0])), slices_of(node)
    if cuts is None or any(static(cut) is None for cut in cuts.values()):
        raise TypeError("the bounds are not constant")
    return data[tuple(slice(*cuts.get(axis, (None,))) for axis in range(data.ndim))]


def _cast(node: ir.Node) -> np.ndarray:
    if node.outputs[0].dtype == ir.DataType.BOOL:
        raise TypeError("a dim is not a truth value")
    return _operands(node)[0]


def _elementwise(function: Callable[..., Element]) -> Callable[[ir.Node], object]:
    return lambda node: np.frompyfunc(function, len(node.inputs), 1)(*_operands(node))


def _arithmetic(
    on_numbers: Callable[[int, int], Element], on_dims: Callable[[Dim, Dim], Element]
) -> Callable[[ir.Node], object]:
    def apply(left: Element, right: Element) -> Element:
        if isinstance(left, int) and isinstance(right, int):
            return on_numbers(left, right)
        if left is None or right is None or is_negative(left) or is_negative(right):
            return None
        return on_dims(left, right)

    return _elementwise(apply)


def _truncating_division(left: int, right: int) -> Element:
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1) if right else None


def _equal(left: Element, right: Element) -> Element:
    if left is None or right is None:
        return None
    decided = left == right or static((left, right)) or is_negative(left) or is_negative(right)
    return int(left == right) if decided else None


_RULES: dict[str, Callable[[ir.Node], object]] = {
    **dict.fromkeys((*RESHAPES, "Identity"), lambda node: _known(elements_of(node.inputs[0]))),
    "Shape": lambda node: _known(dims_of(node.inputs[0]))[shape_window(node)],
    "Size": lambda node: product(_known(dims_of(node.inputs[0]))),
    "Cast": _cast,
    "Concat": lambda node: np.concatenate(_operands(node), attribute_of(node, "axis")),
    "Gather": _gather,
    "Slice": _slice,
    "Add": _arithmetic(int.__add__, lambda left, right: total((left, right))),
    "Sub": _arithmetic(int.__sub__, lambda left, right: 0 if left == right else None),
    "Mul": _arithmetic(int.__mul__, lambda left, right: product((left, right))),
    "Div": _arithmetic(_truncating_division, lambda a, b: quotient(a, b) if b else None),
    "Equal": _elementwise(_equal),
    "Where": _elementwise(lambda condition, yes, no: {1: yes, 0: no}.get(condition)),
}
