"""`add_node`: each body against PyTorch in float64, and each kernel on the same node."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

import ort_triton
from ort_triton import add_node, ep

from support.graphs import assert_outputs_agree, op_counts, parse_model, random_feed, run_reference
from support.hand_made import run_kernels

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def random(*shape, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    return torch.tensor(values).half().double().requires_grad_()  # Exact in both types.


def check(op_type, inputs, expected, dtype, **attributes):
    """With static and with dynamic sizes, at the oldest opset and a recent one."""
    feed = {f"in{i}": value.detach().numpy().astype(dtype) for i, value in enumerate(inputs)}
    expected = [expected.detach().numpy().astype(dtype)]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for opset, is_static in ((13, False), (22, True)):
        model = parse_model("() => () {}", opset=opset)
        for name, array in feed.items():
            dims = array.shape if is_static else [f"{name}_{axis}" for axis in range(array.ndim)]
            model.graph.input.append(helper.make_tensor_value_info(name, element_type, dims))
        model.graph.output.extend(add_node(model, op_type, list(feed), ["y"], **attributes))
        onnx.checker.check_model(model, full_check=True)
        assert_outputs_agree(run_reference(model, feed), expected)
    declared = model.graph.output[0].type.tensor_type.shape.dim
    assert tuple(dim.dim_value for dim in declared) == expected[0].shape
    assert_outputs_agree(run_kernels(model, feed), expected)


@DTYPES
@pytest.mark.parametrize(
    ("x_shape", "target_shape", "beta", "reduction"),
    [
        ((3, 5), (3, 5), 1.0, "mean"),
        ((3, 5), (5,), 0.3, "sum"),
        ((3, 1), (2, 3, 4), 2.0, "none"),
        ((4,), (2, 1), 0.0, "mean"),
        ((), (), 0.5, "sum"),
        ((), (3,), 0.0, "none"),
        ((0, 3), (0, 3), 1.0, "mean"),
        ((3,), (0, 3), 1.0, "sum"),
    ],
)
def test_smooth_l1_and_its_gradient(x_shape, target_shape, beta, reduction, dtype):
    x, target = random(*x_shape), random(*target_shape, seed=1)
    attributes = {"beta": beta, "reduction": reduction}
    loss = functional.smooth_l1_loss(*torch.broadcast_tensors(x, target), **attributes)
    dy = random(*loss.shape, seed=2)
    check("SmoothL1Loss", [x, target], loss, dtype, **attributes)
    (dx,) = torch.autograd.grad(loss, x, dy)
    check("SmoothL1LossGrad", [dy, x, target], dx, dtype, **attributes)


@pytest.mark.parametrize(("beta", "at_half"), [(0.0, 1.0), (2.0, 0.25)])
def test_the_gradient_keeps_nan_and_is_zero_at_zero(beta, at_half):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 0.5])
    inputs, dx = (
        [torch.tensor(1.0), x, torch.zeros(5)],
        torch.tensor([torch.nan, 1, -1, 0, at_half]),
    )
    check("SmoothL1LossGrad", inputs, dx, np.float32, beta=beta, reduction="sum")


@DTYPES
@pytest.mark.parametrize(
    ("shape", "kernel", "strides", "padding", "options"),
    [
        ((2, 3, 7, 6), [2, 2], [2, 2], [0, 0], {}),
        ((2, 3, 7, 6), [3, 2], [2, 1], [1, 0], {"divisor_override": 5}),
        ((1, 2, 6, 5), [3, 2], [2, 2], [1, 1], {"ceil_mode": True}),
        ((1, 2, 6, 5), [3, 2], [2, 2], [1, 1], {"ceil_mode": True, "count_include_pad": True}),
        ((1, 2, 9, 8), [2, 1], [4, 4], [0, 0], {"ceil_mode": True, "divisor_override": -2}),
        ((0, 2, 4, 4), [2, 2], [2, 2], [0, 0], {}),
        ((2, 3, 10), [3], [2], [1], {"ceil_mode": True}),
    ],
)
def test_average_pool_and_its_gradient(shape, kernel, strides, padding, options, dtype):
    x, pool = random(*shape), getattr(functional, f"avg_pool{len(kernel)}d")
    y = pool(x, kernel, strides, padding, **{"count_include_pad": False} | options)
    dy = random(*y.shape, seed=1)
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": padding * 2, **options}
    check("AveragePool", [x], y, dtype, **attributes)
    check("AveragePoolGrad", [dy, x], torch.autograd.grad(y, x, dy)[0], dtype, **attributes)


def test_average_pool_with_dilations_and_uneven_pads():
    def sums(image):
        padded = functional.pad(image, (0, 1, 2, 1))
        return functional.conv2d(padded, torch.ones(1, 1, 3, 2).double(), None, (1, 2), 0, (2, 3))

    x = random(2, 1, 7, 8)
    y = sums(x) / sums(torch.ones_like(x))
    dy = random(*y.shape, seed=1)
    window = {"kernel_shape": [3, 2], "strides": [1, 2], "dilations": [2, 3], "pads": [2, 0, 1, 1]}
    check("AveragePool", [x], y, np.float32, **window)
    check("AveragePoolGrad", [dy, x], torch.autograd.grad(y, x, dy)[0], np.float32, **window)


@DTYPES
@pytest.mark.parametrize(
    ("shape", "kernel", "strides", "pads", "dilations", "group"),
    [
        ((2, 3, 6, 5), [3, 3], [1, 1], [1, 1, 1, 1], [1, 1], 1),
        ((3, 4, 9, 8), [2, 3], [3, 2], [0, 2, 1, 0], [2, 1], 2),
        ((2, 6, 11), [3], [2], [2, 0], [2], 6),
        ((0, 2, 4, 4), [2, 2], [1, 1], [0, 0, 0, 0], [1, 1], 1),
    ],
)
def test_conv_grad_weight(shape, kernel, strides, pads, dilations, group, dtype):
    x, w, rank = random(*shape), random(6, shape[1] // group, *kernel), len(kernel)
    padded = functional.pad(x, [pad for axis in reversed(range(rank)) for pad in pads[axis::rank]])
    y = getattr(functional, f"conv{rank}d")(padded, w, None, strides, 0, dilations, group)
    dy = random(*y.shape, seed=1)
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}
    (dw,) = torch.autograd.grad(y, w, dy)
    check("ConvGradWeight", [dy, x], dw, dtype, **window, group=group)


def network(**options):
    """Its last nodes read `pooled`, which is yet to be added."""
    text = """(float[N,2,6,6] x) => (float[N,3,3,3] y) {
        y = Relu(shifted)  shifted = Identity(pooled)  c = Conv<pads=[1,1,1,1]>(x, w)  r = Tanh(c)
    }"""
    model = parse_model(text, w=(3, 2, 3, 3), **options)
    model.graph.node.insert(2, model.graph.node.pop(0))
    return model


HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_node_in_the_middle_survives_rewriting(precision):
    model = network()
    add_node(model, "AveragePool", ["r"], ["pooled"], **HALVING, divisor_override=3)
    onnx.checker.check_model(model, full_check=True)
    rewritten = ort_triton.rewrite_model(model, precision=precision).model
    onnx.checker.check_model(rewritten, full_check=True)
    before, after = (
        [n for n in m.graph.node if n.op_type == "FusedPool"] for m in (model, rewritten)
    )
    assert [(n.overload, n.attribute) for n in after] == [(before[0].overload, before[0].attribute)]
    assert op_counts(rewritten)["FusedConv"] == 1
    feed = random_feed(model)
    expected, computed_in = run_reference(model, feed), precision and np.float16
    assert_outputs_agree(run_reference(rewritten, feed), expected, computed_in=computed_in)
    assert_outputs_agree(run_kernels(rewritten, feed), expected, computed_in=computed_in)


@pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")
def test_a_session_still_rewrites_the_rest_of_the_model():
    model = network()
    add_node(model, "AveragePool", ["r"], ["pooled"], **HALVING)
    session, before = ort_triton.InferenceSession(model), ep.launch_count()
    session.run(None, random_feed(model))
    assert session.report.fused
    assert ep.launch_count() - before >= 3


def test_equal_bodies_are_shared_and_others_are_not():
    model = parse_model("(float[4] x, float[4] t) => () {}")
    for name, beta in (("a", 1.0), ("b", 1.0), ("c", np.float32(3))):
        model.graph.output.extend(add_node(model, "SmoothL1Loss", ["x", "t"], [name], beta=beta))
    a, b, c = run_reference(model, {"x": np.full(4, 2, "f"), "t": np.zeros(4, "f")})
    assert len(model.functions) == 2
    np.testing.assert_allclose([a, b, c], [1.5, 1.5, 2 / 3], rtol=1e-6)


def test_the_constants_of_an_ir_3_model_stay_constants():
    model = parse_model("(float[4] x, float[4] t) => () {}", ir_version=3, t=(4,))
    add_node(model, "SmoothL1Loss", ["x", "t"], ["y"])
    assert (model.ir_version, [value.name for value in model.graph.input]) == (10, ["x"])


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "attributes", "message"),
    [
        ("SmoothL1Loss", ["r", "r"], "z", {"beta": -1}, "'beta' must be finite and not negative"),
        ("SmoothL1LossGrad", ["r"] * 3, "z", {"beta": np.nan}, "'beta' must be finite"),
        ("SmoothL1Loss", ["r", "r"], "z", {"reduction": "max"}, "'reduction' must be one of"),
        ("SmoothL1Loss", ["r", "r"], "z", {"betta": 1}, "no attribute 'betta'.*beta, reduction"),
        ("SmoothL1Loss", ["r"], "z", {}, r"takes the inputs \(x, target\)"),
        ("SmoothL1Loss", ["r", "x"], "z", {}, "do not broadcast"),
        ("SmoothL1Loss", ["r", "count"], "z", {}, "not FLOAT, INT64"),
        ("AveragePool", ["r"], "z", {}, "'kernel_shape' is missing: set it on the node$"),
        ("AveragePool", ["r"], "z", {"kernel_shape": [2]}, "'kernel_shape' must be 2"),
        ("AveragePool", ["r"], "z", HALVING | {"strides": [1, 0]}, "'strides' must be"),
        ("AveragePool", ["r"], "z", HALVING | {"pads": [2] * 4}, "'pads' must be smaller"),
        (
            "AveragePoolGrad",
            ["r"] * 2,
            "z",
            HALVING | {"divisor_override": 0},
            "'divisor_override'",
        ),
        ("ConvGradWeight", ["r", "x"], "z", HALVING | {"group": 2}, "'group' is 2"),
        ("AveragePool", ["q"], "z", HALVING, "no value 'q'"),
        ("AveragePool", ["r"], "c", HALVING, "'c' is taken"),
        ("AveragePool", ["y"], "pooled", HALVING, "depends on the node's own output"),
        ("AveragePool", ["shifted"], "z", HALVING, "type of 'shifted' cannot be inferred"),
        ("AveragePool", "r", "z", HALVING, "must each be a list"),
        ("SmoothL1", ["r", "r"], "z", {}, "SmoothL1Loss.*'SmoothL1', import the module"),
    ],
)
def test_mistakes_are_named_and_change_nothing(op_type, inputs, output, attributes, message):
    model = network(count=np.int64(1))
    saved = model.SerializeToString()
    with pytest.raises(ValueError, match=message):
        add_node(model, op_type, inputs, [output], **attributes)
    assert model.SerializeToString() == saved


def test_the_gradient_of_a_3d_convolution_is_refused_at_once():
    model = parse_model("(float[1,2,3,3,3] dy, float[1,2,4,4,4] x) => (y) { y = Relu(x) }")
    with pytest.raises(ValueError, match="3 spatial axes, not 1 or 2"):
        add_node(model, "ConvGradWeight", ["dy", "x"], ["dw"], kernel_shape=[2, 2, 2])


def test_an_old_opset_is_refused():
    with pytest.raises(ValueError, match="needs opset 13, and the model has 12"):
        add_node(network(opset=12), "AveragePool", ["r"], ["pooled"], **HALVING)


def test_a_declared_output_must_have_the_inputs_type():
    half = helper.make_tensor_value_info("pooled", TensorProto.FLOAT16, None)
    with pytest.raises(ValueError, match="'pooled' is declared with another type"):
        add_node(network(), "AveragePool", ["r"], [half], **HALVING)


def test_it_imports_neither_torch_nor_triton():
    script = """
import sys, onnx.parser, ort_triton
model = onnx.parser.parse_model('<opset_import: ["": 18]> g (float[2] x) => () {}')
ort_triton.add_node(model, "SmoothL1Loss", ["x", "x"], ["y"])
assert model.functions and not {"torch", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
