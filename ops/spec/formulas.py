"""The elementwise ONNX ops that kernels can fuse, each as arithmetic on fp32 values.

A row takes the op's inputs by position and its attributes by keyword. It is traced, not run:
the result is a tree of the primitives that `tile/primitives.py` implements. Booleans are 0 and 1.
A row raises ValueError for a use that it cannot express.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from .code import Expr, Operand


def _primitive(name: str) -> Callable[..., Expr]:
    return lambda *args: Expr(name, *args)


where, maximum, minimum, equal = map(_primitive, ("where", "max", "min", "equal"))
exp, exp2, log, erf, sqrt, floor = map(_primitive, ("exp", "exp2", "log", "erf", "sqrt", "floor"))
# Correctly rounded, unlike `/`: a model may truncate its own quotients to integers.
divide = _primitive("div")


def rint(x: Expr) -> Expr:
    """The nearest whole number, or the even one of two."""
    below = floor(x)
    is_odd = below - floor(below * 0.5) * 2.0
    return below + where(equal(x - below, 0.5), is_odd, x - below > 0.5)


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
    return x.primitive == "constant" and x.args[0] == x.args[0]


def _normal_cdf(x: Expr) -> Expr:
    """Half the work of erf. The series is a minimax fit, within 3e-8, that only ever falls."""
    low = (-1.15110769, -0.459178554, -0.0526093703, 0.00725826204)
    high = (-3.079414e-4, -1.07383224e-4, 2.13744611e-5, -1.23969134e-6)
    tail = exp2(_series(abs(x), *low, *high) - 1.0)
    return where(x < 0.0, tail, 1.0 - tail)


def _gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    if approximate == "none":
        return x * _normal_cdf(x)
    raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


def _power(x: Expr, exponent: Expr) -> Expr:
    count = exponent.args[0] if exponent.primitive == "constant" else None
    if not isinstance(count, float) or count not in range(1, 9):
        raise ValueError("the exponent is not a whole constant from 1 to 8")
    return reduce(Expr.__mul__, [x] * int(count))


def _rounded(x: Expr, dtype: str) -> Expr:
    return Expr(f"copy.{dtype}", Expr("copy", x))


def _cast(x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up") -> Expr:
    # Keyed by TensorProto.DataType. The other two attributes only concern 8-bit floats.
    casts = {
        1: Expr("copy", x),
        9: 1.0 - equal(x, 0.0),
        10: _rounded(x, "fp16"),
        16: _rounded(x, "bf16"),
    }
    if to not in casts:
        raise ValueError("the target type is not float32, float16, bfloat16 or bool")
    return casts[to]


_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875

FORMULAS: dict[str, Callable[..., Expr]] = {
    "Abs": lambda x: abs(x),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a * b,
    "Cast": _cast,
    "Celu": lambda x, *, alpha=1.0: maximum(x, 0.0) + minimum(alpha * _expm1(x / alpha), 0.0),
    "Clip": _clip_to_inputs,
    "Div": lambda a, b: divide(a, b),
    "Elu": lambda x, *, alpha=1.0: where(x < 0.0, alpha * _expm1(x), x),
    "Erf": lambda x: erf(x),
    "Exp": lambda x: exp(x),
    "Gelu": _gelu,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: _clip(alpha * x + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Identity": lambda x: x,
    "IsNaN": lambda x: 1.0 - equal(x, x),
    "LeakyRelu": lambda x, *, alpha=0.01: where(x < 0.0, alpha * x, x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Log": lambda x: log(x),
    "Max": lambda *xs: reduce(maximum, xs),
    "Mean": lambda *xs: divide(reduce(Expr.__add__, xs), float(len(xs))),
    "Min": lambda *xs: reduce(minimum, xs),
    "Mish": _mish,
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: 1.0 - x,
    "Or": lambda a, b: maximum(a, b),
    "Pow": _power,
    "PRelu": lambda x, slope: where(x > 0.0, x, slope * x),
    "Reciprocal": lambda x: divide(1.0, x),
    "Relu": lambda x: maximum(x, 0.0),
    "Selu": lambda x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: (
        gamma * where(x > 0.0, x, alpha * _expm1(x))
    ),
    "Sigmoid": _sigmoid,
    "Sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, x)),
    "Softplus": lambda x: maximum(x, 0.0) + _log1p(exp(-abs(x))),
    "Softsign": lambda x: x / (1.0 + abs(x)),
    "Sqrt": lambda x: sqrt(x),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *xs: reduce(Expr.__add__, xs),
    "Swish": lambda x, *, alpha=1.0: x * _sigmoid(alpha * x),
    "Tanh": _tanh,
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0.0),
    "Where": lambda condition, a, b: where(condition, a, b),
}
