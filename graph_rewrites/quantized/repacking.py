"""A file's quantised constants, in the form that `DequantizeBlocks` reads.

Nothing is expanded, and a constant that is in that form already is not even copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from ..graph.arrays import transposed
from ..graph.dims import dims_of, static
from ..graph.quantized import Packing
from ..graph.rounding import overflows, rounded, underflows
from ..graph.values import FLOATS, RESHAPES, add_constant, constant_of, producer_of
from ..report import Refusal, require

_BITS = {ir.DataType[f"{sign}INT{bits}"]: bits for sign in ("", "U") for bits in (2, 4, 8)}
_KEY = "repacked"


def from_bytes(
    packed: ir.Value, scales: ir.Value, zero_points: ir.Value | None, rows: int, packing: Packing
) -> list[ir.Value]:
    """From rows that are packed already, in any shape. Zero points of uint8 are packed too."""
    require(packing.bits in _BITS.values(), f"there is no kernel for {packing.bits} bits")
    stored = [_repacked(packed, _as_rows, rows), _repacked(scales, _as_rows, rows, packing.blocks)]
    if zero_points is None:
        return stored
    if zero_points.dtype in FLOATS:
        points = _repacked(zero_points, _as_rows, rows, packing.blocks)
    else:
        points = _repacked(zero_points, _unpacked, rows, packing.blocks, packing.bits)
    return _with_zero_points(stored, points, packing)


def from_integers(
    integers: ir.Value,
    scales: ir.Value,
    zero_points: ir.Value | None,
    axis: int,
    block_size: int,
    dtype: ir.DataType | None,
) -> tuple[list[ir.Value], Packing]:
    """From a matrix of one of ONNX's integer types, whose blocks run along `axis`.

    The scales and the zero points are matrices too, or have one number for each row or for all.
    `dtype` is that of the dequantised matrix.
    """
    if integers.dtype not in _BITS or (shape := data_of(integers).shape).count(0):
        raise Refusal("its weight is empty, or does not have integers of 2, 4 or 8 bits")
    if dtype is None or not {dtype, scales.dtype} <= set(FLOATS):
        raise Refusal("it is not in float32, float16 or bfloat16")
    bits, size, rows = _BITS[integers.dtype], shape[axis], shape[1 - axis]
    packing = Packing(bits, min(block_size, size), size)
    grid = axis, rows, packing.blocks
    stored = [
        _repacked(integers, _packed, shape, axis, bits),
        _repacked(scales, _scale_grid, dtype.numpy(), *grid),
    ]
    if zero_points is not None:
        points = _repacked(zero_points, _unsigned_grid, bits, *grid)
    elif integers.dtype.is_signed():
        return stored, packing
    else:
        points = _repacked(scales, _zeros, rows, packing.blocks)
    return _with_zero_points(stored, points, packing), packing


def data_of(value: ir.Value) -> np.ndarray:
    """The elements of a constant, also behind Reshapes."""
    array, shape = constant_of(_source_of(value)), static(dims_of(value))
    if array is None or shape is None or math.prod(shape) != array.size:
        raise Refusal("its weight, its scales or its zero points are not constant")
    return array.reshape(shape)


def _source_of(value: ir.Value) -> ir.Value:
    while (reshape := producer_of(value, *RESHAPES)) and reshape.inputs[0]:
        value = reshape.inputs[0]
    return value


def _repacked(value: ir.Value, convert: Callable[..., np.ndarray], *args: Hashable) -> ir.Value:
    """Readers that want the same of a constant share the result, as tied weights must."""
    array, source = data_of(value), _source_of(value)
    assert source.graph is not None
    known = source.meta.setdefault(_KEY, {})
    if constant_of(known.get(key := (convert, *args))) is None:
        known[key] = add_constant(source.graph, f"{source.name}_blocks", convert(array, *args))
    return known[key]


def _with_zero_points(stored: list[ir.Value], points: ir.Value, packing: Packing) -> list[ir.Value]:
    return stored if (data_of(points) == packing.default_zero).all() else [*stored, points]


def _as_rows(array: np.ndarray, rows: int, length: int = -1) -> np.ndarray:
    require(length < 0 or array.size == rows * length, "it lacks a number for each block")
    return array.reshape(rows, length)


def _grid(array: np.ndarray, axis: int, rows: int, blocks: int) -> np.ndarray:
    if array.size == 1 or array.shape == (rows,):
        require(blocks == 1, "it lacks a number for each block")
        return np.broadcast_to(array.reshape(-1, 1), (rows, 1)).copy()
    grid = array if axis else array.T
    require(grid.shape == (rows, blocks), "it lacks a number for each block")
    return np.ascontiguousarray(grid)


def _scale_grid(array: np.ndarray, dtype: np.dtype, *grid: int) -> np.ndarray:
    fits = array.dtype == dtype or not (overflows(array, dtype) or underflows(array, dtype))
    require(fits, f"its scales do not fit {dtype}")
    return _grid(rounded(array, dtype), *grid)


def _unsigned_grid(array: np.ndarray, bits: int, *grid: int) -> np.ndarray:
    return _grid(_unsigned(array, bits), *grid)


def _zeros(_: np.ndarray, rows: int, blocks: int) -> np.ndarray:
    return np.zeros((rows, blocks), np.uint8)


def _unsigned(array: np.ndarray, bits: int) -> np.ndarray:
    """Signed integers move up by half their range, which is the default zero point."""
    is_signed = ir.DataType.from_numpy(array.dtype).is_signed()
    result = array.view(np.uint8) & np.uint8(2**bits - 1)
    result ^= np.uint8(is_signed << (bits - 1))
    return result


def _packed(array: np.ndarray, shape: tuple[int, int], axis: int, bits: int) -> np.ndarray:
    """It is packed before it is transposed, which is the slow part."""
    per_byte, integers = 8 // bits, np.moveaxis(_unsigned(array.reshape(shape), bits), axis, 1)
    packed = integers[:, ::per_byte].copy(order="K")
    for place in range(1, per_byte):
        part = integers[:, place::per_byte]
        packed[:, : part.shape[1]] |= part << place * bits
    return packed if axis else transposed(packed.T, (1, 0))


def _unpacked(array: np.ndarray, rows: int, length: int, bits: int) -> np.ndarray:
    packed = _as_rows(array, rows, -(-length * bits // 8))
    integers = packed[:, :, None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.ascontiguousarray(integers.reshape(rows, -1)[:, :length])
