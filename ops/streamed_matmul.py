"""Plain matrix products on Hopper, whose copy engine (TMA) moves the blocks.

Triton's blocks are powers of 2, which seldom divide a product evenly among the multiprocessors.
So a tile may be two panels side by side, such as 128 and 64 columns.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from .addressing import (
    Mode,
    await_inputs,
    axes_of,
    launch,
    release_successor,
    tile_at,
    widen,
)
from .epilogue import Epilogue, Result, evaluate, load_operands, store_result
from .plan import Plan
from .sizes import INT32_LIMIT, noting_alignment
from .tensor import FLOATS, Tensor, TensorMap
from .tensor_core import Arithmetic, Prefetch, arithmetic_for, float_dot, prefetch, prefetch_of
from .tiles import Product, Tile


class _Extent(NamedTuple):
    m: int
    n: int
    k: int
    band: int


@triton.jit
def _operands(
    epilogue: Epilogue, rows: tl.tensor, cols: tl.tensor, extent: _Extent
) -> tuple[tl.tensor, ...]:
    return load_operands(epilogue.operands, rows, cols, rows < extent.m, cols < extent.n)


@triton.jit
def _tile(
    index: tl.tensor,
    a: tl.tensor,
    b: "tuple[tl.tensor, ...]",
    out: "tuple[tl.tensor, ...]",
    epilogue: Epilogue,
    extent: _Extent,
    arithmetic: Arithmetic,
    tile: Tile,
    panels: "tuple[int, ...]",
    mode: Mode,
) -> None:
    row_tiles, col_tiles = (extent.m + tile.m - 1) // tile.m, (extent.n + tile.n - 1) // tile.n
    top, left = tile_at(index, row_tiles, col_tiles, extent.band)
    top, left = top * tile.m, left * tile.n
    rows = widen(top, mode) + tl.arange(0, tile.m)[:, None]
    sums: "tuple[tl.tensor, ...]" = ()
    early: "tuple[tuple[tl.tensor, ...], ...]" = ()
    for i in tl.static_range(len(b)):
        sums = sums + (tl.zeros((tile.m, panels[i]), tl.float32),)
        if tile.early:
            cols = left + i * panels[0] + tl.arange(0, panels[i])[None, :]
            early = early + (_operands(epilogue, rows, widen(cols, mode), extent),)

    for k in range(0, extent.k, tile.k):
        a_tile = a.load([top, k])
        b_tiles: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(len(b)):
            b_tiles = b_tiles + (b[i].load([left + i * panels[0], k]),)
        updated: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(len(b)):
            updated = updated + (float_dot(a_tile, tl.trans(b_tiles[i]), sums[i], arithmetic),)
        sums = updated

    if tile.resident:
        # The next tile's blocks are already in shared memory, which leaves room for half a store.
        sums = tl.split(tl.permute(tl.reshape(sums[0], tile.m, 2, tile.n // 2), 0, 2, 1))
    else:
        release_successor(mode)
    for i in tl.static_range(len(sums)):
        start = left + i * sums[0].shape[1]
        cols = widen(start, mode) + tl.arange(0, sums[i].shape[1])[None, :]
        given = (sums[i],) + (early[i] if tile.early else _operands(epilogue, rows, cols, extent))
        if len(out) > 0:
            out[i].store([top, start], evaluate(epilogue.code, given).to(out[i].dtype))
        else:
            store_result(epilogue, given, rows, cols, (rows < extent.m) & (cols < extent.n))


@triton.jit
def _streamed_matmul(
    a: tl.tensor,
    b: "tuple[tl.tensor, ...]",
    out: "tuple[tl.tensor, ...]",
    epilogue: Epilogue,
    extent: _Extent,
    arithmetic: Arithmetic,
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    panels: "tuple[int, ...]",
    mode: Mode,
) -> None:
    prefetch(weights, 32 * tile.warps)
    await_inputs(mode)
    tiles = (extent.m + tile.m - 1) // tile.m * ((extent.n + tile.n - 1) // tile.n)
    if tile.resident:
        for turn in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            index = tiles - 1 - turn if mode.backwards else turn
            _tile(index, a, b, out, epilogue, extent, arithmetic, tile, panels, mode)
    else:
        index = tiles - 1 - tl.program_id(0) if mode.backwards else tl.program_id(0)
        _tile(index, a, b, out, epilogue, extent, arithmetic, tile, panels, mode)


def suits_streaming(plan: Plan, a: Tensor, b: Tensor) -> bool:
    """Two plain matrices of one type that tensor cores take, each stored with K innermost."""
    on_tensor_cores = a.dtype == b.dtype in FLOATS and (b.dtype.itemsize == 2 or plan.device.tf32)
    if plan.device.capability != 90 or not on_tensor_cores or b.ndim != 2:
        return False
    return _as_matrix(a) is not None and _as_matrix(b.view(1, 0)) is not None


def launch_streamed(
    plan: Plan, a: Tensor, b: Tensor, result: Result, product: Product, tile: Tile
) -> None:
    rows, cols, output = _as_matrix(a), _as_matrix(b.view(1, 0)), _as_matrix(result.output)
    assert rows and cols
    stored = (tile.n // 2,) * 2 if tile.resident else tile.panels
    programs = product.programs(tile)
    # The copy engine rounds to TF32 as it loads, so the tensor cores' truncation cuts nothing.
    tf32 = b.dtype.itemsize == 4
    # Large tiles keep the copy engine and DRAM busy from the start, and small ones wait for both.
    is_small = tile.m * tile.n < 8192
    stores_whole = output and output.dtype in FLOATS and not is_small
    launch(
        plan,
        _streamed_matmul,
        min(programs, tile.resident * plan.device.multiprocessors or programs),
        TensorMap(rows, (tile.m, tile.k), tf32),
        tuple(TensorMap(cols, (width, tile.k), tf32) for width in tile.panels),
        tuple(TensorMap(output, (tile.m, width)) for width in stored if output and stores_whole),
        result.epilogue(result.output.ndim - 1),
        _Extent(product.m, noting_alignment(product.n), product.k, product.band),
        arithmetic_for(plan, a, b)._replace(rounds=(False, False)),
        prefetch_of(plan, b) if is_small else (),
        tile,
        tile.panels,
        backwards=product.k > product.n,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _as_matrix(tensor: Tensor) -> Tensor | None:
    """The tensor with one axis for all its rows, if the copy engine can walk it so."""
    width = tensor.shape[-1]
    if not tensor.size or not tensor.loads_wide_along(-1):
        return None
    rows, axes = tensor.size // width, axes_of(tensor.shape[:-1], tensor.strides[:-1])
    if len(axes) != (rows > 1) or max(rows, width) > INT32_LIMIT:
        return None
    return replace(tensor, shape=(rows, width), strides=(axes[0].stride if axes else width, 1))
