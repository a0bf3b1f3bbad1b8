"""Integers that record how they follow from a node's open sizes, and what is asked of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .guards import Guard, Relation, current
from .polynomials import FUNCTIONS, ONE, Atom, Operation, Polynomial, applied


def _arithmetic(apply: Callable[[int, int], Any], plain: Callable[[Any, Any], Any]) -> Any:
    """A method and its reflection. Beside a float or an array, a size is a plain number."""

    def method(left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            return apply(left, right)
        return plain(*(int(x) if isinstance(x, Dynamic) else x for x in (left, right)))

    return method, lambda right, left: method(left, right)


def _equality(apply: Callable[[int, int], bool], plain: Callable[[Any, Any], Any]) -> Any:
    """What is no number decides for itself, so `size == None` asks nothing of the size."""

    def method(size: int, other: Any) -> Any:
        if isinstance(other, int):
            return apply(size, other)
        return plain(int(size), other) if hasattr(other, "__float__") else NotImplemented

    return method


def _ring(apply: Callable[[Any, Any], Any], multiple_of: Callable[[int, int], int]) -> Any:
    def result(left: int, right: int) -> int:
        if not (multiple := multiple_of(known_multiple(left), known_multiple(right))):
            return 0
        polynomial = apply(polynomial_of(left), polynomial_of(right))
        return Dynamic(apply(sample(left), sample(right)), multiple, polynomial)

    return _arithmetic(result, apply)


def derived(operation: Operation, left: int, right: int, multiple: int = 1) -> int:
    value = FUNCTIONS[operation](sample(left), sample(right))
    if not isinstance(left, Dynamic) and not isinstance(right, Dynamic):
        return value
    return Dynamic(value, multiple, applied(operation, polynomial_of(left), polynomial_of(right)))


def _quotient(left: int, right: int) -> int:
    return derived(Operation.QUOTIENT, left, right if right else 0)


def _remainder(left: int, right: int) -> int:
    multiple = math.gcd(known_multiple(left), known_multiple(right))
    return derived(Operation.REMAINDER, left, right if right else 0, multiple)


def _power(base: int, exponent: int) -> Any:
    is_product = isinstance(base, Dynamic) and 0 <= exponent <= 8
    return math.prod([base] * exponent) if is_product else int(base) ** int(exponent)


def comparison(left: int, right: int, test: Callable[[int, int], bool]) -> tuple[bool, Guard]:
    """For `operator.eq` or `operator.lt`: the outcome, and the guard under which it stays so."""
    holds, gap = test(sample(left), sample(right)), polynomial_of(left) - polynomial_of(right)
    if test is operator.eq:
        return holds, Guard(gap, Relation.ZERO if holds else Relation.NOT_ZERO)
    below = polynomial_of(right) - polynomial_of(left) - ONE if holds else gap
    return holds, Guard(below, Relation.NOT_NEGATIVE)


def _decided(test: Callable[[int, int], bool]) -> Callable[[int, int], bool]:
    def decide(left: int, right: int) -> bool:
        if (guards := current.get()) is None:
            return test(sample(left), sample(right))
        holds, guard = comparison(left, right, test)
        guards.require(guard)
        return holds

    return decide


_equal, _less = _decided(operator.eq), _decided(operator.lt)

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Dynamic(_Integer):
    """A size that may differ in the next run, such as the batch, or a number derived from one.

    Planners do ordinary arithmetic on it, and the library repeats that for each new shape. Kernels
    take it as a run-time argument, and have plain ints compiled in.

    It passes for an int, but is none: `range` and NumPy would read a real one unseen. As it is,
    whatever takes its value must ask for it, and the plan then serves only that value.
    """

    __slots__ = ("multiple", "polynomial", "sample")

    def __init__(self, value: int, multiple: int = 1, polynomial: Polynomial | None = None) -> None:
        """With no polynomial it is `value`, which a kernel then takes at run time."""
        self.sample: int = sample(value)
        """Its value in the run that is being planned. Reading this leaves no guard."""
        self.polynomial: Polynomial = polynomial or polynomial_of(value)
        self.multiple = multiple
        """Divides the value in every run. The compiler needs it to use wide loads."""

    @classmethod
    def open(cls, value: int) -> Dynamic:
        """A size of an input. It owes nothing to the plan that `value` may come from."""
        value = sample(value)
        return cls(value, 1, Polynomial.of(Atom(Operation.SIZE, (), value, min(value, 1))))

    __add__, __radd__ = _ring(operator.add, math.gcd)
    __sub__, __rsub__ = _ring(operator.sub, math.gcd)
    __mul__, __rmul__ = _ring(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(_remainder, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), divmod)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _arithmetic(_power, operator.pow)
    __and__, __rand__ = _arithmetic(lambda a, b: derived(Operation.AND, a, b), operator.and_)
    __or__, __ror__ = _arithmetic(lambda a, b: derived(Operation.OR, a, b), operator.or_)
    __xor__, __rxor__ = _arithmetic(lambda a, b: (a | b) - (a & b), operator.xor)
    __lshift__, __rlshift__ = _arithmetic(lambda a, b: a * (1 << int(b)), operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(lambda a, b: a // (1 << int(b)), operator.rshift)
    __lt__, __gt__ = _arithmetic(_less, operator.lt)
    __ge__, __le__ = _arithmetic(lambda a, b: not _less(a, b), operator.ge)
    __eq__ = _equality(_equal, operator.eq)
    __ne__ = _equality(lambda a, b: not _equal(a, b), operator.ne)

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __index__(self) -> int:
        _equal(self, self.sample)
        return self.sample

    __int__ = __index__

    def __neg__(self) -> int:
        return 0 - self

    def __invert__(self) -> int:
        return -1 - self

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __pos__(self) -> int:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: Any = None) -> int:
        return round(int(self), digits)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, form: str) -> str:
        return format(int(self), form)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Dynamic, (int(self), self.multiple)

    def __getattr__(self, name: str) -> Any:
        getattr(int, name)
        return getattr(int(self), name)

    __class__ = property(lambda self: int)


def sample(size: int) -> int:
    """Its value in this run, for what no launch depends on."""
    return size.sample if type(size) is Dynamic else size


def polynomial_of(size: int) -> Polynomial:
    return size.polynomial if type(size) is Dynamic else Polynomial({(): int(size)})


def known_multiple(size: int) -> int:
    return size.multiple if type(size) is Dynamic else abs(size)
