"""What a random graph is made of. A row takes the builder and a float32 value, and returns one.

Each is named after the op that it is there for. It may propose what is invalid: see builder.py.
"""

import math
from functools import partial

import numpy as np
from onnx import TensorProto

from . import exact, movement, quantized
from .builder import require
from .windows import groups_of, window_of

_ACTIVATIONS = (
    *("Abs", "Celu", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("LeakyRelu", "Mish", "Neg", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
)
_TRIGONOMETRY = ("Asinh", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan")


def _partner(g, x):
    """An earlier value, or a new one, that broadcasts with x."""

    def broadcasts(other):
        pairs = zip(reversed(x.dims), reversed(other.dims), strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    if g.chance():
        return g.earlier(broadcasts)
    dims = [g.dim() if dim == 1 and g.chance(0.2) else g.choice([dim, 1]) for dim in x.dims]
    return g.weight(dims[g.randint(0, x.rank) :])


def _binary(op_types, g, x):
    return g.op(g.choice(op_types), *g.sample([x, _partner(g, x)], 2))


def _where(g, x):
    """Both sides meet where a computed condition changes, so rounding cannot flip the result."""
    other = _partner(g, x)
    if g.chance():
        return g.op("Where", g.op(g.choice(["Greater", "Less"]), x, other), x, other)
    return g.op("Where", g.weight([g.choice([d, 1]) for d in x.dims], dtype=bool), x, other)


def _maybe_bias(g, dims):
    return g.weight(dims) if g.chance() else None


def _conv(g, x):
    window, (group, reads, writes) = window_of(g, x), groups_of(g, x)
    taps = [reads, *window["kernel_shape"]]
    w = g.weight([group * writes, *taps], math.prod(taps))
    return g.op("Conv", x, w, _maybe_bias(g, [group * writes]), group=group, **window)


def _conv_transpose(g, x):
    window, (group, reads, writes) = window_of(g, x), groups_of(g, x)
    kernel, strides = window["kernel_shape"], window["strides"]
    if window.get("pads") and g.chance():
        window["output_padding"] = [g.randrange(stride) for stride in strides]
    elif window.get("pads") and g.chance():
        steps = zip(kernel, strides, window["dilations"] or [1, 1, 1], strict=False)
        window["pads"] = None
        window["output_shape"] = [
            (x.size(2 + axis) - 1) * stride + 1 + g.randint(0, (size - 1) * dilation)
            for axis, (size, stride, dilation) in enumerate(steps)
        ]
    w = g.weight([group * reads, writes, *kernel], reads * math.prod(kernel))
    return g.op("ConvTranspose", x, w, _maybe_bias(g, [group * writes]), group=group, **window)


def _integer_product(op_type, g, x, weight_dims, **attributes):
    """On a new input of x's shape, since quantising x would turn rounding into whole steps."""
    operands = g.input(x.dims, np.uint8), g.weight(weight_dims, dtype=np.uint8)
    zero_points = [g.weight([], dtype=np.uint8) for _ in range(g.randint(0, 2))]
    product = g.op(op_type, *operands, *zero_points, **attributes)
    return g.op("Mul", g.op("Cast", product, to=TensorProto.FLOAT), 2.0**-15)


def _dynamic_product(g, x):
    """On a new input too."""
    require(x.rank)
    q, scale, zero = g.op("DynamicQuantizeLinear", g.input(x.dims), outputs=3)
    weight = g.weight([x.size(-1), g.dim()], dtype=np.uint8)
    sums = g.op("MatMulInteger", q, weight, zero, g.weight([], dtype=np.uint8))
    return g.op("Mul", g.op("Cast", sums, to=TensorProto.FLOAT), g.op("Mul", scale, 2.0**-9))


def _conv_integer(g, x):
    window, (group, reads, writes) = window_of(g, x), groups_of(g, x)
    dims = [group * writes, reads, *window["kernel_shape"]]
    return _integer_product("ConvInteger", g, x, dims, group=group, **window)


def _pool(op_type, flags, g, x):
    window = window_of(g, x)
    flags = [flag for flag in flags if g.chance(0.4) and window.get("pads")]
    if "count_include_pad" in flags:  # For a window that overhangs, ONNX Runtime has two divisors.
        sides = zip(x.dims[2:], window["kernel_shape"], strict=True)
        require(not any(isinstance(size, int) and size < taps for size, taps in sides))
    return g.op(op_type, x, **window, **dict.fromkeys(flags, 1))


def _matmul(g, x):
    require(x.rank)
    if g.chance(0.25):
        return g.op("MatMul", x, g.earlier(lambda other: other.dims[-2:][:1] == x.dims[-1:]))
    if g.chance(0.2):
        return g.op("MatMul", g.weight([g.dim(), x.dims[-2:][0]], 4), x)
    batch = [g.choice([dim, 1]) for dim in x.dims[:-2]] if g.chance(0.3) else []
    columns = [] if not batch and g.chance(0.1) else [g.choice([x.dims[-1], g.dim()])]
    return g.op("MatMul", x, g.weight([*batch, x.dims[-1], *columns], 4))


def _quantized_weight(g, x):
    """A product by it, and perhaps a lookup in it as well."""
    size, rows, axis = x.size(-1), g.randint(1, 6), g.randint(0, 1)
    block = g.choice([None, 2, 3, 16]) if g.opset >= 21 else None
    grid = (rows, -(-size // block)) if block else g.choice([(), (rows,)])
    dtype = g.choice([np.int8, np.uint8])
    q, zero = (g.numbers.integers(0, 256, shape).astype(dtype) for shape in ((rows, size), grid))
    stored = q, g.numbers.uniform(0.002, 0.01, grid), *[zero] * g.chance()
    stored = (np.transpose(each) if axis == 0 else each for each in stored)
    w = g.op("DequantizeLinear", *stored, axis=axis if block else 1 - axis, block_size=block)
    if axis and g.chance(0.3):
        x = g.op("Add", x, g.op("Gather", w, np.array(g.integers(-rows, rows - 1, 1))))
    return g.op("MatMul", x, g.op("Transpose", w) if axis else w)


def _gemm(g, x):
    x = x if x.rank == 2 else g.op("Flatten", x, axis=g.randint(0, x.rank))
    trans_a, trans_b, columns = int(g.chance(0.2)), g.randint(0, 1), g.dim()
    rows, inner = x.dims[trans_a], x.dims[1 - trans_a]
    w = g.weight([columns, inner] if trans_b else [inner, columns], 4)
    c = _maybe_bias(g, g.choice([[columns], [columns], [], [rows, 1], [rows, columns]]))
    alpha, beta = g.choice([None, -0.5]), g.choice([None, 0.0, 2.0])
    return g.op("Gemm", x, w, c, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta)


def _over_something(x, axes):
    """ONNX Runtime's mean or maximum of nothing is a number of its own choosing, or a crash."""
    require(all(array.shape[axis] for array in x.arrays for axis in axes))


def _reduce(op_type, g, x):
    axes = movement.some_axes(g, x)
    if op_type in ("ReduceMean", "ReduceMax", "ReduceMin"):
        _over_something(x, axes)
    return g.op(op_type, x, axes=axes, keepdims=g.randint(0, 1))


def _global_pool(op_type, g, x):
    _over_something(x, range(2, x.rank))
    return g.op(op_type, x)


def _layer_norm(op_type, g, x):
    axis = -1 if g.chance(0.7) else g.axis(x)
    row = x.dims[axis:]
    bias = _maybe_bias(g, row) if op_type == "LayerNormalization" else None
    return g.op(op_type, x, g.weight(row), bias, axis=axis, epsilon=g.choice([None, 0.1]))


def _spelled_norm(g, x):
    axes = movement.some_axes(g, x)
    _over_something(x, axes)
    if g.chance(0.7):
        x = g.op("Sub", x, g.op("ReduceMean", x, axes=axes))
    variance = g.op("ReduceMean", g.op("Mul", x, x), axes=axes)
    return g.op("Div", x, g.op("Sqrt", g.op("Add", variance, 0.01)))


def _softmax(g, x):
    return g.op(g.choice(["Softmax", "LogSoftmax"]), x, axis=g.axis(x))


def _spelled_softmax(g, x):
    axes = [g.axis(x)]
    _over_something(x, axes)
    shifted = g.op("Sub", x, g.op("ReduceMax", x, axes=axes))
    powers = g.op("Exp", shifted)
    total = g.op("ReduceSum", powers, axes=axes)
    return g.op("Div", powers, total) if g.chance() else g.op("Sub", shifted, g.op("Log", total))


def _per_channel(g, x, count):
    return [g.weight([x.size(1)]) for _ in range(count)]


def _batch_norm(g, x):
    variance = g.numbers.uniform(0.5, 2, x.size(1))
    return g.op("BatchNormalization", x, *_per_channel(g, x, 3), variance)


def _group_norm(op_type, g, x):
    _over_something(x, range(2, x.rank))
    # ONNX Runtime scales before it subtracts the mean, and so loses the digits of a large one.
    require(all((abs(array) < 10).all() for array in x.arrays))
    if op_type == "InstanceNormalization" and g.chance(0.4):  # As exporters write GroupNorm.
        rows = g.op("Reshape", x, [0, movement.divisor(g, x.size(1)), -1])
        _over_something(x, [0])
        rows = g.op(op_type, rows, *_per_channel(g, rows, 2), epsilon=0.01)
        return g.op("Reshape", rows, g.op("Shape", x))
    groups = movement.divisor(g, x.size(1)) if op_type == "GroupNormalization" else None
    return g.op(op_type, x, *_per_channel(g, x, 2), num_groups=groups, epsilon=0.01)


def _projections(g, x):
    """The number of heads, their size, and queries, keys and values as [batch, length, width]."""
    require(x.rank == 3)
    heads, size, width = g.randint(1, 3), g.choice([2, 4, 5]), x.size(2)
    if g.chance(0.3):
        packed = g.op("MatMul", x, g.weight([width, 3 * heads * size], width))
        return heads, size, g.op("Split", packed, axis=2, split=[heads * size] * 3, outputs=3)
    memory = x if g.chance(0.7) else g.input([x.dims[0], g.dim(), width])
    _over_something(memory, [1])
    weights = [g.weight([width, heads * size], width) for _ in range(3)]
    return heads, size, list(map(partial(g.op, "MatMul"), [x, memory, memory], weights))


def _split_heads(g, x, heads, size, perm=(0, 2, 1, 3)):
    return g.op("Transpose", g.op("Reshape", x, [0, 0, heads, size]), perm=perm)


def _attention_op(g, x):
    require(g.opset >= 23)
    heads, size, (q, k, v) = _projections(g, x)
    options = {"is_causal": g.choice([None, 1]), "scale": g.choice([None, 0.3])}
    mask = _maybe_bias(g, [q.dims[1], k.dims[1]])
    if g.chance():
        return g.op("Attention", q, k, v, mask, q_num_heads=heads, kv_num_heads=heads, **options)
    return g.op("Attention", *(_split_heads(g, y, heads, size) for y in (q, k, v)), mask, **options)


def _spelled_attention(g, x):
    heads, size, (q, k, v) = _projections(g, x)
    q, v = (_split_heads(g, y, heads, size) for y in (q, v))
    scores = g.op("MatMul", q, _split_heads(g, k, heads, size, (0, 2, 3, 1)))
    scores = g.op(g.choice(["Mul", "Div"]), scores, g.choice([0.5, 1.5]))
    if g.chance():
        scores = g.op("Add", scores, g.weight([g.choice([dim, 1]) for dim in scores.dims]))
    y = g.op("MatMul", g.op("Softmax", scores, axis=3), v)
    if g.chance(0.3):
        return y
    return g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, heads * size])


def _recurrence(op_type, gates, g, x):
    require(x.rank == 3 and all(array.size for array in x.arrays))
    direction, size = g.choice(["forward", "reverse", "bidirectional"]), g.randint(1, 5)
    rows = [1 + (direction == "bidirectional"), gates * size]
    w, r = g.weight([*rows, x.size(2)], x.size(2)), g.weight([*rows, size], size)
    bias, options = _maybe_bias(g, [rows[0], 2 * rows[1]]), {"direction": direction}
    return g.choice(g.op(op_type, x, w, r, bias, outputs=gates - 1, hidden_size=size, **options))


ROWS = {
    # Anchors
    "Attention": _attention_op,
    "AveragePool": partial(_pool, "AveragePool", ["ceil_mode", "count_include_pad"]),
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "DynamicQuantizeLinear": _dynamic_product,
    "GRU": partial(_recurrence, "GRU", 3),
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_global_pool, "GlobalAveragePool"),
    "GlobalMaxPool": partial(_global_pool, "GlobalMaxPool"),
    "LSTM": partial(_recurrence, "LSTM", 4),
    "LayerNormalization": partial(_layer_norm, "LayerNormalization"),
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "MatMulInteger": lambda g, x: _integer_product("MatMulInteger", g, x, [x.size(-1), g.dim()]),
    "MaxPool": partial(_pool, "MaxPool", ["ceil_mode"]),
    "RMSNormalization": partial(_layer_norm, "RMSNormalization"),
    "ReduceMax": partial(_reduce, "ReduceMax"),
    "ReduceMean": partial(_reduce, "ReduceMean"),
    "ReduceMin": partial(_reduce, "ReduceMin"),
    "ReduceSum": partial(_reduce, "ReduceSum"),
    "Softmax": _spelled_attention,
    # Spelled out or folded before fusion
    "BatchNormalization": _batch_norm,
    "DequantizeLinear": _quantized_weight,
    "GroupNormalization": partial(_group_norm, "GroupNormalization"),
    "InstanceNormalization": partial(_group_norm, "InstanceNormalization"),
    "Log": _spelled_softmax,
    "QuantizeLinear": quantized.layers,
    "ReduceL2": partial(_reduce, "ReduceL2"),
    "Sqrt": _spelled_norm,
    # Elementwise
    "Add": partial(_binary, ["Add"]),
    "Clip": lambda g, x: g.op("Clip", x, min=g.choice([None, -0.5]), max=g.choice([None, 1.0])),
    "Floor": exact.whole_number,
    "Max": partial(_binary, ["Max", "Min", "Mean", "Sum"]),
    "Mod": exact.integers,
    "Mul": partial(_binary, ["Mul"]),
    "PRelu": lambda g, x: g.op("PRelu", x, g.weight([g.choice([dim, 1]) for dim in x.dims])),
    "Relu": lambda g, x: g.op("Relu", x),
    "Sin": lambda g, x: g.op(g.choice(_TRIGONOMETRY), x),
    "Sub": partial(_binary, ["Sub", "Div"]),
    "Tanh": lambda g, x: g.op(g.choice(_ACTIVATIONS), x),
    "Where": _where,
    "Xor": exact.logic,
    # Data movement
    "Concat": movement.concat,
    "ConstantOfShape": movement.constant_of_shape,
    "DepthToSpace": movement.depth_to_space,
    "Expand": movement.expand,
    "Gather": movement.gather,
    "GatherElements": movement.gather_elements,
    "GatherND": movement.gather_nd,
    "GridSample": movement.grid_sample,
    "Pad": movement.pad,
    "Range": movement.positions,
    "Reshape": movement.reshape,
    "Resize": movement.resize,
    "Roll": movement.roll,
    "Shuffle": movement.shuffle,
    "Slice": movement.slice_,
    "SpaceToDepth": lambda g, x: g.op("SpaceToDepth", x, blocksize=2),
    "Split": movement.split,
    "Squeeze": movement.squeeze,
    "Tile": lambda g, x: g.op("Tile", x, np.array([g.choice([1, 1, 2, 3]) for _ in x.dims], int)),
    "Transpose": movement.transpose,
    "Trilu": movement.trilu,
    "Unsqueeze": lambda g, x: g.op("Unsqueeze", x, axes=[g.randint(0, x.rank)]),
    "Upsample": lambda g, x: g.op("Upsample", x, scales=movement.whole_factors(g, x)),
    # Left to ONNX Runtime
    "CumSum": lambda g, x: g.op("CumSum", x, np.int64(g.axis(x))),
}
