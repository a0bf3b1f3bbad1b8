"""Integers that remember whether they depend on a dynamic dimension."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

VECTOR_BYTES = 16
"""The widest load a thread can issue, and so the largest alignment worth knowing."""

INT32_LIMIT = 2**31 - 2**20
"""The most that 32 bits can count, given that masked lanes of a last tile run a little past it."""


def _derived(
    apply: Callable[[int, int], int], multiple_of_result: Callable[[int, int], int]
) -> tuple[Any, Any]:
    """An arithmetic method for `Dynamic`, and its reflection."""

    def method(left: Any, right: Any) -> Any:
        if not isinstance(left, int) or not isinstance(right, int):
            return NotImplemented
        multiple = multiple_of_result(known_multiple(left), known_multiple(right))
        return Dynamic(apply(int(left), int(right)), multiple) if multiple else 0

    return method, lambda right, left: method(left, right)


class Dynamic(int):
    """A size that may differ in the next run, such as the batch, or a number derived from one.

    Kernels take these as run-time arguments and have plain ints compiled in, so planners do
    ordinary arithmetic and one kernel serves every batch size. Losing the mark costs a compile,
    never a wrong answer: a plan is only used for the shapes that it was made for.
    """

    multiple: int
    """Divides the value in every run. The compiler needs it to use wide loads."""

    def __new__(cls, value: int, multiple: int = 1) -> Dynamic:
        self = super().__new__(cls, value)
        self.multiple = multiple
        return self

    __add__, __radd__ = _derived(operator.add, math.gcd)
    __sub__, __rsub__ = _derived(operator.sub, math.gcd)
    __mul__, __rmul__ = _derived(operator.mul, operator.mul)
    __mod__, __rmod__ = _derived(operator.mod, math.gcd)
    __floordiv__, __rfloordiv__ = _derived(operator.floordiv, lambda left, right: 1)

    def __neg__(self) -> int:
        return 0 - self


def known_multiple(size: int) -> int:
    return size.multiple if isinstance(size, Dynamic) else abs(size)


def noting_alignment(size: int) -> int:
    """The same size, specialised on whether it fills whole vectors. This doubles the variants."""
    if isinstance(size, Dynamic) and size % VECTOR_BYTES == 0:
        return Dynamic(size, math.lcm(size.multiple, VECTOR_BYTES))
    return size


def rounded(size: int) -> int:
    """What choices are made for, so that a dynamic size leads to few kernels."""
    step = known_multiple(size) if isinstance(size, Dynamic) else 0
    return step * next_power_of_2(int(size) // step) if step and size else int(size)


def exact_quotient(dividend: int, divisor: int) -> int:
    """Unlike `//`, it keeps what is known to divide the result, and a result of 1 is static."""
    quotient = dividend // divisor
    if not isinstance(quotient, Dynamic) or abs(quotient) == 1:
        return int(quotient)
    multiple = known_multiple(dividend)
    return Dynamic(
        quotient, math.gcd(quotient, multiple // math.gcd(multiple, known_multiple(divisor)))
    )


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_2(size: int) -> int:
    return 1 << max(int(size) - 1, 0).bit_length()
