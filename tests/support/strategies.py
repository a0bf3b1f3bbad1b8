"""Hypothesis strategies that each draw `(model, feeds)`: a tiny valid model and inputs for it."""

import math

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

OPSET = 19
_UNARY = ("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "LeakyRelu", "HardSwish", "Softplus", "Elu")
_BINARY = ("Add", "Sub", "Mul", "Max", "Min")


def quick(examples):
    """Settings for a test that draws the same few examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class _Graph:
    """A float32 graph under construction, with the shape of each of its values."""

    def __init__(self, draw):
        self.draw = draw
        self.rng = np.random.default_rng(draw(st.integers(0, 99)))
        self.nodes, self.constants, self.feed, self.shapes = [], [], {}, {}

    def choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def flip(self):
        return self.draw(st.booleans())

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def input(self, shape, scale=1.0):
        name = f"x{len(self.feed)}"
        self.feed[name] = np.asarray(self.rng.normal(0, scale, shape), np.float32)
        self.shapes[name] = tuple(shape)
        return name

    def weight(self, shape, fan_in=1):
        """Usually a constant, and sometimes fed at run time."""
        scale = 1 / math.sqrt(fan_in)
        if self.integer(0, 4) == 4:
            return self.input(shape, scale)
        return self.constant(np.asarray(self.rng.normal(0, scale, shape), np.float32))

    def add(self, op_type, inputs, *shapes, **attributes):
        """Add a node with one output for each shape, and return the first."""
        outputs = [f"v{len(self.nodes)}_{index}" for index in range(len(shapes))]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        self.shapes.update(zip(outputs, map(tuple, shapes), strict=True))
        return outputs[0]

    def finish(self, also=()):
        """Every value that no node reads is an output. Some input dims are left dynamic."""
        read = {name for node in self.nodes for name in node.input} - set(also)
        results = [name for node in self.nodes for name in node.output if name not in read]

        def info(name, dims):
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)

        def declared(name):
            shape, dynamic = self.shapes[name], self.choose([0, 1, 9])
            return [f"size{dim}" if axis < dynamic else dim for axis, dim in enumerate(shape)]

        graph = helper.make_graph(
            self.nodes,
            "drawn",
            [info(name, declared(name)) for name in self.feed],
            [info(name, [None] * len(self.shapes[name])) for name in results],
            self.constants,
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9), [self.feed]


def _unary(graph, x):
    return graph.add(graph.choose(_UNARY), [x], graph.shapes[x])


def _unfusable(graph, x):
    op_type = graph.choose(["Sin", "Softmax"] if graph.shapes[x] else ["Sin"])
    return graph.add(op_type, [x], graph.shapes[x])


def _broadcast(a, b):
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        return None


def _binary(graph, x):
    """The other operand is an earlier value, or a new one of a shape that broadcasts."""
    shape = graph.shapes[x]
    if graph.flip():
        fitting = [name for name, s in graph.shapes.items() if _broadcast(s, shape) is not None]
        other = graph.choose(reversed(fitting))
        shape = _broadcast(shape, graph.shapes[other])
    else:
        kept = shape[graph.integer(0, len(shape)) :]
        other = graph.weight([graph.choose([dim, 1]) for dim in kept])
    return graph.add(graph.choose(_BINARY), graph.choose([[x, other], [other, x]]), shape)


def _transpose(graph, x):
    shape = graph.shapes[x]
    if len(shape) < 2:
        return x
    perm = graph.draw(st.permutations(range(len(shape))))
    return graph.add("Transpose", [x], [shape[axis] for axis in perm], perm=perm)


def _move_unit_axes(graph, x):
    shape = [dim for dim in graph.shapes[x] if dim != 1 or graph.flip()]
    if len(shape) < 4 and graph.flip():
        shape.insert(graph.integer(0, len(shape)), 1)
    return graph.add("Reshape", [x, graph.constant(np.array(shape, np.int64))], shape)


def _conv(graph, x):
    shape = graph.shapes[x]
    if len(shape) not in (3, 4):
        return x
    group, size, spatial = graph.choose([1, shape[1]]), graph.choose([1, 3]), len(shape) - 2
    channels = graph.choose([shape[1], 2 * group])
    filter_shape = [shape[1] // group] + [size] * spatial
    inputs = [x, graph.weight([channels, *filter_shape], math.prod(filter_shape))]
    inputs += [graph.weight([channels])] if graph.flip() else []
    result = (shape[0], channels, *shape[2:])
    return graph.add("Conv", inputs, result, group=group, pads=[size // 2] * 2 * spatial)


def _pool(graph, x):
    shape = graph.shapes[x]
    if len(shape) not in (3, 4):
        return x
    op_type, spatial = graph.choose(["MaxPool", "AveragePool"]), len(shape) - 2
    pads = [1] * spatial + [0] * spatial
    return graph.add(op_type, [x], shape, kernel_shape=[2] * spatial, pads=pads)


def _matmul(graph, x):
    shape = graph.shapes[x]
    if not shape:
        return x
    inner, columns = shape[-1], graph.choose([shape[-1], 3, 1])
    if len(shape) == 2 and graph.flip():
        inputs = [x, graph.weight([columns, inner], inner), graph.weight([columns])]
        alpha, beta = graph.choose([1.0, -0.5]), graph.choose([1.0, 0.0, 2.0])
        return graph.add("Gemm", inputs, (shape[0], columns), transB=1, alpha=alpha, beta=beta)
    kept = graph.choose([[columns], []])
    return graph.add("MatMul", [x, graph.weight([inner, *kept], inner)], (*shape[:-1], *kept))


def _reduce(graph, x):
    shape = graph.shapes[x]
    if not shape:
        return x
    axes = graph.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    keepdims = graph.choose([1, 0])
    result = [1 if i in axes else dim for i, dim in enumerate(shape) if keepdims or i not in axes]
    op_type = graph.choose(["ReduceMean", "ReduceSum", "ReduceMax"])
    return graph.add(op_type, [x, graph.constant(np.array(axes))], result, keepdims=keepdims)


def _along_an_axis(graph, x):
    """Concat, Split, Slice, Pad or Resize."""
    shape = graph.shapes[x]
    if not shape or math.prod(shape) > 200:
        return x
    axis = graph.integer(-len(shape), len(shape) - 1)
    size, unit = shape[axis], np.eye(len(shape), dtype=np.int64)[axis]

    def resized(new_size):
        return (np.array(shape) + (new_size - size) * unit).tolist()

    def ints(*values):
        return graph.constant(np.array(values, np.int64))

    op_type = graph.choose(["Concat", "Pad", "Resize"] + ["Split", "Slice"] * (size > 1))
    if op_type == "Concat":
        other = graph.choose(name for name, s in graph.shapes.items() if s == shape)
        return graph.add(op_type, [x, other], resized(2 * size), axis=axis)
    if op_type == "Split":
        return graph.add(op_type, [x, ints(1, size - 1)], resized(1), resized(size - 1), axis=axis)
    if op_type == "Slice":
        return graph.add(op_type, [x, ints(1), ints(size), ints(axis)], resized(size - 1))
    if op_type == "Pad":
        pads = ints(*unit, *2 * unit)
        return graph.add(
            op_type, [x, pads], resized(size + 3), mode=graph.choose(["constant", "edge"])
        )
    scales = graph.constant((unit + 1).astype(np.float32))
    return graph.add(op_type, [x, "", scales], resized(2 * size))


_MOVES = (
    *(_conv, _binary, _unary, _transpose, _along_an_axis) * 2,
    *(_matmul, _reduce, _pool, _move_unit_axes, _unfusable),
)


@st.composite
def random_graphs(draw, max_nodes=12):
    """Anchors, elementwise ops and axis ops, with branches, shared values and broadcasts."""
    graph = _Graph(draw)
    x = graph.input(graph.integers(1, 4, graph.choose([4, 4, 3, 2])))
    values = [x, graph.choose([_conv, _unary])(graph, x)]
    for _ in range(graph.integer(2, max_nodes) - 1):
        source = values[-1] if graph.integer(0, 3) < 3 else graph.choose(values)
        values.append(graph.choose(_MOVES)(graph, source))
    _unary(graph, values[-1])
    return graph.finish(also=[graph.choose(values)])


def _window(graph):
    """A kernel, its attributes, and the span that it covers on each axis."""
    spatial = graph.choose([2, 1])
    kernel, strides = graph.integers(1, 3, spatial), graph.integers(1, 3, spatial)
    auto_pad = graph.choose(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    # ONNX Runtime has no dilated SAME padding, and pads a stride wider than the kernel oddly.
    is_same = auto_pad.startswith("SAME")
    dilations = graph.integers(1, 1 if is_same else 2, spatial)
    strides = list(map(min, strides, kernel)) if is_same else strides
    attributes = {"strides": strides, "dilations": dilations, "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = [graph.integer(0, size - 1) for size in kernel * 2]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return kernel, attributes, spans


def _with_epilogue(graph, op_type, inputs, channels, attributes):
    shape = (None,) * len(graph.shapes[inputs[0]])
    result = graph.add(op_type, inputs, shape, **attributes)
    if graph.flip():
        scale = graph.weight([channels] + [1] * (len(shape) - 2))
        _unary(graph, graph.add("Mul", [result, scale], shape))
    return graph.finish()


@st.composite
def convolutions(draw, op_type="Conv"):
    """A 1-D or 2-D Conv with random attributes, and sometimes an epilogue."""
    graph = _Graph(draw)
    kernel, attributes, spans = _window(graph)
    group, reads, writes = graph.integer(1, 3), graph.integer(1, 5), graph.integer(1, 5)
    sizes = [span + graph.integer(0, 4) for span in spans]
    x = graph.input([graph.integer(1, 2), group * reads, *sizes])
    channels = [group * writes, reads] if op_type == "Conv" else [group * reads, writes]
    inputs = [x, graph.weight(channels + kernel, reads * math.prod(kernel))]
    inputs += [graph.weight([group * writes])] if graph.flip() else []
    if op_type == "ConvTranspose" and "pads" in attributes:
        strides = attributes["strides"]
        if graph.flip():
            attributes["output_padding"] = [graph.integer(0, stride - 1) for stride in strides]
        elif graph.flip():
            del attributes["pads"]
            attributes["output_shape"] = [
                (size - 1) * stride + span - graph.integer(0, span - 1)
                for size, stride, span in zip(sizes, strides, spans, strict=True)
            ]
    return _with_epilogue(graph, op_type, inputs, group * writes, attributes | {"group": group})


def transposed_convolutions():
    """The same for ConvTranspose, with `output_padding` and `output_shape` too."""
    return convolutions("ConvTranspose")


@st.composite
def pools(draw):
    """A 1-D or 2-D MaxPool or AveragePool with random attributes, and sometimes an epilogue."""
    graph = _Graph(draw)
    kernel, attributes, spans = _window(graph)
    op_type, channels = graph.choose(["MaxPool", "AveragePool"]), graph.integer(1, 5)
    x = graph.input([graph.integer(1, 2), channels, *(s + graph.integer(0, 4) for s in spans)])
    attributes["kernel_shape"] = kernel
    if "pads" in attributes:
        attributes["ceil_mode"] = graph.integer(0, 1)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = graph.integer(0, 1)
    return _with_epilogue(graph, op_type, [x], channels, attributes)
