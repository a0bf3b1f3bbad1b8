"""The rows that move data."""

import numpy as np
import onnxruntime as ort
from onnx import numpy_helper

from .builder import require

_END = np.iinfo(np.int64).max


def divisor(g, size):
    return g.choice([factor for factor in range(1, size + 1) if size % factor == 0])


def some_axes(g, x):
    """One or more, in any order, and counted from either end."""
    return list(
        {axis % x.rank: axis for axis in (g.axis(x) for _ in range(g.randint(1, 3)))}.values()
    )


def _size_of(g, x, axis):
    """A vector of one size, read from x's shape at run time if it is dynamic."""
    if isinstance(x.dims[axis], int):
        return [x.dims[axis]]
    return g.op("Gather", g.op("Shape", x), [axis])


def _shape_from(g, sizes):
    require(sizes)
    if all(isinstance(size, list) for size in sizes):
        return [size for [size] in sizes]
    return g.op("Concat", *sizes, axis=0)


def reshape(g, x):
    """Merges two axes, splits one, or swaps the sizes of two."""
    axis = g.axis(x) % x.rank
    kind = g.choice(["merge", "split", "split", "swap"]) if axis + 1 < x.rank else "split"
    before = [[0] if g.chance(0.3) else _size_of(g, x, index) for index in range(axis)]
    after = [_size_of(g, x, index) for index in range(axis + 1 + (kind != "split"), x.rank)]
    if kind == "split":
        factor = divisor(g, x.size(axis))
        middle = [[factor], [g.choice([-1, x.size(axis) // factor])]]
    elif kind == "swap":
        middle = [_size_of(g, x, axis + 1), _size_of(g, x, axis)]
    elif g.chance():
        middle = [[-1]]
    else:
        middle = [g.op("Mul", _size_of(g, x, axis), _size_of(g, x, axis + 1))]
    shape = _shape_from(g, before + middle + after)
    return g.op("Reshape", x, shape, allowzero=1 if g.chance(0.15) else None)


def transpose(g, x):
    require(x.rank > 1)
    last = x.rank - 1
    layouts = [0, *range(2, x.rank), 1], [0, last, *range(1, last)]
    return g.op("Transpose", x, perm=g.choice([*layouts, g.sample(range(x.rank), x.rank), None]))


def squeeze(g, x):
    units = [axis for axis, dim in enumerate(x.dims) if dim == 1]
    require(units)
    return g.op("Squeeze", x, axes=[g.choice(units)])


def slice_(g, x):
    axes = some_axes(g, x)
    forwards = [(0, _END, 1), (1, _END, 1), (0, -1, 1), (0, 2, 1), (-2, 9, 1)]
    strided = [(0, _END, 2), (1, _END, 2), (-1, -_END, -1), (-2, 0, -2), (1, 1, 1)]
    ranges = [g.choice(forwards if g.chance(0.6) else strided) for _ in axes]
    starts, ends, steps = map(list, zip(*ranges, strict=True))
    steps = None if set(steps) == {1} else steps
    return g.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


def split(g, x):
    axis = g.axis(x)
    if g.chance(0.3):
        count = 2 if g.opset >= 18 else None
        return g.choice(g.op("Split", x, axis=axis, num_outputs=count, outputs=2))
    cuts = sorted(g.integers(0 if g.chance(0.1) else 1, max(x.size(axis) - 1, 1), g.randint(1, 2)))
    sizes = np.diff([0, *cuts, x.size(axis)]).tolist()
    return g.choice(g.op("Split", x, axis=axis, split=sizes, outputs=len(sizes)))


def concat(g, x):
    axis = g.axis(x)

    def along(dims, size):
        return [size if index == axis % x.rank else dim for index, dim in enumerate(dims)]

    def part():
        if g.chance(0.6):
            return g.earlier(lambda y: along(y.dims, 1) == along(x.dims, 1))
        return g.weight(along(x.dims, 0 if g.chance(0.1) else g.dim()))

    parts = [x, *(part() for _ in range(g.randint(1, 2)))]
    return g.op("Concat", *g.sample(parts, len(parts)), axis=axis)


def expand(g, x):
    if g.chance(0.3):
        return g.op("Expand", x, g.op("Shape", g.earlier(lambda y: y.rank >= max(x.rank, 1))))
    sizes = [
        [g.randint(1, 3)] if dim == 1 else [1] if g.chance() else _size_of(g, x, axis)
        for axis, dim in enumerate(x.dims)
    ]
    return g.op("Expand", x, _shape_from(g, [[2]] * g.chance(0.3) + sizes))


def pad(g, x):
    require(x.rank)
    mode, first = g.choice([None, None, "edge", "reflect", "wrap"]), g.choice([0, 2, 2])
    require(mode is None or all(array.size for array in x.arrays))
    require(mode != "wrap" or g.opset >= 19)
    low = -1 if mode is None and g.chance(0.2) else 0
    pads = [g.randint(low, 2) * (axis >= first) for axis in [*range(x.rank)] * 2]
    if mode == "wrap" and ort.__version__.startswith("1.30."):  # It reads past a shorter axis.
        require(all(np.less_equal(pads, array.shape * 2).all() for array in x.arrays))
    fill = {"constant_value" if g.opset >= 11 else "value": g.choice([None, None, 0.0, 1.5])}
    return g.op("Pad", x, pads=pads, mode=mode, **fill)


def gather(g, x):
    axis = g.axis(x)
    size = min(array.shape[axis] for array in x.arrays)
    require(size)
    if g.chance(0.3):
        return g.op("Gather", x, np.arange(g.randrange(size), size, g.randint(1, 2)), axis=axis)
    shape = g.choice([(), (1,), (3,), (2, 2)])
    return g.op("Gather", x, g.numbers.integers(-size * (g.opset >= 11), size, shape), axis=axis)


def gather_elements(g, x):
    axis = g.axis(x)
    smallest = np.min([array.shape for array in x.arrays], axis=0)
    require(smallest.all())
    shape = [g.randint(1, 3 if a == axis % x.rank else n) for a, n in enumerate(smallest)]
    indices = g.numbers.integers(-smallest[axis], smallest[axis], shape)
    return g.op("GatherElements", x, indices, axis=axis)


def gather_nd(g, x):
    require(x.rank)
    sizes = np.min([array.shape for array in x.arrays], axis=0)[: g.randint(1, x.rank)]
    require(sizes.all())
    return g.op(
        "GatherND", x, g.numbers.integers(-sizes, sizes, (*g.integers(1, 3, 2), len(sizes)))
    )


def grid_sample(g, x):
    require(x.rank == 4 and all(array.size for array in x.arrays))
    grid = g.weight([x.dims[0], g.dim(), g.dim(), 2])
    rules = {
        "padding_mode": g.choice([None, "border", "reflection"]),
        "align_corners": g.randint(0, 1),
    }
    return g.op("GridSample", x, grid, mode=g.choice([None, None, "nearest"]), **rules)


def roll(g, x):
    axis, start = g.axis(x), g.randint(-3, 3)
    ranges = (start, _END), (0, start)
    parts = [g.op("Slice", x, starts=[a], ends=[b], axes=[axis]) for a, b in ranges]
    return g.op("Concat", *parts, axis=axis)


def shuffle(g, x):
    """Windows, heads and channel shuffles all split axes, reorder them and merge them again."""
    return reshape(g, transpose(g, reshape(g, x)))


def depth_to_space(g, x):
    return g.op("DepthToSpace", x, blocksize=2, mode=g.choice([None, "CRD"]))


def whole_factors(g, x):
    require(x.rank)
    first = g.choice([0, 2, 2])
    return [float(g.randint(1, 3) if axis >= first else 1) for axis in range(x.rank)]


def resize(g, x):
    scales = whole_factors(g, x)
    if g.chance(0.2):
        scales[-1] = g.choice([0.5, 1.5])
    rules = {
        "mode": g.choice([None] * 4 + ["linear", "cubic"]),
        "coordinate_transformation_mode": g.choice([None, None, "asymmetric", "align_corners"]),
        "nearest_mode": g.choice([None, None, "floor", "round_prefer_ceil"]),
    }
    if g.chance(0.3):
        sizes = [max(int(x.size(axis) * scale), 1) for axis, scale in enumerate(scales)]
        return g.op("Resize", x, sizes=sizes, **rules)
    return g.op("Resize", x, scales=scales, **rules)


def positions(g, x):
    axis = g.axis(x) % x.rank
    size = g.op("Gather", g.op("Shape", x), axis)
    steps = g.op("Range", *g.choice([(0, size, 1), (size, 0, -1)]))
    ramp = g.op("Reshape", g.op("Cast", steps, to=1), [-1, *[1] * (x.rank - 1 - axis)])
    return g.op(g.choice(["Add", "Mul"]), x, ramp)


def constant_of_shape(g, x):
    fill = numpy_helper.from_array(np.float32([g.choice([0, 1.5])]))
    return g.op("ConstantOfShape", g.op("Shape", x), value=fill)


def trilu(g, x):
    k = g.randint(-2, 2) if g.chance(0.7) else g.op("Sub", g.op("Gather", g.op("Shape", x), 0), 3)
    return g.op("Trilu", x, k, upper=g.randint(0, 1))
