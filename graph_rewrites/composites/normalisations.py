"""Recognise norms over any axes where they are spelled as reductions and arithmetic.

Only the normalisation itself is matched. Its scale and bias are elementwise nodes like any other.
"""

from __future__ import annotations

import json
import math
from typing import NamedTuple

import onnx_ir as ir

from ...ops.spec.program import NO_STEPS, Program, Step, step_name
from ..graph.dims import dims_of, static
from ..graph.operands import (
    base_of,
    either_order,
    is_rounded,
    number_of,
    operands,
    uncast,
    widened_from,
)
from ..graph.quantizers import is_quantizer
from ..graph.values import RESHAPES, given_inputs, is_op, next_node, producer_of
from ..nodes.elementwise import is_spelled_step, tensor_inputs, translate
from ..nodes.reduction_anchors import reduced_axes
from ..nodes.stand_ins import insert_stand_in
from ..report import Refusal

_LONGEST_FACTOR = 16


class Normalisation(NamedTuple):
    x: ir.Value
    axes: list[int]
    epsilon: float
    centred: bool = True
    groups: int = 1
    """The first of the axes is cut into so many, which are normalised apart."""
    factor: Program = NO_STEPS
    """What takes the place of the inverse root, if the model quantises on the way there."""


class Reduction(NamedTuple):
    source: ir.Value
    axes: list[int]


def insert_normalisation(
    before: ir.Node, norm: Normalisation, dtype: ir.DataType, name: str | None
) -> ir.Value:
    """A stand-in. It reads half precision, if its input was widened from that."""
    x, op_type = widened_from(norm.x) or norm.x, "LayerNormalization"
    attributes: dict[str, object] = {"axes": norm.axes, "epsilon": norm.epsilon}
    if not norm.centred:
        op_type = "RMSNormalization"
    if norm.groups > 1:
        attributes["grouped"] = [norm.groups, int((dims_of(x) or ())[1]) // norm.groups]
    if norm.factor:
        attributes["factor"] = json.dumps(norm.factor.to_json())
    return insert_stand_in(before, op_type, x, dtype, name, **attributes)


def ungrouped(norm: Normalisation, last: ir.Node) -> tuple[Normalisation, ir.Node]:
    """Take in the two Reshapes, to [batch, groups, ...] and back, that make a norm a GroupNorm."""
    before, after = producer_of(norm.x, *RESHAPES), next_node(last, *RESHAPES)
    if before is None or after is None or after.inputs[0] is not last.outputs[0]:
        return norm, last
    source, dims = given_inputs(before)[0], dims_of(norm.x) or ()
    whole = dims_of(source) or ()
    is_restored = len(whole) > 1 and dims_of(after.outputs[0]) == whole and whole[0] == dims[0]
    if is_restored and norm.axes == [*range(2, len(dims))]:
        groups, channels = static((dims[1], whole[1])) or (0, 0)
        if 0 < groups <= channels and channels % groups == 0:
            return norm._replace(x=source, axes=[*range(1, len(whole))], groups=groups), after
    return norm, last


def normalisation_at(node: ir.Node) -> Normalisation | None:
    """What a node computes, if it is the last step of a normalisation."""
    if not is_op(node, "Div", "Mul"):
        return None
    result, divides = node.outputs[0], node.op_type == "Div"
    for top, other in either_order(result, node.op_type)[: 1 if divides else 2]:
        radicand = _under_root(other) if divides else _under_inverse_root(other)
        found = (radicand and _normalisation(top, radicand)) or _quantized(top, other, divides)
        if found and dims_of(found.x) == dims_of(result):
            return found
    return None


def _quantized(top: ir.Value, x: ir.Value, divides: bool) -> Normalisation | None:
    """`x` may be any function of the variance, with each of its roundings."""
    chain: list[ir.Node] = []
    while len(chain) < _LONGEST_FACTOR and (node := x.producer()) and is_spelled_step(node):
        x, *others = tensor_inputs(node)
        if others:
            return None
        chain.insert(0, node)
    if not any(map(is_quantizer, chain)) or not (found := _normalisation(top, x)) or found.epsilon:
        return None
    steps: list[Step] = []
    for node in chain:
        steps.append(translate(node, "", lambda _: Program(tuple(steps)).results[0])[1])
    steps += [Step("Reciprocal", (step_name(len(steps) - 1),))] * divides
    return found._replace(factor=Program(tuple(steps)))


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


def _same(left: Reduction | None, right: Reduction) -> bool:
    return bool(left and uncast(left.source) is uncast(right.source) and left.axes == right.axes)


def _centre(value: ir.Value) -> Reduction | None:
    """For x - mean(x)."""
    for x, other in either_order(value, "Sub")[:1]:
        if (mean := _mean(other)) and uncast(mean.source) is uncast(x):
            return Reduction(x, mean.axes)
    return None


def _mean_square(value: ir.Value) -> Reduction | None:
    mean = _mean(value)
    base = _squared(mean.source) if mean else None
    is_whole = mean and dims_of(base) == dims_of(mean.source)
    return Reduction(base, mean.axes) if mean and base and is_whole else None


def _is_one_pass_variance(value: ir.Value, centre: Reduction) -> bool:
    """mean(x^2) - mean(x)^2, which rounding can make negative unless it is clamped."""
    clamped = [term for term, other in either_order(value, "Max") if number_of(other) == 0]
    for squares, other in either_order([*clamped, *operands(value, "Relu"), value][0], "Sub")[:1]:
        mean = _squared(other)
        return bool(mean and _same(_mean(mean), centre) and _same(_mean_square(squares), centre))
    return False


def _mean(value: ir.Value) -> Reduction | None:
    """By ReduceMean, or as a sum over axes of known sizes that is divided by their product."""
    scaled = [*operands(value, *RESHAPES), value][0]
    for total, factor in [*either_order(scaled, "Div")[:1], *either_order(scaled, "Mul")]:
        if found := _reduction(total, "ReduceSum", value):
            sizes = static((dims_of(found.source) or ())[axis] for axis in found.axes)
            if not sizes or 0 in sizes:
                return None
            exact = math.prod(sizes) ** (1 if operands(scaled, "Div") else -1)
            return found if is_rounded(number_of(factor), exact, factor.dtype) else None
    return reduction_of(value, "ReduceMean")


def reduction_of(value: ir.Value, op_type: str) -> Reduction | None:
    """A reduction whose result has kept or regained its axes as 1s."""
    return _reduction([*operands(value, *RESHAPES), value][0], op_type, value)


def _reduction(reduced: ir.Value, op_type: str, restored: ir.Value) -> Reduction | None:
    node = producer_of(uncast(reduced), op_type)
    if node is None or (source := node.inputs[0]) is None or not (dims := dims_of(source)):
        return None
    try:
        axes = reduced_axes(node)
    except Refusal:
        return None
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(dims))
    return Reduction(source, axes) if dims_of(restored) == kept else None
