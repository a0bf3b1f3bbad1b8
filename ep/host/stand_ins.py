"""Stand-ins for what programs use and Triton's interpreter lacks: libdevice, and scalar maps."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("cosh", "fmod", "rint", "sinh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan")},
    **{f"a{name}h": getattr(np, f"arc{name}h") for name in ("cos", "sin", "tan")},
    "fma": lambda a, b, c: a * b + c,
    "pow": np.float_power,
}


def _call(function: Callable[..., np.ndarray], *args: Any) -> tl.tensor:
    """In float64, so that the result is rounded once."""
    arrays = (x.handle.data if isinstance(x, tl.tensor) else np.float32(x) for x in args)
    result = function(*(array.astype(np.float64) for array in arrays)).astype(np.float32)
    shape = np.broadcast_shapes(*(x.type.get_block_shapes() for x in args if _is_block(x)))
    kind = tl.block_type(tl.float32, list(shape)) if shape else tl.float32
    return tl.tensor(interpreter.TensorHandle(result, tl.float32), kind)


def _is_block(x: Any) -> bool:
    return isinstance(x, tl.tensor) and x.type.is_block()


@contextlib.contextmanager
def stand_ins() -> Iterator[None]:
    """For one launch. They take float32, and a mapped function must have no branch."""
    functions = {name: partial(_call, each) for name, each in _FUNCTIONS.items()}
    stubs, scalar_map = {name: getattr(libdevice, name) for name in functions}, tl.map_elementwise
    vars(libdevice).update(functions)
    tl.map_elementwise = operator.call
    builder = interpreter.interpreter_builder
    builder.create_maxnumf = partial(builder.binary_op, op=np.fmax)  # Its own keeps a NaN.
    try:
        yield
    finally:
        vars(libdevice).update(stubs)
        tl.map_elementwise = scalar_map
        del builder.create_maxnumf
