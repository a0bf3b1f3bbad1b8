"""Applies a program to a node's tensors, and lowers it to code and that code's operands.

The elementwise steps next to the result are the code. Whatever lies behind a step that moves data
is one operand: a plain tensor if its index map comes down to strides.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..planning.attributes import checked_attributes
from ..planning.sizes import exact_quotient, least, most, surely_divides
from ..planning.tensor import Shape, broadcast_shapes
from ..spec.code import Code, Expr, assemble
from ..spec.program import ANCHOR, Program, Size, Step, input_name
from . import generators, quantized, sampling  # noqa: F401 (they register their movements)
from .indices import Condition
from .mapped import MOST_POSITIONS, Mapped, Position, Source, broadcast_position, computed, read
from .movements import MOVEMENTS, UNDO, checked_axis

Way = TypeVar("Way", bound=Hashable)
"""How a value is moved between where it is read and a result."""


def _quotient(dividend: int, divisor: int) -> int:
    if surely_divides(divisor, dividend):
        return exact_quotient(dividend, divisor)
    return -(-dividend // divisor) if (dividend < 0) != (divisor < 0) else dividend // divisor


SIZE_OPS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Div": _quotient,
    "Max": most,
    "Min": least,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


class Lowered(NamedTuple):
    code: Code
    """It is given the anchor's result, if there is one, and then the operands."""
    operands: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Frame:
    """The axes of the values that follow the anchor, or a step that moves its result."""

    shape: Shape
    parent: Frame | None = None
    undo: Callable[[Source], Source | None] = field(default=lambda source: source)

    def as_anchor(self, source: Source) -> Source | None:
        """A tensor in these axes, as the anchor's see it. None if no index map can show it so."""
        seen = self.undo(source.broadcast_to(self.shape))
        return self.parent.as_anchor(seen) if seen and self.parent else seen


class Evaluation:
    """Every value of a program, as a tensor that is not stored."""

    def __init__(
        self, program: Program, inputs: Sequence[Source], anchor: Source | None = None
    ) -> None:
        self.program, self.steps, self.results = program, program.named_steps, program.results
        self.values = {input_name(index): x for index, x in enumerate(inputs)}
        self.frames: dict[str, Frame | None] = {}
        """For each value that depends on the anchor. None if its kernel cannot follow that far."""
        if anchor:
            self.values[ANCHOR], self.frames[ANCHOR] = anchor, Frame(anchor.shape)
        reads: dict[str, int] = {}  # Moves share no work, so each Concat(x, x) would double it.
        for name, step in self.steps.items():
            args = [self[arg] for arg in step.names]
            attributes = {} if step.is_elementwise else self._attributes(step)
            if step.is_elementwise:
                self.values[name] = _elementwise(step, args)
            else:
                self.values[name] = MOVEMENTS[step.op](*args, **attributes)
                if isinstance(self.values[name], Mapped):
                    reads[name] = sum(reads.get(arg, 1) for arg in step.names)
                    if reads[name] > MOST_POSITIONS:
                        raise ValueError(f"a {step.op} reads at over {MOST_POSITIONS} positions")
            if math.prod(filter(None, self.values[name].shape)) > 2**48:
                raise ValueError(f"the result of {step.op} has more than 2^48 elements")
            if not self.frames.keys().isdisjoint(step.names):
                self.frames[name] = self._frame(step, self.values[name].shape, attributes)
        if not self.results:
            raise ValueError("the program returns nothing")

    def __getitem__(self, name: str) -> Source:
        if name not in self.values:
            raise ValueError(f"the program reads {name!r}, which is not defined before it")
        return self.values[name]

    def moved(self, name: str, moves: Sequence[str]) -> Source:
        """A value, moved as these steps move their own, to whose shapes it broadcasts."""
        value = self[name]
        for step in map(self.steps.__getitem__, moves):
            whole = value.broadcast_to(self[step.names[0]].shape)
            value = MOVEMENTS[step.op](whole, **self._attributes(step))
        return value

    def lowered(self, results: Sequence[str]) -> Lowered:
        """For results of one shape, with the anchor as one more tensor."""
        exprs, leaves = self.traced((name, None) for name in results)
        shape = self[results[0]].shape
        operands = tuple(self[name].broadcast_to(shape) for name, _ in leaves)
        return Lowered(assemble(list(leaves.values()), exprs), operands)

    def lowered_after_anchor(self) -> Lowered | None:
        """In the anchor's axes. None unless each element of the anchor's leads to at most one."""
        results = [(name, self.frames.get(name)) for name in self.results]
        if not all(frame for _, frame in results):
            return None
        exprs, leaves = self.traced(results, lambda _, frame: frame and frame.parent)
        anchor = leaves.pop((ANCHOR, self.frames[ANCHOR]))
        operands = [frame.as_anchor(self[name]) if frame else None for name, frame in leaves]
        code = assemble([anchor, *leaves.values()], exprs)
        return Lowered(code, tuple(filter(None, operands))) if all(operands) else None

    def traced(
        self, results: Iterable[tuple[str, Way]], across: Callable[[str, Way], Way] | None = None
    ) -> tuple[list[Expr], dict[tuple[str, Way], Expr]]:
        """The arithmetic of these results, and the values that it is given, by their ways there.

        With `across`, it goes on behind each step that moves the anchor's result. That function
        turns the way from the step's result into the way from its source.
        """
        leaves: dict[tuple[str, Way], Expr] = {}

        @functools.cache
        def trace(name: str, way: Way) -> Expr:
            step = self.steps.get(name)
            if step and step.is_elementwise:
                return step.trace({arg: trace(arg, way) for arg in step.names})
            if step and across and name in self.frames:
                return trace(step.names[0], across(name, way))
            return leaves.setdefault((name, way), Expr("given"))

        return [trace(*result) for result in results], leaves

    def _frame(self, step: Step, shape: Shape, attributes: dict[str, Any]) -> Frame | None:
        frame, *others = {self.frames[name] for name in step.names if name in self.frames}
        if frame is None or others:
            return None
        if step.is_elementwise:
            return frame if shape == frame.shape else None
        if step.op not in UNDO:
            return None
        return Frame(
            shape, frame, functools.partial(UNDO[step.op], before=frame.shape, **attributes)
        )

    def _attributes(self, step: Step) -> dict[str, Any]:
        if step.op not in MOVEMENTS:
            raise ValueError(f"{step.op!r} is not an op that a program can hold")
        if len(step.names) < len(step.args):
            raise ValueError(f"{step.op} moves tensors, and cannot take a number")
        given = {name: self._resolved(value) for name, value in step.attributes.items()}
        return checked_attributes(step.op, MOVEMENTS[step.op], len(step.args), given)

    def _resolved(self, value: Any) -> Any:
        match value:
            case tuple() | list():
                return tuple(map(self._resolved, value))
            case Size("Dim", (str(name), int(axis))):
                return self[name].shape[checked_axis(axis, self[name].ndim)]
            case Size(op, (int() | Size(), int() | Size())) if op in SIZE_OPS:
                left, right = self._resolved(value.args)
                if op in ("Div", "Mod") and right == 0:
                    raise ValueError("a size is divided by zero")
                return SIZE_OPS[op](left, right)
            case Size():
                raise ValueError(f"{value} is not a size")
        return value


def _elementwise(step: Step, args: Sequence[Source]) -> Mapped:
    def element(at: Position, mask: Condition) -> Expr:
        reads = (read(x, broadcast_position(at, x.shape), mask) for x in args)
        return step.trace(dict(zip(step.names, reads, strict=True)))

    return computed(broadcast_shapes(*(x.shape for x in args)), step.dtype, element)
