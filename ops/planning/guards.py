"""What a plan assumes of a node's open sizes, and so the range of sizes that it serves.

Every question that a planner asks of a `Dynamic` size leaves a *guard*. While the *required* ones
hold, the plan is right. While the *preferred* ones hold too, the planner would make no other.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from .polynomials import ZERO, Atom, Operation, Polynomial, applied, is_nonnegative


class Relation(enum.Enum):
    ZERO = enum.auto()
    NOT_ZERO = enum.auto()
    NOT_NEGATIVE = enum.auto()


class Guard(NamedTuple):
    polynomial: Polynomial
    relation: Relation


class Guards:
    def __init__(self, sizes: Sequence[Atom] = (), general: bool = False) -> None:
        self.general = general
        """The plan is to serve every size that it can, and so relies on no coincidence."""
        self.required: dict[Guard, None] = {}
        self.preferred: dict[Guard, None] = {}
        self._implied: set[Guard] = set()
        self._equals: dict[Atom, Polynomial] = {}
        self._lows: dict[Atom, float] = {}
        self._rewritten: dict[Atom, Polynomial] = {}
        for size in sizes:  # These make true what an atom claims of itself.
            above_low = Polynomial({(size,): 1, (): -int(size.low)})
            self._add(Guard(above_low, Relation.NOT_NEGATIVE if size.value else Relation.ZERO))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def require(self, guard: Guard) -> None:
        if needed := self._unproven(guard):
            self._add(needed)
            self._implied.add(guard)

    def prefer(self, guard: Guard) -> None:
        if needed := self._unproven(guard):
            self.preferred[needed] = None

    def relies_on(self, guard: Guard) -> bool:
        """Whether the plan may use a fact that it could do without."""
        if self._unproven(guard):
            if self.general:
                return False
            self.require(guard)
        return True

    def value_of(self, atom: Atom) -> int | None:
        """The only one that the required guards allow, if that is so."""
        known = self._simplified(Polynomial.of(atom))
        return known.constant if known.is_constant else None

    def _unproven(self, guard: Guard) -> Guard | None:
        """A guard that holds in this run, in its simplest form. None if it follows from others."""
        if guard.polynomial.is_constant or guard in self._implied:
            return None
        polynomial, relation = self._simplified(guard.polynomial), guard.relation
        if not polynomial.is_constant:
            needed = _reduced(polynomial, relation)
            if needed not in self.required and not self._proves(needed):
                return needed
        self._implied.add(guard)
        return None

    def _proves(self, guard: Guard) -> bool:
        polynomial, relation = guard
        if relation is Relation.NOT_ZERO:
            polynomial -= Polynomial.of(1)
        return relation is not Relation.ZERO and is_nonnegative(polynomial, self._lows)

    def _add(self, guard: Guard) -> None:
        self.required[guard] = None
        polynomial, relation = guard
        for atom in sorted(polynomial.atoms, reverse=True):
            factor, rest = polynomial.split_by(atom)
            if not factor.is_constant or abs(factor.constant) != 1:
                continue
            solution = ZERO - rest * factor
            if relation is Relation.ZERO and not _mentions(solution, atom):
                self._equals[atom], self._rewritten = solution, {}
                return
            if solution.is_constant and factor.constant == 1:
                low = self._lows.get(atom, atom.low)
                if relation is Relation.NOT_NEGATIVE or solution.constant == low:
                    self._lows[atom] = solution.constant + (relation is Relation.NOT_ZERO)

    def _simplified(self, polynomial: Polynomial) -> Polynomial:
        return polynomial.substituted(self._rewrite) if self._equals else polynomial

    def _rewrite(self, atom: Atom) -> Polynomial:
        if atom not in self._rewritten:
            self._rewritten[atom] = result = Polynomial.of(atom)  # Equalities may form a cycle.
            operands = tuple(map(self._simplified, atom.operands))
            if atom in self._equals:
                result = self._simplified(self._equals[atom])
            elif atom.operation is not Operation.SIZE and operands != atom.operands:
                result = self._simplified(applied(atom.operation, *operands))
            self._rewritten[atom] = result
        return self._rewritten[atom]


current: ContextVar[Guards | None] = ContextVar("guards", default=None)
"""Those of the plan that is being made."""


def _reduced(polynomial: Polynomial, relation: Relation) -> Guard:
    """With the least coefficients, and a value that is not negative."""
    terms = polynomial.terms
    if relation is Relation.NOT_NEGATIVE:
        unit = Polynomial({monomial: n for monomial, n in terms.items() if monomial}).content
    else:
        sign = polynomial.value or terms[max(terms)]
        unit = polynomial.content if sign > 0 else -polynomial.content
    return Guard(Polynomial({monomial: n // unit for monomial, n in terms.items()}), relation)


def _mentions(polynomial: Polynomial, atom: Atom) -> bool:
    return any(
        each == atom or any(_mentions(operand, atom) for operand in each.operands)
        for each in polynomial.atoms
    )
