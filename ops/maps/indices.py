"""Integer arithmetic on a kernel's position, simplified as it is built.

An index is a constant plus multiples of *atoms*: variables, and digits of other indices. Each
knows its range, and that removes most divisions: with 0 <= b < 8, `(8 * a + b) // 8` is `a`. So a
chain of reshapes and transposes that comes down to strides ends as a plain sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..planning.dynamic import Dynamic, known_multiple
from ..planning.sizes import (
    INT32_LIMIT,
    exact_quotient,
    identity,
    is_open,
    is_unit,
    likely_less,
    magnitude,
    most,
    surely_divides,
    surely_equal,
    surely_less,
    surely_same,
)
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


def type_for(largest: int) -> str:
    """A plan in 64 bits is right for small sizes too, so only one in 32 needs a guard."""
    return "int64" if likely_less(INT32_LIMIT, largest) or largest > INT32_LIMIT else "int32"


@dataclass(frozen=True, eq=False)
class Variable:
    expr: Expr
    low: int
    high: int
    """Its bounds, in every lane that loads or stores."""


@dataclass(frozen=True, eq=False)
class Digit:
    """`of // unit % base`, where `of` is not negative. The highest digit has no base."""

    of: Index
    unit: int
    base: int | None

    low = 0

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.of, identity(self.unit), self.base and identity(self.base)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Digit) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def high(self) -> int:
        return self.of.high // self.unit if self.base is None else self.base - 1

    @functools.cached_property
    def expr(self) -> Expr:
        expr, unsigned = self.of.expr, "u" + self.of.type_with(self.unit, self.base or 0)
        if not is_unit(self.unit):
            expr = Expr(f"quotient.{unsigned}", expr, number(self.unit))
        return Expr(f"remainder.{unsigned}", expr, number(self.base)) if self.base else expr


Atom: TypeAlias = Variable | Digit


class Index:
    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms, self.constant = {atom: n for atom, n in terms.items() if n}, constant

    @functools.cached_property
    def _ends(self) -> list[tuple[int, int]]:
        """The least and the greatest value of each term."""
        ends = ((n, n * atom.low, n * atom.high) for atom, n in self.terms.items())
        return [(first, last) if n > 0 else (last, first) for n, first, last in ends]

    @functools.cached_property
    def low(self) -> int:
        return sum((low for low, _ in self._ends), self.constant)

    @functools.cached_property
    def high(self) -> int:
        return sum((high for _, high in self._ends), self.constant)

    @functools.cached_property
    def type(self) -> str:
        ends = [(self.constant, self.constant), *self._ends]
        return type_for(sum(most(-low, high) for low, high in ends))

    def type_with(self, *sizes: int) -> str:
        """For an operation with these. An open one may lie far outside the index's own range."""
        others = (type_for(most(n, -n)) for n in sizes if is_open(n))
        return "int64" if "int64" in others else self.type

    @functools.cached_property
    def _key(self) -> Hashable:
        return frozenset((a, identity(n)) for a, n in self.terms.items()), identity(self.constant)

    @classmethod
    def within(cls, size: int, expr: Expr) -> Index:
        """A value that the caller knows to be from 0 to `size - 1`."""
        return ZERO if surely_less(size, 2) else cls({Variable(expr, 0, size - 1): 1})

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
        if surely_less(rest.high, divisor):
            return whole, rest
        # Terms that stay below a factor of the divisor cannot carry into the quotient.
        common = {identity(n): n for n in (_common_factor(n, divisor) for n in rest.terms.values())}
        for factor in sorted(common.values(), key=magnitude, reverse=True):
            if is_unit(factor):
                continue
            coarse, fine = rest._separated(factor)
            if surely_less(fine.high, factor):
                quotient, remainder = divmod(coarse, exact_quotient(divisor, factor))
                return whole + quotient, remainder * factor + fine
        of, unit, base = rest, 1, None
        match list(rest.terms.items()):
            case [(Digit() as digit, n)] if surely_same((n, rest.constant), (1, 0)):
                if surely_divides(divisor, digit.base or 0):
                    of, unit, base = digit.of, digit.unit, digit.base
        upper = Digit(of, unit * divisor, base and exact_quotient(base, divisor))
        return whole + Index({upper: 1}), Index({Digit(of, unit, divisor): 1})

    def _separated(self, divisor: int) -> tuple[Index, Index]:
        """q and r with `self == q * divisor + r`, and the least r from 0 to `divisor - 1`."""
        terms = self.terms.items()
        whole = {a: exact_quotient(n, divisor) for a, n in terms if surely_divides(divisor, n)}
        rest = Index({a: n for a, n in self.terms.items() if a not in whole}, self.constant)
        is_first = surely_less(-1, rest.low) and surely_less(rest.low, divisor)
        carry = 0 if is_first else rest.low // divisor
        return Index(whole, carry), rest - carry * divisor

    def below(self, limit: int) -> Condition:
        settled = self._is_below(limit)
        return self._compared("less", limit) if settled is None else settled

    def at_least(self, limit: int) -> Condition:
        settled = self._is_below(limit)
        return self._compared("at_least", limit) if settled is None else not settled

    def _is_below(self, limit: int) -> bool | None:
        if surely_less(self.high, limit):
            return True
        return False if surely_less(limit - 1, self.low) else None

    def _compared(self, primitive: str, limit: int) -> Expr:
        """Triton keeps a load wide under `<` and `>=` an aligned limit, and under no other."""
        return Comparison(primitive, Index(self.terms), limit - self.constant)

    @functools.cached_property
    def expr(self) -> Expr:
        """Summed from the largest step down, so that a row's part is added up before a column's."""
        parts = [] if self.terms and surely_equal(self.constant, 0) else [number(self.constant)]
        for atom, n in sorted(self.terms.items(), key=lambda term: -abs(magnitude(term[1]))):
            term = atom.expr if is_unit(n) else Expr(f"mul.{self.type}", atom.expr, number(n))
            parts.append(term)
        return functools.reduce(lambda a, b: Expr(f"add.{self.type}", a, b), parts)


class Comparison(Expr):
    def __init__(self, primitive: str, index: Index, limit: int) -> None:
        super().__init__(f"{primitive}.{index.type_with(limit)}", index.expr, number(limit))
        self.index, self.limit = index, limit


ZERO = Index({})


def _common_factor(step: int, divisor: int) -> int:
    if step > 0 and surely_divides(step, divisor):
        return step
    return math.gcd(known_multiple(step), known_multiple(divisor))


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
    upper_of = {(digit.of, identity(digit.unit)): digit for digit in digits}
    for lower in digits:
        upper = upper_of.get((lower.of, identity(lower.unit * lower.base))) if lower.base else None
        if upper and lower.base and surely_equal(terms[upper], terms[lower] * lower.base):
            joined = Digit(lower.of, lower.unit, upper.base and lower.base * upper.base)
            whole = lower.of if joined.base is None and is_unit(joined.unit) else Index({joined: 1})
            rest = {atom: n for atom, n in terms.items() if atom not in (lower, upper)}
            return weighted_sum((Index(rest, constant), whole), (1, terms[lower]))
    return Index(terms, constant)


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(index, (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """For a flat index within the shape, so the outermost axis needs no remainder."""
    first = next((axis for axis, size in enumerate(shape) if not is_unit(size)), len(shape))
    index = [ZERO] * len(shape)
    for axis in reversed(range(first, len(shape))):
        flat, index[axis] = (ZERO, flat) if axis == first else divmod(flat, shape[axis])
    return tuple(index)
