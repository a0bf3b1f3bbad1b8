"""Checks attributes against the keyword-only parameters of the function that takes them."""

from __future__ import annotations

import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ..spec.program import Program
from .dynamic import Dynamic

_KIND_NAMES = {int: "an integer", float: "a number", str: "a string", bool: "0 or 1"}
signature_of = functools.lru_cache(1024)(inspect.signature)


@functools.lru_cache(1024)
def attributes_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Only these annotations are evaluated: the others may name what is never imported."""
    given = {n: p for n, p in signature_of(function).parameters.items() if p.kind is p.KEYWORD_ONLY}
    annotated = types.SimpleNamespace(__annotations__={n: p.annotation for n, p in given.items()})
    kinds = typing.get_type_hints(annotated, inspect.unwrap(function).__globals__)
    return {name: parameter.replace(annotation=kinds[name]) for name, parameter in given.items()}


def checked_attributes(
    op: str, function: Callable[..., Any], inputs: int, given: Mapping[str, Any]
) -> dict[str, Any]:
    """For a function that takes an op's inputs by position."""
    try:
        signature_of(function).bind(*range(inputs), **given)
    except TypeError as error:
        raise ValueError(f"{op} has the wrong inputs or attributes: {error}") from None
    return converted(function, given)


def converted(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes, in the types that the function declares."""
    declared = attributes_of(function)
    return {name: _convert(name, value, declared[name].annotation) for name, value in given.items()}


def _convert(name: str, value: Any, kind: Any) -> Any:
    origin, options = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union) and options[1:] == (type(None),):
        return None if value is None else _convert(name, value, options[0])
    if kind == int | float:  # An integer stays exact.
        return value if isinstance(value, int) else _convert(name, value, float)
    if origin is Program:
        return value if isinstance(value, Program) else Program.from_json(value)
    if origin is Literal:
        fits, wanted = value in options, "one of " + ", ".join(map(repr, options))
    elif origin in (list, tuple, Sequence):
        fits, wanted = isinstance(value, list | tuple), "a list"
        if fits:
            items = (_convert(name, item, options[0] if options else Any) for item in value)
            return list(items) if origin is list else tuple(items)
    elif origin in _KIND_NAMES:
        accepted = {float: numbers.Real, str: str}.get(origin, numbers.Integral)
        fits, wanted = isinstance(value, accepted), _KIND_NAMES[origin]
        if fits:
            return value if isinstance(value, Dynamic) and origin is int else origin(value)
    else:
        return value
    if not fits:
        raise ValueError(f"attribute {name!r} must be {wanted}, not {value!r}")
    return value
