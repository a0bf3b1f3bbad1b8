"""Elementwise programs: what a fused node computes before or after its anchor."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .formulas import FORMULAS, Expr, constant

MAX_STEPS = 64
"""Compile time grows with a program's length, so longer chains become several nodes."""

MAX_ARGUMENTS = 64
"""The same for one step, such as a Sum."""

ANCHOR = "anchor"
"""Names the anchor's result. `input3` names a node input and `step0` an earlier step's result."""

_MONOTONE = ("Add", "Identity", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum", "Tanh")
_BOOL = 9

Argument = str | float
Instruction = tuple[Any, ...]
"""A primitive's name, then the numbers of the values it reads (or, for a constant, its text)."""


def input_name(index: int) -> str:
    return f"input{index}"


def step_name(index: int) -> str:
    return f"step{index}"


@dataclass(frozen=True)
class Step:
    """One op of `FORMULAS`, applied to named values and scalar constants."""

    op: str
    args: tuple[Argument, ...]
    attributes: Mapping[str, float | str] = field(default_factory=dict)

    def trace(self, values: Mapping[str, Expr]) -> Expr:
        """Expand the step into primitives. Raises ValueError if no formula can express it."""
        if self.op not in FORMULAS:
            raise ValueError(f"{self.op!r} is not an elementwise op that can be fused")
        if len(self.args) > MAX_ARGUMENTS:
            raise ValueError(f"{self.op} has {len(self.args)} inputs, more than {MAX_ARGUMENTS}")
        for name, default in (FORMULAS[self.op].__kwdefaults__ or {}).items():
            if isinstance(self.attributes.get(name), str) and not isinstance(default, str):
                raise ValueError(f"attribute {name!r} of {self.op} must be a number")
        try:
            args = [values[a] if isinstance(a, str) else constant(float(a)) for a in self.args]
            return FORMULAS[self.op](*args, **self.attributes)
        except KeyError as error:
            raise ValueError(f"{self.op} reads {error}, which is not defined before it") from None
        except TypeError as error:
            raise ValueError(f"{self.op} has the wrong inputs or attributes: {error}") from None


@dataclass(frozen=True)
class Program:
    """Steps that run in fp32, with NumPy broadcasting. The last one gives the result."""

    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        if len(self.steps) > MAX_STEPS:
            raise ValueError(f"a program has at most {MAX_STEPS} steps, not {len(self.steps)}")

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The node inputs that the program reads, in order."""
        names = {arg for step in self.steps for arg in step.args if isinstance(arg, str)}
        matches = (re.fullmatch(r"input(0|[1-9][0-9]{0,8})", name) for name in names)
        return tuple(sorted(int(match[1]) for match in matches if match))

    def lower(self, anchored: bool) -> tuple[Instruction, ...]:
        """Flatten to primitives, of which the last gives the result.

        Values are numbered from 0: the anchor's result if `anchored`, then `inputs`, then one
        for each instruction.
        """
        names = [ANCHOR] * anchored + [input_name(index) for index in self.inputs]
        values = {name: Expr("given") for name in names}
        numbers: dict[Expr, int] = {expr: number for number, expr in enumerate(values.values())}
        instructions: dict[Instruction, int] = {}

        def number_of(expr: Expr | float) -> int:
            if not isinstance(expr, Expr):
                expr = constant(float(expr))
            if expr not in numbers:
                # Constants are text so that NaN equals itself and -0.0 differs from 0.0.
                describe = repr if expr.primitive == "constant" else number_of
                instruction = (expr.primitive, *map(describe, expr.args))
                numbers[expr] = instructions.setdefault(instruction, len(names) + len(instructions))
            return numbers[expr]

        if not self.steps and not anchored:
            raise ValueError("the program has no steps")
        result = 0
        for index, step in enumerate(self.steps):
            values[step_name(index)] = step.trace(values)
            result = number_of(values[step_name(index)])
        is_last = result == len(names) + len(instructions) - 1
        return (*instructions, *([] if is_last else [("copy", result)]))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"op": step.op, "args": [_to_json(arg) for arg in step.args]}
            | {name: _to_json(value) for name, value in step.attributes.items()}
            for step in self.steps
        ]

    @classmethod
    def from_json(cls, steps: Sequence[Mapping[str, Any]]) -> Program:
        def parse(op: str, args: Sequence[Any], **attributes: Any) -> Step:
            values = {name: _from_json(value) for name, value in attributes.items()}
            return Step(str(op), tuple(_from_json(arg) for arg in args), values)

        try:
            return cls(tuple(parse(**step) for step in steps))
        except TypeError:
            raise ValueError('a program is a list of {"op": ..., "args": [...]}') from None


NO_STEPS = Program()


def _to_json(value: Argument) -> Argument:
    """JSON has no infinity or NaN, so they travel as text."""
    return value if isinstance(value, str) or math.isfinite(value) else str(value)


def _from_json(value: Any) -> Argument:
    if not isinstance(value, str | int | float):
        raise TypeError
    return float(value) if value in ("inf", "-inf", "nan") else value


def is_monotone(program: Program) -> bool:
    """Whatever its operands are, its result only rises or only falls as its anchor grows."""
    varying = {ANCHOR}
    for index, step in enumerate(program.steps):
        if positions := [at for at, arg in enumerate(step.args) if arg in varying]:
            if not _keeps_direction(step, positions):
                return False
            varying.add(step_name(index))
    return True


def _keeps_direction(step: Step, varying: list[int]) -> bool:
    if step.op == "Where":
        return 0 not in varying
    if step.op in ("Cast", "Clip", "Div"):
        return varying == [0] and step.attributes.get("to") != _BOOL
    return step.op in _MONOTONE and len(varying) == 1
