"""Expands an elementwise step in the type that it names.

Without a type it computes in fp32, and rounds as little as it can. With an integer type it is
exact. With a float type it gives what the op alone would store: its inputs and result are rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .code import Expr, Operand, constant
from .formulas import FORMULAS, INTEGERS, PREDICATES, SUMS, rounded, uncontracted
from .integer_formulas import INTEGER_FORMULAS, Integers
from .quantization import QUANTIZED, QUANTIZERS, TABLE, look_up

TYPE = "type"
"""The attribute that names the type of a step's inputs."""

ELEMENTWISE_OPS = frozenset((*FORMULAS, *INTEGER_FORMULAS, *QUANTIZERS, TABLE))

_UNTYPED = FORMULAS | QUANTIZERS | {TABLE: look_up}
_FP32 = np.dtype(np.float32)
_TYPES = {
    np.dtype(each).name: np.dtype(each)
    for each in (bool, np.float16, ml_dtypes.bfloat16, _FP32, *INTEGERS.values())
}


def type_named(name: object) -> np.dtype:
    if not isinstance(name, str) or name not in _TYPES:
        raise ValueError(f"the type {name!r} is not one of {', '.join(_TYPES)}")
    return _TYPES[name]


def result_type(op: str, attributes: Mapping[str, Any]) -> np.dtype:
    """That of an integer result. Floats and booleans are held in fp32."""
    if op in ("QuantizeLinear", TABLE):
        return QUANTIZED.get(attributes.get("to", 0), _FP32)
    if op == "Cast":
        return INTEGERS.get(attributes.get("to", 0), _FP32)
    dtype = type_named(attributes.get(TYPE, _FP32.name))
    return dtype if dtype.kind in "iu" and op not in PREDICATES else _FP32


def traced(op: str, args: Sequence[Operand], attributes: Mapping[str, Any]) -> Expr:
    given = dict(attributes)
    dtype = type_named(given.pop(TYPE, _FP32.name))
    is_exact = dtype.kind in "iu" or (op == "Cast" and dtype.kind == "b")
    exprs = [x if isinstance(x, Expr) else constant(x, dtype if is_exact else _FP32) for x in args]
    formulas = INTEGER_FORMULAS if is_exact else FORMULAS if TYPE in attributes else _UNTYPED
    if op not in formulas:
        raise ValueError(f"{op} cannot compute in {dtype}")
    if is_exact:
        return _applied(op, formulas[op], [Integers(dtype), *exprs], given)
    if TYPE not in attributes or dtype.kind == "b":
        return _applied(op, formulas[op], exprs, given)
    for index, arg in enumerate(args[:1] if op == "Pow" else args):  # An exponent has its own type.
        if isinstance(arg, Expr):
            is_term = op in SUMS and dtype == _FP32  # It may be an untyped step's product.
            exprs[index] = uncontracted(rounded(arg, dtype)) if is_term else rounded(arg, dtype)
    result = _applied(op, formulas[op], exprs, given)
    if op in ("Cast", *PREDICATES):
        return result
    return rounded(uncontracted(result) if result.primitive == "mul" else result, dtype)


def _applied(
    op: str, formula: Callable[..., Expr], args: Sequence[Any], attributes: Mapping[str, Any]
) -> Expr:
    defaults = formula.__kwdefaults__ or {}
    for name, value in attributes.items():
        wants_text = isinstance(defaults.get(name), str)
        if name in defaults and not wants_text and not isinstance(value, int | float):
            raise ValueError(f"attribute {name!r} of {op} must be a number")
    try:
        return formula(*args, **attributes)
    except TypeError as error:
        raise ValueError(f"{op} has the wrong inputs or attributes: {error}") from None
