"""Grows a graph a node at a time. ONNX Runtime runs each node at once, on every feed.

So a row computes no shapes and checks no preconditions: what ONNX Runtime refuses is taken back.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import defs, helper, numpy_helper

from ..graphs import TOLERANCES, reference_session

FEEDS = 3
_MAX_ELEMENTS = 1500
_ROUNDING = 2e-7
_OPEN_SIZES = (1, 2, 3, 4, 5, 6, 8, 16, 17)


class Unfit(Exception):
    """A row does not apply to this value, or in this opset."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Value:
    name: str
    arrays: list[np.ndarray]
    """One for each feed."""
    noisy: list[np.ndarray]
    """The same, had every node on the way rounded otherwise."""
    is_constant: bool = False
    names_dims: bool = True

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """A static dim is an int. A dynamic one is a tuple, of its size in each feed."""
        sizes = zip(*(array.shape for array in self.arrays), strict=True)
        return [size if len(set(size)) > 1 else size[0] for size in sizes]

    @property
    def declared_dims(self):
        def symbol(sizes):
            return "n" + "_".join(map(str, sizes)) if self.names_dims else None

        return [dim if isinstance(dim, int) else symbol(dim) for dim in self.dims]

    def size(self, axis):
        """The size of an axis that must exist, and be static and not empty."""
        require(-self.rank <= axis < self.rank)
        require(isinstance(self.dims[axis], int) and self.dims[axis])
        return self.dims[axis]


@dataclass(eq=False)
class Node:
    op_type: str
    inputs: list[Value | None]
    attributes: dict
    outputs: list[Value]


def declare(value, dims):
    element_type = helper.np_dtype_to_tensor_dtype(value.arrays[0].dtype)
    return helper.make_tensor_value_info(value.name, element_type, dims)


def model_of(opset, nodes, inputs, outputs):
    def proto(node):
        names = ([x.name if x else "" for x in values] for values in (node.inputs, node.outputs))
        return helper.make_node(node.op_type, *names, **node.attributes)

    constants = {x.name: x.arrays[0] for n in nodes for x in n.inputs if x and x.is_constant}
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(list(map(proto, nodes)), "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Builder(random.Random):
    """The graph so far, and the source of every choice."""

    def __init__(self, seed, opsets):
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.getrandbits(64))
        self.opset = self.choice(opsets)
        self.nodes, self.values, self._rounding = [], [], _ROUNDING
        self._dynamic_share = self.choice([0, 0.25, 0.5])
        self._has_empty_feed = self.chance(0.4)

    def chance(self, probability=0.5):
        return self.random() < probability

    def integers(self, low, high, count):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, x):
        require(x.rank)
        return self.randrange(-x.rank if self.opset >= 11 else 0, x.rank)

    def dim(self):
        if not self.chance(self._dynamic_share):
            return self.choice([1, 2, 2, 3, 4, 4, 5, 6, 8])
        first, second = self.sample(_OPEN_SIZES, 2)
        return first, second, 0 if self._has_empty_feed and self.chance() else self.randint(1, 3)

    def constant(self, array):
        return self._value("c", [np.asarray(array)] * FEEDS, is_constant=True)

    def input(self, dims, dtype=np.float32, scale=1.0):
        shapes = [[d if isinstance(d, int) else d[run] for d in dims] for run in range(FEEDS)]
        require(max(map(math.prod, shapes)) <= _MAX_ELEMENTS)
        arrays = [self._random(shape, dtype, scale) for shape in shapes]
        return self._value("x", arrays, names_dims=self.chance(0.85))

    def weight(self, dims, fan_in=1, dtype=np.float32):
        """Usually a constant, if it can be. Sometimes one that another node reads too."""
        if self.chance(0.15) or not all(isinstance(dim, int) for dim in dims):
            return self.input(dims, dtype, fan_in**-0.5)
        alike = [x for x in self._having(dtype) if x.is_constant and x.dims == list(dims)]
        if alike and self.chance(0.3):
            return self.choice(alike)
        return self.constant(self._random(dims, dtype, fan_in**-0.5))

    def earlier(self, fits):
        """One of the graph's activations, for a second reader."""
        found = [x for x in self._having(np.float32) if not x.is_constant and fits(x)]
        require(found)
        return self.choice(found)

    def op(self, op_type, *inputs, outputs=None, **arguments):
        """Add a node. A keyword is an attribute or a constant input, as the opset has it."""
        require(defs.has(op_type, self.opset))
        schema = defs.get_schema(op_type, self.opset)
        require(not schema.deprecated)
        slots, attributes = dict(enumerate(inputs)), {}
        positions = {formal.name: index for index, formal in enumerate(schema.inputs)}
        for name, argument in arguments.items():
            if argument is not None and name in schema.attributes:
                attributes[name] = argument
            elif argument is not None:
                require(name in positions)
                slots[positions[name]] = self._operand(argument)
        last = max(index for index, x in slots.items() if x is not None)
        operands = [self._operand(slots.get(index)) for index in range(last + 1)]
        results = [self._value("v", []) for _ in range(outputs or 1)]
        self.nodes.append(Node(op_type, operands, attributes, results))
        self._run(self.nodes[-1])
        return results if outputs else results[0]

    def attempt(self, row, x):
        """Apply a row, whole or not at all."""
        nodes, values = len(self.nodes), len(self.values)
        try:
            return row(self, x)
        except Unfit:
            del self.nodes[nodes:], self.values[values:]
            raise

    @contextlib.contextmanager
    def exactly(self):
        """For nodes that round nothing, so that no noise flips what they quantise."""
        self._rounding = 0
        try:
            yield
        finally:
            self._rounding = _ROUNDING

    def _having(self, dtype):
        return [x for x in self.values if x.arrays[0].dtype == dtype]

    def _value(self, prefix, arrays, **traits):
        self.values.append(Value(f"{prefix}{len(self.values)}", arrays, arrays, **traits))
        return self.values[-1]

    def _operand(self, x):
        if x is None or isinstance(x, Value):
            return x
        array = np.asarray(x)
        return self.constant(array.astype(np.float32) if array.dtype == np.float64 else array)

    def _random(self, shape, dtype, scale):
        if dtype == np.float32:
            return np.asarray(self.numbers.normal(0, scale, shape), dtype)
        if dtype in (bool, np.uint8):
            return np.asarray(self.numbers.integers(0, 2 if dtype is bool else 256, shape), dtype)
        bits = self.numbers.integers(-(2**63), 2**63, shape)
        return np.asarray(bits >> self.numbers.integers(0, 64, shape)).astype(dtype)  # Any size.

    def _run(self, node):
        fed = list(dict.fromkeys(x for x in node.inputs if x and not x.is_constant))
        outputs = [helper.make_empty_tensor_value_info(y.name) for y in node.outputs]
        model = model_of(self.opset, [node], [declare(x, [None] * x.rank) for x in fed], outputs)
        try:
            session = reference_session(model, log_severity=4)
            exact = [session.run(None, {x.name: x.arrays[i] for x in fed}) for i in range(FEEDS)]
            # Noise on the inputs too shows where terms cancel inside the node.
            feeds = (
                {x.name: self._rounded_otherwise(x.noisy[i]) for x in fed} for i in range(FEEDS)
            )
            noisy = [session.run(None, feed) for feed in feeds]
        except Exception as refusal:  # ONNX Runtime's errors have no common class.
            raise Unfit from refusal
        for index, y in enumerate(node.outputs):
            y.arrays = [results[index] for results in exact]
            require(len({array.ndim for array in y.arrays}) == 1)
            require(max(array.size for array in y.arrays) <= _MAX_ELEMENTS)
            y.noisy = [self._rounded_otherwise(results[index]) for results in noisy]
            require(all(map(_is_well_conditioned, y.arrays, y.noisy)))

    def _rounded_otherwise(self, array):
        if array.dtype != np.float32:
            return array
        return np.asarray(array * self.numbers.normal(1, self._rounding, array.shape), np.float32)


def _is_well_conditioned(exact, noisy):
    """Whether rounding stays far inside the tolerance, so that any difference is a fault."""
    if exact.dtype != np.float32 or not exact.size:
        return np.array_equal(exact, noisy)
    if not (np.abs(exact) < 1e6).all():
        return False
    allowed = TOLERANCES[exact.dtype] / 8 * (np.abs(exact) + np.sqrt(np.mean(exact**2)))
    return (np.abs(noisy - exact) <= allowed).all()
