"""Elementwise programs with no anchor, layout changes, and the epilogues of other ops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import VECTOR_BYTES, ceil_div, next_power_of_2, noting_alignment, round_up
from ...planning.tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import Axis, Mode, await_inputs, launch, program_index
from ...tile.epilogue import NO_CODE, Code, EpilogueArgs, Result, load_operands, store_result


class _Extent(NamedTuple):
    rows: int
    cols: int
    cols_read: int
    """Operands read as zero from here on."""


class Block(NamedTuple):
    elements: int
    warps: int


@triton.jit
def _elementwise(
    epilogue: EpilogueArgs, extent: _Extent, mode: Mode, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    tile = program_index(mode)
    col_tiles = (extent.cols + COLS - 1) // COLS
    rows = tile // col_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tile % col_tiles * COLS + tl.arange(0, COLS)[None, :]
    row_mask = rows < extent.rows
    await_inputs(mode)
    operands = load_operands(epilogue.operands, rows, cols, row_mask, cols < extent.cols_read)
    store_result(epilogue, operands, rows, cols, row_mask & (cols < extent.cols))


@register_op("FusedElementwise")
def elementwise(plan: Plan, *inputs: Tensor, epilogue: Program) -> None:
    operands = operands_of(epilogue, inputs)
    shape = broadcast_shapes(*(tensor.shape for tensor in operands))
    result = _bind(plan.output(shape), Code(epilogue.lower(anchored=False)), operands)
    launch_elementwise(plan, result, tuned=True)


@register_op("LayoutChange")
def layout_change(plan: Plan, x: Tensor) -> None:
    """A plain copy. The node's views make it a transposition."""
    launch_elementwise(plan, _bind(plan.output(x.shape, x.dtype), NO_CODE, [x]))


def operands_of(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    if any(index >= len(inputs) for index in program.inputs):
        raise ValueError(f"the program reads input {program.inputs[-1]}, of {len(inputs)} inputs")
    return [inputs[index] for index in program.inputs]


def prologue_of(prologue: Program, inputs: Sequence[Tensor]) -> tuple[Code, list[Tensor]]:
    """What an anchor reads: its first input, or else `prologue` of tensors broadcast alike."""
    if not prologue:
        if not inputs:
            raise ValueError("the op needs an input")
        require_dtype("the input", inputs[0], FLOATS)
        return NO_CODE, [inputs[0]]
    sources = operands_of(prologue, inputs)
    if not sources:
        raise ValueError("attribute 'prologue' reads no input")
    shape = broadcast_shapes(*(tensor.shape for tensor in sources))
    return Code(prologue.lower(anchored=False)), [tensor.broadcast_to(shape) for tensor in sources]


@contextmanager
def fused_epilogue(
    plan: Plan, shape: Shape, epilogue: Program = NO_STEPS, dtype: np.dtype | None = None
) -> Iterator[Result]:
    """Declare an anchor's output and yield where its result, of `shape`, is to go.

    If an operand of the epilogue broadcasts the result to a larger shape, it cannot run in the
    anchor's kernel. The result then goes to scratch memory, and the epilogue follows as a launch.
    """
    operands = operands_of(epilogue, plan.inputs)
    output = plan.output(broadcast_shapes(shape, *(t.shape for t in operands)), dtype)
    code = Code(epilogue.lower(anchored=True))
    if output.shape == shape:
        yield _bind(output, code, operands)
    else:
        unfinished = plan.scratch(shape, np.float32)
        yield Result(unfinished)
        launch_elementwise(plan, _bind(output, code, [unfinished, *operands]))


def computed(
    plan: Plan, prologue: Code, sources: Sequence[Tensor], order: Sequence[int], dtype: np.dtype
) -> Tensor:
    """Run a prologue as a launch of its own, into scratch memory with its axes in `order`."""
    stored = plan.scratch(sources[0].view(*order).shape, dtype)
    tensor = stored.view(*map(order.index, range(stored.ndim)))
    launch_elementwise(plan, _bind(tensor, prologue, sources))
    return tensor


def repacked(plan: Plan, tensor: Tensor, order: Sequence[int], dtype: np.dtype) -> Tensor:
    """A copy with its axes stored in `order`. Floats get zeros up to a whole innermost vector."""
    source = tensor.view(*order)
    width = source.shape[-1]
    if dtype in FLOATS:
        width = round_up(width, min(VECTOR_BYTES // dtype.itemsize, max(4, next_power_of_2(width))))
    packed = plan.scratch((*source.shape[:-1], width), dtype)
    result = Result(packed, NO_CODE, (source,))
    if width == source.shape[-1]:
        launch_elementwise(plan, result)
    else:
        # The columns are spelt out, since a source with none would be broadcast over the padding.
        epilogue = result.epilogue_args(source.ndim - 1)
        columns = epilogue.operands[0]._replace(cols=(Axis(0, source.strides[-1]),))
        extent = _Extent(noting_alignment(math.prod(source.shape[:-1])), width, source.shape[-1])
        _launch(plan, epilogue._replace(operands=(columns,)), extent, block_candidates(packed)[0])
    return packed.view(*(order.index(axis) for axis in range(tensor.ndim)))


def block_candidates(output: Tensor) -> list[Block]:
    """Blocks for a flat kernel. One vector for each thread is enough to saturate memory."""
    vector = VECTOR_BYTES // output.dtype.itemsize
    blocks = [Block(128 * vector, 4), Block(256 * vector, 4), Block(512 * vector, 8)]
    return [*blocks, Block(256 * vector, 8), Block(64 * vector, 2), Block(256, 4)]


def launch_elementwise(plan: Plan, result: Result, *, tuned: bool = False) -> None:
    """Walk the output in memory order, in square tiles if a large operand runs another way."""
    blocks = block_candidates(result.output)
    block = plan.choose(blocks) if tuned else blocks[0]
    order = result.output.memory_order
    innermost = (t.memory_order[-1] for t in result.operands if t.size > 1 and t.span >= t.size)
    row_axes = next((order.index(axis) + 1 for axis in innermost if axis != order[-1]), 0)
    result = result.view(*order)
    rows = noting_alignment(math.prod(result.output.shape[:row_axes]))
    cols = noting_alignment(math.prod(result.output.shape[row_axes:]))
    _launch(plan, result.epilogue_args(row_axes), _Extent(rows, cols, cols), block)


def _launch(plan: Plan, epilogue: EpilogueArgs, extent: _Extent, block: Block) -> None:
    block_rows, block_cols = 1, block.elements
    if extent.rows > 1:
        block_cols = min(64, next_power_of_2(extent.cols))
        block_rows = 2 * block.elements // block_cols
    launch(
        plan,
        _elementwise,
        ceil_div(extent.rows, block_rows) * ceil_div(extent.cols, block_cols),
        epilogue,
        extent,
        ROWS=block_rows,
        COLS=block_cols,
        num_warps=block.warps,
    )


def _bind(output: Tensor, code: Code, operands: Sequence[Tensor]) -> Result:
    if code.instructions:
        require_dtype("the output of an elementwise program", output, (*FLOATS, np.dtype(bool)))
    return Result(output, code, tuple(tensor.broadcast_to(output.shape) for tensor in operands))
