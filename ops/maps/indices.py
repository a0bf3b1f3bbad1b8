"""Integer arithmetic on a kernel's position, simplified as it is built.

An index is a constant plus multiples of *atoms*: variables, and digits of other indices. Each
knows its range, and that removes most divisions: with 0 <= b < 8, `(8 * a + b) // 8` is `a`. So a
chain of reshapes and transposes that comes down to strides ends as a plain sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..planning.sizes import INT32_LIMIT, Dynamic, exact_quotient
from ..spec.code import Expr

Condition: TypeAlias = Expr | bool
"""A bool if it is settled by the plan."""


class Number(Expr):
    """A size that the kernel takes as an argument."""

    def __init__(self, value: int) -> None:
        super().__init__("given")
        self.value = value


def number(value: int) -> Expr:
    if isinstance(value, Dynamic):
        return Number(value)
    return Expr("constant.int32" if abs(value) <= INT32_LIMIT else "constant.int64", value)


@dataclass(frozen=True, eq=False)
class Variable:
    expr: Expr
    low: int
    high: int
    """Its bounds, in every lane that loads or stores."""


@dataclass(frozen=True)
class Digit:
    """`of // unit % base`, where `of` is not negative. The highest digit has no base."""

    of: Index
    unit: int
    base: int | None

    low = 0

    @property
    def high(self) -> int:
        return int(self.base) - 1 if self.base else self.of.high // int(self.unit)

    @functools.cached_property
    def expr(self) -> Expr:
        expr, unsigned = self.of.expr, "u" + self.of.type
        if self.unit != 1:
            expr = Expr(f"quotient.{unsigned}", expr, number(self.unit))
        return Expr(f"remainder.{unsigned}", expr, number(self.base)) if self.base else expr


Atom: TypeAlias = Variable | Digit


class Index:
    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms, self.constant = {atom: n for atom, n in terms.items() if n}, constant
        self.low = self.high = int(constant)
        largest = abs(self.low)
        for atom, n in self.terms.items():
            low, high = sorted((int(n) * atom.low, int(n) * atom.high))
            self.low, self.high, largest = (
                self.low + low,
                self.high + high,
                largest + max(-low, high),
            )
        self.type = "int32" if largest <= INT32_LIMIT else "int64"
        self._key = frozenset(self.terms.items()), int(constant)

    @classmethod
    def within(cls, size: int, expr: Expr) -> Index:
        """A value that the caller knows to be from 0 to `size - 1`."""
        return cls({Variable(expr, 0, int(size) - 1): 1}) if size > 1 else ZERO

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return weighted_sum((self, other), (1, 1))

    def __sub__(self, other: int) -> Index:
        return self + -other

    def __mul__(self, factor: int) -> Index:
        return Index({atom: n * factor for atom, n in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._separated(divisor)
        if rest.high < divisor:
            return whole, rest
        # Terms that stay below a factor of the divisor cannot carry into the quotient.
        common = {math.gcd(n, divisor): n for n in rest.terms.values()}
        for factor, n in sorted(common.items(), reverse=True):
            factor = abs(n) if factor == abs(n) and n > 0 else factor  # It keeps a dynamic mark.
            coarse, fine = rest._separated(factor)
            if factor > 1 and fine.high < factor:
                quotient, remainder = divmod(coarse, exact_quotient(divisor, factor))
                return whole + quotient, remainder * factor + fine
        of, unit, base = rest, 1, None
        match list(rest.terms.items()):
            case [(Digit() as digit, 1)] if not rest.constant and not (digit.base or 0) % divisor:
                of, unit, base = digit.of, digit.unit, digit.base
        upper = Digit(of, unit * divisor, base and exact_quotient(base, divisor))
        return whole + Index({upper: 1}), Index({Digit(of, unit, divisor): 1})

    def _separated(self, divisor: int) -> tuple[Index, Index]:
        """q and r with `self == q * divisor + r`, and the least r from 0 to `divisor - 1`."""
        whole = {a: exact_quotient(n, divisor) for a, n in self.terms.items() if not n % divisor}
        rest = Index({a: n for a, n in self.terms.items() if a not in whole}, self.constant)
        carry = rest.low // int(divisor)
        if carry and isinstance(divisor, Dynamic) | isinstance(self.constant, Dynamic):
            carry = Dynamic(carry)
        return Index(whole, carry), rest - carry * divisor

    def below(self, limit: int) -> Condition:
        if self.high < limit or self.low >= limit:
            return self.high < limit
        return self._compared("less", limit)

    def at_least(self, limit: int) -> Condition:
        if self.high < limit or self.low >= limit:
            return self.low >= limit
        return self._compared("at_least", limit)

    def _compared(self, primitive: str, limit: int) -> Expr:
        """Triton keeps a load wide under `<` and `>=` an aligned limit, and under no other."""
        return Comparison(primitive, Index(self.terms), limit - self.constant)

    @functools.cached_property
    def expr(self) -> Expr:
        """Summed from the largest step down, so that a row's part is added up before a column's."""
        parts = [number(self.constant)] if self.constant or not self.terms else []
        for atom, n in sorted(self.terms.items(), key=lambda term: -abs(term[1])):
            parts.append(atom.expr if n == 1 else Expr(f"mul.{self.type}", atom.expr, number(n)))
        return functools.reduce(lambda a, b: Expr(f"add.{self.type}", a, b), parts)


class Comparison(Expr):
    def __init__(self, primitive: str, index: Index, limit: int) -> None:
        super().__init__(f"{primitive}.{index.type}", index.expr, number(limit))
        self.index, self.limit = index, limit


ZERO = Index({})


def both(*conditions: Condition) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    unsettled = [condition for condition in conditions if condition is not True]
    return functools.reduce(lambda a, b: Expr("and.int1", a, b), unsettled) if unsettled else True


def weighted_sum(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    """Neighbouring digits that get their place values back are joined again."""
    terms: dict[Atom, int] = {}
    constant = 0
    for index, weight in zip(indices, weights, strict=True):
        constant += index.constant * weight
        for atom, n in index.terms.items():
            terms[atom] = terms.get(atom, 0) + n * weight
    digits = [atom for atom in terms if isinstance(atom, Digit)]
    upper_of = {(digit.of, digit.unit): digit for digit in digits}
    for lower in digits:
        upper = upper_of.get((lower.of, lower.unit * lower.base)) if lower.base else None
        if upper and lower.base and terms[upper] == terms[lower] * lower.base:
            joined = Digit(lower.of, lower.unit, upper.base and lower.base * upper.base)
            whole = lower.of if (joined.unit, joined.base) == (1, None) else Index({joined: 1})
            rest = {atom: n for atom, n in terms.items() if atom not in (lower, upper)}
            return weighted_sum((Index(rest, constant), whole), (1, terms[lower]))
    return Index(terms, constant)


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(index, (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """For a flat index within the shape, so the outermost axis needs no remainder."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    index = [ZERO] * len(shape)
    for axis in reversed(range(first, len(shape))):
        flat, index[axis] = (ZERO, flat) if axis == first else divmod(flat, shape[axis])
    return tuple(index)
