"""Max and average pooling in any layout, and the average's gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import is_computed
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import (
    ceil_div,
    likely_less,
    noting_alignment,
    round_up,
    rounded,
    surely_same,
)
from ...planning.tensor import BYTES, FLOATS, Tensor, require_dtype
from ...planning.window import AutoPad, Window, slide
from ...spec.code import NO_CODE, Code
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import Axes, Mode, await_inputs, axes_of, launch, offsets, program_index
from ...tile.elementwise import block_candidates
from ...tile.epilogue import EpilogueArgs, Result, finish
from ...tile.primitives import evaluate, length_of, load_or
from ...tile.programs import fused_epilogue, in_memory, loaded, prologue_of
from ...tile.reduction import launch_reduce
from . import POOL

_MOST_UNROLLED = 1, 3, 8
"""Taps, along the last axes."""
_HEIGHTS = 8, 4


class _Block(NamedTuple):
    height: int
    elements: int
    """Along a row."""
    warps: int


class _Side(NamedTuple):
    """One spatial axis, as the kernels see it."""

    coordinate: Axes
    """Turns a flat output index into the position along this axis."""
    step: int
    """The source tensor's stride."""
    window: Window
    overhangs: bool
    counted_from: int
    counted_to: int
    """An average divides by the number of taps in this range."""
    visits: int
    """Source elements that one output may need along this axis."""
    unroll: int


class _Source(NamedTuple):
    pointer: Any
    """A `Tensor` to the planner, and a typed pointer to the kernel."""
    plane: Axes
    """Turns a flat output index into the offset of its batch and channel."""
    sides: tuple[_Side, ...]
    divisor: int
    """Replaces the count of taps, unless it is 0."""
    outputs: int
    prologue: Code
    """Of each element as it is loaded."""
    height: int
    """The outputs in a thread's column, which share the arithmetic of their addresses."""
    rows: int
    pitch: int
    """Of the output's planes, if the height is above 1."""


_Tiles = tuple[tl.tensor, ...]


class _Outputs(NamedTuple):
    index: tl.tensor
    exists: tl.tensor
    plane: tl.tensor
    """The address in the source of each one's batch and channel."""
    positions: _Tiles


@triton.jit
def _taps_counted(side: _Side, position: tl.tensor) -> tl.tensor:
    start = position * side.window.stride - side.window.pad
    spare: tl.constexpr = side.window.dilation - 1
    before = (tl.maximum(side.counted_from - start, 0) + spare) // side.window.dilation
    until = (tl.maximum(side.counted_to - start, 0) + spare) // side.window.dilation
    return tl.maximum(tl.minimum(until, side.window.taps) - before, 1)


@triton.jit
def _outputs(source: _Source, mode: Mode, BLOCK: tl.constexpr, DOWN: tl.constexpr) -> "_Outputs":
    """Those that lie so far down in this program's columns."""
    top = program_index(mode) * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = True
    if source.height > 1:
        band, bands = top // source.pitch, (source.rows + source.height - 1) // source.height
        row = band % bands * source.height
        top = (band // bands * source.rows + row) * source.pitch + top % source.pitch
        exists = row < source.rows - DOWN
    positions: "_Tiles" = ()
    for i in tl.static_range(len(source.sides)):
        position = offsets(top, source.sides[i].coordinate)
        positions = positions + (position + DOWN if i == len(source.sides) - 2 else position,)
    plane = source.pointer + offsets(top, source.plane)
    return _Outputs(top + DOWN * source.pitch, exists & (top < source.outputs), plane, positions)


@triton.jit
def _store(totals: "_Tiles", source: _Source, epilogue: EpilogueArgs, mode: Mode) -> None:
    row = tl.zeros((1, 1), tl.int32)
    for i in tl.static_range(len(totals)):
        at = _outputs(source, mode, totals[i].shape[1], i)
        finish(epilogue, totals[i], row, at.index, row == 0, at.exists)


@triton.jit
def _averaged(total: tl.tensor, source: _Source, positions: "_Tiles") -> tl.tensor:
    if source.divisor != 0:
        average = total * (1.0 / source.divisor)
    else:
        count = _taps_counted(source.sides[0], positions[0])
        for i in tl.static_range(1, len(positions)):
            count *= _taps_counted(source.sides[i], positions[i])
        average = total / count.to(tl.float32)
    return average


@triton.jit
def _read(side: _Side, position: tl.tensor, tap: tl.tensor, mask: tl.tensor) -> tuple[Any, Any]:
    at = position * side.window.stride - side.window.pad + tap * side.window.dilation
    if side.overhangs:
        mask = mask & (at >= 0) & (at < side.window.size)
    return at * side.step, mask


@triton.jit
def _pooled(
    total: tl.tensor,
    source: _Source,
    positions: "_Tiles",
    pointers: tl.tensor,
    mask: tl.tensor,
    AXIS: tl.constexpr,
    NEUTRAL: tl.constexpr,
    MAX: tl.constexpr,
) -> tl.tensor:
    """Take in the taps of this axis and of the later ones."""
    if len(positions) > AXIS:
        UNROLL: tl.constexpr = source.sides[AXIS].unroll
        for tap in tl.range(source.sides[AXIS].visits, loop_unroll_factor=UNROLL):
            at, inside = _read(source.sides[AXIS], positions[AXIS], tap, mask)
            total = _pooled(total, source, positions, pointers + at, inside, AXIS + 1, NEUTRAL, MAX)
    else:
        if length_of(source.prologue) > 0:
            value = tl.where(mask, evaluate(source.prologue, (tl.load(pointers, mask),)), NEUTRAL)
        else:
            value = load_or(pointers, mask, tl.full((1, 1), NEUTRAL, total.dtype)).to(total.dtype)
        if MAX:
            total = tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL)
        else:
            total += value
    return total


@triton.jit
def _pool(
    source: _Source,
    epilogue: EpilogueArgs,
    mode: Mode,
    BLOCK: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    STORED: tl.constexpr = source.pointer.dtype.element_ty
    is_whole: tl.constexpr = STORED.is_int() and length_of(source.prologue) == 0
    neutral: tl.constexpr = (
        STORED.get_int_min_value() if is_whole else float("-inf") if MAX else 0.0
    )
    await_inputs(mode)
    totals: "_Tiles" = ()
    for i in tl.static_range(source.height):
        at = _outputs(source, mode, BLOCK, i)
        total = tl.full((1, BLOCK), neutral, tl.int32 if is_whole else tl.float32)
        total = _pooled(total, source, at.positions, at.plane, at.exists, 0, neutral, MAX)
        totals = totals + (total if MAX else _averaged(total, source, at.positions),)
    _store(totals, source, epilogue, mode)


@triton.jit
def _reader(side: _Side, at: tl.tensor, back: tl.tensor, mask: tl.tensor) -> tuple[Any, Any]:
    """The window `back` steps before the last one that starts by `at`, and whether it reads it."""
    position = (at + side.window.pad) // side.window.stride - back
    distance = at + side.window.pad - position * side.window.stride
    is_tap = distance % side.window.dilation == 0
    is_tap = is_tap & (distance < side.window.taps * side.window.dilation)
    return position, mask & is_tap & (position >= 0) & (position < side.window.positions)


@triton.jit
def _gathered(
    total: tl.tensor,
    source: _Source,
    at: "_Tiles",
    readers: "_Tiles",
    pointers: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Add the shares of the windows that read `at`. `readers` has their first coordinates."""
    AXIS: tl.constexpr = len(readers)
    if len(at) > AXIS:
        UNROLL: tl.constexpr = source.sides[AXIS].unroll
        for back in tl.range(source.sides[AXIS].visits, loop_unroll_factor=UNROLL):
            reader, reads = _reader(source.sides[AXIS], at[AXIS], back, mask)
            moved = pointers + reader * source.sides[AXIS].step
            total = _gathered(total, source, at, readers + (reader,), moved, reads)
    else:
        total += _averaged(tl.load(pointers, mask, other=0).to(tl.float32), source, readers)
    return total


@triton.jit
def _average_pool_grad(
    source: _Source,
    epilogue: EpilogueArgs,
    mode: Mode,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(mode)
    totals: "_Tiles" = ()
    for i in tl.static_range(source.height):
        at, zeros = _outputs(source, mode, BLOCK, i), tl.zeros((1, BLOCK), tl.float32)
        totals = totals + (_gathered(zeros, source, at.positions, (), at.plane, at.exists),)
    _store(totals, source, epilogue, mode)


@register_op(POOL.name)
def pool(
    plan: Plan,
    x: Tensor,
    *operands: Tensor,
    kind: Literal["max", "average"],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    code, x = _input(plan, prologues)
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    divisor = _fixed_divisor(windows, divisor_override)
    if not code.instructions:
        require_dtype("the input", x, (*FLOATS, *BYTES) if kind == "max" else FLOATS)
    with fused_epilogue(plan, (*x.shape[:2], *(w.positions for w in windows)), epilogue) as result:
        if all(map(_is_global, windows)):
            reduction: Any = "max" if kind == "max" else "mean"
            launch_reduce(plan, reduction, [x], result, code, divisor=divisor, tuned=True)
        else:
            _launch(
                plan, _pool, x, result, windows, count_include_pad, divisor, code, MAX=kind == "max"
            )


def _input(plan: Plan, prologues: Sequence[Program]) -> tuple[Code, Tensor]:
    """Code, and one tensor. Each window loads it anew, so the kernel only converts bytes."""
    source = loaded(prologues, plan.inputs, 0)
    if is_computed(source):
        code, (x, *others) = prologue_of(prologues, plan.inputs)
        if isinstance(x, Tensor) and x.dtype.itemsize == 1 and not others:
            return code, x
    return NO_CODE, in_memory(plan, source, source.memory_order)


@register_op("AveragePoolGrad")
def average_pool_grad(
    plan: Plan,
    dy: Tensor,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> None:
    """Each input element gathers from the windows that read it, so nothing is added atomically."""
    windows = slide(x.shape[2:], kernel_shape, strides, dilations, pads, ceil_mode=ceil_mode)
    divisor = _fixed_divisor(windows, divisor_override)
    require_dtype("dy", dy, FLOATS)
    pooled = (*x.shape[:2], *(window.positions for window in windows))
    if dy.shape != pooled:
        raise ValueError(f"dy has shape {list(dy.shape)}, but pooling x gives {list(pooled)}")
    result = Result(plan.output(x.shape, dy.dtype))
    _launch(plan, _average_pool_grad, dy, result, windows, count_include_pad, divisor)


def _is_global(window: Window) -> bool:
    return surely_same((window.taps, window.positions), (window.size, 1)) and not window.overhangs


def _fixed_divisor(windows: Sequence[Window], divisor_override: int | None) -> int:
    """The divisor that all windows share, or 0 if each must count its own taps."""
    if divisor_override == 0:
        raise ValueError("attribute 'divisor_override' must not be zero")
    is_uniform = not any(window.overhangs for window in windows)
    return divisor_override or (math.prod(window.taps for window in windows) if is_uniform else 0)


def _launch(
    plan: Plan,
    kernel: Any,
    x: Tensor,
    result: Result,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor: int,
    prologue: Code = NO_CODE,
    **constants: Any,
) -> None:
    """Launch a kernel that walks the result in memory order, and gathers from `x`."""
    order = result.output.memory_order
    result = result.view(*order)

    def walk(*strides: int) -> Axes:
        return axes_of(result.output.shape, [strides[axis] for axis in order])

    def side(axis: int, w: Window) -> _Side:
        counted = (-w.pad, w.size + w.pad_end) if count_include_pad else (0, w.size)
        visits = w.taps if kernel is _pool else ceil_div(w.reach, w.stride)
        unroll = max(n for n in range(1, _MOST_UNROLLED[axis - x.ndim] + 1) if visits % n == 0)
        coordinate = walk(*(int(each == axis) for each in range(x.ndim)))
        return _Side(coordinate, x.strides[axis], w, w.overhangs, *counted, visits, unroll)

    sides = tuple(side(axis, window) for axis, window in enumerate(windows, 2))
    outputs = noting_alignment(result.output.size)
    # Where lanes run along a plane's rows, no vector of channels shares an element's address.
    is_planar = order[-2:] == (x.ndim - 2, x.ndim - 1) and len(windows) > 1
    rows, pitch = result.output.shape[-2:] if is_planar else (1, 1)
    heights = [n for n in _HEIGHTS if round_up(rounded(rows), n) <= 1.2 * rounded(rows)]
    columns = [_Block(n, 32 * 4 * each, 4) for n in heights for each in (1, 2)]
    block = plan.choose([*columns, *(_Block(1, *each) for each in block_candidates(result.output))])
    threads = outputs
    if block.height > 1:
        threads = math.prod(result.output.shape[:-2]) * ceil_div(rows, block.height) * pitch
    plane = walk(*x.strides[:2], *[0] * len(sides))
    launch(
        plan,
        kernel,
        ceil_div(threads, block.elements),
        _Source(x, plane, sides, divisor, outputs, prologue, block.height, rows, pitch),
        result.epilogue_args(0),
        backwards=likely_less(result.output.size, x.size),
        BLOCK=block.elements,
        num_warps=block.warps,
        **constants,
    )
