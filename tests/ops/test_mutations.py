"""A model file is data: a node with any config and any tensors is refused, or planned safely."""

import copy
import json
import os
import random
import signal

import numpy as np
import onnx
import pytest

from ort_triton.ep.host import executable
from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.plan import Device, Output, leaves, tensors_in
from ort_triton.ops.planning.registry import Call, find_op, registered_ops
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor
from ort_triton.ops.spec.node_format import DOMAIN, Config

from support.bundles import RELEASE

TRIALS = int(os.environ.get("MUTATIONS", "250"))
H100 = Device("H100", 90, 132, 227 * 1024, tf32=True)
TEXT = "__import__('os').system('x')/../text"
NUMBERS = [-(2**63), -2, -1, 0, 1, 2, 3, 5, 64, 2**16, 2**31 - 1, 2**31, 2**64, 10**400]
ODDITIES = [
    *(None, True, 0.5, 1e300, float("inf"), float("nan"), [], {}, [[]], [None], {"op": "Add"}),
    *("", TEXT, "anchor", "step0", "step63", "input0", "input1", "input9", "input01", "nan"),
    *("Add", "Sum", "Pow", "Cast", "Where", "Clip", "SAME_UPPER", "VALID", "max"),
    "input" + "9" * 5000,
]

X, W = (2, 8, 6, 6), (8, 8, 3, 3)
WINDOW = {"strides": [1, 1], "pads": [0, 0, 0, 0], "dilations": [1, 1]}
CONV = WINDOW | {"auto_pad": "NOTSET", "group": 1}
POOL = WINDOW | {"kernel_shape": [3, 3], "ceil_mode": 0, "count_include_pad": 1}
STEPS = [
    {"op": "Gelu", "args": ["input0"], "approximate": "tanh"},
    {"op": "Selu", "args": ["step0"], "alpha": 1.5, "gamma": 2.0},
    {"op": "Sum", "args": ["step1", "input1", 2.0]},
    {"op": "Pow", "args": ["step2", 2.0]},
    {"op": "Cast", "args": ["step3"], "to": 10},
]
SAMPLES = [
    {"op": "Pad", "args": ["input0"], "pads": [0, 1, -1, 0, 0, 0, 2, 1], "constant_value": 2},
    {"op": "Resize", "args": ["step0"], "scales": [1, 1, 1.5, 2]},
    {"op": "GridSample", "args": ["step1", "input1"], "padding_mode": "reflection"},
    {"op": "Tile", "args": ["step2"], "repeats": [1, 2, 1, {"op": "Dim", "args": ["input0", 0]}]},
]
MOVES = [
    {"op": "DepthToSpace", "args": ["input0"], "blocksize": 2},
    {"op": "Slice", "args": ["step0"], "starts": [1], "ends": [9], "axes": [2], "steps": [1]},
    {"op": "Reshape", "args": ["anchor"], "shape": [0, 2, -1]},
    {"op": "Roll", "args": ["step0"], "axis": 2, "start": 3},
    {"op": "Split", "args": ["step1"], "axis": 1, "parts": 2, "part": 1},
]
QUANTIZING = [{"op": "Return", "args": ["anchor"], "quantized": 0}]
QUANTIZED = (np.int8, np.float32, np.int8)
# The ops, kernels and attributes that the nodes of the saved model leave out.
MORE_NODES = [
    ("FusedConv", [X, (8, 1, 3, 3)], CONV | {"group": 8}),
    ("FusedConv", [X, (8, 4, 3, 3)], CONV | {"group": 2}),
    ("FusedConv", [X, (8, 8, 1, 1)], CONV | {"strides": [2, 2]}),
    ("FusedConv", [(2, 3, 9), (8, 3, 3)], {"strides": [2], "pads": [1, 1], "dilations": [1]}),
    ("FusedConvTranspose", [X, W], CONV | {"output_padding": [0, 0], "output_shape": [8, 8]}),
    ("FusedMatMul", [(4, 8), (8, 4), (), (4,)], {"zero_points": [2, 3]}, np.uint8, np.int32),
    ("FusedPool", [X], POOL | {"kind": "average", "auto_pad": "NOTSET", "divisor_override": 2}),
    ("FusedElementwise", [X, (6,)], {"tail": STEPS}),
    ("FusedReduce", [X, (6,)], {"kind": "max", "axes": [1, -1], "head": STEPS}),
    ("FusedLayerNorm", [X, (6,)], {"axis": 2, "epsilon": 0.1, "centred": 0, "head": STEPS}),
    ("FusedLayerNorm", [(2, 8, 70, 70)], {"axes": [1, 2, 3], "groups": 2}),
    ("FusedSoftmax", [X, (6,)], {"axes": [1], "log": 1, "head": STEPS}),
    (
        "FusedRecurrence",
        [(3, 2, 12), (1, 12, 4), (1, 2, 4)],
        {"kind": "gru", "direction": "reverse", "results": "yh", "initial_h": 2},
    ),
    (
        "FusedAttention",
        [(2, 5, 96)] * 3,
        {"columns": [[0, 32], [32, 64], [64, 96]], "head_size": 16, "causal": 1, "merge_heads": 1},
    ),
    ("FusedConcat", [X, (2, 4, 6, 6), (6,)], {"axis": 1, "parts": 2}),
    ("FusedUpsample", [X], {"factors": [1, 1, 2, 3]}),
    ("LayoutChange", [X], {}),
    ("FusedElementwise", [X, (2, 3, 3, 2)], {"epilogue": SAMPLES}),
    ("FusedConv", [(2, 32, 3, 3), W], {"prologues": [MOVES[:2]], "epilogue": MOVES[2:]}),
    ("SmoothL1Loss", [X, X], {"beta": 0.5, "reduction": "sum"}),
    ("SmoothL1LossGrad", [(), X, X], {"beta": 0.5, "reduction": "mean"}),
    ("AveragePoolGrad", [(2, 8, 4, 4), X], POOL | {"divisor_override": 2}),
    ("ConvGradWeight", [(2, 8, 4, 4), X], WINDOW | {"kernel_shape": [3, 3], "group": 1}),
    ("FusedDynamicQuantize", [(2, 8, 70, 70)], {}, np.float16, QUANTIZED),
    ("FusedLayerNorm", [(9, 700)], {"epilogue": QUANTIZING}, np.float16, (np.float16, *QUANTIZED)),
]


def saved_nodes():
    graph = onnx.load(RELEASE / "bundle" / "model.onnx").graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        value.name: [axis.dim_value or 2 for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in graph.node:
        if node.domain == DOMAIN:
            inputs = [[shapes[name], np.float32] for name in node.input]
            yield node.op_type, json.loads(node.attribute[0].s), inputs, np.float32


def written_node(op, shapes, attributes, dtype=np.float16, output_dtype=np.float16):
    config = {"version": 1, "attributes": attributes, "input_views": {}, "output_views": {}}
    config["input_views"]["0"] = [*range(len(shapes[0]))]
    return op, config, [[[*shape], dtype] for shape in shapes], output_dtype


NODES = [*saved_nodes(), *(written_node(*row) for row in MORE_NODES)]


def places_in(tree):
    for key in [*tree] if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def mutate_config(config, rng):
    parent, key = rng.choice([*places_in(config)] or [({"": 0}, "")])
    value, dice = parent[key], rng.random()
    if dice < 0.45 and isinstance(value, int | float):
        parent[key] = rng.choice(NUMBERS)
    elif dice < 0.45 and isinstance(value, list):
        repeated = value * rng.choice([2, 2, 70, 3000 // (len(value) or 1)])
        alike = [rng.choice(NUMBERS)] * len(value)
        parent[key] = rng.choice([repeated, alike, rng.sample(value, len(value)), [*value, None]])
    elif dice < 0.85:
        parent[key] = copy.deepcopy(rng.choice(ODDITIES))
    elif dice < 0.93 or isinstance(parent, list):
        del parent[key]
    else:
        parent[rng.choice([TEXT, "-1", "1", "9", "alpha", "tail", "self"])] = parent.pop(key)


def mutate_inputs(inputs, rng):
    shape = (tensor := rng.choice(inputs))[0]
    match rng.randrange(6):
        case 0:
            tensor[1] = rng.choice([np.int8, np.int64, np.bool_, np.float16, np.float32, object])
        case 1:
            del shape[rng.randrange(len(shape) + 1) :]
        case 2:
            shape.insert(0, rng.choice([1, 2]))
        case 3:
            inputs[:] = rng.choice([inputs[:-1] or inputs, inputs[::-1], [*inputs, tensor]])
        case _ if shape:
            shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 7, 32])


def mutant(node, rng):
    op, config, inputs, output_dtype = copy.deepcopy(node)
    for _ in range(rng.choice([1, 1, 2, 3])):
        mutate_config(config, rng) if rng.random() < 0.7 else mutate_inputs(inputs, rng)
    text = json.dumps(config)
    if rng.random() < 0.03:
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", '"', "\0", "[" * 900, "[" * 10**5]) + text[at + 1 :]
    return op, text, inputs, output_dtype


def plan_of(op, text, inputs, output_dtype):
    tensors = [
        Tensor.contiguous(
            Buffer(Role.INPUT, i), np.dtype(dtype), [*map(Dynamic, shape[:1]), *shape[1:]]
        )
        for i, (shape, dtype) in enumerate(inputs)
    ]
    dtypes = output_dtype if isinstance(output_dtype, tuple) else [output_dtype]
    outputs = [Output(np.dtype(dtype)) for dtype in dtypes]
    call = Call(find_op(op), Config.from_json(text), tensors, outputs, H100)
    plan = call.plan()
    for launch in plan.launches:
        executable.arguments_of(launch)
    return call, plan


def assert_safe(call, plan):
    sizes = {
        Role.INPUT: [tensor.size * tensor.dtype.itemsize for tensor in call.inputs],
        Role.OUTPUT: [tensor.size * tensor.dtype.itemsize for tensor in plan.outputs],
        Role.SCRATCH: [plan.scratch_bytes],
    }
    for launch in plan.launches:
        arguments = tuple(launch.arguments.values())
        for tensor in tensors_in(arguments):
            end = tensor.byte_offset + tensor.span * tensor.dtype.itemsize
            assert min(tensor.byte_offset, *tensor.strides, 0) == 0
            assert not tensor.size or end <= sizes[tensor.buffer.role][tensor.buffer.index]
        for value in leaves(arguments):
            assert TEXT not in repr(value), "text from the model reaches the compiler"
            assert not isinstance(value, int) or abs(value) < 2**63


@pytest.fixture
def watchdog():
    """Call it before each step. A step that hangs then fails, where it would stall the suite."""
    previous = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("planning hangs"))
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 10)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def test_every_built_in_op_is_mutated():
    built_in = {op.name for op in registered_ops().values() if op.is_built_in}
    assert {node[0] for node in NODES} == built_in


@pytest.mark.parametrize("seed", range(len(NODES)), ids=[node[0] for node in NODES])
def test_a_mutated_node_is_refused_or_stays_in_bounds(seed, watchdog):
    op, config, *tensors = NODES[seed]
    assert plan_of(op, json.dumps(config), *tensors)[1].launches
    rng, refused = random.Random(seed), 0
    for _ in range(TRIALS):
        node = mutant(NODES[seed], rng)
        watchdog()
        try:
            assert_safe(*plan_of(*node))
        except ValueError:
            refused += 1
        except BaseException as error:
            error.add_note(f"The node: {str(node)[:2000]}")
            raise
    assert 0 < refused < TRIALS
