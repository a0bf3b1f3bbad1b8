"""Concatenation in one launch, from inputs of any layout."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import ceil_div, known_multiple, next_power_of_2, noting_alignment
from ...planning.tensor import FLOATS, Tensor, require_dtype
from ...spec.node_format import MAX_PARTS
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import (
    Mode,
    Operand,
    await_inputs,
    launch,
    load_tile,
    operand,
    program_index,
)
from ...tile.elementwise import block_candidates
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.programs import fused_epilogue
from . import CONCAT

_FEWEST_COLUMNS = 32


class _Part(NamedTuple):
    source: Operand
    start: int
    stop: int
    """Its columns in the result."""


@triton.jit
def _concat(
    parts: "tuple[_Part, ...]",
    epilogue: EpilogueArgs,
    extent: "tuple[int, int]",
    mode: Mode,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tile, col_tiles = program_index(mode), (extent[1] + COLS - 1) // COLS
    left = tile % col_tiles * COLS
    rows = tile // col_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    cols = left + tl.arange(0, COLS)[None, :]
    row_mask = rows < extent[0]
    first: "tl.tensor" = parts[0].source.pointer
    values = tl.zeros((ROWS, COLS), first.dtype.element_ty)
    await_inputs(mode)
    for i in tl.static_range(len(parts)):
        if (left < parts[i].stop) & (left + COLS > parts[i].start):
            inside = (cols >= parts[i].start) & (cols < parts[i].stop)
            loaded = load_tile(parts[i].source, rows, cols - parts[i].start, row_mask, inside)
            values = tl.where(inside, loaded, values)
    finish(epilogue, values, rows, cols, row_mask, cols < extent[1])


@register_op(CONCAT.name)
def concat(
    plan: Plan, *inputs: Tensor, axis: int, parts: int, epilogue: Program = NO_STEPS
) -> None:
    """Joins the first `parts` inputs. The others are operands of the epilogue."""
    if not 0 < parts <= min(len(inputs), MAX_PARTS):
        raise ValueError(f"attribute 'parts' is {parts}, not 1 to {min(len(inputs), MAX_PARTS)}")
    sources = _parts_to_join(inputs[:parts], axis)
    axis %= sources[0].ndim
    shape = list(sources[0].shape)
    shape[axis] = sum(x.shape[axis] for x in sources)
    with fused_epilogue(plan, tuple(shape), epilogue) as result:
        order = result.output.memory_order
        row_axes, result = order.index(axis), result.view(*order)
        sources = [x.view(*order) for x in sources]
        rows = math.prod(result.output.shape[:row_axes])
        widths = (noting_alignment(math.prod(x.shape[row_axes:])) for x in sources)
        edges = [0, *itertools.accumulate(widths)]
        block = plan.choose(block_candidates(result.output))
        # A tile that lies within one part waits for memory only once.
        within_parts = math.gcd(block.elements, *map(known_multiple, edges))
        block_cols = max(within_parts, _FEWEST_COLUMNS, block.elements // next_power_of_2(rows))
        block_cols = min(block_cols, next_power_of_2(edges[-1]))
        launch(
            plan,
            _concat,
            ceil_div(rows, block.elements // block_cols) * ceil_div(edges[-1], block_cols),
            tuple(
                _Part(operand(x, row_axes), *span)
                for x, span in zip(sources, itertools.pairwise(edges), strict=True)
            ),
            result.epilogue_args(row_axes),
            (rows, edges[-1]),
            ROWS=block.elements // block_cols,
            COLS=block_cols,
            num_warps=block.warps,
        )


def _parts_to_join(parts: tuple[Tensor, ...], axis: int) -> list[Tensor]:
    """As in ONNX Runtime, a part with no extent along the axis need not fit the others."""
    require_dtype("the first part", parts[0], FLOATS)
    for x in parts:
        require_dtype("a part", x, [parts[0].dtype])
        if x.ndim != parts[0].ndim or not -x.ndim <= axis < x.ndim:
            raise ValueError(f"attribute 'axis' is {axis}, which does not fit {list(x.shape)}")
    joined = [x for x in parts if x.shape[axis]] or [parts[0]]
    if len({x.narrow(axis % x.ndim, 0, 0).shape for x in joined}) > 1:
        shapes = [list(x.shape) for x in parts]
        raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
    return joined
