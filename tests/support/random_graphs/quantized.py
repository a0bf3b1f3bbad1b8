"""Layers between QuantizeLinear and DequantizeLinear, on an input of their own.

Every scale is a power of two, so all sums are exact and even a tie has one right answer.
"""

import math

import numpy as np

from . import movement
from .builder import require
from .windows import groups_of, window_of

_BYTES = (np.int8, np.uint8)


def _integers(g, shape, dtype, spread=256):
    middle = 128 * (dtype == np.uint8)
    return np.asarray(g.numbers.integers(middle - spread // 2, middle + spread // 2, shape), dtype)


def _scales(g, shape, exponent):
    return np.asarray(2.0 ** (exponent + g.numbers.integers(0, 2, shape)), np.float32)


def _grid(g, dtype, shape=()):
    lowest = np.full(shape, np.iinfo(dtype).min, dtype)
    zero = g.choice([lowest, np.zeros(shape, dtype), _integers(g, shape, dtype, 64)])
    return _scales(g, shape, -5), zero


def _pair(g, x, grid):
    if x.rank and g.chance(0.1):
        axis = g.axis(x)
        grid = _grid(g, g.choice(_BYTES), (x.size(axis),))
        return g.op(
            "DequantizeLinear", g.op("QuantizeLinear", x, *grid, axis=axis), *grid, axis=axis
        )
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid), *grid)


def _weight(g, shape, axis):
    """Now and then its scales lie along another axis than that of the channels."""
    axis = axis if g.chance(0.9) else g.randrange(len(shape))
    dtype, grid = g.choice(_BYTES), (shape[axis],) if g.opset >= 13 and g.chance() else ()
    scales = _scales(g, grid, -7 - round(math.log2(math.prod(shape) / shape[axis]) / 2))
    zero = _integers(g, grid, dtype, 16) if dtype == np.uint8 or g.chance(0.2) else None
    integers = _integers(g, shape, dtype, g.choice([64, 256]))
    return g.op("DequantizeLinear", integers, scales, zero, axis=axis if grid else None)


def _bias(g, count):
    integers = g.numbers.integers(-500, 500, count).astype(np.int32)
    return g.op("DequantizeLinear", integers, 2.0**-9) if g.chance() else integers * 2.0**-9


def _conv(g, x, grid):
    window, (group, reads, writes) = window_of(g, x), groups_of(g, x)
    w = _weight(g, (group * writes, reads, *window["kernel_shape"]), 0)
    bias = _bias(g, group * writes) if g.chance() else None
    return g.op("Conv", x, w, bias, group=group, **window)


def _matmul(g, x, grid):
    depth, columns = x.size(-1), g.randint(1, 6)
    if g.chance(0.3):
        return g.op("MatMul", x, _pair(g, g.input([depth, g.dim()]), _grid(g, g.choice(_BYTES))))
    is_transposed = g.chance(0.3)
    w = _weight(g, (columns, depth), 0) if is_transposed else _weight(g, (depth, columns), 1)
    y = g.op("MatMul", x, g.op("Transpose", w) if is_transposed else w)
    return g.op("Add", y, _bias(g, columns)) if g.chance() else y


def _gemm(g, x, grid):
    x = x if x.rank == 2 else g.op("Flatten", x, axis=g.randint(0, x.rank))
    trans_a, trans_b, columns = int(g.chance(0.2)), g.randint(0, 1), g.randint(1, 6)
    shape = (x.size(1 - trans_a), columns)
    w = _weight(g, shape[::-1] if trans_b else shape, 1 - trans_b)
    factors = {"alpha": g.choice([None, -0.5]), "beta": g.choice([None, 0.0, 2.0])}
    return g.op("Gemm", x, w, _bias(g, columns), transA=trans_a, transB=trans_b, **factors)


def _joined(g, x, grid):
    other = _pair(
        g, g.op("Neg", x) if g.chance() else g.input(x.dims), g.choice([grid, _grid(g, np.int8)])
    )
    op_type = g.choice(["Add", "Add", "Concat", "Concat", "Mul", "Sub"])
    return g.op(op_type, x, other, axis=g.axis(x) if op_type == "Concat" else None)


def _moved(g, x, grid):
    def upsample(g, x):
        return g.op("Resize", x, scales=movement.whole_factors(g, x))

    def pool(g, x):
        return g.op("MaxPool", x, **window_of(g, x))

    moves = movement.gather, movement.pad, movement.reshape, movement.slice_, movement.transpose
    return g.choice([*moves, upsample, pool, pool])(g, x)


def _clamped(g, x):
    if g.chance():
        return g.op("Relu", x)
    return g.op("Clip", x, min=g.choice([None, 0.0]), max=g.choice([None, 1.0, 32.0]))


_LAYERS = (_conv, _conv, _gemm, _joined, _joined, _matmul, _moved, _moved)


def layers(g, x):
    require(g.opset >= 10)
    dtype = g.choice([*_BYTES, *_BYTES, *[np.int16] * (g.opset >= 21)])
    with g.exactly():
        grid = _grid(g, dtype)
        x = _pair(g, g.input(x.dims), grid)
        for layer in g.choices(_LAYERS[3:] if x.rank not in (3, 4) else _LAYERS, k=g.randint(1, 3)):
            x = layer(g, x, grid)
            x = _clamped(g, x) if g.chance(0.3) else x
            grid = grid if g.chance(0.6 if layer is _moved else 0.1) else _grid(g, dtype)
            x = _pair(g, x, grid)
    return x
