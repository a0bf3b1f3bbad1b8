"""The multiply-accumulate step that every product kernel shares, for each element type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ..maps.mapped import Source
from ..planning.plan import Device, Plan
from ..planning.tensor import BYTES, FLOATS, TRITON_FLOAT8S, Shape, Tensor, require_dtype
from ..spec.quantization import FLOAT8S
from .addressing import Operand, load_tile, strided

Sums = tuple[tl.tensor, tl.tensor, tl.tensor]
"""The products' sum and, for integers, the sums of A's rows (16 copies) and of B's columns."""

ZeroPoints = tuple[Tensor | None, Tensor | None]


class Arithmetic(NamedTuple):
    integer: bool
    tf32: bool
    rounds: tuple[bool, bool]
    """Which factors have yet to be rounded to TF32."""
    tf32x3: bool
    """3xTF32: split each factor in two and multiply three times, for nearly fp32's accuracy."""
    in_fp32: bool
    """Multiply in IEEE fp32: on request, and for bf16 in the interpreter, which lacks it."""
    a_offset: bool
    b_offset: bool
    """The operand's zero is not int8's 0, because it has a zero point or is unsigned."""
    a_zero: tuple[Operand, ...]
    b_zero: tuple[Operand, ...]
    """The zero point, if there is one."""
    float8: str
    """Triton's name for the factors' type, if it is such a one."""

    def splits(self, as_floats: bool) -> bool:
        """Whether K can be split. The parts are added up in fp32, and have rows of their own."""
        is_by_row = any(zero.rows for zero in (*self.a_zero, *self.b_zero))
        return not self.integer or (as_floats and not is_by_row)


class Prefetch(NamedTuple):
    """Memory that the programs pull into the L2 cache between them, before they need it."""

    pointer: Tensor
    elements: int
    line: int


def result_dtype(a: Source, b: Source) -> np.dtype | None:
    """Check the factors' types, and return that of their product if it is exact."""
    family = BYTES if b.dtype in BYTES else FLOATS if b.dtype in FLOATS else [b.dtype]
    require_dtype("the second input", b, (*FLOATS, *BYTES, *FLOAT8S.values()))
    require_dtype("the first input", a, family)
    return np.dtype(np.int32) if family is BYTES else None


def multiplies_float8(device: Device) -> bool:
    """Its tensor cores add such products up with fewer bits than fp32 has, much as TF32 rounds."""
    return device.tf32 and not 0 < device.capability < 89


def zero_points_of(
    plan: Plan, indices: Sequence[int | None] | None, factors: Sequence[Source], shape: Shape
) -> ZeroPoints:
    """The inputs that the attribute `zero_points` names, broadcast to the result's `shape`."""
    indices = (None, None) if indices is None else indices
    if len(indices) != 2 or not all(i is None or 0 <= i < len(plan.inputs) for i in indices):
        raise ValueError(f"attribute 'zero_points' must name two inputs, not {list(indices)}")
    points = [None if index is None else plan.inputs[index] for index in indices]
    for point, factor in zip(points, factors, strict=True):
        if point:
            require_dtype("a zero point", point, [factor.dtype] if factor.dtype in BYTES else BYTES)
            require_dtype("an input with a zero point", factor, BYTES)
    a_zero, b_zero = (point and point.broadcast_to(shape) for point in points)
    return a_zero, b_zero


def arithmetic_for(
    plan: Plan, a: Source, b: Source, zero_points: ZeroPoints = (None, None), row_axes: int = 0
) -> Arithmetic:
    a_zero, b_zero = (() if t is None else (strided(t, row_axes),) for t in zero_points)
    if a_zero and a_zero[0].cols:
        raise ValueError("the first input's zero point varies along the output's columns")
    tf32 = b.dtype == np.float32 and plan.device.tf32
    return Arithmetic(
        integer=b.dtype in BYTES,
        tf32=tf32,
        rounds=(tf32, tf32),
        tf32x3=False,
        in_fp32=not tf32 and (b.dtype == np.float32 or not plan.device.capability),
        a_offset=bool(a_zero) or a.dtype == np.uint8,
        b_offset=bool(b_zero) or b.dtype == np.uint8,
        a_zero=a_zero,
        b_zero=b_zero,
        float8=TRITON_FLOAT8S.get(b.dtype.name, ""),
    )


def prefetch_of(plan: Plan, weight: Tensor, most_bytes: int = 8 * 2**20) -> tuple[Prefetch, ...]:
    """Weights come from DRAM in a real run. Asking for all of them at once hides its latency."""
    is_weight = plan.device.capability and weight.buffer.constant
    if not is_weight or weight.span * weight.dtype.itemsize > most_bytes:
        return ()
    return (Prefetch(weight, weight.span, 128 // weight.dtype.itemsize),)


@triton.jit
def prefetch_lines(pointers: tl.tensor, ELEMENTS: tl.constexpr) -> None:
    """Into the L2 cache, so many from each pointer on."""
    for at in tl.static_range(0, ELEMENTS, 1024 // pointers.dtype.element_ty.primitive_bitwidth):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointers + at], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch(regions: "tuple[Prefetch, ...]", threads: tl.tensor) -> None:
    for i in tl.static_range(len(regions)):
        chunk = threads.shape[0] * regions[i].line
        for start in range(
            tl.program_id(0) * chunk, regions[i].elements, tl.num_programs(0) * chunk
        ):
            at = tl.minimum(start + threads * regions[i].line, regions[i].elements - 1)
            prefetch_lines(regions[i].pointer + at, 1)


@triton.jit
def zero_sums(arithmetic: Arithmetic, M: tl.constexpr, N: tl.constexpr) -> "Sums":
    products = tl.zeros((M, N), tl.int32 if arithmetic.integer else tl.float32)
    return products, tl.zeros((M, 16), tl.int32), tl.zeros((1, N), tl.int32)


@triton.jit
def load_zero(
    point: "tuple[Operand, ...]",
    pointer: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tl.tensor:
    """The value that stands for zero in the tensor at `pointer`, and so fills its padding."""
    if len(point) > 0:
        zero = load_tile(point[0], rows, cols, row_mask, col_mask)
    else:
        zero = tl.zeros((1, 1), pointer.dtype.element_ty)
    return zero


@triton.jit
def _signed(x: tl.tensor) -> tl.tensor:
    """Triton multiplies only int8, so uint8 is moved down by 128, zero point and all."""
    if x.dtype == tl.uint8:
        x = (x ^ 0x80).to(tl.int8, bitcast=True)
    return x


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, a bias that adds up over layers. Adding floats keeps NaN and Inf."""
    power_of_2 = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    rounded = (x + power_of_2 * (1.0 / 2048)).to(tl.int32, bitcast=True) & -(1 << 13)
    return rounded.to(tl.float32, bitcast=True)


@triton.jit
def float_dot(a: tl.tensor, b: tl.tensor, products: tl.tensor, arithmetic: Arithmetic) -> tl.tensor:
    """`products + a @ b`, with `a` rounded to the type of `b`."""
    if arithmetic.tf32x3:
        products = tl.dot(a.to(tl.float32), b, products, input_precision="tf32x3")
    elif arithmetic.tf32:
        if arithmetic.rounds[0]:
            a = round_to_tf32(a.to(tl.float32))
        if arithmetic.rounds[1]:
            b = round_to_tf32(b)
        products = tl.dot(a, b, products, input_precision="tf32")
    elif arithmetic.in_fp32:
        a, b = a.to(b.dtype).to(tl.float32), b.to(tl.float32)
        products = tl.dot(a, b, products, input_precision="ieee")
    else:
        products = tl.dot(a.to(b.dtype), b, products)
    return products


@triton.constexpr_function
def _named(dtype: str) -> tl.dtype:
    return tl.dtype(dtype)


@triton.jit
def multiply_add(sums: "Sums", a: tl.tensor, b: tl.tensor, arithmetic: Arithmetic) -> "Sums":
    products, a_sums, b_sums = sums
    if arithmetic.integer:
        a, b = _signed(a), _signed(b)
        products = tl.dot(a, b, products, out_dtype=tl.int32)
        if arithmetic.b_offset:
            a_sums = tl.dot(a, tl.full((a.shape[1], 16), 1, tl.int8), a_sums, out_dtype=tl.int32)
        if arithmetic.a_offset:
            b_sums += tl.sum(b.to(tl.int32), 0, keep_dims=True)
    elif arithmetic.float8 != "":
        a, b = (
            a.to(_named(arithmetic.float8), bitcast=True),
            b.to(_named(arithmetic.float8), bitcast=True),
        )
        products = tl.dot(a, b, products, max_num_imprecise_acc=min(a.shape[1], 128))
    else:
        products = float_dot(a, b, products, arithmetic)
    return products, a_sums, b_sums


@triton.jit
def total(
    sums: "Sums", a_zero: tl.tensor, b_zero: tl.tensor, depth: tl.tensor, arithmetic: Arithmetic
) -> tl.tensor:
    """The sum of (a - a_zero) * (b - b_zero) over `depth` terms, masked ones included."""
    products, a_sums, b_sums = sums
    if arithmetic.a_offset:
        products -= _signed(a_zero).to(tl.int32) * b_sums
    if arithmetic.b_offset:
        a_sums = tl.max(a_sums, 1, keep_dims=True)
        products -= (a_sums - depth * _signed(a_zero).to(tl.int32)) * _signed(b_zero).to(tl.int32)
    return products


@triton.jit
def _halved(terms: tl.tensor) -> tl.tensor:
    if terms.shape[1] > 1:
        even, odd = tl.split(tl.reshape(terms, terms.shape[0], terms.shape[1] // 2, 2))
        result = _halved(even + odd)
    else:
        result = terms
    return result


@triton.jit
def sum_in_threads(tiles: tl.tensor) -> tl.tensor:
    """Of a tile for each warp. Splits bring an element's terms together, and `tl.sum` shuffles."""
    terms = tl.trans(tl.reshape(tiles, tiles.shape[0], tiles.shape[1] * tiles.shape[2]))
    return tl.reshape(_halved(terms), tiles.shape[1], tiles.shape[2])


@triton.jit
def fragment_row(index: tl.tensor) -> tl.tensor:
    """Which of a first factor's 64 rows tensor cores expect at this place in four warps.

    From its lowest bits, `index` counts lanes, warps and registers.
    """
    return (index >> 2 & 7) | (index >> 7 & 1) << 3 | (index >> 5 & 3) << 4
