"""Questions about sizes that narrow a plan's range less than Python's operators do.

A plain comparison is always safe, and its outcome is then required of every later shape. So:

- before a shortcut that the plan could do without, ask `surely_...`. False promises nothing:
  the long way must be right where the fact holds too, and a later call may say True;
- for a choice that affects only speed, use `rounded`, `likely_less` or `magnitude`. What is chosen
  must be right for any size, so nothing may rest on what divides or exceeds a rounded one;
- for a number that is only passed on, use `least` and `most` in place of `min` and `max`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from .dynamic import Dynamic, comparison, derived, known_multiple, polynomial_of, sample
from .guards import current
from .polynomials import Operation

VECTOR_BYTES = 16
"""The widest load a thread can issue, and so the largest alignment worth knowing."""

INT32_LIMIT = 2**31 - 2**20
"""The most that 32 bits can count, given that masked lanes of a last tile run a little past it."""


def _surely(test: Callable[[int, int], bool], left: int, right: int) -> bool:
    if Dynamic not in (type(left), type(right)) or not (guards := current.get()):
        return test(left, right)
    holds, guard = comparison(left, right, test)
    if not holds:
        guards.prefer(guard)
    return holds and guards.relies_on(guard)


def surely_equal(left: int, right: int) -> bool:
    return _surely(operator.eq, left, right)


def surely_less(left: int, right: int) -> bool:
    return _surely(operator.lt, left, right)


def surely_divides(divisor: int, size: int) -> bool:
    if type(divisor) is not Dynamic and known_multiple(size) % divisor == 0:
        return True
    return surely_equal(size % divisor, 0)


def surely_same(left: Sequence[int], right: Sequence[int]) -> bool:
    is_same_now = [*map(sample, left)] == [*map(sample, right)]
    return is_same_now and all(map(surely_equal, left, right))


def is_unit(size: int) -> bool:
    """Surely so. Any other size may still be 1."""
    return surely_equal(size, 1)


def likely_less(left: int, right: int) -> bool:
    holds = sample(left) < sample(right)
    if Dynamic in (type(left), type(right)) and (guards := current.get()):
        guards.prefer(comparison(left, right, operator.lt)[1])
    return holds


def rounded(size: int, step: int = 0) -> int:
    """What choices are made for: a power of 2 times `step`, or times its known multiple."""
    if type(size) is not Dynamic:
        return size
    step = step or size.multiple
    top = step * next_power_of_2(ceil_div(size.sample, step)) if size.sample else 0
    likely_less(top, size)
    likely_less(top // 2, size)
    return top


def rounded_to_power(size: int) -> int:
    """For a choice among powers of 2."""
    return next_power_of_2(rounded(size, 1))


def limit(size: int, bound: int) -> None:
    """Keep the plan from runs in which the size is above this."""
    if size > bound:
        raise ValueError(f"{size} is above its limit of {bound}")


def magnitude(size: int) -> int:
    """A key to sort by, under which an open size is large even in a run that makes it 1."""
    if type(size) is not Dynamic:
        return size
    return size.polynomial.at(lambda atom: atom.value + 8)


def is_open(size: int) -> bool:
    return type(size) is Dynamic and not size.polynomial.is_constant


def identity(size: int) -> Hashable:
    """Equal only for sizes that are equal in every run."""
    return polynomial_of(size) if is_open(size) else sample(size)


def least(left: int, right: int) -> int:
    return derived(Operation.MIN, left, right)


def most(left: int, right: int) -> int:
    return derived(Operation.MAX, left, right)


def scaled(size: int, scale: float) -> int:
    """In float32, rounded down."""
    return derived(Operation.SCALED, size, int(np.float32(scale).view(np.int32)))


def noting_alignment(size: int) -> int:
    """The same size, specialised on whether it fills whole vectors. This doubles the variants."""
    if type(size) is Dynamic and surely_divides(VECTOR_BYTES, size):
        return Dynamic(size, math.lcm(size.multiple, VECTOR_BYTES))
    return size


def exact_quotient(dividend: int, divisor: int) -> int:
    """Unlike `//`, it keeps what is known to divide the result, and a result of 1 is static."""
    quotient = dividend // divisor
    if type(quotient) is not Dynamic:
        return quotient
    if is_unit(quotient) or surely_equal(quotient, -1):
        return sample(quotient)
    known = known_multiple(dividend)
    multiple = math.gcd(sample(quotient), known // math.gcd(known, known_multiple(divisor))) or 1
    if not surely_divides(multiple, quotient):
        multiple = polynomial_of(quotient).content
    return Dynamic(quotient, multiple)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_2(size: int) -> int:
    """A static size that has room for this one."""
    power = 1 << max(sample(size) - 1, 0).bit_length()
    likely_less(power // 2, size)
    limit(size, power)
    return power
