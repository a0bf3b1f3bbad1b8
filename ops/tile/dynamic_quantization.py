"""DynamicQuantizeLinear, which any op may launch on a result.

Each program finds the range by itself, from a few *witnesses*: floats that have the same extremes
as the whole tensor. They come from the kernel that wrote it, or else from a launch of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..maps.mapped import Source
from ..planning.dynamic import Dynamic, known_multiple
from ..planning.plan import Plan, tensors_in
from ..planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    is_unit,
    least,
    likely_less,
    most,
    noting_alignment,
    surely_equal,
    surely_less,
)
from ..planning.tensor import BYTES, FLOATS, Tensor, TensorMap, require_dtype
from ..spec.code import NO_CODE
from ..spec.quantization import ROUNDER
from .addressing import Mode, Operand, await_inputs, in_order, launch, widen
from .elementwise import computed
from .epilogue import EpilogueArgs
from .extremes import Tally, own_pair, ranks

_MOST_WITNESSES = 4096
"""Every program reads them all."""
_THREADS_RESIDENT = 1024

_ROUNDER = tl.constexpr(ROUNDER)


class _Block(NamedTuple):
    elements: int
    warps: int


_QUICK, _WIDE = _Block(1024, 4), _Block(4096, 8)
"""One spreads a small tensor over the GPU, and the other stores whole vectors."""


class _Flat(NamedTuple):
    pointer: Any
    size: int
    block: int


@triton.jit
def _blocks_in(x: _Flat) -> tl.tensor:
    return (x.size + x.block - 1) // x.block


@triton.jit
def _block_of(x: _Flat, index: tl.tensor, mode: Mode) -> tuple[tl.tensor, tl.tensor]:
    """Its offsets, and which of them exist. The one before the first is empty."""
    at = widen(index, mode) * x.block + tl.arange(0, x.block)
    return at, (at < x.size) & (index >= 0)


@triton.jit
def _load(x: _Flat, index: tl.tensor, mode: Mode) -> tl.tensor:
    at, exists = _block_of(x, index, mode)
    return tl.load(x.pointer + at, exists, other=0)


@triton.jit
def _measure(x: _Flat, pairs: tl.tensor, mode: Mode) -> None:
    highs, lows = tl.zeros((x.block,), tl.int32), tl.zeros((x.block,), tl.uint32)
    await_inputs(mode)
    for index in range(tl.program_id(0), _blocks_in(x), tl.num_programs(0)):
        upwards, downwards = ranks(_load(x, index, mode))
        highs, lows = tl.maximum(highs, upwards), tl.maximum(lows, downwards)
    high, low = own_pair(pairs)
    tl.store(high, tl.max(highs))
    tl.store(low, tl.max(lows))


@triton.jit
def _range_of(witnesses: _Flat, dtype: tl.constexpr, mode: Mode) -> tuple[tl.tensor, tl.tensor]:
    """It includes 0. A tally saw the values before they were rounded to their type."""
    top, bottom = ranks(tl.full((), 0, tl.float32))
    for index in range(_blocks_in(witnesses)):
        upwards, downwards = ranks(_load(witnesses, index, mode))
        top, bottom = tl.maximum(top, tl.max(upwards)), tl.maximum(bottom, tl.max(downwards))
    low = tl.where(bottom >> 31 != 0, bottom.to(tl.float32, bitcast=True), 0.0)
    high = top.to(tl.float32, bitcast=True)
    return low.to(dtype).to(tl.float32), high.to(dtype).to(tl.float32)


@triton.jit
def _nearest(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The integer, within these bounds, is in the low byte."""
    return (tl.minimum(tl.maximum(x, low), high) + _ROUNDER).to(tl.int32, bitcast=True)


@triton.jit
def _quantize(
    x: _Flat, witnesses: _Flat, q: tl.tensor, scales: tl.tensor, zeros: tl.tensor, mode: Mode
) -> None:
    blocks, first = _blocks_in(x), tl.program_id(0)
    await_inputs(mode)
    ahead = _load(x, in_order(first, blocks, mode), mode)
    low, high = _range_of(witnesses, x.pointer.dtype.element_ty, mode)
    scale = tl.where(high == low, 1.0, tl.div_rn(high - low, 255.0))
    zero = _nearest(tl.div_rn(-low, scale), 0.0, 255.0) & 255
    stored_zero = zero - 128 if q.dtype.element_ty == tl.int8 else zero
    tl.store(scales, scale, first == 0)
    tl.store(zeros, stored_zero.to(q.dtype.element_ty), first == 0)

    # A reciprocal and one correction give the correctly rounded quotient, unless they underflow.
    boost = tl.where(scale < 2.0**-64, 2.0**64, 1.0)
    divisor = scale * boost
    reciprocal = tl.div_rn(1.0, divisor)
    for turn in range(first, blocks, tl.num_programs(0)):
        values = ahead.to(tl.float32) * boost
        following = tl.minimum(turn + tl.num_programs(0), blocks)
        ahead = _load(x, in_order(following, blocks, mode), mode)
        estimate = values * reciprocal
        ratio = libdevice.fma(libdevice.fma(estimate, -divisor, values), reciprocal, estimate)
        steps = _nearest(ratio, (-zero).to(tl.float32), (255 - zero).to(tl.float32))
        at, exists = _block_of(x, in_order(turn, blocks, mode), mode)
        tl.store(q + at, (steps + stored_zero).to(q.dtype.element_ty), exists)


def dynamic_quantize(plan: Plan, x: Source) -> None:
    """Declare the next three outputs, and fill them. In int8, the integers are 128 below ONNX's."""
    q = plan.output(x.shape)
    scale, zero = plan.output((), np.float32), plan.output((), q.dtype)
    require_dtype("what is quantised", x, FLOATS)
    require_dtype("a quantised result", q, BYTES)
    since = 0
    if not (isinstance(x, Tensor) and _lie_alike(x, q)):
        since, x = len(plan.launches), computed(plan, NO_CODE, [x], q.memory_order, x.dtype)
    block, witnesses = _block_for(plan, x), x
    if not surely_less(x.size, block.elements + 1):
        witnesses = _tallied(plan, x, since) or x
    if not surely_less(witnesses.size, _MOST_WITNESSES + 1):
        witnesses = _measured(plan, witnesses)
    launch(
        plan,
        _quantize,
        _programs(plan, x, block),
        _flat(x, noting_alignment(x.size), block),
        _flat(witnesses, witnesses.size, block),
        *(q, scale, zero),
        backwards=True,
        num_warps=block.warps,
    )


def _lie_alike(x: Tensor, q: Tensor) -> bool:
    axes = zip(q.shape, x.strides, q.strides, strict=True)
    return all(is_unit(size) or surely_equal(ours, theirs) for size, ours, theirs in axes)


def _block_for(plan: Plan, x: Tensor) -> _Block:
    return _QUICK if likely_less(x.size, _WIDE.elements * plan.device.multiprocessors) else _WIDE


def _flat(x: Tensor, size: int, block: _Block) -> _Flat:
    """Tensors of all sizes share a kernel."""
    return _Flat(x, Dynamic(size, math.gcd(known_multiple(size), VECTOR_BYTES)), block.elements)


def _programs(plan: Plan, x: Tensor, block: _Block) -> int:
    """Even an empty tensor has a scale."""
    resident = _THREADS_RESIDENT // (32 * block.warps) * plan.device.multiprocessors
    return most(least(ceil_div(x.size, block.elements), resident), 1)


def _measured(plan: Plan, x: Tensor) -> Tensor:
    programs = _programs(plan, x, _WIDE)
    pairs = plan.scratch((programs, 2), np.float32)
    launch(plan, _measure, programs, _flat(x, x.size, _WIDE), pairs, num_warps=_WIDE.warps)
    return pairs


def _tallied(plan: Plan, x: Tensor, since: int) -> Tensor | None:
    """Have the epilogue that writes `x` note its extremes, if one launch from `since` on does."""

    def mentions(*arguments: Any) -> bool:
        return any(tensor.buffer == x.buffer for tensor in tensors_in(arguments))

    launches = enumerate(plan.launches[since:], since)
    writers = [(at, each) for at, each in launches if mentions(*each.arguments.values())]
    if len(writers) != 1:
        return None
    ((at, writer),) = writers
    given = tuple(writer.arguments.values())

    def strided_output(epilogue: EpilogueArgs) -> int | None:
        """An index map may leave out some elements of a tile."""
        found = [(i, y) for i, y in enumerate(epilogue.outputs) if mentions(y)]
        return found[0][0] if len(found) == 1 and isinstance(found[0][1], Operand) else None

    def hidden(each: EpilogueArgs | TensorMap) -> Any:
        return each if isinstance(each, EpilogueArgs) and strided_output(each) is None else ()

    if mentions(_replaced(given, (EpilogueArgs, TensorMap), hidden)):
        return None
    pairs = plan.scratch((writer.grid[0], 2), np.float32)

    def noting(each: EpilogueArgs | Mode) -> EpilogueArgs | Mode:
        if isinstance(each, Mode):
            return each._replace(clears=(pairs,))
        output = strided_output(each)
        return each if output is None else each._replace(tallies=(Tally(output, pairs),))

    changed = _replaced(given, (EpilogueArgs, Mode), noting)
    plan.launches[at] = replace(writer, arguments=dict(zip(writer.arguments, changed, strict=True)))
    return pairs


def _replaced(value: Any, kinds: tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Nested tuples, with a change to each item of these kinds."""
    if isinstance(value, kinds):
        return change(value)
    if not isinstance(value, tuple):
        return value
    return getattr(value, "_make", tuple)(_replaced(item, kinds, change) for item in value)
