"""Layer normalisation, with an elementwise program on either side: a residual, then the affine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import Dynamic, ceil_div, next_power_of_2, noting_alignment
from ...planning.tensor import Tensor
from ...spec.code import Code
from ...spec.node_format import MAX_NORMALISED
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import Mode, Operand, await_inputs, launch, operand, program_index
from ...tile.epilogue import EpilogueArgs, finish, load_operands
from ...tile.primitives import evaluate
from ...tile.programs import fused_epilogue, prologue_of
from . import LAYER_NORM


class _Extent(NamedTuple):
    rows: int
    cols: int
    epsilon: float
    centred: bool


class Block(NamedTuple):
    rows: int
    cols: int
    warps: int


@triton.jit
def _layer_norm(
    prologue: "Code",
    inputs: "tuple[Operand, ...]",
    epilogue: EpilogueArgs,
    extent: _Extent,
    block: Block,
    mode: Mode,
) -> None:
    rows = program_index(mode) * block.rows + tl.arange(0, block.rows)[:, None]
    # Full-size columns load the scale and bias in the tile's own layout, with no conversion.
    cols = tl.arange(0, block.cols)[None, :] + tl.zeros_like(rows)
    row_mask, col_mask = rows < extent.rows, cols < extent.cols
    await_inputs(mode)
    values = evaluate(prologue, load_operands(inputs, rows, cols, row_mask, col_mask))
    values = tl.where(col_mask, values, 0.0)
    if extent.centred:
        values = tl.where(col_mask, values - tl.sum(values, 1, keep_dims=True) / extent.cols, 0.0)
    variance = tl.sum(values * values, 1, keep_dims=True) / extent.cols
    finish(epilogue, values * tl.rsqrt(variance + extent.epsilon), rows, cols, row_mask, col_mask)


@register_op(LAYER_NORM.name)
def layer_norm(
    plan: Plan,
    *inputs: Tensor,
    axis: int = -1,
    epsilon: float = 1e-5,
    centred: bool = True,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    """Normalise from `axis` on, as RMSNorm unless `centred`. The epilogue has scale and bias."""
    code, sources = prologue_of(prologues, inputs)
    shape = sources[0].shape
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"attribute 'axis' is {axis}, which does not fit rank {len(shape)}")
    axis %= len(shape)
    rows, cols = math.prod(shape[:axis]), math.prod(shape[axis:])
    if cols > MAX_NORMALISED:
        raise ValueError(f"at most {MAX_NORMALISED} elements can be normalised, not {cols}")
    with fused_epilogue(plan, shape, epilogue) as result:
        block = plan.choose(_block_candidates(plan, rows, next_power_of_2(cols)))
        launch(
            plan,
            _layer_norm,
            ceil_div(rows, block.rows) if cols else 0,
            code,
            tuple(operand(tensor, axis) for tensor in sources),
            result.epilogue_args(axis),
            _Extent(Dynamic(rows), noting_alignment(cols), epsilon, centred),
            block,
            num_warps=block.warps,
        )


def _block_candidates(plan: Plan, rows: int, cols: int) -> list[Block]:
    """Whole rows, in blocks that are small until there are enough of them to fill the GPU."""
    sizes = [(1024, 4), (2048, 4), (4096, 4), (512, 2), (1024, 1)]
    if rows * cols > 4 * plan.device.multiprocessors * 2048:
        sizes[:2] = sizes[1::-1]
    blocks = (Block(max(1, size // cols), cols, max(warps, cols // 1024)) for size, warps in sizes)
    return list(dict.fromkeys(blocks))
