"""How the built-in kernels find elements, and start and finish.

A kernel works on a tile of rows and columns, each a flat index over some axes of the problem.
Every tensor turns those indices into offsets by its own `Axes`, which covers layouts,
broadcasts and transposes alike. Any other index map comes as the code of a `Lookup`.
Inside tuples, plain ints are compiled in and `Dynamic` ones
are run-time arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda

from ..maps.mapped import Lookup, Mapped, Source, lookup
from ..planning.plan import Plan, leaves
from ..planning.sizes import INT32_LIMIT, is_unit, surely_equal
from ..planning.tensor import Tensor, TensorMap
from ..spec.code import Code
from .extremes import clear_pair
from .primitives import run


class Axis(NamedTuple):
    size: int
    stride: int


Axes = tuple[Axis, ...]
"""Innermost first. Empty when every index maps to offset 0."""


class Operand(NamedTuple):
    pointer: Tensor
    rows: Axes
    cols: Axes


class Image(NamedTuple):
    """The strides of a batch of images, or of a weight with its filters for the batch."""

    pointer: Tensor
    outer: int
    channel: int
    down: int
    across: int


class Mode(NamedTuple):
    wide: bool
    """Offsets need 64 bits."""
    overlap: bool
    """The kernel may start while the one before it finishes (programmatic dependent launch)."""
    backwards: bool
    """Programs take their tiles from the last to the first."""
    clears: tuple[Tensor, ...] = ()
    """The pairs of the epilogue's tallies, of which each program starts by clearing its own."""


def axes_of(shape: Sequence[int], strides: Sequence[int]) -> Axes:
    """The fewest axes that address the same elements in the same order."""
    axes: list[Axis] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if is_unit(size):
            continue
        if axes and surely_equal(stride, axes[-1].size * axes[-1].stride):
            axes[-1] = Axis(axes[-1].size * size, axes[-1].stride)
        else:
            axes.append(Axis(size, stride))
    if 0 in shape or not any(axis.stride for axis in axes):
        return ()
    # The outermost size is never read. Leaving it out lets more shapes share a kernel.
    return (*axes[:-1], Axis(0, axes[-1].stride))


def operand(tensor: Source, row_axes: int, *, to_store: bool = False) -> Operand | Lookup:
    """Address `tensor` with its first `row_axes` axes as the rows and the others as columns."""
    if isinstance(tensor, Mapped):
        return lookup(tensor, row_axes, to_store=to_store)
    return strided(tensor, row_axes)


def strided(tensor: Tensor, row_axes: int) -> Operand:
    rows = axes_of(tensor.shape[:row_axes], tensor.strides[:row_axes])
    return Operand(tensor, rows, axes_of(tensor.shape[row_axes:], tensor.strides[row_axes:]))


def image_of(tensor: Tensor) -> Image:
    """Or a volume's first plane."""
    return Image(tensor, *tensor.strides[:2], *tensor.strides[-2:])


def launch(
    plan: Plan, kernel: Any, programs: int, *args: Any, backwards: bool = False, **kwargs: Any
) -> None:
    """Launch a kernel that takes a `mode`, and calls `await_inputs` once before it touches memory.

    A kernel that shrinks its input goes `backwards`. It then starts on what the kernel before
    wrote last, which is still in the L2 cache, and ends where the next one starts.
    """
    wide = any(map(_needs_64_bits, leaves((*args, *kwargs.values()))))
    mode = Mode(wide, plan.device.capability >= 90, backwards)
    plan.launch(kernel, programs, *args, mode=mode, launch_pdl=mode.overlap, **kwargs)


def _needs_64_bits(argument: Any) -> bool:
    argument = argument.tensor if isinstance(argument, TensorMap) else argument
    if isinstance(argument, Tensor):
        return argument.span > INT32_LIMIT or argument.size > INT32_LIMIT
    return isinstance(argument, Code) and argument.wide


@triton.jit
def widen(index: tl.tensor, mode: Mode) -> tl.tensor:
    if mode.wide:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def in_order(turn: tl.tensor, tiles: tl.tensor, mode: Mode) -> tl.tensor:
    return tiles - 1 - turn if mode.backwards else turn


@triton.jit
def program_index(mode: Mode) -> tl.tensor:
    return widen(in_order(tl.program_id(0), tl.num_programs(0), mode), mode)


@triton.jit
def await_inputs(mode: Mode) -> None:
    if mode.overlap:
        cuda.gdc_wait()
    for i in tl.static_range(len(mode.clears)):
        clear_pair(mode.clears[i])


_NEED = tl.constexpr("""{
    .reg .b32 all;
    .reg .pred rare;
    lop3.b32 all, $4, $5, $6, 0x96;
    xor.b32 all, all, $7;
    setp.eq.b32 rare, all, 0x7FC1FFC3;
    @rare pmevent 0;
}""")


@triton.jit
def compute_now(tile: tl.tensor) -> None:
    """Or ptxas would put `await_inputs` first. It cannot pass an event that the tile decides."""
    PACK: tl.constexpr = 128 // tile.dtype.primitive_bitwidth
    tl.inline_asm_elementwise(_NEED, "=r,=r,=r,=r,r,r,r,r", [tile], tile.dtype, False, PACK)


@triton.jit
def release_successor(mode: Mode) -> None:
    """Let the next kernel start. Done any sooner, its programs crowd onto a few multiprocessors."""
    if mode.overlap:
        cuda.gdc_launch_dependents()


@triton.jit
def offsets(index: tl.tensor, axes: "Axes") -> tl.tensor:
    total = tl.zeros_like(index)
    for i in tl.static_range(len(axes)):
        if i == len(axes) - 1:
            total += index * axes[i].stride
        else:
            total += index % axes[i].size * axes[i].stride
            index = index // axes[i].size
    return total


@triton.jit
def tile_at(
    index: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles run across bands of rows, so programs that run together share operands in L2."""
    first, inside = index // (BAND * col_tiles) * BAND, index % (BAND * col_tiles)
    height = tl.minimum(row_tiles - first, BAND) if BAND > 1 else 1
    return first + inside % height, inside // height


@triton.jit
def within(first: tl.tensor, shift: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether `first + shift` is in range.

    It avoids that sum. ptxas 12.8 fuses it with a division that gave `shift`, and can then take
    the results for different values of `first` to be the same.
    """
    return (shift >= -first) & (shift < size - first)


@triton.constexpr_function
def is_lookup(fields: int) -> bool:
    """A compiled tuple has lost its class, and `hasattr` raises for it in Triton 3.6."""
    return fields == 2


@triton.jit
def load_tile(
    source: "Any",
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tl.tensor:
    """Load an `operand` at [R, 1] rows and [1, C] columns. A broadcast side keeps size 1."""
    if is_lookup(len(source)):
        values = look_up(source, (rows, cols, row_mask, col_mask))
        tile = values[len(values) - 1]
    else:
        pointers = source.pointer + tl.zeros((1, 1), tl.int32)
        mask = tl.full((1, 1), True, tl.int1)
        if len(source.rows) > 0:
            pointers, mask = pointers + offsets(rows, source.rows), mask & row_mask
        if len(source.cols) > 0:
            pointers, mask = pointers + offsets(cols, source.cols), mask & col_mask
        tile = tl.load(pointers, mask, other=0)
    return tile


@triton.jit
def store_tile(
    target: "Any", tile: tl.tensor, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor
) -> None:
    if is_lookup(len(target)):
        values = look_up(target, (rows, cols, mask, mask))
        pointers = values[len(values) - 2] + tl.zeros_like(rows + cols)
        mask &= values[len(values) - 1]
    else:
        pointers = target.pointer + offsets(rows, target.rows) + offsets(cols, target.cols)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask)


@triton.jit
def look_up(source: Lookup, given: "tuple[tl.tensor, ...]") -> "tuple[tl.tensor, ...]":
    """Every value of its code, which is given these before its own arguments."""
    for i in tl.static_range(len(source.arguments)):
        given = given + (source.arguments[i],)
    return run(source.code, given)
