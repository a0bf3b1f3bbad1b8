"""Matrix products: MatMul, Gemm, MatMulInteger and convolutions with a 1x1 kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ...maps.evaluation import Evaluation, Lowered
from ...maps.mapped import Source
from ...planning.dynamic import known_multiple, sample
from ...planning.plan import Plan
from ...planning.product import Product
from ...planning.registry import register_op
from ...planning.sizes import (
    VECTOR_BYTES,
    is_unit,
    likely_less,
    magnitude,
    surely_less,
    surely_same,
)
from ...planning.tensor import FLOATS, Tensor, broadcast_shapes, require_dtype
from ...planning.tiles import reads_pieces, tile_candidates
from ...spec.program import ANCHOR, NO_STEPS, RESHAPES, Program
from ...spec.quantization import FLOAT8S
from ...tile.epilogue import Result
from ...tile.pieces import joined, pieces_of, seam_spacing
from ...tile.programs import (
    after_anchor,
    epilogue_into,
    fused_epilogue,
    in_memory,
    loaded,
    prologue_of,
)
from ...tile.tensor_core import (
    ZeroPoints,
    arithmetic_for,
    multiplies_float8,
    result_dtype,
    zero_points_of,
)
from ...tile.tma import as_matrix, pointwise_terms, tma_geometry
from ...tile.widening import widened
from ..rowwise.normalise import launch_normalise
from . import MATMUL
from .dequantise import expanded
from .few_rows import Factor, has_few_rows, launch_few_rows
from .strided_matmul import Term, launch_strided
from .tma_matmul import launch_tma

_TF32_DEPTH = 8
"""The terms that one tensor-core instruction adds up."""
_SHORTEST_ASYNC_LOAD = 4


@register_op(MATMUL.name)
def matmul(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    *operands: Tensor,
    zero_points: Sequence[int | None] | None = None,
    prologues: Sequence[Program] = (),
    norm: Literal["standard", "rms"] | None = None,
    epsilon: float = 1e-5,
    affine: Program = NO_STEPS,
    epilogue: Program = NO_STEPS,
) -> None:
    whole, weights = (loaded(prologues, plan.inputs, index) for index in range(2))
    if norm and not whole.ndim:
        raise ValueError("a norm needs rows")
    scaled = after_anchor(plan, affine, whole.shape)
    if len(scaled.results) > 1 or (affine and not norm):
        raise ValueError("attribute 'affine' needs 'norm', and has one result")
    shape = scaled[scaled.results[0]].shape
    is_few = zero_points is None and has_few_rows(plan, shape, weights, bool(norm))
    if is_few and (lowered := _in_rows(scaled)):
        factor = Factor(prologue_of(prologues, plan.inputs), norm or "", epsilon, lowered)
        shape = (*shape[:-1], weights.shape[1])
        with fused_epilogue(plan, shape, epilogue, gated_axis=len(shape) - 1) as result:
            launch_few_rows(plan, factor, weights, result)
        return
    b = expanded(plan, weights)
    if norm:
        require_dtype("the second input", b, FLOATS)
        rows, whole = prologue_of(prologues, plan.inputs), plan.scratch(shape, b.dtype)
        with epilogue_into(plan, scaled, [whole]) as result:
            axes = {rows.operands[0].ndim - 1}
            launch_normalise(plan, norm, rows, result, axes, epsilon=epsilon, tuned=False)
    _multiply(plan, whole, b, zero_points, epilogue)


def _in_rows(affine: Evaluation) -> Lowered | None:
    """If the program leaves each element in its column, and the rows in their order."""
    steps = (step for name, step in affine.steps.items() if name in affine.frames)
    is_as_wide = surely_same(affine[ANCHOR].shape[-1:], affine[affine.results[0]].shape[-1:])
    stays = is_as_wide and all(step.is_elementwise or step.op in RESHAPES for step in steps)
    return affine.lowered_after_anchor() if stays else None


def _multiply(
    plan: Plan,
    whole: Source,
    b: Tensor,
    zero_points: Sequence[int | None] | None,
    epilogue: Program,
) -> None:
    dtype = result_dtype(whole, b)
    if b.dtype in FLOAT8S.values() and not multiplies_float8(plan.device):
        whole, b = widened(plan, (whole, None, range(whole.ndim)), (b, None, b.memory_order))
    is_plain = whole.ndim > 1 and b.ndim == 2
    pieces = (is_plain and pieces_of(whole, whole.ndim - 1, b)) or ()
    a = (
        pieces[0]
        if pieces
        else in_memory(plan, whole, dtype=b.dtype if b.dtype in FLOATS else None)
    )
    if not a.ndim or not b.ndim or whole.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"shapes {list(whole.shape)} and {list(b.shape)} cannot be multiplied")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    # A vector is a matrix with one row or column, which the result lacks.
    rows, cols = len(batch) if a.ndim > 1 else None, len(shape) - 1 if b.ndim > 1 else None
    as_matrices = (*range(len(batch)), rows, cols)
    a, b = a if a.ndim > 1 else a.view(None, 0), b if b.ndim > 1 else b.view(0, None)
    gated_axis = cols if b.dtype in FLOATS else None
    with fused_epilogue(plan, shape, epilogue, dtype, gated_axis) as result:
        a_zero, b_zero = (
            p and p.view(*as_matrices) for p in zero_points_of(plan, zero_points, (a, b), shape)
        )
        launch_matmul(plan, [Term(pieces or (a,), b)], result.view(*as_matrices), (a_zero, b_zero))


def launch_matmul(
    plan: Plan, terms: Sequence[Term], result: Result, zero_points: ZeroPoints
) -> None:
    """Add up one or two products of [..., M, K] by [..., K, N].

    Only a lone one has a prologue or several pieces.
    """
    *outer, width = result.output.shape
    a, b, prologue, _ = terms[0]
    n, pieces = width * (2 if result.gate else 1), terms[0].pieces
    # Batch axes along which B repeats are just more rows of A, which fills tiles better.
    b_batch = (1,) * (len(outer) + 1 - b.ndim) + b.shape[:-2]
    batch_axes = max((i + 1 for i, size in enumerate(b_batch) if not is_unit(size)), default=0)
    has_image_gate = prologue.instructions and any(map(_is_per_image, a))
    if has_image_gate and likely_less(31, math.prod(outer[1:])):
        batch_axes = 1  # A tile that stays within one image reads its gate as a vector.
    batches, m = math.prod(outer[:batch_axes]), math.prod(outer[batch_axes:])
    arithmetic = arithmetic_for(plan, a[0], b, zero_points, len(outer))
    k = sum(term.b.shape[-2] for term in terms)
    tma_terms = (
        pointwise_terms([(term.a, term.b) for term in terms])
        if pieces and not arithmetic.a_offset
        else []
    )
    loads = [min(each) for each in zip(*map(_load_bytes, terms), strict=True)]
    product = Product(
        *(m, n, k, batches, b.dtype.itemsize),
        splittable=arithmetic.splits(result.takes_floats),
        gathers=min(loads) < VECTOR_BYTES,
        short_loads=_short_loads(*loads) if pieces else None,
        tma=tma_geometry(plan.device, tma_terms, result),
        a_loads=sum(_share_loaded(x, batch_axes) for x in pieces[:1] or a) / b.dtype.itemsize,
        instructions=result.instructions,
        full_operands=result.full_operands,
        slow_stores=result.output.dtype.itemsize > b.dtype.itemsize
        or known_multiple(width) % 8 != 0,
        gated=result.gate is not None,
        seams=seam_spacing(pieces),
    )
    is_shallow = likely_less(k, _TF32_DEPTH)  # As of coordinates or positions, whose digits matter.
    if arithmetic.tf32 and len(terms) == 1 and (is_unit(m) or is_shallow or terms[0].skips_pixels):
        # cuBLAS and cuDNN keep these in fp32, and they leave the tensor cores time to spare.
        arithmetic, product = arithmetic._replace(tf32x3=True), replace(product, tf32x3=True)
    if product.seams and not (all(map(as_matrix, pieces)) and reads_pieces(product, plan)):
        launch_matmul(plan, [terms[0]._replace(a=(joined(plan, pieces),))], result, zero_points)
        return
    plan.flops += sample(product.flops)
    tiles = tile_candidates(product, plan)
    if prologue.instructions and not product.gathers:  # It may be quicker as a launch of its own.
        tiles = (*tiles, *(tile._replace(repack=True) for tile in tiles[:2]))
    tile = plan.choose(tiles)
    if tile.tma:
        launch_tma(plan, tma_terms, result, product, tile, arithmetic)
    else:
        launch_strided(plan, terms, result, product, tile, arithmetic, batch_axes)


def _share_loaded(x: Tensor, batch_axes: int) -> float:
    """In bytes for each element of A. A vector is read once for all of a tile's 16 or more rows."""
    rows = slice(batch_axes, -1)
    is_vector = not any(x.strides[rows]) and not surely_less(math.prod(x.shape[rows]), 2)
    return x.dtype.itemsize / (16 if is_vector else 1)


def _is_per_image(x: Tensor) -> bool:
    return x.strides[0] != 0 and not any(x.strides[1:-1]) and not surely_less(x.shape[0], 2)


def _load_bytes(term: Term) -> tuple[int, int]:
    """Of A and of B. Tensor cores can transpose one on the way in only if it is 16 bits wide."""

    def widest(factor: Tensor, depth_axis: int, outer_axis: int) -> int:
        transposed = factor.load_bytes(outer_axis) if factor.dtype.itemsize == 2 else 0
        return max(factor.load_bytes(depth_axis), transposed)

    return widest(max(term.a, key=lambda x: magnitude(x.span)), -1, -2), widest(term.b, -2, -1)


def _short_loads(a_bytes: int, b_bytes: int) -> tuple[int, int] | None:
    is_short = _SHORTEST_ASYNC_LOAD <= min(a_bytes, b_bytes) < VECTOR_BYTES
    return (VECTOR_BYTES // a_bytes, VECTOR_BYTES // b_bytes) if is_short else None
