"""The elementwise ONNX ops on integers, which are exact and wrap around.

A row is as in `formulas.py`, but first takes the type that it computes in. Where C leaves a result
undefined, a row defines it, since a kernel's compiler would assume that the case never arises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .code import Expr, Operand, constant, constant_value, typed
from .formulas import INTEGERS, cast


@dataclass(frozen=True)
class Integers:
    """`t("add", a, b)` is a primitive in this type."""

    dtype: np.dtype

    def __call__(self, primitive: str, *args: Operand) -> Expr:
        return Expr(typed(primitive, self.dtype), *args)

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"


def _abs(t: Integers, x: Expr) -> Expr:
    return t("abs" if t.is_signed else "copy", x)


def _negated_if(t: Integers, condition: Expr, x: Expr) -> Expr:
    return t("where", condition, t("sub", 0, x), x) if t.is_signed else x


def _on_magnitudes(t: Integers, primitive: str, a: Expr, b: Expr) -> Expr:
    """A quotient or a remainder, or 0 if b is. Without signs, it cannot overflow."""
    unsigned = Integers(np.dtype(f"u{t.dtype.itemsize}"))
    result = unsigned(primitive, _abs(t, a), unsigned("max", _abs(t, b), 1))
    return t("where", t("equal", b, 0), 0, result)


def _signs_differ(t: Integers, a: Expr, b: Expr) -> Expr:
    return t("less", t("xor", a, b), 0)


def _divide(t: Integers, a: Expr, b: Expr) -> Expr:
    return _negated_if(t, _signs_differ(t, a, b), _on_magnitudes(t, "quotient", a, b))


def _modulo(t: Integers, a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    """It has the sign of b, or with `fmod` that of a."""
    rest = _negated_if(t, t("less", a, 0), _on_magnitudes(t, "remainder", a, b))
    if fmod or not t.is_signed:
        return rest
    is_opposite = Expr("and.int1", rest, _signs_differ(t, rest, b))
    return t("where", is_opposite, t("add", rest, b), rest)


def _shift(t: Integers, x: Expr, count: Expr, *, direction: str = "") -> Expr:
    if t.is_signed or direction not in ("LEFT", "RIGHT"):
        raise ValueError("it does not shift an unsigned integer to the LEFT or the RIGHT")
    bits = 8 * t.dtype.itemsize
    shifted = t(f"shift_{direction.lower()}", x, t("and", count, bits - 1))
    return t("where", t("less", count, bits), shifted, 0)


def _cast(t: Integers, x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up") -> Expr:
    return Integers(INTEGERS[to])("copy", t("copy", x)) if to in INTEGERS else cast(x, to=to)


def _power(t: Integers, x: Expr, exponent: Expr) -> Expr:
    """ONNX Runtime computes other powers in floats."""
    count = int(constant_value(exponent) or 0)
    if count not in (2, 3):
        raise ValueError("the exponent of an integer is not a constant 2 or 3")
    return functools.reduce(functools.partial(t, "mul"), [x] * count)


def _binary(primitive: str) -> Callable[..., Expr]:
    return lambda t, a, b: t(primitive, a, b)


def _variadic(primitive: str) -> Callable[..., Expr]:
    return lambda t, x, *xs: functools.reduce(functools.partial(t, primitive), xs, t("copy", x))


INTEGER_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Abs": _abs,
    "Add": _binary("add"),
    "BitShift": _shift,
    "BitwiseAnd": _binary("and"),
    "BitwiseNot": lambda t, x: t("xor", x, constant(-1, t.dtype)),
    "BitwiseOr": _binary("or"),
    "BitwiseXor": _binary("xor"),
    "Cast": _cast,
    "Clip": lambda t, x, low, high: t("min", t("max", x, low), high),
    "Div": _divide,
    "Equal": _binary("equal"),
    "Greater": lambda t, a, b: t("less", b, a),
    "GreaterOrEqual": _binary("at_least"),
    "Identity": lambda t, x: t("copy", x),
    "Less": _binary("less"),
    "LessOrEqual": _binary("less_equal"),
    "Max": _variadic("max"),
    "Min": _variadic("min"),
    "Mod": _modulo,
    "Mul": _binary("mul"),
    "Neg": lambda t, x: t("sub", 0, x),
    "Pow": _power,
    "Relu": lambda t, x: t("max", x, 0),
    "Sign": lambda t, x: t("sub", t("less", 0, x), t("less", x, 0)),
    "Sub": _binary("sub"),
    "Where": lambda t, condition, a, b: t("where", condition, a, b),
}
