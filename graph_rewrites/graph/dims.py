"""Tensor sizes that are only known at run time, as names that can be compared.

A dim is an int or a canonical string, such as "12*batch*sequence". Equal dims are equal in every
run; different ones may or may not be. A string never stands for a negative number.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import zip_longest

import onnx_ir as ir

Dim = int | str
Dims = tuple[Dim, ...]

_MAX_LENGTH = 256


def symbol(*definition: object) -> str:
    """A name for a size that has no closed form. Equal definitions get equal names."""
    return "?" + hashlib.blake2b(repr(definition).encode(), digest_size=8).hexdigest()


def dims_of(value: ir.Value | None) -> Dims | None:
    """The dims of a tensor of known rank."""
    if value is None or (shape := value.shape) is None or type(value.type) is not ir.TensorType:
        return None
    dims = [
        dim if isinstance(dim, int) else dim.value or symbol(value.name, axis)
        for axis, dim in enumerate(shape)
    ]
    return tuple(dims)


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def static(dims: Iterable[Dim | None] | None) -> tuple[int, ...] | None:
    """The same dims, if all of them are known before the run."""
    if dims is None:
        return None
    listed = tuple(dims)
    known = tuple(dim for dim in listed if isinstance(dim, int))
    return known if len(known) == len(listed) else None


def long_axes(dims: Dims) -> list[int]:
    return [axis for axis in range(-len(dims), 0) if dims[axis] != 1]


def is_negative(size: Dim | None) -> bool:
    return isinstance(size, int) and size < 0


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = _times(result, dim)
    return result


@lru_cache(maxsize=1024, typed=True)
def _times(left: Dim, right: Dim) -> Dim:
    (number, symbols), (other_number, other_symbols) = _factors(left), _factors(right)
    return _from_factors(number * other_number, symbols + other_symbols)


def static_factor(dim: Dim) -> int:
    """A number of which the dim is a multiple in every run."""
    return _factors(dim)[0]


def quotient(dividend: Dim, divisor: Dim) -> Dim:
    """Floor division by a divisor that is not zero."""
    (top, top_symbols), (bottom, bottom_symbols) = _factors(dividend), _factors(divisor)
    if bottom_symbols <= top_symbols and (top % bottom == 0 or not top_symbols):
        return _from_factors(top // bottom, top_symbols - bottom_symbols)
    return symbol(dividend, "//", divisor)


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    result = quotient(dividend, divisor)
    return result if product((result, divisor)) == dividend else None


def cancel(left: Dim, right: Dim, is_positive: bool) -> tuple[str, Dim] | None:
    """Solve left = right for a symbol on the left. Only positive symbols can be cancelled."""
    (number, symbols), (other_number, other_symbols) = _factors(left), _factors(right)
    common = symbols & other_symbols
    unknowns = list((symbols - common).elements())
    if len(unknowns) != 1 or (common and not is_positive) or other_number % number:
        return None
    return unknowns[0], _from_factors(other_number // number, other_symbols - common)


def total(dims: Sequence[Dim]) -> Dim:
    terms = [dim for dim in dims if dim != 0]
    if (numbers := static(terms)) is not None:
        return sum(numbers)
    return terms[0] if len(terms) == 1 else symbol("+", *sorted(map(str, terms)))


def broadcast(*shapes: Dims) -> Dims:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(_broadcast_pair, column) for column in columns)[::-1]


def alternatives(dim: Dim) -> list[Dim]:
    """The dims that were broadcast together to give this one."""
    return [dim] if isinstance(dim, int) or "*" in dim else [*dim.split("|")]


def _broadcast_pair(left: Dim, right: Dim) -> Dim:
    if left == right or isinstance(left, int):
        return right if left == 1 else left
    if isinstance(right, int):
        return left if right == 1 else right
    if never_one := [dim for dim in (left, right) if _factors(dim)[0] > 1]:
        return min(never_one, key=lambda dim: ("?" in dim, dim))  # Others may know a named one.
    # "a|b" is whichever is not 1. As a set, it stays the same along a chain of residual adds.
    members = {symbol(dim) if "*" in dim else dim for dim in (left, right)}
    return _bounded("|".join(sorted({part for name in members for part in name.split("|")})))


def _factors(dim: Dim) -> tuple[int, Counter[str]]:
    if isinstance(dim, int):
        return dim, Counter()
    first, *rest = dim.split("*")
    return (int(first), Counter(rest)) if first.isdigit() else (1, Counter([first, *rest]))


def _from_factors(coefficient: int, symbols: Counter[str]) -> Dim:
    if not symbols or coefficient == 0:
        return coefficient
    number = [] if coefficient == 1 else [str(coefficient)]
    return _bounded("*".join(number + sorted(symbols.elements())))


def _bounded(name: str) -> str:
    return name if len(name) <= _MAX_LENGTH else symbol(name)
