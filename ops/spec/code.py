"""Expressions of primitives, and the straight-line code into which they are assembled."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

MAX_INSTRUCTIONS = 8192
"""Far more than the rewriter asks for, and few enough that a kernel still compiles."""

Operand: TypeAlias = "Expr | float"

Instruction = tuple[Any, ...]
"""A primitive's name, then the numbers of the values it reads (or, for a constant, its text)."""


class Expr:
    """One primitive of `tile/primitives.py`, applied to earlier results and constants.

    As in PTX, its name may end in a type, such as "add.int32". Its arguments are first converted
    to that type, which is fp32 if there is none. The operators below are those of fp32.
    """

    def __init__(self, primitive: str, *args: Operand) -> None:
        self.primitive = primitive
        self.args = args

    @functools.cached_property
    def operands(self) -> list[Expr]:
        return [arg for arg in self.args if isinstance(arg, Expr)]

    def __add__(self, other: Operand) -> Expr:
        return Expr("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return Expr("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return Expr("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return Expr("mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return Expr("div_fast", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return Expr("div_fast", other, self)

    def __neg__(self) -> Expr:
        return self * -1.0

    def __abs__(self) -> Expr:
        return Expr("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return Expr("less", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return Expr("less", other, self)

    def __le__(self, other: Operand) -> Expr:
        return Expr("less_equal", self, other)

    def __ge__(self, other: Operand) -> Expr:
        return Expr("less_equal", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def typed(primitive: str, dtype: np.dtype) -> str:
    """The name of a primitive that works in this type."""
    names = {"bool": "int1", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
    return primitive if dtype == np.float32 else f"{primitive}.{names.get(dtype.name, dtype.name)}"


def constant(value: float, dtype: np.dtype = np.dtype(np.float32)) -> Expr:  # noqa: B008
    """An integer wraps around to its type."""
    if dtype.kind in "biu":
        if not float(value).is_integer():
            raise ValueError(f"{value} is not of type {dtype}")
        return Expr(typed("constant", dtype), int(np.uint64(int(value) % 2**64).astype(dtype)))
    if value == 0 and np.signbit(value):
        return Expr("mul", 0.0, -1.0)  # Triton drops the sign of a constant zero.
    return Expr("constant", float(value))


def constant_value(expr: Expr) -> float | None:
    value = expr.args[0] if expr.primitive.startswith("constant") else None
    return None if isinstance(value, Expr) else value


@dataclass(frozen=True)
class Code:
    """Values are numbered from 0: those that it is given, then one for each instruction.

    The last ones are its results. It is not a tuple, so Triton takes it as one constant.
    """

    instructions: tuple[Instruction, ...] = ()
    wide: bool = False
    """The rows or columns that it is given may need 64 bits."""

    type = None  # Triton 3.6 asks every item of a tuple for this, even to take its `len`.


NO_CODE = Code()


def in_order(results: Iterable[Expr]) -> Iterator[Expr]:
    """Each expression once, after its operands."""
    seen: set[Expr] = set()
    path: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(results))]
    while path:
        for expr in path[-1][1]:
            if expr not in seen:
                seen.add(expr)
                path.append((expr, iter(expr.operands)))
                break
        else:
            if finished := path.pop()[0]:
                yield finished


def assemble(given: Sequence[Expr], results: Sequence[Expr]) -> Code:
    """Equal expressions are computed once."""
    numbers = {expr: number for number, expr in enumerate(given)}
    instructions: dict[Instruction, int] = {}

    def number_of(instruction: Instruction) -> int:
        return instructions.setdefault(instruction, len(given) + len(instructions))

    def literal(value: float, suffix: str) -> int:
        # Constants are text so that NaN equals itself and -0.0 differs from 0.0.
        return number_of((f"constant{suffix}", repr(value if "int" in suffix else float(value))))

    for expr in in_order(results):
        if expr not in numbers:
            suffix = "".join(expr.primitive.partition(".")[1:])
            args = [numbers[a] if isinstance(a, Expr) else literal(a, suffix) for a in expr.args]
            is_constant = expr.primitive.startswith("constant")
            numbers[expr] = args[0] if is_constant else number_of((expr.primitive, *args))
    if len(instructions) > MAX_INSTRUCTIONS:
        raise ValueError(f"the program expands into more than {MAX_INSTRUCTIONS} instructions")
    wanted, count = [numbers[expr] for expr in results], len(given) + len(instructions)
    are_last = wanted == list(range(count - len(wanted), count))
    return Code((*instructions, *(() if are_last else (("copy.any", n) for n in wanted))))
