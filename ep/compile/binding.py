"""Splits a launch's arguments into what is compiled in and what is passed at run time."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout

from ...ops.planning.dynamic import Dynamic
from ...ops.planning.plan import Launch
from ...ops.planning.sizes import INT32_LIMIT
from ...ops.planning.tensor import TRITON_FLOAT8S, Tensor, TensorMap

Path = tuple[int, ...]

_TRITON_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    **dict.fromkeys(TRITON_FLOAT8S, "u8"),
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Parameter:
    """A run-time argument."""

    value: Tensor | TensorMap | int | float
    type: str
    """In Triton's notation, such as `*fp16` or `i32`."""
    divisor: int
    """What the compiler may assume divides the address or the number."""


@dataclass(slots=True)
class Constant:
    value: Any


def bind(launch: Launch, visit: Callable[[Path, Parameter | Constant], Any]) -> dict[str, Any]:
    """The launch's arguments by name, with each item of their nested tuples replaced by `visit`."""

    def walk(path: Path, value: Any, annotation: str) -> Any:
        if type(value) in (int, bool) and len(path) > 1:  # Most are, so they go first.
            return visit(path, Constant(value))
        if annotation == "constexpr":
            return visit(path, Constant(_static(value)))
        if isinstance(value, tuple):
            items = [walk((*path, index), item, "") for index, item in enumerate(value)]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if isinstance(value, TensorMap):
            return visit(path, _descriptor(value, is_gluon))
        return visit(path, _classify(value, annotation, nested=len(path) > 1))

    annotations = _annotations(launch.kernel.fn)
    is_gluon = isinstance(launch.kernel, triton.JITFunction) and launch.kernel.is_gluon()
    return {
        name: walk((index,), value, annotations[name])
        for index, (name, value) in enumerate(launch.arguments.items())
    }


def _static(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_static, value))
    return int(value) if isinstance(value, Dynamic) else value


def pointer_to(tensor: Tensor) -> Parameter:
    return Parameter(tensor, _pointer_type(tensor.dtype), tensor.alignment)


@functools.cache
def _pointer_type(dtype: np.dtype) -> str:
    if dtype.name not in _TRITON_TYPES:
        raise ValueError(f"kernels cannot take tensors of type {dtype}")
    return f"*{_TRITON_TYPES[dtype.name]}"


def _descriptor(value: TensorMap, is_gluon: bool) -> Parameter:
    """Gluon infers no layout for its blocks, so they get the one that Triton would choose."""
    element, block = pointer_to(value.tensor).type[1:], [int(n) for n in value.block]
    element = TRITON_FLOAT8S.get(value.tensor.dtype.name, element)
    layout = f",{NVMMASharedLayout.get_default_for(block, tl.dtype(element))}" if is_gluon else ""
    return Parameter(value, f"tensordesc<{element}{block}{layout}>", 1)


def _classify(value: Any, annotation: str, nested: bool) -> Parameter | Constant:
    if isinstance(value, Tensor):
        return pointer_to(value)
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float) or (nested and not isinstance(value, Dynamic)):
        return Constant(_static(value))
    if isinstance(value, float) or annotation.startswith("float"):
        return Parameter(float(value), "fp64" if annotation == "float64" else "fp32", 1)
    if isinstance(value, bool):
        return Parameter(int(value), "i1", 1)
    fitting = "i32" if -INT32_LIMIT < value < INT32_LIMIT else "i64"
    multiple = value.multiple if isinstance(value, Dynamic) else value
    return Parameter(value, _TRITON_TYPES.get(annotation, fitting), math.gcd(multiple, 16))


@functools.cache
def _annotations(function: Callable[..., Any]) -> dict[str, str]:
    """The last word of each parameter's annotation, which may be a string, a class or a dtype."""

    def last_word(annotation: Any) -> str:
        text = str(getattr(annotation, "__name__", annotation))
        return re.split(r"\W", text)[-1].replace("fp", "float")

    parameters = inspect.signature(function).parameters
    return {name: last_word(parameter.annotation) for name, parameter in parameters.items()}
