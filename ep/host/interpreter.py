"""Runs a plan's kernels in Triton's interpreter, on host memory."""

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

from ...ops.planning.plan import Launch, Plan
from ...ops.planning.tensor import Tensor, TensorMap
from ..compile.binding import Constant, Parameter, Path, bind, pointer_to
from .stand_ins import stand_ins

launch_count = 0
_running = threading.Lock()
"""The interpreter keeps the current program id in a global."""


def run(plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    """Run `plan` on the tensors at these addresses."""
    global launch_count
    scratch = np.full(plan.scratch_bytes + 1, 0xFF, np.uint8)  # NaN, to expose unwritten reads.
    addresses = (inputs, outputs, [scratch.ctypes.data])
    with _running, np.errstate(all="ignore"):
        for launch in plan.launches:
            _interpret(launch, addresses)
            launch_count += 1


def _interpret(launch: Launch, addresses: Sequence[Sequence[int]]) -> None:
    def convert(path: Path, argument: Parameter | Constant) -> Any:
        if isinstance(argument, Constant):
            return argument.value
        if isinstance(argument.value, TensorMap):
            return _descriptor(argument.value, convert(path, pointer_to(argument.value.tensor)))
        value, dtype = argument.value, tl.str_to_ty(argument.type, None)
        if isinstance(value, Tensor):
            value = addresses[value.buffer.role][value.buffer.index] + int(value.byte_offset)
        data = np.array([value], interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)

    kernel = launch.kernel
    if not isinstance(kernel, interpreter.InterpretedFunction):
        raise RuntimeError("TRITON_INTERPRET must be set before Triton is first imported")
    executor = interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, launch.grid)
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


def _descriptor(given: TensorMap, base: tl.tensor) -> Any:
    shape, strides = ([int(n) for n in each] for each in (given.tensor.shape, given.tensor.strides))
    make = interpreter.interpreter_semantic.make_tensor_descriptor
    descriptor = make(base, shape, strides, [tl.constexpr(n) for n in given.block])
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
