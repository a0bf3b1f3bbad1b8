"""Runs the library's launches in Triton's interpreter, on host memory."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ...ops.planning.plan import Launch
from ...ops.planning.tensor import TensorMap
from ..compile import cache
from ..compile.binding import Constant, Parameter, Path, bind, pointer_to
from .stand_ins import stand_ins

launch_count = 0
_launches: dict[str, Launch] = {}
_running = threading.Lock()
"""The interpreter keeps the current program id in a global."""


def name_of(launch: Launch) -> str:
    """Launches of one name differ only in their grids and their run-time arguments."""

    def form_of(path: Path, argument: Parameter | Constant) -> object:
        if isinstance(argument, Constant):
            is_function = isinstance(argument.value, interpreter.InterpretedFunction)
            return id(argument.value) if is_function else argument.value
        boxed = argument.value if isinstance(argument.value, TensorMap) else None
        return argument.type, boxed and boxed.box

    name = cache.key_of(id(launch.kernel), bind(launch, form_of))
    _launches.setdefault(name, launch)
    return name


def run(name: str, words: Sequence[int]) -> None:
    """`words` are the grid, and then the bits of each run-time argument."""
    global launch_count
    with _running, np.errstate(all="ignore"):
        _interpret(_launches[name], tuple(words[:3]), iter(words[3:]))
        launch_count += 1


def _interpret(launch: Launch, grid: tuple[int, ...], words: Iterator[int]) -> None:
    def convert(path: Path, argument: Parameter | Constant) -> Any:
        if isinstance(argument, Constant):
            return argument.value
        if isinstance(argument.value, TensorMap):
            base = convert(path, pointer_to(argument.value.tensor))
            return _descriptor(argument.value, base, words)
        dtype = tl.str_to_ty(argument.type, None)
        data = np.array([next(words)], np.int64).view(interpreter._get_np_dtype(dtype))[:1]
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    kernel = launch.kernel
    if not isinstance(kernel, interpreter.InterpretedFunction):
        raise RuntimeError("TRITON_INTERPRET must be set before Triton is first imported")
    executor = interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, grid)
    executor.constexprs = kernel.arg_names  # Leave the arguments as `convert` made them.
    try:
        with _without_wasted_work(), stand_ins():
            executor(**bind(launch, convert))
    except interpreter.InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RuntimeError(f"kernel {kernel.__name__} fails: {cause!r}") from error


@contextlib.contextmanager
def _without_wasted_work() -> Iterator[None]:
    """For one launch. Most of the interpreter's time would go into two things that do nothing.

    It patches Triton's language anew at each call of a device function, and computes checks for
    overflow that it never asserts.
    """
    scopes: dict[frozenset[Any], Any] = {}
    builder = interpreter.interpreter_builder
    patch, options = interpreter._patch_lang, builder.options

    def patch_once(fn: Any) -> Any:
        languages = frozenset(x for x in fn.__globals__.values() if x is tl or x is tl.core)
        if languages not in scopes:
            scopes[languages] = patch(fn)
        return scopes[languages]

    interpreter._patch_lang = patch_once
    builder.options = dataclasses.replace(options, sanitize_overflow=False)
    try:
        yield
    finally:
        interpreter._patch_lang, builder.options = patch, options


def _descriptor(given: TensorMap, base: tl.tensor, words: Iterator[int]) -> Any:
    shape, strides = ([next(words) for _ in given.block] for _ in range(2))
    make = interpreter.interpreter_semantic.make_tensor_descriptor
    descriptor = make(base, shape, strides, [tl.constexpr(int(n)) for n in given.block])
    if not given.box:
        return descriptor
    # Triton knows no boxes, so address all that one spans and keep the rows that it steps on.
    spanned = copy.copy(descriptor.handle)
    spanned.block_shape = [*(side * step for side, step in given.box), given.block[-1]]
    kept = tuple(slice(None, None, step) for _, step in given.box)

    def address(offsets: Any) -> tuple[Any, np.ndarray]:
        pointers, mask = spanned.materialize_pointers(offsets)
        rows, exist = (each[kept].reshape(given.block).copy() for each in (pointers.data, mask))
        return interpreter.TensorHandle(rows, pointers.dtype), exist

    descriptor.handle.materialize_pointers = address
    return descriptor


def _index_one_element_arrays(tensor: type, scope: Any) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


# Triton 3.6 cannot loop to a run-time bound with NumPy 2.4, whose int() refuses 1-D arrays.
_patch_tensor = interpreter._patch_lang_tensor
interpreter._patch_lang_tensor = _index_one_element_arrays
