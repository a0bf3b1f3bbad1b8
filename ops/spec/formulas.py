"""The elementwise ONNX ops that kernels can fuse, each as arithmetic on fp32 values.

A row takes the op's inputs by position and its attributes by keyword. It is traced, not run:
the result is a tree of the primitives that `tile/primitives.py` implements. Booleans are 0 and 1.
A row raises ValueError for a use that it cannot express.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import ml_dtypes
import numpy as np

from .code import Expr, Operand, constant_value, in_order, typed

INTEGERS: dict[int, np.dtype] = {
    **{3: np.dtype("i1"), 5: np.dtype("i2"), 6: np.dtype("i4"), 7: np.dtype("i8")},
    **{2: np.dtype("u1"), 4: np.dtype("u2"), 12: np.dtype("u4"), 13: np.dtype("u8")},
}
"""Keyed by TensorProto.DataType."""

PREDICATES = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
"""They take numbers, and give booleans."""

SUMS = ("Add", "Mean", "Sub", "Sum")

COARSE = "is_coarse"
"""The attribute by which a planner asks a formula for fewer digits. It is never saved."""


def _primitive(name: str) -> Callable[..., Expr]:
    return lambda *args: Expr(name, *args)


where, maximum, minimum, equal = map(_primitive, ("where", "max", "min", "equal"))
exp, exp2, log, erf, sqrt = map(_primitive, ("exp", "exp2", "log", "erf", "sqrt"))
floor, rint = map(_primitive, ("floor", "rint"))


def divide(x: Operand, y: Operand) -> Expr:
    """Correctly rounded, unlike `/`: a model may truncate its own quotients to integers."""
    divisor = constant_value(y) if isinstance(y, Expr) else y
    if not (isinstance(x, Expr) and divisor and 1 <= divisor <= 2**20):
        return Expr("div", x, y)
    estimate, exact = quotients(x, divisor)
    if math.frexp(divisor)[0] == 0.5:
        return estimate
    # The correction would underflow for a tiny dividend, whose last bit is then not sure.
    return where(abs(x) < math.inf, where(abs(x) > 2.0**-100, exact, estimate), estimate)


def quotients(x: Expr, divisor: float) -> tuple[Expr, Expr]:
    """An estimate, and from it without a branch the correctly rounded one, if that is finite."""
    reciprocal = float(np.float32(1) / np.float32(divisor))
    estimate = x * reciprocal
    return estimate, Expr("fma", Expr("fma", estimate, -divisor, x), reciprocal, estimate)


def uncontracted(x: Expr) -> Expr:
    """A select changes nothing, but keeps a product from joining the next sum in one rounding."""
    return where(equal(x, x), x, -x)


def _difference(a: Expr, b: Expr) -> Expr:
    """A term that the other is made from must cancel exactly, as in `Max(x, y) - x`."""

    def term(x: Expr, other: Expr) -> Expr:
        return uncontracted(x) if x in in_order([other]) else x

    return term(a, b) - term(b, a)


def _floor(x: Expr) -> Expr:
    """The GPU's own takes a subnormal number for 0."""
    return where(x < floor(x), -1.0, floor(x))


def _sine(name: str, x: Expr, is_small: int) -> Expr:
    """The angle `is_small` if it is known to stay within 2^20, as one in fp16 does."""
    return Expr(f"small_{name}" if is_small else name, x)


def _series(x: Expr, *coefficients: float) -> Expr:
    """c1 * x + c2 * x^2 + ..."""
    return reduce(lambda rest, c: (rest + c) * x, coefficients[-2::-1], x * coefficients[-1])


def _expm1(x: Expr) -> Expr:
    near_zero = _series(x, *(1 / math.factorial(n) for n in range(1, 7)))
    return where(abs(x) < 0.25, near_zero, exp(x) - 1.0)


def _log1p(x: Expr) -> Expr:
    return where(abs(x) < 0.04, _series(x, 1, -1 / 2, 1 / 3, -1 / 4, 1 / 5), log(x + 1.0))


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp2(x * -math.log2(math.e)))


def _tanh(x: Expr) -> Expr:
    decay = _expm1(-2.0 * abs(x))
    return where(x < 0.0, decay, -decay) / (decay + 2.0)


def _mish(x: Expr) -> Expr:
    growth = exp(minimum(x, 20.0))
    ratio = growth * (growth + 2.0)
    return x * (ratio / (ratio + 2.0))


def _clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def _clip_to_inputs(x: Expr, low: Expr, high: Expr) -> Expr:
    """A bound that is NaN does not apply, as in ONNX Runtime."""
    x = maximum(x, low) if _is_number(low) else where(x < low, low, x)
    return minimum(x, high) if _is_number(high) else where(x > high, high, x)


def _is_number(x: Expr) -> bool:
    return (value := constant_value(x)) is not None and not math.isnan(value)


def _normal_cdf(x: Expr, is_coarse: int) -> Expr:
    """Half the work of erf. The series are minimax fits that only fall, within 3e-8 and 7e-7."""
    low = (-1.15110769, -0.459178554, -0.0526093703, 0.00725826204)
    fine = (*low, -3.079414e-4, -1.07383224e-4, 2.13744611e-5, -1.23969134e-6)
    coarse = (-1.15107018, -0.459368105, -0.0523881913, 0.00730075395, -5.02885077e-4)
    tail = exp2(_series(abs(x), *(coarse if is_coarse else fine)) - 1.0)
    return abs((x >= 0.0) - tail)


def _gelu(x: Expr, *, approximate: str = "none", is_coarse: int = 0) -> Expr:
    """A result that `is_coarse` is about to be rounded to 16 bits."""
    if approximate == "tanh":
        return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    if approximate == "none":
        return x * _normal_cdf(x, is_coarse)
    raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


def _power(x: Expr, exponent: Expr) -> Expr:
    """The usual exponents take a few instructions, and any other about a hundred."""
    count = constant_value(exponent) or 0
    if abs(count) == 0.5:
        power = where(equal(x, -math.inf), math.inf, abs(sqrt(x)))
    elif count in (-1, *range(1, 9)):
        power = reduce(Expr.__mul__, [x] * int(abs(count)))
    else:
        return Expr("pow", x, exponent)
    return power if count > 0 else divide(1.0, power)


def _modulo(a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    if not fmod:
        raise ValueError("the Mod of floats needs fmod=1")
    return Expr("fmod", a, b)


def _is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    if detect_negative and detect_positive:
        return equal(abs(x), math.inf)
    return equal(x, -math.inf if detect_negative else math.inf if detect_positive else math.nan)


def _shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0.0))


def rounded(x: Expr, dtype: np.dtype) -> Expr:
    return Expr(typed("copy", dtype), Expr("copy", x))


def _truncated(x: Expr, dtype: np.dtype) -> Expr:
    """It saturates at 32 or 64 bits, and then wraps to fewer. NaN gives 0."""
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
    least, most = np.iinfo(wide).min, np.iinfo(wide).max
    is_over = x >= float(most + 1)
    held = where(is_over, 0.0, where(equal(x, x), maximum(x, float(least)), 0.0))
    return Expr(typed("copy", dtype), Expr(typed("where", wide), is_over, most, held))


def cast(x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up") -> Expr:
    # Keyed by TensorProto.DataType. The other two attributes only concern 8-bit floats.
    casts = {
        1: Expr("copy", x),
        9: 1.0 - equal(x, 0.0),
        10: rounded(x, np.dtype(np.float16)),
        16: rounded(x, np.dtype(ml_dtypes.bfloat16)),
    }
    if to not in casts and to not in INTEGERS:
        raise ValueError("the target type is not float32, float16, bfloat16, an integer or bool")
    return casts[to] if to in casts else _truncated(x, INTEGERS[to])


_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875

FORMULAS: dict[str, Callable[..., Expr]] = {
    "Abs": lambda x: abs(x),
    "Acos": lambda x: Expr("acos", x),
    "Acosh": lambda x: Expr("acosh", x),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a * b,
    "Asin": lambda x: Expr("asin", x),
    "Asinh": lambda x: Expr("asinh", x),
    "Atan": lambda x: Expr("atan", x),
    "Atanh": lambda x: Expr("atanh", x),
    "Cast": cast,
    "Ceil": lambda x: -_floor(-x),
    "Celu": lambda x, *, alpha=1.0: maximum(x, 0.0) + minimum(alpha * _expm1(x / alpha), 0.0),
    "Clip": _clip_to_inputs,
    "Cos": lambda x, *, is_small=0: _sine("cos", x, is_small),
    "Cosh": lambda x: Expr("cosh", x),
    "Div": lambda a, b: divide(a, b),
    "Elu": lambda x, *, alpha=1.0: where(x < 0.0, alpha * _expm1(x), x),
    "Equal": lambda a, b: equal(a, b),
    "Erf": lambda x: erf(x),
    "Exp": lambda x: exp(x),
    "Floor": _floor,
    "Gelu": _gelu,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: _clip(alpha * x + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "IsNaN": lambda x: 1.0 - equal(x, x),
    "LeakyRelu": lambda x, *, alpha=0.01: where(x < 0.0, alpha * x, x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Log": lambda x: log(x),
    "Max": lambda *xs: reduce(maximum, xs),
    "Mean": lambda *xs: divide(reduce(Expr.__add__, xs), float(len(xs))),
    "Min": lambda *xs: reduce(minimum, xs),
    "Mish": _mish,
    "Mod": _modulo,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: 1.0 - x,
    "Or": lambda a, b: maximum(a, b),
    "Pow": _power,
    "PRelu": lambda x, slope: where(x > 0.0, x, slope * x),
    "Reciprocal": lambda x: divide(1.0, x),
    "Relu": lambda x: maximum(x, 0.0),
    "Round": lambda x: rint(x),
    "Selu": lambda x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: (
        gamma * where(x > 0.0, x, alpha * _expm1(x))
    ),
    "Shrink": _shrink,
    "Sigmoid": _sigmoid,
    "Sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, x)),
    "Sin": lambda x, *, is_small=0: _sine("sin", x, is_small),
    "Sinh": lambda x: Expr("sinh", x),
    "Softplus": lambda x: maximum(x, 0.0) + _log1p(exp(-abs(x))),
    "Softsign": lambda x: x / (1.0 + abs(x)),
    "Sqrt": lambda x: sqrt(x),
    "Sub": _difference,
    "Sum": lambda *xs: reduce(Expr.__add__, xs),
    "Swish": lambda x, *, alpha=1.0: x * _sigmoid(alpha * x),
    "Tan": lambda x: divide(Expr("sin", x), Expr("cos", x)),
    "Tanh": _tanh,
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0.0),
    "Where": lambda condition, a, b: where(condition, a, b),
    "Xor": lambda a, b: 1.0 - equal(a, b),
}
