"""Programs: what a fused node computes before or after its anchor."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .code import Expr
from .typed_steps import ELEMENTWISE_OPS, result_type, traced

MAX_STEPS = 64
"""Compile time grows with a program's length, so longer chains become several nodes."""

_LONGEST = 2 * MAX_STEPS
"""A migration or a `RETURN` may add steps to a full program."""

MAX_ARGUMENTS = 64
"""The same for one step, such as a Sum or a Concat."""

ANCHOR = "anchor"
"""Names the anchor's result. `input3` names a node input and `step0` an earlier step's result."""

RETURN = "Return"
"""The last step of a program that has several results, which are its arguments."""

QUANTIZED_RESULT = "quantized"
"""The attribute by which an epilogue's `RETURN` names a result to quantise dynamically as well."""

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

_MONOTONE = ("Add", "Identity", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum", "Tanh", *RESHAPES)
_BOOL = 9

Argument = str | float


def input_name(index: int) -> str:
    return f"input{index}"


def step_name(index: int) -> str:
    return f"step{index}"


@dataclass(frozen=True)
class Size:
    """An integer in a step's attributes that is only known in a run.

    It is `Dim(name, axis)`, the size of a value along an axis, or an ONNX op on two integers.
    """

    op: str
    args: tuple[Size | int | str, ...]


@dataclass(frozen=True)
class Step:
    """An ONNX op, applied to named values and scalar constants.

    It is one of `ELEMENTWISE_OPS`, or else it moves data, and has its sizes and axes as attributes.
    """

    op: str
    args: tuple[Argument, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.args) > MAX_ARGUMENTS:
            raise ValueError(f"{self.op} has {len(self.args)} inputs, more than {MAX_ARGUMENTS}")

    @property
    def is_elementwise(self) -> bool:
        return self.op in ELEMENTWISE_OPS

    @property
    def names(self) -> list[str]:
        """The values whose elements it reads."""
        return [arg for arg in self.args if isinstance(arg, str)]

    @property
    def dtype(self) -> np.dtype:
        """A type that holds the result of an elementwise step exactly."""
        return result_type(self.op, self.attributes)

    def trace(self, values: Mapping[str, Expr]) -> Expr:
        """Expand an elementwise step. Raises ValueError if no formula can express it."""
        args = [values[arg] if isinstance(arg, str) else arg for arg in self.args]
        return traced(self.op, args, self.attributes)


@dataclass(frozen=True)
class Program:
    """Steps with NumPy broadcasting, whose floats are fp32. The last one gives the result."""

    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        if len(self.steps) > _LONGEST:
            raise ValueError(f"a program has at most {_LONGEST} steps, not {len(self.steps)}")

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The node inputs whose elements the program reads, in order."""
        names = {name for step in self.steps for name in step.names}
        matches = (re.fullmatch(r"input(0|[1-9][0-9]{0,8})", name) for name in names)
        return tuple(sorted(int(match[1]) for match in matches if match))

    @property
    def reads_anchor(self) -> bool:
        return any(ANCHOR in step.names for step in self.steps)

    @property
    def named_steps(self) -> dict[str, Step]:
        """Without a last `RETURN`."""
        has_return = bool(self.steps) and self.steps[-1].op == RETURN
        return {step_name(i): step for i, step in enumerate(self.steps[: -has_return or None])}

    @property
    def results(self) -> list[str]:
        """An empty program gives its anchor."""
        if self.steps and self.steps[-1].op == RETURN:
            return self.steps[-1].names
        return [step_name(len(self.steps) - 1) if self.steps else ANCHOR]

    @property
    def quantized_result(self) -> int | None:
        has_return = bool(self.steps) and self.steps[-1].op == RETURN
        index = self.steps[-1].attributes.get(QUANTIZED_RESULT) if has_return else None
        if index is not None and not (isinstance(index, int) and 0 <= index < len(self.results)):
            raise ValueError(f"attribute {QUANTIZED_RESULT!r} is {index}, which names no result")
        return index

    def to_json(self) -> list[dict[str, Any]]:
        return [_to_json(step) for step in self.steps]

    @classmethod
    def from_json(cls, steps: Sequence[Mapping[str, Any]]) -> Program:
        def parse(op: str, args: Sequence[Any], **attributes: Any) -> Step:
            if not all(isinstance(arg, str | int | float) for arg in args):
                raise TypeError
            values = {name: _from_json(value) for name, value in attributes.items()}
            return Step(str(op), tuple(map(_from_json, args)), values)

        try:
            return cls(tuple(parse(**step) for step in steps))
        except (TypeError, KeyError, RecursionError):
            raise ValueError('a program is a list of {"op": ..., "args": [...]}') from None


NO_STEPS = Program()


def _to_json(value: Any) -> Any:
    """JSON has no infinity or NaN, so they travel as text."""
    if isinstance(value, Step | Size):
        fields = {"op": value.op, "args": value.args, **getattr(value, "attributes", {})}
        return {name: _to_json(each) for name, each in fields.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    return value if isinstance(value, str) or math.isfinite(value) else str(value)


def _from_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Size(str(value["op"]), tuple(map(_from_json, value["args"])))
    if isinstance(value, list | tuple):
        return tuple(map(_from_json, value))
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
    if step.dtype.kind != "f":  # Integers wrap around.
        return False
    if step.op == "Where":
        return 0 not in varying
    if step.op in ("Cast", "Clip", "Div"):
        return varying == [0] and step.attributes.get("to") != _BOOL
    return step.op in _MONOTONE and len(varying) == 1
