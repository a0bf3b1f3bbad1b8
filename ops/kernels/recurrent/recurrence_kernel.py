"""All time steps of an LSTM or a GRU, for one direction and a few rows of the batch."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.tensor import Tensor
from ...spec.code import Code
from ...tile.addressing import (
    Mode,
    Operand,
    await_inputs,
    load_tile,
    program_index,
    release_successor,
    widen,
)
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.primitives import evaluate
from ...tile.tensor_core import Arithmetic, float_dot
from .fragments import Block, Packed, as_factors, as_matrices, as_state, load_piece, state_at


class Projections(NamedTuple):
    """What the inputs add to the gates, with its strides."""

    pointer: Tensor
    time: int
    row: int
    col: int


class Cell(NamedTuple):
    gates: int
    early_gates: int
    """Those that multiply the state itself. A GRU's last may multiply it after the reset."""
    sigmoid: Code
    tanh: Code
    arithmetic: Arithmetic
    scale: float
    """The state is multiplied by this before it is rounded, so that small values keep digits."""


class Problem(NamedTuple):
    projections: Projections
    weights: Packed
    bias: tuple[Operand, ...]
    lengths: tuple[Operand, ...]
    initial_h: tuple[Operand, ...]
    initial_c: tuple[Operand, ...]
    """Each of these four may be absent. Rows are directions and the batch, and columns units."""
    steps: int
    batch: int
    directions: int
    first_reversed: int
    """The directions from this one on run backwards."""
    gives_y: bool
    gives_h: bool
    gives_c: bool


@triton.jit
def _optional(
    given: "tuple[Operand, ...]", rows: tl.tensor, units: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.zeros(units.shape, tl.float32)
    if len(given) > 0:
        values += load_tile(given[0], rows, units, mask, mask).to(tl.float32)
    return values


@triton.jit
def _recur(
    state: tl.tensor,
    weights: Packed,
    first: tl.tensor,
    held: "tuple[tl.tensor, ...]",
    cell: Cell,
    block: Block,
    START: tl.constexpr,
    STOP: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """What the state adds to the gates from START to STOP."""
    narrow = (state * cell.scale).to(weights.pointer.dtype.element_ty)
    factors = as_factors(narrow, weights, block.rows)
    sums: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(START, STOP):
        sums = sums + (tl.zeros((weights.padded // 16, 16, 8), tl.float32),)
    for depth in tl.static_range(4):
        longer: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(4 * START + depth, 4 * STOP, 4):
            if i < block.held:
                piece = held[i]
            else:
                piece = load_piece(weights, first, i, i >= 4 * cell.gates - block.cached)
            matrices, total = as_matrices(piece, weights), sums[i // 4 - START]
            longer = longer + (float_dot(matrices, factors[depth], total, cell.arithmetic),)
        sums = longer
    states: "tuple[tl.tensor, ...]" = ()
    for gate in tl.static_range(STOP - START):
        states = states + (as_state(sums[gate], weights.padded, block.rows) * (1.0 / cell.scale),)
    return states


@triton.jit
def _give(
    epilogue: EpilogueArgs, state: tl.tensor, slot: tl.tensor, cols: tl.tensor, mask: tl.tensor
) -> None:
    rows = tl.zeros((1, 1), cols.dtype) + slot
    finish(epilogue, state, rows, cols, tl.full((1, 1), True, tl.int1), mask)


@triton.jit
def recurrence_kernel(
    problem: Problem, cell: Cell, epilogue: EpilogueArgs, block: Block, mode: Mode
) -> None:
    SIZE: tl.constexpr = problem.weights.size
    direction = program_index(mode) % problem.directions
    units, rows = state_at(problem.weights.padded, block.rows)
    units, rows = widen(units, mode), rows + program_index(mode) // problem.directions * block.rows
    mask = (units < SIZE) & (rows < problem.batch)
    states, first = direction * problem.batch + rows, direction * cell.gates
    projections = problem.projections.pointer + rows * problem.projections.row

    await_inputs(mode)
    held: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(block.held):
        held = held + (load_piece(problem.weights, first, i, False),)
    h = _optional(problem.initial_h, states, units, mask)
    c = _optional(problem.initial_c, states, units, mask)
    bias = _optional(problem.bias, states, units, mask)
    lengths = tl.zeros_like(rows) + problem.steps
    if len(problem.lengths) > 0:
        lengths = tl.minimum(lengths, load_tile(problem.lengths[0], rows, units, mask, mask))

    for step in range(problem.steps):
        time = tl.where(direction >= problem.first_reversed, problem.steps - 1 - step, step)
        now = projections + widen(time, mode) * problem.projections.time
        x: "tuple[tl.tensor, ...]" = ()
        for gate in tl.static_range(cell.gates):
            at = ((first + gate) * SIZE + units) * problem.projections.col
            x = x + (tl.load(now + at, mask, 0, cache_modifier=".cg").to(tl.float32),)

        sums = _recur(h, problem.weights, first, held, cell, block, 0, cell.early_gates)
        # An LSTM's input and output gates, or a GRU's update and reset gates.
        a = evaluate(cell.sigmoid, (x[0] + sums[0],))
        b = evaluate(cell.sigmoid, (x[1] + sums[1],))
        if cell.gates == 4:
            forget = evaluate(cell.sigmoid, (x[2] + sums[2],))
            next_c = forget * c + a * evaluate(cell.tanh, (x[3] + sums[3],))
            next_h = b * evaluate(cell.tanh, (next_c,))
        else:
            if cell.early_gates == 3:
                news = b * (sums[2] + bias)
            else:
                news = _recur(b * h, problem.weights, first, held, cell, block, 2, 3)[0] + bias
            next_c, next_h = c, (1.0 - a) * evaluate(cell.tanh, (x[2] + news,)) + a * h

        if len(problem.lengths) > 0:
            is_live = time < lengths
            c, h = tl.where(is_live, next_c, c), tl.where(is_live, next_h, h)
            next_h = tl.where(is_live, next_h, 0.0)
        else:
            c, h = next_c, next_h
        if problem.gives_y:
            _give(epilogue, next_h, time, states * SIZE + units, mask)

    release_successor(mode)
    end = problem.steps if problem.gives_y else 0
    if problem.gives_h:
        _give(epilogue, tl.where(lengths > 0, h, 0.0), end, states * SIZE + units, mask)
    if problem.gives_c:
        end += 1 if problem.gives_h else 0
        _give(epilogue, tl.where(lengths > 0, c, 0.0), end, states * SIZE + units, mask)
