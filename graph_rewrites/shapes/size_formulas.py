"""The integers that a model computes from shapes, as formulas that a planner can evaluate.

A custom node cannot take them as inputs, since ONNX Runtime keeps them on the host. It repeats the
arithmetic instead, on the sizes of tensors that it does take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import Size
from ..graph.dims import Dim, dims_of, static
from ..graph.values import RESHAPES, attribute_of, given_inputs, standard_op
from .arithmetic import elements_of, shape_window, slices_of

_MOST_TERMS = 32
_DEEPEST = 24
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


@dataclass(frozen=True)
class Measure:
    """The size of a tensor along an axis, in a formula whose program has no names yet."""

    value: ir.Value
    axis: int
    dim: Dim


def measures_in(formula: Any) -> Iterator[Measure]:
    if isinstance(formula, Measure):
        yield formula
    elif isinstance(formula, Size | tuple | list):
        for each in formula.args if isinstance(formula, Size) else formula:
            yield from measures_in(each)


class SizeFormulas:
    """An element is an int, a `Measure`, a `Size` of those, or None if it comes from data."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, np.ndarray | None] = {}

    def of(self, value: ir.Value | None, depth: int = 0) -> np.ndarray | None:
        """None unless it is a small tensor of integers."""
        if value is None or value.dtype not in _INTEGERS or depth > _DEEPEST:
            return None
        if value not in self._known:
            self._known[value] = self._derived(value, depth)
        return self._known[value]

    def _derived(self, value: ir.Value, depth: int) -> np.ndarray | None:
        if (known := elements_of(value)) is None:
            return None
        formulas, node = np.full(known.shape, None), value.producer()
        if node and static(known.flat) is None:
            # Unknown operands surface as TypeError. Bad indices are left for the runtime to report.
            with suppress(TypeError, ValueError, IndexError, KeyError):
                formulas = self._apply(node, depth + 1).reshape(known.shape)
        return _map(lambda n, each: n if isinstance(n, int) else each, known, formulas)

    def _apply(self, node: ir.Node, depth: int) -> np.ndarray:
        op, (first, *rest) = standard_op(node), given_inputs(node)

        def operand(value: ir.Value) -> np.ndarray:
            if (formulas := self.of(value, depth)) is None:
                raise TypeError("the operand has no formula")
            return formulas

        if op == "Shape":
            dims = enumerate(dims_of(first) or ())
            sizes = np.fromiter((_measure(first, *each) for each in dims), object)
            return sizes[shape_window(node)]
        if op in (*RESHAPES, "Cast", "Identity"):
            return operand(first)
        if op == "Concat":
            return np.concatenate([operand(x) for x in (first, *rest)], attribute_of(node, "axis"))
        if op == "Gather":
            indices = operand(rest[0]).astype(np.int64)
            return np.take(operand(first), indices.ravel(), attribute_of(node, "axis", 0))
        if op == "Slice" and (cuts := slices_of(node)) and all(map(static, cuts.values())):
            data = operand(first)
            return data[tuple(slice(*cuts.get(axis, (None,))) for axis in range(data.ndim))]
        if op == "Where":
            choices = (elements_of(first), *map(operand, rest))
            return _map(lambda condition, yes, no: {1: yes, 0: no}.get(condition), *choices)
        if op == "Neg":
            return _map(functools.partial(_formula, "Sub", 0), operand(first))
        if op in ("Add", "Div", "Max", "Min", "Mod", "Mul", "Sub") and not node.attributes.get_int(
            "fmod"
        ):
            apply = functools.partial(_map, functools.partial(_formula, op))
            return functools.reduce(apply, map(operand, (first, *rest)))
        raise TypeError("there is no formula for it")


def _measure(value: ir.Value, axis: int, dim: Dim) -> Measure | int | None:
    is_numeric = value.dtype is not None and value.dtype.numpy().kind in "biuf"
    return dim if isinstance(dim, int) else Measure(value, axis, dim) if is_numeric else None


def _formula(op: str, left: Any, right: Any) -> Size | None:
    if left is None or right is None or _terms(left) + _terms(right) > _MOST_TERMS:
        return None
    return Size(op, (left, right))


def _terms(formula: Any) -> int:
    return sum(map(_terms, formula.args)) if isinstance(formula, Size) else 1


def _map(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    broadcast = np.broadcast(*arrays)
    return np.fromiter((function(*each) for each in broadcast), object).reshape(broadcast.shape)
