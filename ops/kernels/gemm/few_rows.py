"""Products of a few rows with a weight matrix, as in a step of a decoder.

Their time is that of reading the weights, or else that of a launch. So one launch does it all: the
norm before the product, the whole depth, and the epilogue. A program holds its first weights before
the launch ahead of it has ended, and then waits only for the rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...maps.evaluation import Lowered
from ...maps.mapped import Source
from ...planning.dynamic import sample
from ...planning.plan import Plan
from ...planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    least,
    likely_less,
    next_power_of_2,
    rounded,
    rounded_to_power,
    surely_less,
)
from ...planning.tensor import FLOATS, Shape, Tensor
from ...tile.addressing import (
    Mode,
    await_inputs,
    compute_now,
    launch,
    program_index,
    release_successor,
)
from ...tile.epilogue import EpilogueArgs, ProgramArgs, Result, load_operands, store_result
from ...tile.gates import halves
from ...tile.primitives import evaluate
from ...tile.tensor_core import (
    Arithmetic,
    Prefetch,
    arithmetic_for,
    float_dot,
    prefetch,
    prefetch_of,
)
from . import FEW_ROWS
from .dequantise import Weights, weights_of
from .weight_fragments import Chunk, load_chunk, partners_of, total_of

_QUANTIZED_ROWS, _QUANTIZED_PRODUCTS = 64, 2**27
"""Up to either, such weights are read again for every 16 rows, which saves expanding them."""
_PREFETCHED_BYTES = 24 * 2**20
_CHAINS, _CHAIN_DEPTH = 4, 64
"""Shorter ones would part a thread's neighbours, and the rows would cross shared memory singly."""
_REGISTERS = 64
"""The most that a thread may take for a chunk of the weights, and again for the rows."""
_HELD_BYTES = 160 * 2**10
"""The weights that a multiprocessor's registers have room for."""
_RESIDENT = 2
"""So many programs are sure to fit a multiprocessor."""


class Factor(NamedTuple):
    """The rows: a prologue's result, normalised if there is a `norm`, and then through `affine`."""

    prologue: Lowered
    norm: str
    epsilon: float
    affine: Lowered


class Block(NamedTuple):
    columns: int
    depth: int
    warps: int


class _Rows(NamedTuple):
    prologue: ProgramArgs
    affine: ProgramArgs
    norm: str
    epsilon: float
    height: int
    depth: int
    tile: int
    is_plain: bool
    """They are merely loaded, and so are zero past their depth."""
    has_constant_affine: bool


_Loaded = tuple[tl.tensor, tl.tensor]
"""Rows over a chunk's depth: their elements, and which of those exist."""


@triton.jit
def _columns(rows: tl.tensor, start: tl.tensor, chunk: Chunk) -> tl.tensor:
    """In full size they load a scale in the rows' own layout, with no conversion."""
    return start + tl.arange(0, chunk.depth)[None, :] + tl.zeros_like(rows)


@triton.jit
def _load_operands(
    x: _Rows, program: ProgramArgs, rows: tl.tensor, start: tl.tensor, chunk: Chunk
) -> "tuple[tl.tensor, ...]":
    cols = _columns(rows, start, chunk)
    return load_operands(program.operands, rows, cols, rows < x.height, cols < x.depth)


@triton.jit
def _load_rows(x: _Rows, rows: tl.tensor, start: tl.tensor, chunk: Chunk) -> "_Loaded":
    tile = evaluate(x.prologue.code, _load_operands(x, x.prologue, rows, start, chunk))
    return tl.broadcast_to(tile, x.tile, chunk.depth), _columns(rows, start, chunk) < x.depth


@triton.jit
def _terms(loaded: "_Loaded", centre: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    deviations = tl.where(loaded[1], loaded[0] - centre, 0.0)
    return deviations * deviations if POWER == 2 else deviations


@triton.jit
def _moment(
    x: _Rows,
    rows: tl.tensor,
    first: "_Loaded",
    centre: tl.tensor,
    POWER: tl.constexpr,
    chunk: Chunk,
) -> tl.tensor:
    total = _terms(first, centre, POWER)
    for start in tl.range(chunk.depth, x.depth, chunk.depth, num_stages=1):
        total += _terms(_load_rows(x, rows, start, chunk), centre, POWER)
    return tl.sum(total, 1, keep_dims=True) * (1.0 / x.depth)


@triton.jit
def _factor(
    x: _Rows, loaded: "_Loaded", affine: "tuple[tl.tensor, ...]", mean: tl.tensor, rate: tl.tensor
) -> tl.tensor:
    tile, exists = loaded
    if x.norm != "":
        tile = evaluate(x.affine.code, ((tile - mean) * rate,) + affine)
    return tile if x.is_plain else tl.where(exists, tile, 0.0)


@triton.jit
def _few_rows(
    x: _Rows,
    weights: Weights,
    epilogue: EpilogueArgs,
    arithmetic: Arithmetic,
    constants: "tuple[Prefetch, ...]",
    chunk: Chunk,
    mode: Mode,
    WAITS: tl.constexpr,
) -> None:
    """It `WAITS` if all its programs can start before their rows are there."""
    release_successor(mode)
    WIDTH: tl.constexpr = chunk.rows // 2 if len(chunk.gate) > 0 else chunk.rows
    program, row_tiles = program_index(mode), (x.height + x.tile - 1) // x.tile
    rows, left = (
        program % row_tiles * x.tile + tl.arange(0, x.tile)[:, None],
        program // row_tiles * WIDTH,
    )
    cols = left + tl.arange(0, WIDTH)[None, :]
    row_mask, col_mask = rows < x.height, cols < chunk.columns
    prefetch(constants, tl.arange(0, 32 * chunk.warps))
    held = load_chunk(weights, (left, tl.zeros_like(left)), chunk)
    if WAITS and mode.overlap and len(weights.quantisation) > 0:
        compute_now(held)
    if x.has_constant_affine:
        affine = _load_operands(x, x.affine, rows, 0, chunk)

    await_inputs(mode)
    first = _load_rows(x, rows, 0, chunk)
    if not x.has_constant_affine:
        affine = _load_operands(x, x.affine, rows, 0, chunk)
    operands = load_operands(epilogue.operands, rows, cols, row_mask, col_mask)
    mean = _moment(x, rows, first, 0.0, 1, chunk) if x.norm == "standard" else 0.0
    rate = tl.rsqrt(_moment(x, rows, first, mean, 2, chunk) + x.epsilon) if x.norm != "" else 1.0
    tile = _factor(x, first, affine, mean, rate).to(held.dtype)
    sums = float_dot(partners_of(tile, weights, chunk), held, None, arithmetic)
    for start in tl.range(chunk.depth, x.depth, chunk.depth, num_stages=1):
        loaded, more = _load_rows(x, rows, start, chunk), load_chunk(weights, (left, start), chunk)
        later = _load_operands(x, x.affine, rows, start, chunk)
        tile = _factor(x, loaded, later, mean, rate).to(held.dtype)
        sums = float_dot(partners_of(tile, weights, chunk), more, sums, arithmetic)
    product = total_of(sums, chunk)
    anchor = halves(product) if len(chunk.gate) > 0 else (product,)
    store_result(epilogue, anchor + operands, rows, cols, row_mask & col_mask)


def has_few_rows(plan: Plan, shape: Shape, b: Source, has_norm: bool) -> bool:
    """Whether the kernel suits a first factor of this shape."""
    if plan.last_resort or b.dtype not in FLOATS or not (weights := weights_of(b)):
        return False
    if shape[-1:] != b.shape[:1] or not b.size:
        return False
    if b.dtype == np.float32 and not (plan.device.tf32 or has_norm or weights.quantisation):
        return False  # It would take 3xTF32, and save no launch.
    most = max(_QUANTIZED_ROWS, _QUANTIZED_PRODUCTS // b.size) if weights.quantisation else FEW_ROWS
    return surely_less(math.prod(shape[:-1]), most + 1)


def launch_few_rows(plan: Plan, factor: Factor, b: Source, result: Result) -> None:
    weights, (depth, width) = weights_of(b), b.shape
    assert weights is not None
    rows = math.prod(result.output.shape[:-1])
    tile = rounded_to_power(least(rows, _tallest_tile(weights)))
    block = plan.choose(_blocks(plan, rounded(rows), b, weights, bool(result.gate)))
    later = [x for x in (*factor.affine.operands, *result.operands) if isinstance(x, Tensor)]
    programs = ceil_div(rows, tile) * ceil_div(width, block.columns)
    if depth > block.depth or likely_less(plan.device.multiprocessors, programs):
        later += weights.tensors
    code, (x, *others) = factor.prologue
    is_plain = isinstance(x, Tensor) and x.load_bytes(-1) > 0 and not (code.instructions or others)
    prologue, affine = ProgramArgs.of(*factor.prologue), ProgramArgs.of(*factor.affine)
    # cuBLAS keeps a vector in fp32, and the tensor cores have time to spare.
    is_exact = b.dtype == np.float32 and (tile == 1 or not plan.device.tf32)
    plan.flops += sample(2 * rows * depth * width)
    launch(
        plan,
        _few_rows,
        programs,
        _Rows(
            prologue,
            affine,
            factor.norm,
            factor.epsilon,
            rows,
            depth,
            tile,
            is_plain and not factor.norm and depth > 1,  # A lone column is loaded once, for all.
            all(isinstance(x, Tensor) and x.buffer.constant for x in factor.affine.operands),
        ),
        weights,
        result.epilogue_args(result.output.ndim - 1),
        arithmetic_for(plan, b, b)._replace(tf32x3=is_exact),
        tuple(region for x in later for region in prefetch_of(plan, x, _PREFETCHED_BYTES)),
        _chunk(plan, block, b, weights, result),
        WAITS=likely_less(programs, _RESIDENT * plan.device.multiprocessors),
        num_warps=block.warps,
        maxnreg=128 if block.warps > 8 else 168,  # Offered no number, ptxas spills to save a few.
    )


def _chunk(plan: Plan, block: Block, b: Source, weights: Weights, result: Result) -> Chunk:
    chains = min(8 * _CHAINS // block.columns, block.depth // (_CHAIN_DEPTH * block.warps))
    return Chunk(
        *(block.columns, block.depth, block.warps),
        vector=8 * VECTOR_BYTES // weights.bits,
        pack=4 // b.dtype.itemsize,
        chains=max(chains, 1),
        is_compiled=bool(plan.device.capability),
        columns=result.output.shape[-1],
        gate=tuple(result.gate or ()),
    )


def _step(weights: Weights) -> int:
    """The least depth for a warp: a vector for each of four threads."""
    return 4 * 8 * VECTOR_BYTES // weights.bits


def _tallest_tile(weights: Weights) -> int:
    """The rows of one step must fit a warp's registers."""
    return min(FEW_ROWS, _REGISTERS * 32 // _step(weights))


def _blocks(plan: Plan, rows: int, b: Source, weights: Weights, is_gated: bool) -> list[Block]:
    """A program for each multiprocessor, with as much depth as fits, or else many small ones."""
    (depth, width), tile = b.shape, next_power_of_2(min(rows, _tallest_tile(weights)))
    share = width * ceil_div(rows, tile) / plan.device.multiprocessors
    step, whole = _step(weights), next_power_of_2(depth)
    # Every program reads all its rows, so the more of those, the more columns should share them.
    fewest, most = 16 if is_gated else 8, 64 if tile > 4 else 32
    if share * whole * b.dtype.itemsize <= _HELD_BYTES or share <= most:
        # Dequantising takes instructions, which more programs get through sooner.
        wanted, span = min(max(share / (1.4 if weights.quantisation else 1), fewest), most), whole
    else:
        span = min(max(whole // 2, 512), whole, 1024) // (2 if tile > 4 else 1)
        wanted = 64 if tile > 4 else 32 if weights.quantisation else 16

    def blocks_of(columns: int, warps: int) -> Iterator[Block]:
        room = _REGISTERS * 32 * warps
        longest = min(room * 4 // (columns * b.dtype.itemsize), room // tile)
        if (chunk := min(max(span, 4 * step), longest)) >= step * warps:
            yield Block(columns, chunk, warps)

    def misfit(block: Block) -> tuple[float, ...]:
        registers = block.columns * block.depth * b.dtype.itemsize / (128 * block.warps)
        is_crowded = block.warps > 8 and share > 1.5 * block.columns  # Each needs one to itself.
        off_width = round(abs(math.log2(block.columns / wanted)))
        off_registers = abs(math.log2(2 * registers / _REGISTERS))
        return off_width, is_crowded, ceil_div(span, block.depth), off_registers

    shapes = itertools.product((8, 16, 32, 64), (4, 8, 16))
    return sorted((x for shape in shapes for x in blocks_of(*shape)), key=misfit)
