"""Sizes as polynomials, so that equal ones look equal however they were computed.

What is not a sum or a product, such as a division that leaves a remainder, is an *atom*. So is
each open size of a node's inputs.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping

import numpy as np


class Operation(enum.Enum):
    """Of integers, as Python computes them."""

    SIZE = enum.auto()
    QUOTIENT = enum.auto()
    REMAINDER = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    SCALED = enum.auto()
    """A size times the float32 that has these bits, as Resize computes it."""


FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.QUOTIENT: operator.floordiv,
    Operation.REMAINDER: operator.mod,
    Operation.MIN: min,
    Operation.MAX: max,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.SCALED: lambda size, bits: int(np.float32(size) * np.int32(bits).view(np.float32)),
}

_serials = itertools.count()


class Atom(int):
    """As an int it is a serial number, by which monomials sort and hash quickly."""

    operation: Operation
    operands: tuple[Polynomial, ...]
    value: int
    """In the run that is being planned."""
    low: float
    """It is never less."""

    def __new__(
        cls, operation: Operation, operands: tuple[Polynomial, ...], value: int, low: float
    ) -> Atom:
        self = super().__new__(cls, next(_serials))
        self.operation, self.operands, self.value, self.low = operation, operands, value, low
        return self


Monomial = tuple[Atom, ...]
Lows = Mapping[Atom, float]
"""Better lower bounds than some atoms have by themselves."""


class Polynomial:
    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {m: n for m, n in terms.items() if n} if 0 in terms.values() else terms
        self._hash = 0

    @classmethod
    def of(cls, term: int) -> Polynomial:
        return cls({(term,): 1} if isinstance(term, Atom) else {(): term})

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Polynomial) -> Polynomial:
        return self._plus(other, 1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self._plus(other, -1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms: dict[Monomial, int] = {}
        for left, m in self.terms.items():
            for right, n in other.terms.items():
                monomial = tuple(sorted(left + right)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + m * n
        return Polynomial(terms)

    def _plus(self, other: Polynomial, sign: int) -> Polynomial:
        terms = self.terms.copy()
        for monomial, n in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + sign * n
        return Polynomial(terms)

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def atoms(self) -> set[Atom]:
        return set().union(*self.terms)

    @property
    def content(self) -> int:
        """What divides every coefficient."""
        return math.gcd(*self.terms.values())

    @property
    def value(self) -> int:
        return self.at(lambda atom: atom.value)

    def at(self, value_of: Callable[[Atom], int]) -> int:
        return sum(n * math.prod(map(value_of, monomial)) for monomial, n in self.terms.items())

    def substituted(self, replacement: Callable[[Atom], Polynomial]) -> Polynomial:
        terms = self.terms.items()
        return sum((math.prod(map(replacement, m), start=Polynomial.of(n)) for m, n in terms), ZERO)

    def over(self, divisor: Polynomial) -> Polynomial | None:
        """The quotient, if long division leaves nothing."""
        rest, quotient = self, ZERO
        leading = max(divisor.terms, key=_graded)
        while rest.terms:
            first = max(rest.terms, key=_graded)
            factor, remainder = divmod(rest.terms[first], divisor.terms[leading])
            if remainder or (others := _without(first, leading)) is None:
                return None
            term = Polynomial({others: factor})
            rest, quotient = rest - term * divisor, quotient + term
        return quotient

    def split_by(self, atom: Atom) -> tuple[Polynomial, Polynomial]:
        """a and b with `self == a * atom + b`, and no `atom` in b."""
        inner = {_without(m, (atom,)) or (): n for m, n in self.terms.items() if atom in m}
        return Polynomial(inner), Polynomial({m: n for m, n in self.terms.items() if atom not in m})


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


def _graded(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@functools.lru_cache(4096)
def applied(operation: Operation, left: Polynomial, right: Polynomial) -> Polynomial:
    """Simplified where that is sure. Equal arguments give the same atom."""
    if left.is_constant and right.is_constant:
        return Polynomial.of(FUNCTIONS[operation](left.constant, right.constant))
    whole = ZERO
    if operation in (Operation.QUOTIENT, Operation.REMAINDER):
        if (exact := left.over(right)) is not None:
            return exact if operation is Operation.QUOTIENT else ZERO
        if right.is_constant:
            divisor = right.constant
            terms = left.terms.items()
            whole = Polynomial({m: n // divisor for m, n in terms if not (m and n % divisor)})
            if whole.terms:
                rest = applied(operation, left - whole * right, right)
                return whole + rest if operation is Operation.QUOTIENT else rest
    elif operation in (Operation.MIN, Operation.MAX):
        for smaller, larger in ((left, right), (right, left)):
            if is_nonnegative(larger - smaller, {}):
                return smaller if operation is Operation.MIN else larger
    value = FUNCTIONS[operation](left.value, right.value)
    return Polynomial.of(Atom(operation, (left, right), value, _low_of(operation, left, right)))


def _low_of(operation: Operation, left: Polynomial, right: Polynomial) -> float:
    first, second = _lower_bound(left, {}), _lower_bound(right, {})
    if operation in (Operation.MIN, Operation.MAX):
        return (min if operation is Operation.MIN else max)(first, second)
    if operation is Operation.QUOTIENT and right.is_constant and second > 0 and first > -math.inf:
        return first // second
    is_natural = second >= 0 and (first >= 0 or operation is Operation.REMAINDER)
    return 0 if is_natural else -math.inf


def _lower_bound(polynomial: Polynomial, lows: Lows) -> float:
    """Measured from its atoms' lows, a polynomial with no negative coefficient only grows."""
    bounds = {atom: lows.get(atom, atom.low) for atom in polynomial.atoms}
    if -math.inf in bounds.values():
        return -math.inf
    terms = polynomial.terms.items()
    if min(bounds.values(), default=0) >= 0 and all(n > 0 for monomial, n in terms if monomial):
        return polynomial.at(lambda atom: int(bounds[atom]))
    shifted = polynomial.substituted(lambda atom: Polynomial({(atom,): 1, (): int(bounds[atom])}))
    grows = all(n > 0 for monomial, n in shifted.terms.items() if monomial)
    return shifted.constant if grows else -math.inf


def is_nonnegative(polynomial: Polynomial, lows: Lows) -> bool:
    """Whether that can be proven, by putting bounds in the place of its newest atom."""
    if polynomial.value < 0:
        return False
    if _lower_bound(polynomial, lows) >= 0:
        return True
    atom = max((each for each in polynomial.atoms if each.operands), default=None)
    if atom is None:
        return False
    factor, rest = polynomial.split_by(atom)
    rises = _lower_bound(factor, lows) >= 0
    if atom in factor.atoms or not (rises or _lower_bound(ZERO - factor, lows) >= 0):
        return False
    left, right = atom.operands
    if atom.operation in (Operation.MIN, Operation.MAX):
        quantifier = all if rises == (atom.operation is Operation.MIN) else any
        return quantifier(is_nonnegative(factor * each + rest, lows) for each in atom.operands)
    if atom.operation is Operation.REMAINDER and atom.low == 0:
        return is_nonnegative(rest if rises else factor * (right - ONE) + rest, lows)
    if atom.operation is Operation.QUOTIENT and right.is_constant and right.constant > 0:
        # An integer is not negative if its multiple is above minus the multiplier.
        dividend = left - right + ONE if rises else left
        return is_nonnegative(factor * dividend + right * rest + right - ONE, lows)
    return False
