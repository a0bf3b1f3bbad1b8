"""Make a plan at one shape, and use it at others."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from onnx import helper, numpy_helper

from ort_triton import ep
from ort_triton.ep.bridge import answers
from ort_triton.ep.compile.binding import Constant, bind
from ort_triton.ep.host import executable, range_plans
from ort_triton.ep.host.library import warming_up
from ort_triton.ep.host.nodes import Declared, Node, device_of, signature_of
from ort_triton.ep.planning import stored
from ort_triton.ops.planning.dynamic import polynomial_of
from ort_triton.ops.planning.polynomials import FUNCTIONS
from ort_triton.ops.planning.registry import find_op
from ort_triton.ops.planning.sizes import INT32_LIMIT
from ort_triton.ops.planning.tensor import Tensor, TensorMap
from ort_triton.ops.spec.node_format import DOMAIN, Config

from . import sessions
from .candidates import plan_with
from .kernels import DEVICE, assert_close, numpy_dtype, to_numpy

_MARGIN = 256


def value_at(polynomial, sizes):
    """With these values for the atoms of open sizes."""

    def value_of(atom):
        operands = [value_at(operand, sizes) for operand in atom.operands]
        return FUNCTIONS[atom.operation](*operands) if operands else sizes.get(atom, atom.value)

    return polynomial.at(value_of)


def fit_of(call, plan, other):
    """What the library says of the plan for another call of its node. It compiles nothing."""
    with plan.guards.recording():
        for launch in plan.launches:
            executable.arguments_of(launch)
    guards_alone = range_plans.encode(call, plan.guards, (), signature_of(call))
    return range_plans.fit([guards_alone], signature_of(other))


def launches_at(call, plan, other):
    """The plan's launches for another call. They must be as their kernels expect."""
    sizes = dict(zip(call.open_sizes, (atom.value for atom in other.open_sizes), strict=True))

    def value(size):
        return value_at(polynomial_of(size), sizes)

    def checked(path, argument):
        given = argument.value
        if isinstance(argument, Constant) or isinstance(given, float):
            return given
        if isinstance(given, TensorMap):
            x = given.tensor
            pitches = [value(stride) * x.dtype.itemsize for stride in x.strides[:-1]]
            assert all(0 < value(n) < 2**31 for n in x.shape) and value(x.byte_offset) % 16 == 0
            assert all(0 < pitch < 2**40 and pitch % 16 == 0 for pitch in pitches)
            return argument.type, given.box, [*map(value, x.shape)], pitches
        number = value(given.byte_offset if isinstance(given, Tensor) else given)
        assert number % argument.divisor == 0
        assert argument.type != "i32" or abs(number) < INT32_LIMIT
        return argument.type, argument.divisor, number

    grids = [[*map(value, launch.grid)] for launch in plan.launches]
    assert all(0 < n < 2**31 for grid in grids for n in grid)
    with plan.guards.recording():
        return [
            (launch.kernel, grid, bind(launch, checked), launch.options)
            for launch, grid in zip(plan.launches, grids, strict=True)
        ]


class Layer:
    """One node that takes all these trials. The sizes in which they differ are open."""

    def __init__(self, trials, all_open=()):
        """`all_open` names inputs whose other sizes are open too."""
        self.trials, first = trials, trials[0]
        columns = list(zip(*(trial.inputs for trial in trials), strict=True))
        self._orders = list(map(_memory_order, columns))
        rank = first.expected.ndim
        views = {i: tuple(np.argsort(order).tolist()) for i, order in enumerate(self._orders)}
        output_views = {0: (0, rank - 1, *range(1, rank - 1))} if first.channels_last else {}
        inputs = []
        for index, shapes in enumerate(zip(*map(self._shapes, trials), strict=True)):
            axes = zip(*shapes, strict=True)
            dims = tuple("" if len({*n}) > 1 or index in all_open else n[0] for n in axes)
            is_constant = index in first.constants and "" not in dims
            dtype = numpy_dtype(first.inputs[index].dtype)
            inputs.append(Declared(f"x{index}", is_constant, dtype, dims))
        self._dtype = first.dtype or first.inputs[0].dtype
        output = Declared("y", False, numpy_dtype(self._dtype), ())
        config = Config(first.attributes, views, output_views)
        self.node = Node(find_op(first.op), "", config, tuple(inputs), (output,))

    def call(self, trial, device, general=False, factor=1):
        """`factor` multiplies each open size."""
        shapes = [
            [size * factor if dim == "" else size for size, dim in zip(shape, x.dims, strict=True)]
            for shape, x in zip(self._shapes(trial), self.node.inputs, strict=True)
        ]
        return replace(self.node.call(shapes, device), general=general)

    def served_by(self, first, choice=None, general=False):
        """Check one plan, in a session, on each trial that the library finds it valid for."""
        made = []

        def plans_for(node, signature, *_):
            assert not made, "the session did not use the plan that it had"
            call = replace(node.call_for(signature, device_of(signature)), general=general)
            plan = plan_with(call, choice)
            body = executable.described(plan)
            plan.guards.general = False  # Or the library would wait for a better one.
            made.extend([call.device, range_plans.encode(call, plan.guards, body, signature)])
            return made[1:]

        session = sessions.open_session(self._model())
        with (
            mock.patch.object(answers, "plans_for", plans_for),
            mock.patch.object(stored, "read", return_value=[]),
        ):
            with warming_up():
                self._check(session, first)
            device, plan = made
            calls = ((trial, self.call(trial, device)) for trial in self.trials)
            served = [trial for trial, x in calls if range_plans.fit([plan], signature_of(x))]
            for trial in served:
                if trial is not first:
                    self._check(session, trial)
        return served

    def _stored(self, trial):
        return [x.permute(order) for x, order in zip(trial.inputs, self._orders, strict=True)]

    def _shapes(self, trial):
        return [tuple(x.shape) for x in self._stored(trial)]

    def _model(self):
        def info(x, dims):
            return helper.make_tensor_value_info(
                x.name, helper.np_dtype_to_tensor_dtype(x.dtype), dims
            )

        op, config, inputs, [y] = (
            self.node.op,
            self.node.config,
            self.node.inputs,
            self.node.outputs,
        )
        names = [x.name for x in inputs]
        node = helper.make_node(op.name, names, ["y"], domain=DOMAIN, config=config.to_json())
        fed = [info(x, [None if n == "" else n for n in x.dims]) for x in inputs if not x.constant]
        given = zip(inputs, self._stored(self.trials[0]), strict=True)
        weights = [numpy_helper.from_array(to_numpy(t), x.name) for x, t in given if x.constant]
        graph = helper.make_graph([node], "layer", fed, [info(y, None)], weights)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _check(self, session, trial):
        """Inputs lie among NaNs, and the output among sevens that must stay."""
        expected = trial.expected.movedim(1, -1) if trial.channels_last else trial.expected
        given = zip(self.node.inputs, self._stored(trial), strict=True)
        fed = {x.name: _amid(t, torch.nan)[1] for x, t in given if not x.constant}
        memory, output = _amid(torch.full(expected.shape, 7, dtype=self._dtype), 7)
        before = ep.launch_count()
        session.run_with_iobinding(sessions.bind(session, fed, {"y": output}))
        assert ep.launch_count() > before
        assert (memory[:_MARGIN] == 7).all() and (memory[-_MARGIN:] == 7).all()
        assert_close(output.cpu(), expected)


def _memory_order(tensors):
    orders = itertools.permutations(range(tensors[0].ndim))
    return next(order for order in orders if all(x.permute(order).is_contiguous() for x in tensors))


def _amid(tensor, filler):
    """Device memory with a margin on each side, and the tensor in it."""
    margin = torch.full((_MARGIN,), filler).to(tensor.dtype)
    memory = torch.cat([margin, tensor.flatten(), margin]).to(DEVICE)
    return memory, memory[_MARGIN:-_MARGIN].view(tensor.shape)
