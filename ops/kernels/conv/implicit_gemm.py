"""Convolution and its transpose as an implicit GEMM: pixels by filters, over taps and channels.

A transposed convolution of stride s is s ordinary ones per axis, called phases, each producing
every s-th output from the taps that reach it. So nothing is multiplied by inserted zeros.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ...planning.dynamic import sample
from ...planning.plan import Plan
from ...planning.product import Product, Tile
from ...planning.sizes import ceil_div, likely_less
from ...planning.tensor import FLOATS, Tensor
from ...planning.tiles import reads_pieces, tile_candidates
from ...planning.window import Window
from ...tile.addressing import Mode, await_inputs, launch, program_index, release_successor, within
from ...tile.elementwise import repacked
from ...tile.epilogue import EpilogueArgs, Result, load_operands, store_result
from ...tile.pieces import seam_spacing
from ...tile.reduction import summed_in_parts
from ...tile.tensor_core import (
    Arithmetic,
    Prefetch,
    ZeroPoints,
    arithmetic_for,
    load_zero,
    multiply_add,
    prefetch,
    prefetch_of,
    total,
    zero_sums,
)
from ...tile.tma import TmaTerm, tma_geometry
from ...tile.zero_points import Correction, first_sums
from ..gemm.tma_matmul import launch_tma
from . import IMAGE_CHANNELS

_FP32_CHANNELS = 32
_TAP_BITS = 30


class _Phase(NamedTuple):
    origin: int
    """The input coordinate that the first tap of the first position reads."""
    first_tap: int
    taps: int


class Walk(NamedTuple):
    """How the kernel moves along one spatial axis."""

    inputs: int
    outputs: int
    positions: int
    """Outputs in each phase."""
    advance: int
    """Input coordinates from one position to the next."""
    tap_advance: int
    tap_period: int
    """Kernel taps from one that a phase uses to its next."""
    checked_taps: int
    """How many taps a phase has at most, or 0 if none can read padding."""
    phases: tuple[_Phase, ...]


class _Strided(NamedTuple):
    """The input as [group, batch, channel, ...], or the weight with filters for the batch."""

    pointer: Tensor
    group: int
    outer: int
    channel: int
    spatial: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> _Strided:
        group, outer, channel, *spatial = x.strides
        return cls(x, group, outer, channel, tuple(spatial))


class _Extent(NamedTuple):
    images: int
    groups: int
    channels: int
    filters: int
    """Both for each group."""
    ragged: bool
    """The last block may run past the last tap."""
    phases: int
    first_bits: tuple[int, ...]
    """Where each axis's checked taps start in one word, if they all fit."""


_Tiles = tuple[tl.tensor, ...]


@triton.jit
def _phase(walk: Walk, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    origin, first_tap, taps = walk.phases[0].origin, walk.phases[0].first_tap, walk.phases[0].taps
    for i in tl.static_range(1, len(walk.phases)):
        origin = tl.where(index == i, walk.phases[i].origin, origin)
        first_tap = tl.where(index == i, walk.phases[i].first_tap, first_tap)
        taps = tl.where(index == i, walk.phases[i].taps, taps)
    return origin, first_tap, taps


@triton.jit
def _taps_outside(walk: Walk, first: tl.tensor) -> tl.tensor:
    """A bit for each tap that reads padding, given the coordinate that the first tap reads."""
    bits = tl.zeros(first.shape, tl.int32)
    for tap in tl.static_range(walk.checked_taps):
        at = first + tap * walk.tap_advance
        bits |= ((at < 0) | (at >= walk.inputs)).to(tl.int32) << tap
    return bits


@triton.jit
def _unravelled(index: tl.tensor, sizes: "_Tiles") -> "_Tiles":
    """What is left over, and then a coordinate for each size."""
    coordinates: "_Tiles" = ()
    for i in tl.static_range(len(sizes) - 1, -1, -1):
        coordinates, index = (index % sizes[i],) + coordinates, index // sizes[i]
    return (index,) + coordinates


@triton.jit
def _gather(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile as one long row, which makes Triton give each thread a pixel of its own."""
    M: tl.constexpr = pointers.shape[0]
    K: tl.constexpr = pointers.shape[1]
    values = tl.load(tl.reshape(tl.trans(pointers), K * M), tl.reshape(tl.trans(mask), K * M), 0)
    return tl.trans(tl.reshape(values, K, M))


@triton.jit
def _conv(
    x: _Strided,
    w: _Strided,
    walks: "tuple[Walk, ...]",
    epilogue: EpilogueArgs,
    extent: _Extent,
    arithmetic: Arithmetic,
    corrections: "tuple[Correction, ...]",
    weights: "tuple[Prefetch, ...]",
    tile: Tile,
    mode: Mode,
    WHOLE_BLOCKS: tl.constexpr,
    GATHERED_STEPS: tl.constexpr,
) -> None:
    # Programs that read the same pixels are neighbours, so they share them in the L2 cache.
    program = program_index(mode)
    filter_tiles = (extent.filters + tile.n - 1) // tile.n
    filters = program % filter_tiles * tile.n + tl.arange(0, tile.n)[None, :]
    program //= filter_tiles
    group, program = program % extent.groups, program // extent.groups
    phase_counts: "_Tiles" = ()
    positions: "_Tiles" = ()
    for i in tl.static_range(len(walks)):
        phase_counts = phase_counts + (len(walks[i].phases),)
        positions = positions + (walks[i].positions,)
    phases = _unravelled(program, phase_counts)
    split = phases[0] % tile.splits
    pixels = phases[0] // tile.splits * tile.m + tl.arange(0, tile.m)[:, None]
    at = _unravelled(pixels, positions)
    cols, col_mask = group * extent.filters + filters, filters < extent.filters

    rows, row_mask, before = at[0], at[0] < extent.images, split * extent.images
    corners = x.pointer + group * x.group + at[0] * x.outer
    kernels = w.pointer + group * w.group + filters * w.outer
    depth = extent.channels
    firsts: "_Tiles" = ()
    tap_counts: "_Tiles" = ()
    for i in tl.static_range(len(walks)):
        output = at[1 + i] * len(walks[i].phases) + phases[1 + i]
        rows, before = rows * walks[i].outputs + output, before * walks[i].outputs
        if extent.phases > 1:
            row_mask = row_mask & (output < walks[i].outputs)
        origin, first_tap, taps = _phase(walks[i], phases[1 + i])
        firsts = firsts + (at[1 + i] * walks[i].advance + origin,)
        corners, kernels = corners + firsts[i] * x.spatial[i], kernels + first_tap * w.spatial[i]
        depth, tap_counts = depth * taps, tap_counts + (tl.maximum(taps, 1),)
    rows = before + (rows if extent.phases > 1 else pixels)
    steps = (depth + tile.k * tile.splits - 1) // (tile.k * tile.splits)
    # Where they fit, one word for each row has a bit for each tap to skip, so the loop tests once.
    PACKED: tl.constexpr = len(extent.first_bits) > 0
    if PACKED:
        skipped = tl.zeros(pixels.shape, tl.int32)
        for i in tl.static_range(len(walks)):
            skipped |= _taps_outside(walks[i], firsts[i]) << extent.first_bits[i]
        # Bit 30 is always set, for taps past the last. Bit 31 is set in rows past the last.
        skipped = tl.where(row_mask, skipped, -1) | 1 << 30

    prefetch(weights, tl.arange(0, 32 * tile.warps))
    await_inputs(mode)
    if tile.early:
        operands = load_operands(epilogue.operands, rows, cols, row_mask, col_mask)
    x_zero = load_zero(arithmetic.a_zero, x.pointer, rows, cols, row_mask, col_mask)
    w_zero = load_zero(arithmetic.b_zero, w.pointer, rows, cols, row_mask, col_mask)
    sums = zero_sums(arithmetic, tile.m, tile.n)
    if len(corrections) > 0:
        sums = first_sums(sums, corrections[0], pixels, cols, split == 0)
    for step in tl.range(steps, loop_unroll_factor=GATHERED_STEPS):
        block = split * steps + step
        k = block * tile.k + tl.arange(0, tile.k)
        if WHOLE_BLOCKS:  # A block stays within one tap, so the tap arithmetic is scalar.
            tap = block // (extent.channels // tile.k) + tl.zeros((tile.k,), tl.int32)
            channel = block % (extent.channels // tile.k) * tile.k + tl.arange(0, tile.k)
        else:
            tap, channel = k // extent.channels, k % extent.channels
        along = _unravelled(tap, tap_counts[1:])
        exists = k < depth if extent.ragged else tl.full((tile.k,), True, tl.int1)
        x_at, w_at = tl.zeros_like(k), tl.zeros_like(k)
        probe, x_mask = tl.full((tile.k,), -(1 << 31), tl.int32), row_mask & exists[None, :]
        for i in tl.static_range(len(walks)):
            shift = along[i] * walks[i].tap_advance
            x_at += shift * x.spatial[i]
            w_at += along[i] * walks[i].tap_period * w.spatial[i]
            if not PACKED:
                x_mask &= within(firsts[i], shift[None, :], walks[i].inputs)
            elif walks[i].checked_taps:
                probe |= (1 << extent.first_bits[i]) << along[i].to(tl.int32)
        if PACKED:
            x_mask = skipped & tl.where(exists, probe, 1 << 30)[None, :] == 0
        x_at, w_at = x_at + channel * x.channel, w_at + channel * w.channel
        if GATHERED_STEPS > 1:
            x_tile = _gather(corners + x_at[None, :], x_mask)
        else:
            x_tile = tl.load(corners + x_at[None, :], x_mask, other=x_zero)
        w_tile = tl.load(kernels + w_at[:, None], col_mask & exists[:, None], other=0)
        sums = multiply_add(sums, x_tile, w_tile, arithmetic)
    if tile.early:
        release_successor(mode)
    else:
        operands = load_operands(epilogue.operands, rows, cols, row_mask, col_mask)
    product = total(sums, x_zero, w_zero, steps * tile.k, arithmetic)
    store_result(epilogue, (product,) + operands, rows, cols, row_mask & col_mask)


def forward_walk(window: Window) -> Walk:
    phases = (_Phase(-window.pad, 0, window.taps),)
    size, outputs, taps, stride, dilation, *_ = window
    return Walk(size, outputs, outputs, stride, dilation, 1, int(taps) * window.overhangs, phases)


def transposed_walk(window: Window) -> Walk:
    outputs, inputs, taps, stride, dilation, pad, _ = window
    phases = []
    for phase in range(stride):
        reaching = [tap for tap in range(taps) if (phase + pad - tap * dilation) % stride == 0]
        first = reaching[0] if reaching else 0
        phases.append(_Phase((phase + pad - first * dilation) // stride, first, len(reaching)))
    period = stride // math.gcd(stride, dilation)
    positions, retreat = ceil_div(outputs, stride), period * dilation // stride
    most_taps = max(phase.taps for phase in phases)
    return Walk(inputs, outputs, positions, 1, -retreat, period, most_taps, tuple(phases))


def launch_implicit_gemm(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    walks: Sequence[Walk],
    result: Result,
    zero_points: ZeroPoints = (None, None),
    tma_terms: Sequence[TmaTerm] = (),
    corrections: tuple[Correction, ...] = (),
) -> None:
    """Convolve `x` with `w` of [group, filter, channel, ...] into a channels-last `result`.

    `tma_terms` are the same convolution, if TMA can read it.
    """
    groups, filters = w.shape[:2]
    x = x.split(1, groups).view(1, 0, *range(2, w.ndim))
    row_axes = result.output.ndim - 1
    phases = itertools.product(*(walk.phases for walk in walks))
    tap_counts = [math.prod(phase.taps for phase in each) for each in phases]
    arithmetic = arithmetic_for(plan, x, w, zero_points, row_axes)
    product = Product(
        m=math.prod((x.shape[1], *(walk.positions for walk in walks))),
        n=filters,
        k=ceil_div(sum(tap_counts), len(tap_counts)) * x.shape[2],
        count=groups * len(tap_counts),
        itemsize=w.dtype.itemsize,
        splittable=arithmetic.splits(result.takes_floats),
        gathers=not (x.loads_wide_along(2) and w.loads_wide_along(2)),
        few_channels=x.shape[2] <= IMAGE_CHANNELS and groups == 1,
        tma=None if arithmetic.a_offset else tma_geometry(plan.device, tma_terms, result),
        a_loads=x.dtype.itemsize / w.dtype.itemsize,
        instructions=result.instructions,
        full_operands=result.full_operands,
        corrected=bool(corrections),
    )
    is_transposed = any(walk.tap_advance < 0 for walk in walks)
    is_narrow = x.shape[2] * groups <= _FP32_CHANNELS
    if arithmetic.tf32 and (is_narrow or (is_transposed and likely_less(product.flops, 10**9))):
        # cuDNN keeps such layers in fp32, and they leave the tensor cores time to spare.
        arithmetic, product = arithmetic._replace(tf32x3=True), replace(product, tf32x3=True)
    plan.flops += sample(product.flops)
    tile = plan.choose(tile_candidates(product, plan))
    if tile.tma:
        launch_tma(plan, tma_terms, result, product, tile, arithmetic, corrections)
        return

    weights = prefetch_of(plan, w)
    if tile.repack:
        spatial = range(3, w.ndim)
        if not w.loads_wide_along(2):
            w = repacked(plan, w, (0, 1, *spatial, 2), w.dtype)
        if not x.loads_wide_along(2) or x.shape[2] != w.shape[2]:
            x = repacked(plan, x, (1, *spatial, 0, 2), w.dtype if w.dtype in FLOATS else x.dtype)
    channels = w.shape[2]
    # Unrolled, a stem's loop has the offset of every load as a constant.
    is_stem = product.few_channels and not tile.repack and w.dtype in FLOATS
    steps = ceil_div(product.k, tile.k)
    ragged = any(taps * channels % (tile.k * tile.splits) for taps in tap_counts)
    *bits, checked = itertools.accumulate((walk.checked_taps for walk in walks), initial=0)
    first_bits = tuple(bits) if checked <= _TAP_BITS else ()
    with summed_in_parts(plan, result, tile.splits) as part:
        launch(
            plan,
            _conv,
            product.programs(tile),
            _Strided.of(x),
            _Strided.of(w),
            tuple(walks),
            part.epilogue_args(1 + row_axes),
            _Extent(x.shape[1], groups, channels, filters, ragged, len(tap_counts), first_bits),
            arithmetic,
            corrections,
            weights,
            tile,
            WHOLE_BLOCKS=channels % tile.k == 0,
            GATHERED_STEPS=steps if is_stem and steps <= 16 else 1,
            num_warps=tile.warps,
            num_stages=tile.stages,
            spread=True,
        )


def launch_over_pieces(plan: Plan, terms: Sequence[TmaTerm], result: Result) -> bool:
    """Convolve an input that is in pieces, if TMA can, and if that beats a copy that joins them."""
    if not (tma := tma_geometry(plan.device, terms, result)) or tma.taps == 1:
        return False
    (pieces, w, _), pixels = terms[0], math.prod(terms[0].positions)
    product = Product(
        *(pixels, w.shape[0], w.shape[1], 1, w.dtype.itemsize),
        splittable=True,
        gathers=False,
        tma=tma,
        instructions=result.instructions,
        full_operands=result.full_operands,
        seams=seam_spacing(pieces),
    )
    stays_in_fp32 = w.dtype.itemsize == 4 and w.shape[1] <= _FP32_CHANNELS * tma.taps
    if stays_in_fp32 or not reads_pieces(product, plan):
        return False
    plan.flops += sample(product.flops)
    tile = plan.choose(tile_candidates(product, plan))
    launch_tma(plan, terms, result, product, tile, arithmetic_for(plan, pieces[0], w))
    return True
