"""Guards and sizes as the instructions that the library evaluates (native/plans/formulas.cc)."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Mapping

from ...ops.planning.guards import Guards, Relation
from ...ops.planning.polynomials import FUNCTIONS, Atom, Monomial, Operation, Polynomial

_Opcode = enum.IntEnum(
    "_Opcode",
    "CONSTANT WORD REQUIRE PREFER ADD MULTIPLY QUOTIENT REMAINDER MIN MAX AND OR SCALED",
    start=0,
)
_RELATIONS = (Relation.ZERO, Relation.NOT_ZERO, Relation.NOT_NEGATIVE)


class Formulas:
    """Each result is known by the number of its instruction, and computed once.

    Raises OverflowError if one of them needs more than 64 bits in this very run.
    """

    def __init__(self, guards: Guards, words: Mapping[Atom, int]) -> None:
        """`words` has the place in the signature of each size that may vary."""
        self.instructions: dict[tuple[int, int, int], int] = {}
        self._words = words
        self._values: list[int] = []
        self._results: dict[Polynomial, int] = {}
        # Most plans of a layer differ only in what they prefer, so that is tested first.
        for opcode, each in (
            (_Opcode.PREFER, guards.preferred),
            (_Opcode.REQUIRE, guards.required),
        ):
            for polynomial, relation in filter(lambda guard: self.varies(guard.polynomial), each):
                self._emit(opcode, self.result(polynomial), _RELATIONS.index(relation), 0)

    def varies(self, polynomial: Polynomial) -> bool:
        return any(x in self._words or any(map(self.varies, x.operands)) for x in polynomial.atoms)

    def result(self, polynomial: Polynomial) -> int:
        if polynomial not in self._results:
            terms = (self._term(*term) for term in sorted(polynomial.terms.items(), reverse=True))
            add = functools.partial(self._applied, _Opcode.ADD, operator.add)
            total = functools.reduce(add, terms) if polynomial.terms else self._constant(0)
            self._results[polynomial] = total
        return self._results[polynomial]

    def _term(self, monomial: Monomial, coefficient: int) -> int:
        factors = [*map(self._atom, monomial)]
        if coefficient != 1 or not monomial:
            factors.append(self._constant(coefficient))
        multiply = functools.partial(self._applied, _Opcode.MULTIPLY, operator.mul)
        return functools.reduce(multiply, factors)

    def _atom(self, atom: Atom) -> int:
        if atom in self._words:
            return self._emit(_Opcode.WORD, self._words[atom], 0, atom.value)
        if atom.operation is Operation.SIZE:
            return self._constant(atom.value)
        opcode, function = _Opcode[atom.operation.name], FUNCTIONS[atom.operation]
        return self._applied(opcode, function, *map(self.result, atom.operands))

    def _constant(self, value: int) -> int:
        return self._emit(_Opcode.CONSTANT, value, 0, value)

    def _applied(self, opcode: int, function: Callable[[int, int], int], a: int, b: int) -> int:
        return self._emit(opcode, a, b, function(self._values[a], self._values[b]))

    def _emit(self, opcode: int, left: int, right: int, value: int) -> int:
        if not -(2**63) < value < 2**63:
            raise OverflowError(value)
        number = self.instructions.setdefault((int(opcode), left, right), len(self._values))
        if number == len(self._values):
            self._values.append(value)
        return number
