"""The kernel that runs a program with no anchor. Any op may launch it, to copy or to finish."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..planning.plan import Plan
from ..planning.sizes import VECTOR_BYTES, ceil_div, next_power_of_2, noting_alignment, round_up
from ..planning.tensor import FLOATS, Tensor, require_dtype
from .addressing import Axis, Mode, await_inputs, launch, program_index
from .epilogue import NO_CODE, Code, EpilogueArgs, Result, load_operands, store_result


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


def computed(
    plan: Plan, prologue: Code, sources: Sequence[Tensor], order: Sequence[int], dtype: np.dtype
) -> Tensor:
    """Run a prologue as a launch of its own, into scratch memory with its axes in `order`."""
    stored = plan.scratch(sources[0].view(*order).shape, dtype)
    tensor = stored.view(*map(order.index, range(stored.ndim)))
    launch_elementwise(plan, bind(tensor, prologue, sources))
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


def bind(output: Tensor, code: Code, operands: Sequence[Tensor]) -> Result:
    if code.instructions:
        require_dtype("the output of an elementwise program", output, (*FLOATS, np.dtype(bool)))
    return Result(output, code, tuple(tensor.broadcast_to(output.shape) for tensor in operands))
