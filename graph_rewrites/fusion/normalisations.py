"""Recognise LayerNorm and RMSNorm where they are spelled as reductions and arithmetic.

Only the normalisation itself is matched. Its scale and bias are elementwise nodes like any other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.operands import base_of, either_order, is_rounded, number_of, operands, uncast
from ..graph.values import RESHAPES, is_op, producer_of
from ..nodes.reduction_anchors import reduced_axes
from ..report import Refusal


class Normalisation(NamedTuple):
    x: ir.Value
    axes: list[int]
    epsilon: float
    centred: bool


class _Mean(NamedTuple):
    source: ir.Value
    axes: list[int]


def normalisation_at(node: ir.Node) -> Normalisation | None:
    """What a node computes, if it is the last step of a normalisation."""
    result = node.outputs[0]
    if is_op(node, "Div"):
        quotients = [(top, _under_root(bottom)) for top, bottom in either_order(result, "Div")[:1]]
    elif is_op(node, "Mul"):
        pairs = either_order(result, "Mul")
        quotients = [(top, _under_inverse_root(other)) for top, other in pairs]
    else:
        return None
    for top, radicand in quotients:
        found = _normalisation(top, radicand) if radicand else None
        if found and dims_of(found.x) == dims_of(result):
            return found
    return None


def _normalisation(top: ir.Value, radicand: ir.Value) -> Normalisation | None:
    variance, epsilon = radicand, 0.0
    for term, other in either_order(radicand, "Add"):
        if (number := number_of(other)) is not None:
            variance, epsilon = term, number
    centre, moment = _centre(top), _mean_square(variance)
    if moment and centre and moment.axes == centre.axes and _same(_centre(moment.source), centre):
        return Normalisation(centre.source, centre.axes, epsilon, centred=True)
    if centre and _is_one_pass_variance(variance, centre):
        return Normalisation(centre.source, centre.axes, epsilon, centred=True)
    if moment and uncast(moment.source) is uncast(top):
        return Normalisation(top, moment.axes, epsilon, centred=False)
    return None


def _under_root(value: ir.Value) -> ir.Value | None:
    return next(iter(operands(value, "Sqrt")), None) or base_of(value, 0.5)


def _under_inverse_root(value: ir.Value) -> ir.Value | None:
    terms = operands(value, "Div", "Reciprocal")
    if terms and all(number_of(top) == 1 for top in terms[:-1]):
        return _under_root(terms[-1])
    return base_of(value, -0.5)


def _squared(value: ir.Value) -> ir.Value | None:
    factors = operands(value, "Mul")
    if len(factors) == 2 and uncast(factors[0]) is uncast(factors[1]):
        return factors[0]
    return base_of(value, 2)


def _same(left: _Mean | None, right: _Mean) -> bool:
    return bool(left and uncast(left.source) is uncast(right.source) and left.axes == right.axes)


def _centre(value: ir.Value) -> _Mean | None:
    """For x - mean(x)."""
    for x, other in either_order(value, "Sub")[:1]:
        if (mean := _mean(other)) and uncast(mean.source) is uncast(x):
            return _Mean(x, mean.axes)
    return None


def _mean_square(value: ir.Value) -> _Mean | None:
    mean = _mean(value)
    base = _squared(mean.source) if mean else None
    is_whole = mean and dims_of(base) == dims_of(mean.source)
    return _Mean(base, mean.axes) if mean and base and is_whole else None


def _is_one_pass_variance(value: ir.Value, centre: _Mean) -> bool:
    """mean(x^2) - mean(x)^2, which rounding can make negative unless it is clamped."""
    clamped = [term for term, other in either_order(value, "Max") if number_of(other) == 0]
    for squares, other in either_order([*clamped, *operands(value, "Relu"), value][0], "Sub")[:1]:
        mean = _squared(other)
        return bool(mean and _same(_mean(mean), centre) and _same(_mean_square(squares), centre))
    return False


def _mean(value: ir.Value) -> _Mean | None:
    """A mean over axes of known sizes, whose result has kept or regained them as 1s."""
    reduced = [*operands(value, *RESHAPES), value][0]
    scalings = [*either_order(reduced, "Div")[:1], *either_order(reduced, "Mul")]
    total, factor = next((it for it in scalings if operands(it[0], "ReduceSum")), (reduced, None))
    if (node := producer_of(uncast(total), "ReduceSum" if factor else "ReduceMean")) is None:
        return None
    source, dims = node.inputs[0], dims_of(node.inputs[0])
    try:
        axes = reduced_axes(node)
    except Refusal:
        return None
    sizes = static(dims[axis] for axis in axes) if dims else None
    if source is None or not dims or not sizes or 0 in sizes:
        return None
    if dims_of(value) != tuple(1 if axis in axes else dim for axis, dim in enumerate(dims)):
        return None
    if factor:
        exact = math.prod(sizes) ** (1 if operands(reduced, "Div") else -1)
        if not is_rounded(number_of(factor), exact, factor.dtype):
            return None
    return _Mean(source, axes)
