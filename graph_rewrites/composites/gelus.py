"""Recognise GELU where it is spelled with Erf or Tanh, in whatever order its factors come.

The arithmetic on either side of that node is expanded into a polynomial and compared with GELU's.
A constant counts as one of GELU's only if it is exactly that number rounded to the model's type.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import is_rounded, number_of, uncast
from ..graph.values import is_op, next_node, producer_of

_Polynomial = dict[tuple[int, int], float]
"""The coefficient of each power of x times each power of the Erf's or Tanh's result."""

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CONSTANTS = (math.sqrt(2), math.sqrt(0.5), _SLOPE, _CUBIC, _SLOPE * _CUBIC)

_FORMS: dict[str, tuple[str, _Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): _SLOPE, (3, 0): _SLOPE * _CUBIC}),
}
"""For each op, the value of Gelu's `approximate` and the op's argument."""
_RESULT: _Polynomial = {(1, 0): 0.5, (1, 1): 0.5}

_ARITHMETIC = ("Add", "Div", "Mul", "Pow")
_MAX_DEPTH = 6


class Gelu(NamedTuple):
    x: ir.Value
    last: ir.Node
    approximate: str


def gelu_around(node: ir.Node) -> Gelu | None:
    """The GELU of which this node is the Erf or the Tanh."""
    if not is_op(node, *_FORMS) or (argument := node.inputs[0]) is None:
        return None
    approximate, expected = _FORMS[node.op_type]
    for x in _sources(argument):
        atoms = {x: (1, 0), node.outputs[0]: (0, 1)}
        if not _agree(_expand(argument, atoms, x), expected):
            continue
        for last in _readers(node):
            result = last.outputs[0]
            is_whole = dims_of(x) is not None and dims_of(result) == dims_of(x)
            if is_whole and _agree(_expand(result, atoms, x), _RESULT):
                return Gelu(x, last, approximate)
    return None


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """One path back through the arithmetic. Every path leads to x."""
    for _ in range(_MAX_DEPTH):
        node = uncast(value).producer()
        computed = [v for v in node.inputs if v and v.const_value is None] if node else []
        if not computed or not is_op(node, *_ARITHMETIC):
            return
        yield (value := uncast(computed[0]))


def _readers(node: ir.Node) -> Iterator[ir.Node]:
    for _ in range(2 * _MAX_DEPTH):
        if (reader := next_node(node, *_ARITHMETIC, "Cast")) is None:
            return
        yield (node := reader)


def _expand(
    value: ir.Value | None,
    atoms: Mapping[ir.Value, tuple[int, int]],
    x: ir.Value,
    depth: int = _MAX_DEPTH,
) -> _Polynomial | None:
    if value is None:
        return None
    if (number := number_of(value)) is not None:
        dtypes = value.dtype, x.dtype  # An fp16 model may cast its constants up.
        meant = (c for c in _CONSTANTS if any(is_rounded(number, c, dtype) for dtype in dtypes))
        return {(0, 0): next(meant, number)}
    if (value := uncast(value)) in atoms:
        return {atoms[value]: 1.0}
    if (node := producer_of(value, *_ARITHMETIC)) is None or len(node.inputs) != 2 or depth == 0:
        return None
    left, right = (_expand(operand, atoms, x, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    scalar = right[0, 0] if right.keys() == {(0, 0)} else None
    match node.op_type:
        case "Add":
            return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
        case "Mul":
            return _product(left, right)
        case "Div" if scalar:
            return _product(left, {(0, 0): 1 / scalar})
        case "Pow" if scalar in (2, 3) and len(left) == 1:
            return _product(_product(left, left), left if scalar == 3 else {(0, 0): 1.0})
    return None


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    result: _Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            result[i + k, j + m] += a * b
    return dict(result)


def _agree(found: _Polynomial | None, expected: _Polynomial) -> bool:
    if found is None or found.keys() != expected.keys():
        return False
    return all(math.isclose(found[term], expected[term], rel_tol=1e-12) for term in expected)
