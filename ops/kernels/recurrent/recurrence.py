"""Plan FusedRecurrence: pack the weights, and choose where they stay between steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ...planning.dynamic import Dynamic, sample
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import ceil_div, likely_less, next_power_of_2
from ...planning.tensor import Shape, Tensor, require_dtype
from ...spec.code import Code, Expr, assemble
from ...spec.formulas import FORMULAS
from ...spec.program import NO_STEPS, Program
from ...tile.addressing import Operand, launch, strided
from ...tile.programs import fused_epilogue, in_memory, loaded
from ...tile.tensor_core import Arithmetic, arithmetic_for
from . import GATES, MAX_HIDDEN_SIZE, RECURRENCE
from .fragments import PIECES, Block, Packed, pack_kernel
from .recurrence_kernel import Cell, Problem, Projections, recurrence_kernel

_FP16, _FP32 = np.dtype(np.float16), np.dtype(np.float32)
_PACKED_BLOCK = 1024
_UNIT_SCALE = 2.0**14
"""It takes a state within [-1, 1] to the top of fp16's range."""


@register_op(RECURRENCE.name)
def recurrence(
    plan: Plan,
    x: Tensor,
    r: Tensor,
    *operands: Tensor,
    kind: Literal["lstm", "gru"],
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    linear_before_reset: bool = False,
    results: Literal["y", "h", "c", "yh", "yc", "hc", "yhc"] = "y",
    bias: int | None = None,
    sequence_lens: int | None = None,
    initial_h: int | None = None,
    initial_c: int | None = None,
    fits_fp16: bool = False,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    """An LSTM or a GRU, whose input `x` has been multiplied by W and given its biases."""
    x, r = (in_memory(plan, loaded(prologues, plan.inputs, index)) for index in range(2))
    gates, directions = GATES[kind], 2 if direction == "bidirectional" else 1
    size = _hidden_size(x, r, gates, directions)
    steps, batch, _ = x.shape
    state = directions, batch, size

    def optional(name: str, index: int | None, shape: Shape, *dtypes: np.dtype) -> list[Tensor]:
        if index is None:
            return []
        if not 0 <= index < len(plan.inputs):
            raise ValueError(f"attribute {name!r} must name an input, not {index}")
        tensor = in_memory(plan, loaded(prologues, plan.inputs, index))
        require_dtype(name, tensor, dtypes or (_FP16, _FP32))
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        return [tensor]

    def states(tensors: list[Tensor]) -> tuple[Operand, ...]:
        return tuple(strided(tensor.broadcast_to(state), 2) for tensor in tensors)

    if (kind == "gru" and ("c" in results or initial_c)) or (kind == "lstm" and bias is not None):
        raise ValueError("only an LSTM has a cell state, and only a GRU takes a bias")
    biases = optional("bias", bias, (directions, 1, size))
    lengths = optional("sequence_lens", sequence_lens, (batch,), np.dtype(np.int32))
    first_h = optional("initial_h", initial_h, state)
    first_c = optional("initial_c", initial_c, state)

    slots = steps * ("y" in results) + len(results.removeprefix("y"))
    plan.flops += 2 * sample(steps * batch) * directions * gates * size * size
    with fused_epilogue(plan, (slots, *state), epilogue, r.dtype) as result:
        # fp16 has the digits of TF32 in half the bytes, and bytes are what a step waits for.
        dtype = _FP16 if fits_fp16 and plan.device.tf32 else r.dtype
        arithmetic = _arithmetic(plan, replace(r, dtype=dtype))
        weights = _packed(plan, r, gates, dtype, arithmetic.tf32)
        block = plan.choose(_block_candidates(plan, weights, batch, arithmetic))
        problem = Problem(
            Projections(x, *x.strides),
            weights,
            states(biases),
            tuple(strided(tensor, 1) for tensor in lengths),
            states(first_h),
            states(first_c),
            steps=Dynamic(steps),
            batch=batch,
            directions=directions,
            first_reversed=int(direction != "reverse"),
            gives_y="y" in results,
            gives_h="h" in results,
            gives_c="c" in results,
        )
        scale = _UNIT_SCALE if fits_fp16 and dtype == _FP16 else 1.0
        early_gates = 2 if kind == "gru" and not linear_before_reset else gates
        launch(
            plan,
            recurrence_kernel,
            directions * ceil_div(batch, block.rows),
            problem,
            Cell(gates, early_gates, _code("Sigmoid"), _code("Tanh"), arithmetic, scale),
            result.epilogue_args(1),
            block,
            num_warps=block.warps,
            num_stages=1,
            maxnreg=min(2048 // block.warps, 255),
        )


def _hidden_size(x: Tensor, r: Tensor, gates: int, directions: int) -> int:
    require_dtype("x", x, (_FP16, _FP32))
    require_dtype("r", r, (_FP16, _FP32))
    size = int(r.shape[2]) if r.ndim == 3 else 0
    width = gates * size
    if r.shape != (directions, width, size) or x.shape[2:] != (directions * width,):
        raise ValueError(
            f"x and r of shapes {list(x.shape)} and {list(r.shape)} do not suit "
            f"{gates} gates in {directions} direction(s)"
        )
    if not 0 < size <= MAX_HIDDEN_SIZE:
        raise ValueError(f"the hidden size must be from 1 to {MAX_HIDDEN_SIZE}, not {size}")
    return size


def _code(op: str) -> Code:
    given = Expr("given")
    return assemble([given], [FORMULAS[op](given)])


def _arithmetic(plan: Plan, weights: Tensor) -> Arithmetic:
    """Only tensor cores take the weights from registers, so full precision is 3xTF32."""
    usual = arithmetic_for(plan, weights, weights)
    is_split = usual.in_fp32 and bool(plan.device.capability)
    return usual._replace(rounds=(False, usual.tf32), tf32x3=is_split)


def _packed(plan: Plan, r: Tensor, gates: int, dtype: np.dtype, to_tf32: bool) -> Packed:
    size = int(r.shape[2])
    padded = max(next_power_of_2(size), 16 * PIECES)
    memory = plan.scratch((r.shape[0], gates, padded, padded), dtype)
    packed, programs = (
        Packed(memory, size, padded, 4 // dtype.itemsize),
        memory.size // _PACKED_BLOCK,
    )
    launch(plan, pack_kernel, programs, r, r.strides, packed, gates, to_tf32, _PACKED_BLOCK)
    return packed


def _block_candidates(
    plan: Plan, weights: Packed, batch: int, arithmetic: Arithmetic
) -> list[Block]:
    """As many weights in registers as leave a warp room to work."""
    directions, gates, *_ = weights.pointer.shape
    pieces, depth = gates * PIECES, weights.padded // PIECES

    def block(rows: int, warps: int, registers: int, cache_share: float = 0.75) -> Block:
        """Loads on their way need room in the L1 cache too."""
        piece_registers = weights.padded * depth // weights.pair // (32 * warps)
        held = min(registers // piece_registers // (4 if arithmetic.tf32x3 else 1), pieces)
        piece_bytes = weights.size * depth * weights.pointer.dtype.itemsize
        cached = int(cache_share * plan.device.shared_memory) // piece_bytes
        return Block(rows, warps, held, min(cached, pieces - held))

    # Programs that stream their weights share the L2 cache, which feeds about half of them.
    warps = min(weights.padded // 16, 16)
    room = plan.device.multiprocessors // (2 if warps == 16 else 1)
    rows, other = (8, 4) if likely_less(4 * room, batch * directions) else (4, 8)
    if warps < 16:
        blocks = [block(rows, warps, 160), block(other, warps, 160), block(rows, warps, 96)]
    elif weights.padded == 256:
        spare = {4: 128, 8: 96}
        blocks = [block(rows, 8, spare[rows], share) for share in (0.75, 0.9, 0.6)]
        blocks += [block(rows, 16, 32), block(other, 8, spare[other])]
    else:
        blocks = [block(rows, 16, 0), block(other, 16, 0)]
    return list(dict.fromkeys(blocks))
